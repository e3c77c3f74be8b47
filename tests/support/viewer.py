"""The real `otel-rollout view`, and a client for its API."""

import contextlib
import signal
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import requests

from tests.support.workspace import eventually


class Viewer:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        assert self.url, "the viewer did not start"
        parts = urlsplit(self.url)
        self.base, self.token = f"http://{parts.netloc}", parse_qs(parts.query)["token"][0]
        self.timeout_s = 90

    def request(self, path, body=None, headers=None, **query):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"token {self.token}"} | (headers or {})
        return requests.request(method, self.base + path, params=query, json=body, headers=headers, timeout=90)

    def ask(self, path, body=None, status=200, **query):
        """Waits for the whole answer."""

        def answered():
            response = self.request(f"/api/{path}", body, **query)
            found = response.json()
            if response.status_code == 202 or (isinstance(found, dict) and found.get("searching")):
                return None
            assert response.status_code == status, found
            return [found]

        return eventually(answered, self.timeout_s)[0]

    def rows(self, run, **filters):
        return self.ask(f"runs/{run}/rollouts", **filters)["rows"]


@contextlib.contextmanager
def viewing(directory, *options, **more):
    command = [sys.executable, "-m", "otel_rollout", "view", "--dir", directory, "--port", 0, "--no-open", *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **more) as process:
        try:
            yield Viewer(process)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()
