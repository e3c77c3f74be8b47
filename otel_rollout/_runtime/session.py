"""Tracing, switched on: the provider, the run, and the ways out to the exporters."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from otel_rollout._base import keys
from otel_rollout._base.guard import warn_once, warn_once_per_job
from otel_rollout._base.launch import COMMAND_DIGITS, Launch, RunRef, claim_launch, hand_down, inherited_launch
from otel_rollout._runtime.in_process import InProcessExport
from otel_rollout._runtime.lazy_tracer import DeferredTracer
from otel_rollout._journal.layout import RunDir
from otel_rollout._runtime.journal_processor import JournalProcessor
from otel_rollout._payload.content_filter import ContentFilter
from otel_rollout._payload.encoder import Encoder
from otel_rollout._runtime.providers import application_provider, exports_by_environment, own_provider
from otel_rollout._runtime.recorder import Recorder
from otel_rollout._runtime.run_writer import Recording
from otel_rollout._base.settings import VARIABLES, as_text, read_settings
from otel_rollout._delivery.destinations import NOT_SHIPPED, Destination, problem_with


@dataclass
class Setup:
    """What code, not the environment, asked for."""

    arguments: Mapping[str, object] = field(default_factory=dict)
    exporter_objects: Sequence[SpanExporter] = ()
    provider: TracerProvider | None = None
    tokenizer: Any = None
    mask: Callable[[Any], Any] | None = None
    default_mlflow_uri: str | None = None
    # Off for otel_rollout.testing, which only reads the journal back.
    ships: bool = True


class Session(Recorder):
    def __init__(self, setup: Setup) -> None:
        settings = read_settings(setup.arguments)
        if setup.provider and exports_by_environment(setup.provider) and "exporters" not in setup.arguments:
            settings = replace(settings, exporters=())
        self.setup = setup
        self.settings = settings
        self.ships = setup.ships
        self.closed = False
        self.project_name: str | None = None
        self._lock = threading.RLock()
        self._launch: Launch | None = None
        self._recordings: dict[RunRef | None, Recording] = {}
        self._exporter_names: list[str] = []
        self._has_unusable_exporter = False
        self._added_mlflow_uri: str | None = None

        # Exporters in this process read the run id from the resource; the journal adds it for the others.
        needs_run_id = setup.exporter_objects or "console" in settings.exporters
        run_id = self.claim_run().run_id if needs_run_id else None
        self.provider = setup.provider or own_provider(
            settings.project_name or keys.LIBRARY, run_id, settings.global_provider
        )
        super().__init__(self.provider.get_tracer(keys.LIBRARY), settings)
        self.adjust(setup)
        self.add_exporters(settings.exporters)
        self._journals = [JournalProcessor(self)]
        objects = [*setup.exporter_objects, *([ConsoleSpanExporter()] if "console" in settings.exporters else [])]
        self._in_process = [InProcessExport(exporter, self) for exporter in objects]
        for processor in (*self._journals, *self._in_process):
            self.provider.add_span_processor(processor)
        if not (setup.provider or objects or settings.global_provider) and self.provider.sampler is ALWAYS_ON:
            self.deferred_tracer = DeferredTracer(self.tracer, self._journals[0])
        self._watched_provider: object = self.provider
        if settings.global_provider and application_provider() is None:
            trace.set_tracer_provider(self.provider)

    def adjust(self, setup: Setup) -> None:
        """Apply the settings that may change in the middle of a run."""
        self.setup = setup
        self.settings = settings = replace(read_settings(setup.arguments), exporters=self.settings.exporters)
        self._set_encoders(setup.mask)
        self.tokenizer = setup.tokenizer
        self.set_low_disk(False)
        self.project_name = settings.project_name or self.project_name
        service_name = str(self.provider.resource.attributes.get(keys.SERVICE_NAME, keys.LIBRARY))
        experiment_name = settings.experiment_name or self.base_attributes.get(keys.EXPERIMENT, service_name)
        self.base_attributes = {keys.EXPERIMENT: experiment_name}
        if self._launch:
            self._hand_down(self._launch)

    def set_low_disk(self, low: bool) -> None:
        self.captures = self.settings.capture_content and not low
        self.decodes = self.captures and self.settings.token2text

    def suggest_names(self, project_name: str | None, experiment_name: str | None) -> None:
        """The framework's names, which the user's own settings beat."""
        if experiment_name and not self.settings.experiment_name:
            self.base_attributes = {keys.EXPERIMENT: str(experiment_name)}
        if project_name and not self.project_name:
            self.project_name = str(project_name)
            for recording in list(self._recordings.values()):
                recording.name_project()

    def add_exporters(self, names: Sequence[str], default_mlflow_uri: str | None = None) -> None:
        if default_mlflow_uri and "mlflow" not in self._exporter_names:
            self._added_mlflow_uri = default_mlflow_uri
        for name in names:
            if problem := problem_with(name):
                self._has_unusable_exporter = True
                warn_once_per_job(f"{VARIABLES['exporters']}: {problem}. The rest goes on, and the journal keeps all")
            elif name not in (*NOT_SHIPPED, *self._exporter_names):
                self._exporter_names.append(name)
        for recording in list(self._recordings.values()):
            if recording.writer:
                recording.register_destinations()

    def destinations(self) -> list[Destination]:
        launch, ratio = self.claim_run(), self.settings.export_ratio
        launch = replace(launch, default_mlflow_uri=self._added_mlflow_uri or launch.default_mlflow_uri)
        return [Destination.from_environment(name, launch, ratio) for name in self._exporter_names]

    def resource_attributes(self) -> dict[str, Any]:
        """They describe the process and not the task, so only credentials are masked."""
        return ContentFilter(Encoder(1 << 20, secrets=self.encoder.secrets), True).attributes(
            self.provider.resource.attributes
        )

    def claim_run(self) -> Launch:
        if self._launch is None:
            self._launch = claim_launch(self.settings, self.setup.default_mlflow_uri)
            self._hand_down(self._launch)
        return self._launch

    def _hand_down(self, launch: Launch) -> None:
        from_code = {VARIABLES[name]: as_text(value) for name, value in self.setup.arguments.items()}
        hand_down(from_code | launch.variables())

    @property
    def run_ref(self) -> RunRef:
        launch = self.claim_run()
        return RunRef(launch.run_id, launch.directory, launch.id)

    def recording(self, target: RunRef | None = None) -> Recording:
        """This run's, or that of an earlier run whose rollouts are being annotated."""
        if found := self._recordings.get(target):
            return found
        with self._lock:
            run, project = self._find_run(target or self.run_ref)
            known = next((each for each in self._recordings.values() if each.run.path == run.path), None)
            return self._recordings.setdefault(target, known or Recording(self, run, project))

    def _find_run(self, target: RunRef) -> tuple[RunDir, str | None]:
        """The run, and its project if it is not this launch's."""
        own = self.run_ref
        here = RunDir(Path(own.directory, target.run_id))
        if target.launch_id[:COMMAND_DIGITS] == own.launch_id[:COMMAND_DIGITS]:
            return here, None
        for run in (RunDir(Path(target.directory or own.directory, target.run_id)), here):
            if os.access(run.manifest, os.F_OK):
                is_ours = run.path == here.path and target.run_id == own.run_id
                return run, None if is_ours else run.project_of(target.launch_id) or run.project
        if target.run_id != own.run_id:
            warn_once(
                f"annotate {target.run_id}",
                f"annotate cannot find the run {target.run_id} in {target.directory or own.directory}, so the values "
                f"are kept apart from their rollouts, in {here.path}. Set OTEL_ROLLOUT_DIR to the run's directory",
            )
        return here, None

    def before_rollout(self) -> None:
        provider = application_provider()
        if provider is not self._watched_provider and provider is not self.provider and provider is not None:
            with self._lock:
                if provider is not self._watched_provider and isinstance(provider, TracerProvider):
                    self._journals.append(JournalProcessor(self, exported=False, rollouts_only=True))
                    provider.add_span_processor(self._journals[-1])
                self._watched_provider = provider

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._recordings = {}
        self.decoder.reset()
        for journal in self._journals:
            journal.started = {}

    def _open_recordings(self) -> list[Recording]:
        """Also the run's own when only child processes wrote to it."""
        if self._launch or inherited_launch(self.settings):
            self.recording()
        return list(dict.fromkeys(self._recordings.values()))

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        self.decoder.drain(deadline)
        results = [not self._has_unusable_exporter]
        for export in self._in_process:
            results.append(export.force_flush(int(max(deadline - time.monotonic(), 0) * 1000)))
        if self.setup.provider:
            results.append(self.provider.force_flush(int(max(deadline - time.monotonic(), 0) * 1000)))
        for recording in self._open_recordings():
            results.append(recording.flush(deadline))
        return all(results)

    def finish(self, wait: bool) -> None:
        """Close this process's files. A later span opens new ones."""
        timeout_s = self.settings.exit_timeout_s
        deadline = time.monotonic() + timeout_s
        self.decoder.drain(time.monotonic() + min(max(timeout_s, 1), 10))
        for export in self._in_process:
            export.close(max(deadline, time.monotonic() + 1))
        self._in_process = []
        for recording in self._open_recordings():
            recording.close()
            if self.ships and (wait or self.claim_run().is_ours):
                recording.wait_at_exit(deadline)
