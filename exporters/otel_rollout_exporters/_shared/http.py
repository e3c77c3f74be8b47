"""One HTTP request, with the answer sorted into "try again" and "this content is refused"."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import requests

from otel_rollout._export import Refused, TooLarge, Unavailable, remember_credential

Item = TypeVar("Item")
_MAX_RETRY_AFTER_S = 60


def in_batches(items: Sequence[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch


class Http:
    """Sends only the headers that it was given, and follows no redirect, so credentials go nowhere else."""

    def __init__(self, base_url: str, timeout_s: float, credentials_hint: str, address_hint: str) -> None:
        self.session = requests.Session()
        self.base_url = base_url
        self.verify: bool | str = True
        self._timeout_s = timeout_s
        self._credentials_hint = credentials_hint
        self._address_hint = address_hint

    def call(self, method: str, path: str = "", allow: Sequence[int] = (), **options: Any) -> requests.Response:
        if "Authorization" in self.session.headers:
            options["auth"] = lambda request: request  # or requests would put ~/.netrc in its place
        try:
            response = self.session.request(
                method,
                self.base_url + path,
                timeout=(min(self._timeout_s, 10), self._timeout_s),
                allow_redirects=False,
                verify=self.verify,
                **options,
            )
        except requests.Timeout:
            raise Unavailable(f"no answer within {self._timeout_s:g} s") from None
        except requests.exceptions.SSLError as error:
            raise Unavailable(f"TLS failed ({_root_cause(error)}); check the scheme and the certificates") from None
        except requests.exceptions.InvalidHeader:
            raise Unavailable(f"a header is malformed; check {self._credentials_hint}") from None
        except OSError as error:
            raise Unavailable(f"cannot connect ({_root_cause(error)}); check {self._address_hint}") from None
        if response.status_code >= 300 and response.status_code not in allow:
            raise self.failure(response)
        return response

    def failure(self, response: requests.Response) -> Exception:
        status = response.status_code
        remember_credential(response.request.headers.get("Authorization"))  # it may be from a file, and be echoed
        answer = f"HTTP {status} {response.content[:300].decode(errors='replace')}".strip()
        if status in (401, 403):
            return Unavailable(f"the credentials were refused ({answer}); check {self._credentials_hint}")
        if status == 413 or (status == 400 and "too large" in answer):
            return TooLarge(answer)
        if status == 400:
            return Refused(answer)
        if status in (408, 429, 502, 503, 504):
            wait = response.headers.get("Retry-After", "")
            return Unavailable(f"busy ({answer})", min(int(wait), _MAX_RETRY_AFTER_S) if wait.isdigit() else 0)
        if status < 500 and status != 422:
            return Unavailable(f"this address does not take spans ({answer}); check {self._address_hint}")
        return RuntimeError(answer)


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
