"""What span-making code needs from the set-up, and the one place that holds the current one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Tracer

from otel_rollout._base import keys
from otel_rollout._base.launch import RunRef
from otel_rollout._payload.content_filter import ContentFilter
from otel_rollout._payload.encoder import Encoder
from otel_rollout._base.settings import Settings
from otel_rollout._tracing.text_cache import Decoder

if TYPE_CHECKING:
    from otel_rollout._runtime.lazy_tracer import DeferredTracer


class Recorder:
    """On its own it serves the application's provider while our tracing is off. Session adds the journal."""

    def __init__(self, tracer: Tracer, settings: Settings) -> None:
        self.tracer = tracer
        self.settings = settings
        self._set_encoders(None)
        self.decoder = Decoder()
        self.captures = settings.capture_content
        self.decodes = False
        # Set when the journal alone reads our spans, and takes them all.
        self.deferred_tracer: DeferredTracer | None = None
        self.tokenizer: Any = None
        self.base_attributes = {keys.EXPERIMENT: settings.experiment_name} if settings.experiment_name else {}

    def _set_encoders(self, mask: Callable[[Any], Any] | None) -> None:
        settings = self.settings
        self.encoder = Encoder(settings.max_payload_bytes, settings.mask_keys, mask, settings.keep_keys)
        # For the decoder's thread, which need not hurry.
        self.background_encoder = Encoder(
            settings.max_payload_bytes, mask=mask, secrets=self.encoder.secrets, quiet=True, hurried=False
        )
        self.content_filter = ContentFilter(self.encoder, settings.capture_content)

    @property
    def run_ref(self) -> RunRef:
        return RunRef()

    def before_rollout(self) -> None:
        """Hook for work that is too dear for every span."""


class State:
    recorder: Recorder | None = None
    # The variables were read and left tracing off. Ops test this before anything else.
    known_off = False
    # From RolloutTraceConfig.init or the framework; it also applies to the application's provider.
    max_samples_per_step: int | None = None
    # The run of an MlflowTracker, which MLflow does not know as active.
    mlflow_run_id: str | None = None
