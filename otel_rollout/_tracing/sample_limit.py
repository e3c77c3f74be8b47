"""verl's limit on how many prompts of a step each process traces."""

from collections.abc import Mapping
from typing import Any

from otel_rollout._base import keys

_REMEMBERED_STEPS = 64
_limit: int | None = None
_admitted: dict[object, list[object]] = {}
# Stands in for the step of a rollout that has none yet.
_policy_version = 0


def is_admitted(identity: Mapping[str, Any]) -> bool:
    """The first groups that this process sees in a step, whole. No random draw, so training's streams are untouched."""
    if (limit := _limit) is None:
        return True
    groups = _admitted.setdefault((identity.get(keys.STEP, f"v{_policy_version}"), identity[keys.VALIDATE]), [])
    if len(_admitted) > _REMEMBERED_STEPS:
        _admitted.pop(next(iter(_admitted)), None)
    group = identity[keys.GROUP_ID]
    if group not in groups and len(groups) < limit:
        groups.append(group)
    return group in groups[:limit]


def note_policy_version(version: int) -> None:
    global _policy_version
    _policy_version = max(_policy_version, version)


def limit_samples(limit: int | None) -> None:
    global _limit
    _limit = limit
    _admitted.clear()
