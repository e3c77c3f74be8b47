"""The rows of the `messages` view."""

import json
from typing import Any

from otel_rollout._messages import message_row
from otel_rollout.analysis._trace import Trace


def message_rows(trace: Trace) -> list[dict[str, Any]]:
    """Each message once. `position` counts from 0 within its thread, and `tool_calls` is JSON text or None."""
    rows = []
    for thread in trace.threads:
        for position, (span_id, message) in enumerate(zip(thread.span_ids, thread.messages, strict=True)):
            row = message_row(message)
            row["tool_calls"] = row["tool_calls"] and json.dumps(row["tool_calls"], ensure_ascii=False)
            place = {"span_id": span_id, "thread": thread.number, "position": position, "source": thread.source}
            rows.append({"trace_id": trace.trace_id, **place, **row})
    return rows
