"""Which run this process records into, under which project, and where its spans are to go."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from otel_rollout._base.backends import backend_info, switched_off_by
from otel_rollout._base.guard import guarded
from otel_rollout._base.launch import (
    COMMAND_DIGITS,
    Launch,
    RunRef,
    claim_launch,
    destination_id,
    export_env,
    inherited_launch,
)
from otel_rollout._base.log import warn_once, warn_once_per_job
from otel_rollout._base.settings import PRIVACY_SETTINGS, VARIABLES, Settings, as_variable, variable
from otel_rollout._journal.layout import RunDir
from otel_rollout._journal.sweeps import run_id_for_command
from otel_rollout._payload.secrets import without_url_credentials
from otel_rollout._ship.destinations import NOT_SHIPPED, Destination, address_variables, problem_with


class RunPlan:
    """`arguments` are the settings that came from code. With `ships` off, the journal is only written."""

    def __init__(
        self, settings: Settings, arguments: Mapping[str, object], default_addresses: Mapping[str, str], ships: bool
    ) -> None:
        self.ships = ships
        self.project_name: str | None = None
        self.has_unusable_exporter = False
        self._default_addresses = default_addresses
        self._added_addresses: dict[str, str] = {}
        self._tracker_addresses: dict[str, str] = {}
        self._exporter_names: list[str] = []
        self._launch: Launch | None = None
        self._run_ref: RunRef | None = None
        self.adjust(settings, arguments)
        self.add_exporters(settings.exporters, {})

    def adjust(self, settings: Settings, arguments: Mapping[str, object]) -> None:
        self.settings, self._arguments = settings, arguments
        self.project_name = settings.project_name or self.project_name
        if self._launch:
            self._export_env(self._launch)

    def claim(self) -> Launch:
        """The first call settles the run, and passes it to the processes that this one starts."""
        if self._launch is None:
            self._launch = claim_launch(self.settings, run_id_for_command, self._default_addresses)
            self._export_env(self._launch)
        return self._launch

    def _export_env(self, launch: Launch) -> None:
        from_code = {VARIABLES[name]: as_variable(value) for name, value in self._arguments.items()}
        if not self.settings.capture_content:  # Ray's workers would not see the misspelt name that may be the cause
            from_code[VARIABLES["capture_content"]] = as_variable(False)
        export_env(from_code | launch.variables())
        private = [VARIABLES[name] for name in PRIVACY_SETTINGS if name in self._arguments]
        export_env({name: from_code[name] for name in private}, lasting=self.ships)

    def is_claimed(self) -> bool:
        return bool(self._launch or inherited_launch(self.settings))

    def run_ref(self) -> RunRef:
        """Settled at the first span and not with the run, because the addresses are read only then."""
        if self._run_ref is None:
            launch = self.claim()
            self._run_ref = RunRef(launch.run_id, launch.directory, launch.id + destination_id(self.settings))
        return self._run_ref

    def own_run(self) -> RunDir:
        return RunDir.named(self.claim().directory, self.claim().run_id)

    def after_fork(self) -> None:
        """The child may point its variables elsewhere before its first span."""
        self._run_ref = None

    def add_exporters(self, names: Sequence[str], default_addresses: Mapping[str, str]) -> None:
        for name in names:
            if switched_off_by(name):
                warn_once_per_job(f"{problem_with(name)}. The journal keeps all")
            elif problem := problem_with(name):
                self.has_unusable_exporter = True
                warn_once_per_job(
                    f"{VARIABLES['exporters']}: {problem}. The rest goes on, and the run directory keeps all"
                )
            elif name not in (*NOT_SHIPPED, *self._exporter_names):
                self._exporter_names.append(name)
                own = address_variables(name)
                self._added_addresses |= {key: value for key, value in default_addresses.items() if key in own}

    def suggest_address(self, address: Mapping[str, str]) -> None:
        """Where a tracker's run is, if its client in this process cannot say. It counts until the first span."""
        self._tracker_addresses |= address

    def _beside_tracker_run(self, name: str) -> dict[str, str]:
        """The user's own variables and project beat it."""
        info, address = backend_info(name), dict(self._tracker_addresses)
        with guarded:
            address |= info.active_run_address()
        is_named = self.settings.project_name or any(map(variable, info.project_variables))
        usable = set(info.address_variables) - set(info.project_variables if is_named else ())
        return {
            key: value
            for key, value in address.items()
            if key in usable and value and not variable(key) and without_url_credentials(value) == value
        }

    def launch_with_addresses(self) -> Launch:
        """With all the default addresses that are known by now."""
        launch = self.claim()
        addresses = launch.default_addresses | self._added_addresses
        for name in self._exporter_names:
            addresses |= self._beside_tracker_run(name)
        return replace(launch, default_addresses=addresses)

    def destinations(self) -> list[Destination]:
        launch = self.launch_with_addresses()
        return [Destination.from_environment(name, launch, self.settings.export_ratio) for name in self._exporter_names]

    def find_run(self, target: RunRef) -> tuple[RunDir, str | None]:
        """The run that holds a rollout, and its project if that is not this launch's."""
        own = self.run_ref()
        here = RunDir.named(own.directory, target.run_id)
        if target.launch_id[:COMMAND_DIGITS] == own.launch_id[:COMMAND_DIGITS]:
            return here, None
        for run in (RunDir.named(target.directory or own.directory, target.run_id), here):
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
