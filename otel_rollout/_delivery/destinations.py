"""A destination is an exporter and the place it points at. Each has its own record of what was delivered."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from otel_rollout._base.launch import Launch
from otel_rollout._journal.files import names_in, read_json, write_json_if_first
from otel_rollout._journal.layout import LaunchDir
from otel_rollout._payload.secrets import MASK, without_url_credentials
from otel_rollout._base.settings import OTLP_ENDPOINT_VARIABLES, variable
from otel_rollout._export.backend import Backend, ThirdParty

_ENTRY_POINT_GROUP = "opentelemetry_traces_exporter"
_BUILT_IN = {"otlp": "OtlpSpanExporter", "mlflow": "MlflowSpanExporter", "weave": "WeaveSpanExporter"}
NOT_SHIPPED = ("none", "console")
MLFLOW_URI = "MLFLOW_TRACKING_URI"
ADDRESS_VARIABLES = {
    "otlp": (*OTLP_ENDPOINT_VARIABLES, "OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"),
    "mlflow": (MLFLOW_URI, "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_WORKSPACE"),
    "weave": ("WANDB_BASE_URL", "WF_TRACE_SERVER_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
}

_building = threading.Lock()


def address_variables(name: str) -> tuple[str, ...]:
    return ADDRESS_VARIABLES.get(name, (f"OTEL_EXPORTER_{name.partition('_')[0].upper()}_ENDPOINT",))


def problem_with(name: str, address: Mapping[str, str] = os.environ) -> str | None:
    """Why this exporter cannot run here, and the fix. Imports no backend."""
    if name not in (*_BUILT_IN, *NOT_SHIPPED):
        installed = importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP).names
        if name not in installed:
            return f"unknown exporter {name!r}: use {', '.join(sorted({*_BUILT_IN, *NOT_SHIPPED, *installed}))}"
    needs_package = name == "weave" or (
        name == "mlflow" and not address.get(MLFLOW_URI, "").strip().lower().startswith("http")
    )
    if needs_package and importlib.util.find_spec(name) is None:
        return f"the {name} exporter needs the {name} package: pip install {name}, or install the [{name}] extra"
    return None


def absolute_mlflow_uri(launch: Launch) -> str:
    uri = variable(MLFLOW_URI) or launch.default_mlflow_uri
    if match := re.fullmatch(r"sqlite:///([^/].*)", uri):
        return "sqlite:///" + os.path.normpath(os.path.join(launch.cwd, os.path.expanduser(match[1])))
    return uri


@dataclass(frozen=True)
class Destination:
    name: str
    # The variables that say where it points, less any credentials: this is stored in the run.
    address: dict[str, str]
    ratio: float = 1.0

    @classmethod
    def from_environment(cls, name: str, launch: Launch, ratio: float = 1.0) -> "Destination":
        address = {key: variable(key) for key in address_variables(name) if variable(key)}
        if name == "mlflow":
            address[MLFLOW_URI] = absolute_mlflow_uri(launch)
        return cls(name, {key: without_url_credentials(value).rstrip("/") for key, value in address.items()}, ratio)

    @property
    def key(self) -> str:
        return f"{self.name}-{hashlib.sha256(json.dumps(self.address, sort_keys=True).encode()).hexdigest()[:8]}"

    def __str__(self) -> str:
        return f"{self.name} ({next(iter(self.address.values()))})" if self.address else self.name

    def register(self, launch: LaunchDir) -> None:
        """Ask for the launch's spans on this host to be delivered here.

        Its first process wins: MLflow's client rewrites its variables in some processes and not in others.
        """
        write_json_if_first(launch.exporters / f"{self.name}.json", asdict(self))

    def build(self, project: str) -> Backend:
        """Exporters read the environment, so only the shipper and the command line may call this."""
        with _building:
            return self._build(project)

    def _build(self, project: str) -> Backend:
        for key in address_variables(self.name):
            if key not in self.address:
                os.environ.pop(key, None)
            elif MASK not in self.address[key]:
                os.environ[key] = self.address[key]
            elif not variable(key):
                raise LookupError(f"{key} holds credentials, so the run does not store it: set it again")
        if self.name not in _BUILT_IN:
            (entry_point, *_) = importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP, name=self.name)
            return ThirdParty(entry_point.load()())
        exporter = getattr(importlib.import_module(f"otel_rollout_exporters.{self.name}"), _BUILT_IN[self.name])
        backend: Backend = exporter()
        backend._project = project
        return backend


def registered_destinations(launch: LaunchDir) -> list[Destination]:
    stored = (read_json(launch.exporters / name) for name in names_in(launch.exporters))
    whole = [found for found in stored if {"name", "address", "ratio"} <= set(found)]
    return [Destination(found["name"], found["address"], found["ratio"]) for found in whole]


def launches_by_destination(launches: Iterable[LaunchDir]) -> list[tuple[Destination, set[str]]]:
    """Each destination once, with the ids of the launches that send to it."""
    found: dict[tuple[str, float], tuple[Destination, set[str]]] = {}
    for launch in launches:
        for destination in registered_destinations(launch):
            found.setdefault((destination.key, destination.ratio), (destination, set()))[1].add(launch.id)
    return list(found.values())
