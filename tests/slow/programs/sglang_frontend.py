"""Real @sgl.function programs and SGLang's real client, against a local stand-in for its server."""

import collections
import json
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import sglang as sgl

from otel_rollout import rollout_trace_attr

requests_seen = []


class StandIn(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.reply({"model_path": "stand-in"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["text"]
        if isinstance(text, list):  # select(): score each choice; the first one wins
            requests_seen.append(("select", self.headers.get("traceparent")))
            return self.reply(
                [
                    {"meta_info": {"input_token_logprobs": [[-1.0 - i, 1, "\0"]] * 2, "output_token_logprobs": []}}
                    for i in range(len(text))
                ]
            )
        kind = "prefill" if body["sampling_params"]["max_new_tokens"] == 0 else "gen"
        requests_seen.append((kind, self.headers.get("traceparent")))
        if "explode" in text:
            return self.reply({"error": "planted failure"}, 500)
        meta = {
            "prompt_tokens": len(text.split()),
            "completion_tokens": 2,
            "cached_tokens": 1,
            "finish_reason": {"type": "stop"},
        }
        if body.get("stream"):
            chunks = [json.dumps({"text": t, "meta_info": meta}) for t in (" forty", " forty two")]
            return self.reply("".join(f"data: {c}\n\n" for c in [*chunks, "[DONE]"]))
        self.reply({"text": " forty two", "meta_info": meta})


@sgl.function
def solve(s, question):
    s += sgl.system("You are a careful assistant who checks every step of the arithmetic twice.")
    s += sgl.user(question)
    s += "Tool: " + sgl.select("tool", choices=["calculator", "search"])
    forks = s.fork(2)
    for i, fork in enumerate(forks):
        fork += f" Attempt {i}:" + sgl.gen("attempt", max_tokens=8)
    forks.join()
    s += sgl.assistant(sgl.gen("answer", max_tokens=8, temperature=0.7))


@sgl.function
def ask(s, question):
    s += question + sgl.gen("answer", max_tokens=8)


@sgl.function
def branch(s, question):
    s += "Think." + sgl.user(question)
    for fork in s.fork(2):
        fork += sgl.select("way", choices=["a", "b"])


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sgl.set_default_backend(sgl.RuntimeEndpoint(f"http://127.0.0.1:{server.server_port}"))

    with rollout_trace_attr(7, 3, 0):
        states = [solve.run(question="6*7?"), *solve.run_batch([{"question": f"{i}*7?"} for i in range(3)])]
        streamed = ask.run(question="stream", stream=True)
    assert all(s["tool"] == "calculator" and s["answer"] == " forty two" for s in states)
    assert "".join(streamed.text_iter()) == "stream forty two"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        failed = ask.run(question="explode")  # does not raise: the error stays in the executor thread
        failed.stream_executor.worker.join()
        assert failed.error() is not None
    before = len(requests_seen)
    nodes = ask.trace(question="6*7?").flatten_nodes()  # solve.trace() raises AttributeError at forks.join()
    branch.trace(question="6*7?")
    assert len(requests_seen) == before, ".trace() is symbolic and must not call the backend"
    kinds = collections.Counter(kind for kind, _ in requests_seen)
    print(
        f"sglang={sgl.__version__} programs=6 failed_programs=1 forks=8 gen={kinds['gen']} select={kinds['select']} "
        f"http_posts={before} with_traceparent={sum(bool(t) for _, t in requests_seen)} trace_nodes={len(nodes)}"
    )


if __name__ == "__main__":
    main()
