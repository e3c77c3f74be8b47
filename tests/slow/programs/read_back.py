"""Prints a project's spans and feedback as JSON, read through the backend's own client."""

import json
import sys

backend, project = sys.argv[1:]
spans, feedback = [], []
if backend == "mlflow":
    import mlflow

    location = mlflow.get_experiment_by_name(project).experiment_id
    for trace in mlflow.search_traces(locations=[location], return_type="list", max_results=10_000):
        spans += [
            [span.span_id, span.parent_id, span.name, span.inputs, span.outputs, span.status.status_code == "ERROR"]
            for span in trace.data.spans
        ]
        root = next(span.span_id for span in trace.data.spans if span.parent_id is None)
        feedback += [[root, each.name, each.value] for each in trace.info.assessments]
else:
    import weave

    for call in weave.init(project).get_calls(include_feedback=True):
        name = call.display_name or call.func_name
        inputs, output = call.inputs, call.output
        if isinstance(output, dict) and {"messages", "choices"} <= set(output):  # undo what is there for the chat view
            inputs = {key.removeprefix("first_"): value for key, value in inputs.items() if key != "messages"}
            output = {key: value for key, value in output.items() if key != "choices"}
        spans.append([call.id, call.parent_id, name, inputs, output, call.exception is not None])
        feedback += [
            [call.id, each["feedback_type"], each["payload"]["value"]]
            for each in call.summary["weave"].get("feedback", [])
        ]
print(json.dumps({"spans": spans, "feedback": feedback}))
