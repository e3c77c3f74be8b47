"""What span-making code needs, and the one place that holds the current one."""

from collections.abc import Callable

from opentelemetry.trace import Tracer

from otel_rollout._base import keys
from otel_rollout._base.launch import RunRef
from otel_rollout._base.settings import Settings
from otel_rollout._runtime.content import ContentPolicy
from otel_rollout._runtime.lazy_tracer import LazyTracer


class Recorder(ContentPolicy):
    """As it is made, it serves the application's provider while our tracing is off. A Session fills in the rest."""

    def __init__(self, tracer: Tracer, settings: Settings) -> None:
        super().__init__(settings)
        self.decodes = False
        self.tracer = tracer
        # Set when the journal alone reads our spans, and takes them all.
        self.lazy_tracer: LazyTracer | None = None
        self.base_attributes = {keys.EXPERIMENT: settings.experiment_name} if settings.experiment_name else {}
        # Called as each rollout starts, for work that is too slow for every span. It says which run that is in.
        self.begin_rollout: Callable[[], RunRef] = RunRef


class State:
    recorder: Recorder | None = None
    # The variables were read and left tracing off. Ops test this before anything else.
    known_off = False
