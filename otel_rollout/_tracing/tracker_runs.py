"""The runs that experiment trackers have open, so that a backend can link traces to them."""

import sys
from typing import Any

from otel_rollout._base import keys
from otel_rollout._runtime.scope import Scope

# By attribute key. Our own trackers put theirs here, because their libraries do not know them as active.
own_tracker_runs: dict[str, str] = {}


def tracker_runs(scope: Scope) -> dict[str, str]:
    """As attributes for a trace's root. It imports no tracker."""
    runs = own_tracker_runs | scope.tracker_runs
    fluent = sys.modules.get("mlflow.tracking.fluent")
    if fluent and hasattr(fluent, "active_run") and (run := fluent.active_run()):
        runs[keys.MLFLOW_RUN_ID] = str(run.info.run_id)
    if run := getattr(sys.modules.get("wandb"), "run", None):
        runs |= _wandb_run(run)
    return runs


def _wandb_run(run: Any) -> dict[str, str]:
    if getattr(run, "disabled", True):
        return {}
    # Not `run.step`, which asks W&B's service and may wait 30 s for the answer.
    step = getattr(run, "_local_step", None)
    found = {keys.WANDB_RUN: f"{run.entity}/{run.project}/{run.id}"}
    return found | ({keys.WANDB_STEP: str(step)} if isinstance(step, int) else {})
