"""The table of built-in backends. It is all that the core knows of them, and it imports none of them."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from otel_rollout._base.settings import OTLP_ENDPOINT_VARIABLES

Address = Mapping[str, str]


@dataclass(frozen=True)
class BackendInfo:
    # "module:Class"
    exporter: str
    # The variables that say where it points, the main one first.
    address_variables: tuple[str, ...]
    # How all the variables begin that can change what it does.
    variable_prefixes: tuple[str, ...]
    credential_variables: tuple[str, ...] = ()
    # Other variables that Ray's workers need.
    option_variables: tuple[str, ...] = ()
    # Fills in defaults, and makes paths absolute against the launcher's working directory.
    resolve_address: Callable[[Address, str], Address] = lambda address, cwd: address
    # Whether it needs the package that it is named after.
    needs_package: Callable[[Address], bool] = lambda address: False
    # Why several hosts cannot share this address, if they cannot.
    sharing_problem: Callable[[Address], str | None] = lambda address: None


MLFLOW_URI = "MLFLOW_TRACKING_URI"


def _absolute_mlflow_address(address: Address, cwd: str) -> Address:
    uri = address.get(MLFLOW_URI, "sqlite:///mlflow.db")
    if match := re.fullmatch(r"sqlite:///([^/].*)", uri):
        uri = "sqlite:///" + os.path.normpath(os.path.join(cwd, os.path.expanduser(match[1])))
    return {MLFLOW_URI: uri} | {name: value for name, value in address.items() if name != MLFLOW_URI}


def _mlflow_sharing_problem(address: Address) -> str | None:
    return f"cannot share an SQLite file: set {MLFLOW_URI}" if address[MLFLOW_URI].startswith("sqlite") else None


BACKENDS = {
    "otlp": BackendInfo(
        "otel_rollout_exporters.otlp:OtlpSpanExporter",
        (*OTLP_ENDPOINT_VARIABLES, "OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"),
        ("OTEL_EXPORTER_", "OTEL_PYTHON_EXPORTER_", "OTEL_ATTRIBUTE_", "OTEL_SPAN_ATTRIBUTE_"),
    ),
    "mlflow": BackendInfo(
        "otel_rollout_exporters.mlflow:MlflowSpanExporter",
        (MLFLOW_URI, "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_WORKSPACE"),
        ("MLFLOW_", "DATABRICKS_", "AWS_", "AZURE_"),
        credential_variables=("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
        option_variables=("MLFLOW_TRACKING_INSECURE_TLS", "MLFLOW_TRACKING_SERVER_CERT_PATH"),
        resolve_address=_absolute_mlflow_address,
        needs_package=lambda address: not address.get(MLFLOW_URI, "").strip().lower().startswith("http"),
        sharing_problem=_mlflow_sharing_problem,
    ),
    "weave": BackendInfo(
        "otel_rollout_exporters.weave:WeaveSpanExporter",
        ("WANDB_BASE_URL", "WF_TRACE_SERVER_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
        ("WANDB_", "WEAVE_", "WF_"),
        credential_variables=("WANDB_API_KEY",),
        needs_package=lambda address: True,
    ),
}
BACKEND_VARIABLE_PREFIXES = tuple(prefix for info in BACKENDS.values() for prefix in info.variable_prefixes)


def backend_info(name: str) -> BackendInfo:
    """For another package's exporter, what OpenTelemetry's naming of variables suggests."""
    return BACKENDS.get(name) or BackendInfo("", (f"OTEL_EXPORTER_{name.partition('_')[0].upper()}_ENDPOINT",), ())
