"""The groups that DAPO's recipe drops on the v0 trainer.

Its filter is a part of its loop, with no function to hook. So the groups that were scored for a step are compared with
those that get advantages.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from otel_rollout import record_training
from otel_rollout.integrations import fates
from otel_rollout.integrations.verl.handover import Mark
from otel_rollout.integrations.verl.steps import trainer

# By uid, the refs of each group that was scored since the last advantages, and why the recipe would drop it.
_scored: dict[str, tuple[list[str], str]] = {}


def note_scored(batch: Any, marks: Sequence[Mark | None], rewards: Sequence[float], extra_info: Any) -> None:
    algorithm = getattr(getattr(trainer(), "config", None), "algorithm", None) or {}
    settings, uids = algorithm.get("filter_groups", None) or {}, batch.non_tensor_batch.get("uid")
    if not settings.get("enable", False) or uids is None or batch.meta_info.get("validate"):
        return
    metric = settings.get("metric", None)
    values = extra_info.get(metric, batch.non_tensor_batch.get(metric, rewards))
    # The KL penalty is yet to be added, and will make any two rewards differ.
    can_be_equal = not (metric == "seq_final_reward" and algorithm.get("use_kl_in_reward", False))
    groups = defaultdict(list)
    for row, uid in enumerate(uids):
        groups[uid].append(row)
    for uid, rows in groups.items():
        if rows[1:]:  # ReMax's baselines come one to a group
            is_flat = can_be_equal and all(values[row] == values[rows[0]] for row in rows)
            refs = [mark.ref for row in rows if (mark := marks[row])]
            _scored[uid] = refs, fates.EQUAL_REWARDS if is_flat else fates.SURPLUS


def record_dropped(batch: Any) -> None:
    """`batch` is what the step trains on."""
    scored, kept = dict(_scored), set(batch.non_tensor_batch.get("uid", ()))
    _scored.clear()
    for uid, (refs, reason) in scored.items() if kept & scored.keys() else ():
        for ref in () if uid in kept else refs:
            record_training(ref, fate=fates.DROPPED, reason=reason)
