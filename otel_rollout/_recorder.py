"""What span-making code needs from the set-up, and the one place that holds the current one."""

from typing import Any

from opentelemetry.trace import Tracer

from otel_rollout import _keys as keys
from otel_rollout._payload.encoder import Encoder
from otel_rollout._settings import Settings
from otel_rollout._tracing.token_text import Decoder


class Recorder:
    """On its own it serves the application's provider while our tracing is off. Session adds the journal."""

    def __init__(self, tracer: Tracer, settings: Settings) -> None:
        self.tracer = tracer
        self.settings = settings
        self.encoder = Encoder(settings.max_payload_bytes, settings.mask_keys)
        self.decoder = Decoder()
        self.captures = settings.capture_content
        self.decodes = False
        # True when the journal alone reads our spans. Our attributes, which are valid already, then go into the SDK's
        # span without its check of each one, which would be a third of a span's cost.
        self.writes_directly = False
        self.tokenizer: Any = None
        self.base_attributes = {keys.EXPERIMENT: settings.experiment_name} if settings.experiment_name else {}

    @property
    def run_id(self) -> str:
        return ""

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
