"""The real clients, answered by a mock transport."""

import importlib
import importlib.util
import json


def transport(http, answers):
    answers = iter(answers)

    def answer(request):
        if isinstance(body := next(answers), dict):
            return http.Response(200, json=body)
        events = (
            (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n" for each in body
        )
        return http.Response(200, text="".join(events), headers={"content-type": "text/event-stream"})

    return http.MockTransport(answer)


def client(library, name, *answers):
    http = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
    session = (http.AsyncClient if name.startswith("Async") else http.Client)(transport=transport(http, answers))
    return getattr(importlib.import_module(library), name)(
        api_key="test", base_url="http://127.0.0.1/v1", http_client=session, max_retries=0
    )
