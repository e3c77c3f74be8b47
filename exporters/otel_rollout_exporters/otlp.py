"""OTLP over HTTP or gRPC, set up by the standard variables.

The stock exporters do not split by size, take a partial rejection for success, and do not say why a request failed.
"""

import contextlib
import gzip
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_rollout._export import Backend, Refused, Rejected, SpanRecord, TooLarge, Unavailable, variable
from otel_rollout_exporters._shared.http import Http
from otel_rollout_exporters._shared.protobuf import encode_requests

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADERS_HINT = _PREFIX + "HEADERS"
_ADDRESS_HINT = f"{_PREFIX}ENDPOINT and {_PREFIX}PROTOCOL (port 4318 is HTTP, 4317 is gRPC)"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda data: gzip.compress(data, compresslevel=1),
    "deflate": lambda data: zlib.compress(data, level=1),
    "none": lambda data: data,
}
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http", "http": "http"}


def _option(name: str) -> str:
    return variable(f"{_PREFIX}TRACES_{name}") or variable(_PREFIX + name)


def _headers() -> dict[str, str]:
    pairs = [pair.partition("=") for pair in _option("HEADERS").split(",") if pair.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise Unavailable(f"{_HEADERS_HINT} must be name=value pairs, with commas between them")
    return {unquote(name).strip().lower(): unquote(value).strip() for name, _, value in pairs}


class OtlpSpanExporter(Backend):
    def __init__(self) -> None:
        self._post: Callable[[bytes], bytes] | None = None

    def _choice(self, name: str, valid: Sequence[str], default: str) -> str:
        value = _option(name).lower()
        if value and value not in valid:
            self.tell(f"{_PREFIX}{name}={value!r} is not valid, so {default} is used: use {' or '.join(valid)}")
        return value if value in valid else default

    def _timeout_s(self) -> float:
        try:
            number = float(_option("TIMEOUT") or 10)
        except ValueError:
            self.tell(f"{_PREFIX}TIMEOUT is not valid, so 10 s is used: use milliseconds, such as 10000")
            return 10
        # The specification says milliseconds; Python's SDK reads seconds, and its users write 10 or 30.
        return 3600 if number <= 0 else number if number < 100 else number / 1000

    def _connect(self) -> Callable[[bytes], bytes]:
        endpoint = _option("ENDPOINT").rstrip("/")
        default = "grpc" if endpoint.endswith(":4317") else "http/protobuf"
        is_grpc = _PROTOCOLS[self._choice("PROTOCOL", list(_PROTOCOLS), default)] == "grpc"
        endpoint = endpoint or f"http://localhost:{4317 if is_grpc else 4318}"
        if "://" not in endpoint:
            secure = is_grpc and _option("INSECURE").lower() != "true"
            endpoint = f"{'https' if secure else 'http'}://{endpoint}"
        if urlsplit(endpoint).hostname in ("localhost", "127.0.0.1") and endpoint.endswith((":4317", ":4318")):
            self.link_template = "http://localhost:16686/trace/{trace_id}"  # if it is the compose file's Jaeger
        compression = self._choice("COMPRESSION", list(_COMPRESSORS), "none")
        if is_grpc:
            return _grpc_sender(endpoint, compression, self._timeout_s())
        if not variable(f"{_PREFIX}TRACES_ENDPOINT"):
            endpoint = endpoint.removesuffix("/v1/traces") + "/v1/traces"
        return _http_sender(endpoint, compression, self._timeout_s())

    def _request(self, body: bytes) -> Rejected:
        self._post = self._post or self._connect()
        answer = self._post(body)
        with contextlib.suppress(DecodeError):  # some receivers answer in JSON or text
            partial = ExportTraceServiceResponse.FromString(answer).partial_success
            return Rejected(partial.rejected_spans, partial.error_message[:300] or "no reason given")
        return Rejected()

    def send(self, spans: Sequence[SpanRecord]) -> Rejected:
        return sum(map(self._request, encode_requests(spans)), Rejected())

    def check(self) -> None:
        try:
            self._request(b"\x0a\x00")  # one resource with no span
        except Refused as error:
            raise Unavailable(f"even an empty request is refused ({error}); check {_ADDRESS_HINT}") from None


def _http_sender(url: str, compression: str, timeout_s: float) -> Callable[[bytes], bytes]:
    http = Http(url, timeout_s, _HEADERS_HINT, _ADDRESS_HINT)
    http.session.headers.update(_headers() | {"Content-Type": "application/x-protobuf"})
    if compression != "none":
        http.session.headers["Content-Encoding"] = compression
    http.verify = _option("CERTIFICATE") or True
    if certificate := _option("CLIENT_CERTIFICATE"):
        http.session.cert = (certificate, _option("CLIENT_KEY")) if _option("CLIENT_KEY") else certificate

    def post(body: bytes) -> bytes:
        response = http.call("POST", data=_COMPRESSORS[compression](body))
        if "html" in response.headers.get("Content-Type", "") and response.content.lstrip().startswith(b"<"):
            raise Unavailable(f"this address serves a web page, not OTLP; check {_ADDRESS_HINT}")
        return response.content

    return post


def _grpc_sender(endpoint: str, compression: str, timeout_s: float) -> Callable[[bytes], bytes]:
    import grpc

    url = urlsplit(endpoint)
    options: dict[str, Any] = {
        "compression": {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(compression),
        "options": [("grpc.max_reconnect_backoff_ms", 2000)],
    }
    if url.scheme == "https":
        paths = map(_option, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
        credentials = grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))
        channel = grpc.secure_channel(url.netloc, credentials, **options)
    else:
        channel = grpc.insecure_channel(url.netloc, **options)
    export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
    metadata = list(_headers().items())

    def post(body: bytes) -> bytes:
        try:
            return bytes(export(body, timeout=timeout_s, metadata=metadata) or b"")
        except grpc.RpcError as error:
            raise _grpc_failure(error.code().name, error.details() or "") from None

    return post


def _grpc_failure(code: str, details: str) -> Exception:
    answer = f"{code} {details[:300]}"
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return Unavailable(f"the credentials were refused ({answer}); check {_HEADERS_HINT}")
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return TooLarge(answer)
    if code == "INVALID_ARGUMENT":
        return Refused(answer)
    if code in ("UNKNOWN", "INTERNAL"):
        return RuntimeError(answer)
    return Unavailable(f"{answer}; check {_ADDRESS_HINT}")
