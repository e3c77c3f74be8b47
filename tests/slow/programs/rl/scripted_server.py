"""A model server on a free port, whose replies come from a function."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(answer):
    """`answer` takes a request's JSON, and gives JSON or the text of an event stream. Returns the address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self, value):
            is_stream = isinstance(value, str)
            body = (value if is_stream else json.dumps(value)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.respond({})

        def do_POST(self):
            self.respond(answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 100

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"
