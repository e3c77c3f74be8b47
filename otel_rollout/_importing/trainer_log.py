"""What a trainer that is built on Hugging Face's has saved beside its completions."""

import contextlib
import json
import math
import re
from pathlib import Path
from typing import Any

from otel_rollout._importing.files import Reading, records

_MEAN = re.compile(r"rewards/(.+)/mean")


def _saved(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _entries(folder: Path) -> list[dict[str, Any]]:
    if (lines := folder / "logging.jsonl").is_file():  # ms-swift's, which needs no checkpoint
        found = [values for _, values in records(lines, Reading())]
        steps = (re.match("[0-9]+", str(each.get("global_step/max_steps"))) for each in found)
        return [each | {"step": int(step[0])} for each, step in zip(found, steps, strict=True) if step]
    states = [*folder.glob("trainer_state.json"), *folder.glob("checkpoint-*/trainer_state.json")]
    history = _saved(max(states, key=lambda path: path.stat().st_mtime)).get("log_history") if states else None
    return [each for each in history or () if isinstance(each, dict) and type(each.get("step")) is int]


class TrainerLog:
    """Empty if the trainer's output folder has no log."""

    def __init__(self, folder: Path) -> None:
        self._entries = _entries(folder)
        self.last_step: int = max((each["step"] for each in self._entries), default=0)
        self.evaluated = {each["step"] for each in self._entries if any(key.startswith("eval_") for key in each)}
        self.functions = {found[1] for each in self._entries for key in each if (found := _MEAN.fullmatch(key))}
        # ms-swift saves its arguments. It is True if they leave the weights at 1.
        arguments = _saved(folder / "args.json")
        self.weights: list[float] | bool = arguments.get("reward_weights") or "reward_weights" in arguments

    def has_means(self, step: int, scores: list[dict[str, float]]) -> bool:
        """Whether it logged these scores' means at this step, as it does if it saw no others since its last log."""
        logged = next((each for each in self._entries if each["step"] == step and "reward" in each), {})
        columns = {name: [each[name] for each in scores if name in each] for name in self.functions}
        pairs = [(logged.get(f"rewards/{name}/mean"), values) for name, values in columns.items() if values]
        return bool(pairs) and all(
            mean is not None and math.isclose(mean, sum(values) / len(values), rel_tol=1e-5, abs_tol=1e-6)
            for mean, values in pairs
        )

    def confirms(self, weights: dict[str, float]) -> bool:
        """Whether each mean reward that it logged is this sum of the means that it logged."""
        names = ["reward", *(f"rewards/{name}/mean" for name in weights)]
        logged = [[each.get(name, 0) for name in names] for each in self._entries if each.get("reward")]
        # A function that gave None for a whole batch has no mean.
        sums = [
            sum((mean or 0) * weight for mean, weight in zip(each[1:], weights.values(), strict=True))
            for each in logged
        ]
        pairs = zip(logged, sums, strict=True)
        return bool(logged) and all(math.isclose(each[0], total, rel_tol=1e-5, abs_tol=1e-6) for each, total in pairs)
