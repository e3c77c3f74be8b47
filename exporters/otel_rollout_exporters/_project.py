"""The project name for an exporter that runs inside an application, with no shipper to name it."""

from otel_rollout._base import keys
from otel_rollout._journal.v1.lines import SpanRecord
from otel_rollout._runtime.recorder import State
from otel_rollout._base.settings import read_settings


def project_for(span: SpanRecord | None) -> str:
    """The same as our shipper uses, so that a rollout's spans from both meet in one trace."""
    session = State.recorder
    named = getattr(session, "project_name", None) or read_settings().project_name
    if not named and span:
        provider = getattr(session, "provider", None)
        named = (provider.resource.attributes if provider else span.resource).get(keys.SERVICE_NAME)
    return str(named or keys.LIBRARY)
