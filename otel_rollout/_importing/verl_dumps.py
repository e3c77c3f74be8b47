"""The files in verl's `rollout_data_dir` and `validation_data_dir`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_rollout._importing.files import Reading, json_lines
from otel_rollout._importing.rollouts import DumpRow, step_of
from otel_rollout._messages import Message
from otel_rollout._messages.message import text_message

# verl decodes without special tokens, which leaves a ChatML template's role names on lines of their own.
_ROLE_LINE = re.compile(r"^(?:system|user|assistant|tool)$", re.MULTILINE)
_ONE_TURN = re.compile(r"(?:system\n(.*)\n)?user\n(.*)\nassistant\n", re.DOTALL)
_TOOL_TURN = re.compile(r"\n?(?:user|tool)\n(<tool_response>.*?</tool_response>)\n(?:assistant\n|\Z)", re.DOTALL)
_V1_UID = re.compile(r"(.+)_[0-9]+_[0-9]+")
# verl writes what JSON does not know with str().
_NUMPY_BOOLEANS = ("True", "False")
_OWN_KEYS = ("input", "output", "step", "score", "gts")


def _prompt(text: str) -> list[Message]:
    """Left as it is wherever the roles are in doubt."""
    found = _ONE_TURN.fullmatch(text)
    if not found or any(_ROLE_LINE.search(part or "") for part in found.groups()):
        return [text_message("user", text)]
    return [
        text_message(role, said)
        for role, said in zip(("system", "user"), found.groups(), strict=True)
        if said is not None
    ]


def _completion(text: str) -> list[Message]:
    parts = _TOOL_TURN.split(text)
    messages = [text_message("tool" if at % 2 else "assistant", part) for at, part in enumerate(parts)]
    return messages[:-1] if parts[1:] and not parts[-1] else messages


def _row(line: dict[str, Any]) -> DumpRow:
    for key in ("input", "output"):
        if not isinstance(line.get(key), str):
            raise ValueError(f"it has no text under {key!r}")
    if not isinstance(score := line.get("score"), int | float | None):
        raise ValueError(f"its score is {score!r:.40}, which is no number")
    extras = {key: value for key, value in line.items() if key not in _OWN_KEYS and (key, value) != ("reward", score)}
    extras |= {key: value == "True" for key, value in extras.items() if value in _NUMPY_BOOLEANS}
    parts = {key: value for key, value in extras.items() if isinstance(value, int | float)}
    fields = {"ground_truth": line.get("gts")} | {key: value for key, value in extras.items() if key not in parts}
    uid = _V1_UID.fullmatch(str(line.get("uid")))
    return DumpRow(
        step_of(line.get("step")),
        _prompt(line["input"]),
        _completion(line["output"]),
        score,
        parts,
        fields,
        group=uid and uid[1],
    )


def verl_rows(path: Path, reading: Reading) -> Iterator[DumpRow]:
    return json_lines(path, reading, _row)
