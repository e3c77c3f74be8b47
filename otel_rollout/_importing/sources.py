"""Finds the files to import, and tells their kinds apart."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from otel_rollout._importing.files import PROTOBUF, Reading, records
from otel_rollout._importing.tables import Row, has_chat, one_for_each_completion
from otel_rollout._journal.layout import RunError

VERL, TRL, SWIFT, VERIFIERS, OTLP, TABLE = "verl", "TRL", "ms-swift", "verifiers", "OTLP", "table"
OTLP_KEYS = {PROTOBUF, "resourceSpans", "resource_spans", "batches", "resourceMetrics", "resourceLogs"}
_KNOWN = "`import` reads the dumps of verl, TRL, ms-swift and verifiers, OTLP, and tables in JSON or Parquet"
# A Collector's file may have no ending, and gains the time as it is rotated, such as "-05-02-14.173-size".
_ENDING = re.compile(r"(?:\.(?:jsonl?|ndjson|parquet|pb|binpb|proto|otlp|gz|zstd?|[0-9]+(?:-size)?))?", re.IGNORECASE)
_TRL_NAME = re.compile(r"completions_[0-9]+")
_PROBLEMS_TOLD, _SKIPS_ALLOWED = 3, 100


class Source(NamedTuple):
    path: Path
    kind: str
    # verl writes `reward` beside `score` only in its validation dumps.
    looks_like_validation: bool = False


class _Probing(Reading):
    def skip(self, place: str, cause: str) -> None:
        super().skip(place, cause)
        if self.skipped > _SKIPS_ALLOWED:
            raise ValueError(self.first_cause)


def _source(path: Path, columns: Mapping[str, str]) -> Source:
    """Raises ValueError with the cause."""
    reading = _Probing()
    if (record := next(records(path, reading), None)) is None:
        raise ValueError(reading.first_cause or "it is empty")
    names, is_parquet = record.values.keys(), record.place.endswith(" row 1")
    if names & OTLP_KEYS and not has_chat(Row(record.values, columns)):
        return Source(path, OTLP)
    if names >= {"input", "output", "step", "score", *columns.values()} and columns.keys() <= {"reward"}:
        return Source(path, VERL, "reward" in names)
    if not columns:
        if names >= {"traces", "task"} or names >= {"example_id", "prompt", "completion", "reward", "task"}:
            return Source(path, VERIFIERS)
        if names >= {"step", "prompt", "completion"}:
            if is_parquet and (_TRL_NAME.match(path.name) or ("advantage" in names and "reward" not in names)):
                return Source(path, TRL)
            if "advantages" in names and "reward" not in names and isinstance(record.values["step"], list):
                return Source(path, SWIFT)
    row, found = Row(next(one_for_each_completion([record], columns)).values, columns), ", ".join(list(names)[:20])
    if missing := [name for meaning, name in columns.items() if not row.paths(meaning)]:
        raise ValueError(f"it has no column {missing[0]}, but {found:.300}")
    if not has_chat(row):
        lacking = " ".join(f"--column {each}=NAME" for each in ("prompt", "completion") if not row.paths(each))
        raise ValueError(f"its rows have the keys {found:.300}; say which to take, with {lacking}")
    return Source(path, TABLE)


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]


def _files_under(folder: Path) -> Iterator[Path]:
    """Not those of checkpoints, of our own runs, or hidden ones."""
    for parent, folders, names in os.walk(folder):
        is_run = "run.json" in names and "hosts" in folders
        folders[:] = [name for name in folders if not (is_run or name.startswith((".", "checkpoint-")))]
        paths = (Path(parent, name) for name in names if not (is_run or name.startswith(".")))
        yield from (path for path in paths if _ENDING.fullmatch(path.suffix) and path.is_file())


def find_sources(paths: Sequence[Path], columns: Mapping[str, str], tell: Callable[[str], None]) -> list[Source]:
    """A file that was named must be of a known kind. In a folder, others are passed over."""
    found: dict[Path, Source] = {}
    for given in paths:
        if not (given.is_dir() or given.is_file()):
            raise RunError(f"{given} is a pipe or a device, which cannot be read twice: save it as a file first")
        own, problems = [], []
        for path in sorted(_files_under(given), key=_in_natural_order) if given.is_dir() else [given]:
            try:
                own.append(_source(path, columns))
            except ValueError as error:
                problems.append(f"{path} cannot be imported: {error}")
        if not own:
            raise RunError(f"{problems[0] if problems else f'{given} holds no JSON or Parquet file'}. {_KNOWN}")
        if any(source.kind != TABLE for source in own):  # beside a trainer's dumps, a table may be its training data
            tables = [source.path for source in own if source.kind == TABLE]
            problems = [
                f"{path} is passed over. If it holds rollouts, import it by name." for path in tables
            ] + problems
            own = [source for source in own if source.kind != TABLE]
        found |= {source.path.resolve(): source for source in own}
        for problem in problems[:_PROBLEMS_TOLD]:
            tell(problem)
        if rest := problems[_PROBLEMS_TOLD:]:
            tell(f"Other files in {given} that are passed over: {len(rest)}.")
    return sorted(found.values(), key=lambda source: _in_natural_order(source.path))
