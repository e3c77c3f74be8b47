"""Recognises credentials: by their key in payloads, by their value in our own messages."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

MASK = "[masked]"

_SECRET_ENDING = re.compile(
    r"(apikeys?|authorization|password|passwd|passphrase|secrets?|secretkey|accesskey|privatekey|credentials?|cookies?"
    r"|(access|auth|api|bearer|refresh|session|security|tracking|hf|hub|github)token)$"
)
_CREDENTIAL_SHAPE = re.compile(r"[A-Za-z0-9_.=+/-]{12,4096}")
_ASSIGNMENT = re.compile(r"""([\w-]{1,64})(["']?\s?[=:]\s?)("[^"]*"?|'[^']*'?|[^\s,)}\]]+)""")
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(://[^\s?]+)\?\S+")

SAFE, SECRET, SECRET_IF_OPAQUE = 0, 1, 2


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


class SecretKeys(dict[str, int]):
    """Maps a key to its verdict, and remembers: the same few keys come with every span."""

    def __init__(self, extra: Iterable[str] = ()) -> None:
        self._extra = frozenset(map(_letters, extra))

    def __missing__(self, key: str) -> int:
        letters = _letters(key[-200:])
        verdict = SAFE
        if letters in self._extra or _SECRET_ENDING.search(letters):
            verdict = SECRET
        elif letters.endswith("token"):  # a credential in one program, a piece of text in the next
            verdict = SECRET_IF_OPAQUE
        if len(self) < 10_000 and len(key) < 200:
            self[key] = verdict
        return verdict

    def hides(self, key: str, value: object) -> bool:
        if self[key] == SECRET_IF_OPAQUE:
            return isinstance(value, str) and _CREDENTIAL_SHAPE.fullmatch(value) is not None
        return self[key] == SECRET and value is not None

    def mask_assignments(self, text: str) -> str:
        """Mask `api_key='...'` in an object's repr."""
        return _ASSIGNMENT.sub(lambda m: m[1] + m[2] + MASK if self.hides(m[1], m[3].strip("'\"")) else m[0], text)


def without_url_credentials(text: str) -> str:
    return _URL_QUERY.sub(rf"\1?{MASK}", _URL_USER.sub(f"{MASK}@", text))


def redact(text: str) -> str:
    """Remove this environment's credentials from a message, whoever wrote it."""
    keys = SecretKeys()
    secrets: list[str] = []
    for name, value in os.environ.items():
        if name.startswith("OTEL_") and name.endswith("_HEADERS"):
            values = [pair.partition("=")[2].strip() for pair in value.split(",")]
            secrets += [*values, *map(unquote, values), *(unquote(each).rpartition(" ")[2] for each in values)]
        elif keys.hides(name, value):
            secrets.append(value.strip())
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 5:
            text = text.replace(secret, MASK)
    return without_url_credentials(text)
