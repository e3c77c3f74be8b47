"""The Parquet files that TRL's `log_completions` writes. They have each reward function's score, but not the reward."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from otel_rollout._importing.files import Reading, parquet_columns
from otel_rollout._importing.rollouts import DumpRow, step_of
from otel_rollout._journal import sql
from otel_rollout._journal.layout import RunError
from otel_rollout._messages import Message, read_messages
from otel_rollout._messages.message import text_message
from otel_rollout._messages.values import parsed

_OWN_COLUMNS = ("step", "prompt", "completion", "advantage")
_NUMBERS = ("FLOAT", "DOUBLE", "BIGINT", "INTEGER", "BOOLEAN")
_FILES_CHECKED, _ROWS_PER_READ = 50, 500
# Two groups that have one prompt look like one, and then fit no weights.
_AGREEING = 0.9


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _query(query: str, path: Path) -> Iterator[tuple[Any, ...]]:
    with sql.connect() as connection:
        result = connection.execute(query.replace("THE_FILE", f"read_parquet({sql.file_list([path])})", 1))
        while rows := result.fetchmany(_ROWS_PER_READ):
            yield from rows


def _score_columns(path: Path) -> list[str]:
    return [name for name, kind in parquet_columns(path).items() if kind in _NUMBERS and name not in _OWN_COLUMNS]


def _total(scores: Sequence[Any], weights: Sequence[float]) -> float | None:
    """As in TRL, a function that gave None adds nothing."""
    given = [
        score * weight
        for score, weight in zip(scores, weights, strict=False)
        if score is not None and not math.isnan(score)
    ]
    return sum(given) if given else None


def _explains(rewards: list[float], advantages: list[float]) -> bool:
    """However they are scaled, a group's advantages lie on a rising line over its rewards."""
    if not all(map(math.isfinite, rewards + advantages)) or max(rewards) - min(rewards) < 1e-9:
        return False
    slope, offset = statistics.linear_regression(rewards, advantages)
    errors = (abs(slope * reward + offset - advantage) for reward, advantage in zip(rewards, advantages, strict=True))
    return slope > 0 and max(errors) <= 2e-3 * (max(advantages) - min(advantages))


def _groups(path: Path, columns: list[str]) -> Iterator[tuple[list[list[Any]], list[float]]]:
    """The scores and the advantages of each group whose advantages differ."""
    if {*columns, "advantage"} <= parquet_columns(path).keys():
        scores = ", ".join(f"{_name(name)}::DOUBLE" for name in columns)
        yield from _query(
            f"""FROM THE_FILE SELECT list([{scores}]), list(advantage::DOUBLE) WHERE advantage IS NOT NULL
                GROUP BY step, prompt HAVING max(advantage) - min(advantage) > 1e-5""",
            path,
        )


def reward_weights(paths: Sequence[Path], given: Sequence[float] | None, reading: Reading) -> dict[str, float]:
    """By column. Without `given` they are 1, if that explains the advantages. Extra columns come after the scores."""
    columns = _score_columns(paths[0])
    if given is not None and len(given) > len(columns):
        raise RunError(f"--weights has {len(given)} numbers, and {paths[0]} has scores only for: {', '.join(columns)}")
    groups: list[tuple[list[list[Any]], list[float]]] = []
    for path in paths[:: len(paths) // _FILES_CHECKED + 1] if columns[1:] else ():
        try:
            groups += _groups(path, columns)
        except sql.DatabaseError:  # it is named when it is read
            continue

    def fit(weights: Sequence[float]) -> bool:
        fits = (_explains([_total(each, weights) or 0 for each in scores], wanted) for scores, wanted in groups)
        return sum(fits) >= _AGREEING * len(groups)

    if given is not None:
        if not fit(given):
            reading.tell(
                f"These weights do not explain the advantages, so the rewards may be wrong. They are used in this "
                f"order: {', '.join(columns)}. To change them, import into a new run."
            )
        return dict(zip(columns, given, strict=False))
    for count in range(len(columns), 0, -1):
        if fit([1] * count):
            return dict.fromkeys(columns[:count], 1)
    if columns:
        reading.tell(
            f"The sum of {', '.join(columns)} does not explain the advantages, so the rollouts get these parts but no "
            "reward. To add it, import into a new run with your reward_weights, as in --weights 1,0.5"
        )
    return {}


def _messages(value: Any, role: str, is_json: bool) -> list[Message]:
    value = parsed(value) if is_json else value
    if isinstance(value, str):
        return [text_message(role, value)]
    if not isinstance(value, list):
        raise ValueError(f"its {'prompt' if role == 'user' else 'completion'} is neither text nor a list of messages")
    return read_messages([_without_nulls(parsed(each)) for each in value])


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def batch_signature(path: Path) -> Any:
    """TRL logs its last batch again at each step that makes no new one. None where equal batches could be chance."""
    if "advantage" not in parquet_columns(path):
        return None
    query = "FROM (FROM THE_FILE SELECT * EXCLUDE (step)) it SELECT if(max(advantage) > 0, sum(hash(it)), NULL)"
    return next(_query(query, path))[0]


def trl_rows(path: Path, weights: dict[str, float], reading: Reading) -> Iterator[DumpRow]:
    kinds, scored = parquet_columns(path), _score_columns(path)
    ((count,),), size = _query("FROM THE_FILE SELECT count(*)", path), path.stat().st_size
    for number, values in enumerate(_query("FROM THE_FILE", path), 1):
        reading.advance(size / count)
        row = dict(zip(kinds, values, strict=True))
        try:
            found = DumpRow(
                step_of(row["step"]),
                _messages(row["prompt"], "user", kinds["prompt"] == "JSON"),
                _messages(row["completion"], "assistant", kinds["completion"] == "JSON"),
                _total([row[name] if name in scored else None for name in weights], list(weights.values())),
                {name: row[name] for name in scored if row[name] is not None and not math.isnan(row[name])},
                {name: value for name, value in row.items() if name not in (*_OWN_COLUMNS, *scored)},
                row.get("advantage"),
            )
        except ValueError as error:
            reading.skip(f"{path} row {number}", str(error))
        else:
            yield found
