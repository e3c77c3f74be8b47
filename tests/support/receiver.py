"""An OTLP receiver for HTTP and gRPC that a test can make misbehave. It parses with the real protobuf classes."""

import gzip
import json
import ssl
import sys
import threading
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service


def plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(item) for item in value.array_value.values]
    return kind and getattr(value, kind)


def mapping(attributes):
    return {each.key: plain(each.value) for each in attributes}


@dataclass
class Received:
    proto: object
    attributes: dict
    resource: dict

    name = property(lambda self: self.proto.name)
    trace_id = property(lambda self: self.proto.trace_id.hex())
    span_id = property(lambda self: self.proto.span_id.hex())
    parent_id = property(lambda self: self.proto.parent_span_id.hex() or None)
    kind = property(lambda self: self.attributes.get("rollout.kind"))
    outcome = property(lambda self: self.attributes.get("rollout.outcome"))
    input = property(lambda self: json.loads(self.attributes.get("input.value", "null")))
    output = property(lambda self: json.loads(self.attributes.get("output.value", "null")))


def spans_in(request):
    return [
        Received(span, mapping(span.attributes), mapping(resource.resource.attributes))
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _tell_unless_client_left(request, address):
    if not isinstance(sys.exc_info()[1], ConnectionError):
        traceback.print_exc()


class Receiver:
    """`answer(spans)` returns None to accept, or a status, or a status with a body and headers."""

    def __init__(self, tls=None):
        self.spans, self.headers, self.sizes, self.bodies, self.paths = [], [], [], [], []
        self.path = "/v1/traces"
        self.answer = lambda spans: None
        self.port, self._tls, self._grpc = 0, tls, None
        self.start()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://localhost:{self.port}"

    def of_kind(self, kind):
        return [span for span in self.spans if span.kind == kind]

    def _take(self, body, headers):
        self.headers.append({name.lower(): value for name, value in headers})
        self.bodies.append(body)
        self.sizes.append(len(body))
        spans = spans_in(service.ExportTraceServiceRequest.FromString(body))
        if (answer := self.answer(spans)) is None:
            self.spans += spans
        return answer if isinstance(answer, tuple) else (answer or 200, b"", {})

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = {"gzip": gzip.decompress, "deflate": zlib.decompress}.get(
                    self.headers["Content-Encoding"], bytes
                )(body)
                receiver.paths.append(self.path)
                status, reply, headers = (
                    receiver._take(body, self.headers.items()) if self.path.endswith(receiver.path) else (404, b"", {})
                )
                self.send_response(status)
                for name, value in {"Content-Length": len(reply), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._server.handle_error = _tell_unless_client_left
        self.port = self._server.server_port
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve_grpc(self, unix_socket=None):
        """With gRPC's default limit of 4 MiB. Returns the endpoint. A status may be a code's name; headers are trailers."""
        import grpc

        def export(body, context):
            status, reply, trailers = self._take(body, context.invocation_metadata())
            if status != 200:
                context.set_trailing_metadata(tuple(trailers.items()))
                context.abort(
                    grpc.StatusCode[{400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED"}.get(status, status)], "no"
                )
            return reply

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        handler = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
        self._grpc = grpc.server(ThreadPoolExecutor(2), handlers=[handler])
        if self._tls:
            pair = (self._tls[1].read_bytes(), self._tls[0].read_bytes())
            port = self._grpc.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = self._grpc.add_insecure_port("127.0.0.1:0")
        if unix_socket:
            self._grpc.add_insecure_port(f"unix://{unix_socket}")
        self._grpc.start()
        return self.url.replace(str(self.port), str(port))

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        if self._grpc:
            self._grpc.stop(0)
