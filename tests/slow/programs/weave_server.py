"""W&B's in-memory trace server behind HTTP. The storage and validation are W&B's; the routes and statuses are ours."""

import base64
import email
import json
import os
import sys
import types
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

# The wheel leaves this module out.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
stub = sys.modules["weave.trace_server.model_providers.model_providers"] = types.ModuleType("model_providers")
stub.VERTEX_PROVIDER_NAMES, stub.LLMModelProviderInfo, stub.read_model_to_provider_info_map = (
    (),
    dict,
    lambda *a, **k: {},
)

from weave.trace_server import trace_server_interface as tsi
from weave.trace_server.clickhouse.schema_converters import complete_call_to_ch_insertable
from weave.trace_server.external_to_internal_trace_server_adapter import ExternalTraceServer, IdConverter
from weave.trace_server.in_memory_trace_server import InMemoryTraceServer

PORT, KEY = int(sys.argv[1]), sys.argv[2]


class Base64Ids(IdConverter):
    ext_to_int_project_id = ext_to_int_user_id = staticmethod(lambda text: base64.b64encode(text.encode()).decode())
    int_to_ext_project_id = int_to_ext_user_id = staticmethod(lambda text: base64.b64decode(text).decode())

    def ext_to_int_run_id(self, run_id):
        project, _, name = run_id.rpartition("/")
        return f"{self.ext_to_int_project_id(project)}:{name}"

    def int_to_ext_run_id(self, run_id):
        project, _, name = run_id.partition(":")
        return f"{self.int_to_ext_project_id(project)}/{name}"


class Validating(InMemoryTraceServer):
    def calls_complete(self, req):
        for call in req.batch:
            complete_call_to_ch_insertable(call, 0)
        return super().calls_complete(req)


server, projects = ExternalTraceServer(Validating(), Base64Ids()), set()
ROUTES = {
    "calls/complete": (server.calls_complete, tsi.CallsUpsertCompleteReq),
    "calls/stream_query": (server.calls_query_stream, tsi.CallsQueryReq),
    "calls/query_stats": (server.calls_query_stats, tsi.CallsQueryStatsReq),
    "obj/create": (server.obj_create, tsi.ObjCreateReq),
    "feedback/query": (server.feedback_query, tsi.FeedbackQueryReq),
    "feedback/purge": (server.feedback_purge, tsi.FeedbackPurgeReq),
    "feedback/batch/create": (server.feedback_create_batch, tsi.FeedbackCreateBatchReq),
}


def graphql(query, variables):
    if "upsertModel" in query:
        projects.add(variables["name"])
        return {"upsertModel": {"model": {"name": variables["name"], "description": ""}}}
    if "project(" in query:
        return {"project": {"name": variables["name"]} if variables["name"] in projects else None}
    return {"viewer": {"username": "me", "defaultEntity": {"name": "team"}}, "serverInfo": {"frontendHost": None}}


def answer(path, body, content_type):
    if path == "/graphql":
        request = json.loads(body)
        return json.dumps({"data": graphql(request["query"], request.get("variables"))})
    if path.endswith("server_info"):
        return json.dumps({"min_required_weave_python_version": "0.0.0", "trace_server_version": "99.0.0"})
    if path.endswith("file/create"):
        form = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body).get_payload()
        project_id, content = (part.get_payload(decode=True) for part in form)
        return server.file_create(
            tsi.FileCreateReq(project_id=project_id.decode(), name="obj.py", content=content)
        ).model_dump_json()
    method, model = next(route for ending, route in ROUTES.items() if path.endswith(ending))
    request = model.model_validate_json(body)
    for row in request.batch if model is tsi.FeedbackCreateBatchReq else ():
        row.wb_user_id = "me"
    result = method(request)
    return (
        result.model_dump_json()
        if hasattr(result, "model_dump_json")
        else "\n".join(call.model_dump_json() for call in result)
    )


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 401, '{"detail": "Unauthorized"}'
        if self.headers["Authorization"] == "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            try:
                status, reply = 200, answer(unquote(self.path), body, self.headers["Content-Type"])
            except Exception as error:
                status, reply = 400, json.dumps({"detail": f"{self.path}: {error!r}"})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply.encode())))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass


HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
