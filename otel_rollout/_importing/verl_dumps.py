"""The files in verl's `rollout_data_dir` and `validation_data_dir`."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from otel_rollout._importing.chat_text import read_chat
from otel_rollout._importing.files import Reading, Record
from otel_rollout._importing.rollouts import GROUND_TRUTH, Call, DumpRow, number_of, step_of

# The V1 trainer names a row after its group, its session and its place among the session's outputs.
_V1_UID = re.compile(r"(.+)_([0-9]+)_([0-9]+)")
_PADDING = re.compile(r"pad[0-9a-f]{32}")
_OWN_KEYS = ("input", "output", "step", "score", "reward", "gts")
# The older trainer writes numpy's values with str().
_PRINTED = re.compile(r"True|False|nan|-?inf|-?(?:0|[1-9][0-9]{0,8})(?:\.[0-9]+)?(?:e[+-][0-9]+)?")
# Under such a name, "5" is what somebody said and not a measure.
_TEXT_NAME = re.compile(
    r"(?:^|_)(?:pred|prediction|predicted|answer|ans|extracted|gold|gt|truth|target|label|solution|source|id|uid|index)$",
    re.IGNORECASE,
)

# What DAPO's own reward function returns beside `score`.
_DAPOS_KEYS = {"acc", "pred"}
_NO_REWARD = (
    "The rollouts get their `score` as a part, but no reward. They were scored as in DAPO, whose length penalty verl "
    "leaves out of its dumps unless overlong_buffer_cfg.log=True. If the job had no such penalty, or to do without it, "
    "import again with --column reward=score."
)
_OWN_SCORE = (
    "The reward is your reward function's `score`. If the job added DAPO's length penalty (overlong_buffer_cfg), these "
    "dumps do not have it. --column reward=score ends this message."
)


class _Output(NamedTuple):
    row: DumpRow
    session: str | None
    number: int


def _reward(line: dict[str, Any]) -> float | None:
    """A reward function's own `score` takes the place of verl's, which may have had a length penalty."""
    if line.get("reward") is not None:
        return number_of(line["reward"], "reward")
    score, penalty = number_of(line.get("score"), "score"), number_of(line.get("overlong_reward"), "overlong_reward")
    if score is None or not penalty:
        return score
    # Where the function gave a bare number, verl keeps that as `acc` and its own score stands.
    has_penalty = type(line.get("acc")) in (int, float) and math.isclose(line["acc"] + penalty, score, abs_tol=1e-6)
    return score if has_penalty else score + penalty


def _may_lack_a_penalty(line: dict[str, Any]) -> bool:
    """Whether `score` is the reward function's own, with no word of what verl added to it.

    The older trainer writes every key of a function's dict over its own. Of a bare number it adds only `acc`.
    """
    if line.keys() & {"reward", "overlong_reward"} or _V1_UID.fullmatch(str(line.get("uid"))):
        return False
    return bool(line.keys() - {*_OWN_KEYS, "acc", "uid", "request_id"}) or isinstance(line.get("acc"), bool | str)


def _output(reading: Reading, line: dict[str, Any]) -> _Output:
    chat = read_chat(line.get("input"), line.get("output"))
    fields = {GROUND_TRUTH: line.get("gts")} | {key: value for key, value in line.items() if key not in _OWN_KEYS}
    score = number_of(line.get("score"), "score")
    row = DumpRow(step_of(line.get("step")), *chat, _reward(line), {} if score is None else {"score": score}, fields)
    if _may_lack_a_penalty(line):
        is_dapos = line.keys() >= _DAPOS_KEYS
        reading.tell_once(_NO_REWARD if is_dapos else _OWN_SCORE)
        row.reward = None if is_dapos else row.reward
    if uid := _V1_UID.fullmatch(str(line.get("uid"))):
        return _Output(replace(row, group=uid[1]), uid[2], int(uid[3]))
    return _Output(row, None, 0)


def _move_numbers_to_parts(rows: list[DumpRow]) -> None:
    """Text is taken for a number only if all that the step has under its name could be one."""
    texts = {GROUND_TRUTH} | {
        name
        for row in rows
        for name, value in row.fields.items()
        if isinstance(value, str) and (_TEXT_NAME.search(name) or not _PRINTED.fullmatch(value))
    }
    pairs = [(row.parts["score"], row.reward) for row in rows if row.parts]
    has_own_score = any(reward is None or abs(score - reward) > 1e-6 * max(abs(score), 1) for score, reward in pairs)
    for row in rows:
        row.parts = row.parts if has_own_score else {}
        for name in [name for name, value in row.fields.items() if isinstance(value, int | float | str)]:
            if name not in texts:
                row.parts[name] = number_of(row.fields.pop(name), name) or 0.0


def _session(outputs: list[_Output]) -> DumpRow:
    """As in verl's validation, the last output has the session's score."""
    rows = [each.row for each in sorted(outputs, key=lambda each: each.number)]
    if not rows[1:]:
        return rows[0]
    calls = [
        Call("generate", "llm", {"messages": row.prompt + row.completion[:at]}, message)
        for row in rows
        for at, message in enumerate(row.completion)
        if message["role"] == "assistant"
    ]
    return replace(rows[-1], prompt=rows[0].prompt, completion=rows[0].completion, calls=calls)


def verl_rows(records: Iterable[Record], reward_key: str | None, reading: Reading) -> Iterator[DumpRow]:
    """`reward_key` is the user's choice of what counts as the reward."""
    if reward_key:
        records = (Record(place, line | {"reward": line.get(reward_key)}) for place, line in records)
    outputs = reading.usable(records, functools.partial(_output, reading))
    for _, of_step in itertools.groupby(outputs, lambda each: each.row.step):
        sessions: dict[object, list[_Output]] = defaultdict(list)
        for at, each in enumerate(of_step):
            if not _PADDING.fullmatch(each.row.group or ""):
                sessions[(each.row.group, each.session) if each.session else at].append(each)
        rows = list(map(_session, sessions.values()))
        _move_numbers_to_parts(rows)
        yield from rows
