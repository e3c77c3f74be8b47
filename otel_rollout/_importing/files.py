"""Finds the files to import, tells their kinds apart, and reads JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from otel_rollout._journal import sql
from otel_rollout._journal.layout import RunError

Parsed = TypeVar("Parsed")
VERL, TRL, OTLP = "verl", "TRL", "OTLP"
_KNOWN = "`import` reads verl's rollout_data_dir, TRL's completions Parquet and OTLP JSON Lines"
_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh", b"\xfd7zXZ")
_LONGEST_LINE = 256 << 20
_LINES_TRIED = 20


class Source(NamedTuple):
    path: Path
    kind: str


class Reading:
    """What a reader tells of its progress and of what it had to leave out."""

    def __init__(self, tell: Callable[[str], None], advance: Callable[[float], None]) -> None:
        self.tell = tell
        # Takes a number of bytes.
        self.advance = advance
        self.skipped = 0

    def skip(self, place: str, cause: str) -> None:
        self.skipped += 1
        self.tell(f"{place} is skipped: {cause}")


def _lines(path: Path) -> Iterator[tuple[int, bytes | None]]:
    """Each line's size, and the line unless it is too long."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            size = len(line)
            while len(line) == _LONGEST_LINE and not line.endswith(b"\n"):
                size += len(line := file.readline(_LONGEST_LINE))
            yield size, line if size == len(line) else None


def _parsed(line: bytes | None) -> Any:
    if line is None:
        raise ValueError(f"it is longer than {_LONGEST_LINE >> 20} MB")
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        cause = str(getattr(error, "msg", None) or getattr(error, "reason", error)).removesuffix(" at")
        raise ValueError(f"it is not JSON in UTF-8 ({cause})") from None


def json_lines(path: Path, reading: Reading, read: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    """`read` raises ValueError for a line that it cannot use."""
    for number, (size, line) in enumerate(_lines(path), 1):
        reading.advance(size)
        if line is not None and line.isspace():
            continue
        try:
            if not isinstance(value := _parsed(line), dict):
                raise ValueError("it is not a JSON object")
            found = read(value)
        except ValueError as error:
            reading.skip(f"{path} line {number}", str(error))
        else:
            yield found


def parquet_columns(path: Path) -> dict[str, str]:
    with sql.connect() as connection:
        rows = connection.execute(f"DESCRIBE FROM read_parquet({sql.file_list([path])})").fetchall()
    return {name: kind for name, kind, *_ in rows}


def _kind_of(path: Path) -> str:
    """Raises ValueError with the cause."""
    with path.open("rb") as file:
        start = file.read(8)
    if not start:
        raise ValueError("it is empty")
    if start.startswith(_ARCHIVES):
        raise ValueError("it is compressed; unpack it first")
    if start.startswith(b"PAR1"):
        try:
            columns = parquet_columns(path)
        except sql.DatabaseError:
            raise ValueError("it is a Parquet file that is damaged or not yet complete") from None
        if missing := [name for name in ("step", "prompt", "completion") if name not in columns]:
            raise ValueError(f"it is Parquet, but lacks TRL's columns {', '.join(missing)}")
        return TRL
    names: list[str] = []
    for _, (_, line) in zip(range(_LINES_TRIED), _lines(path), strict=False):
        try:
            value = _parsed(line)
        except ValueError:
            continue
        if isinstance(value, dict) and "resourceSpans" in value:
            return OTLP
        if isinstance(value, dict) and {"input", "output", "step"} <= value.keys():
            return VERL
        names = names or list(value if isinstance(value, dict) else ())
    if names:
        found = ", ".join(names[:10])[:200]
        raise ValueError(f"its lines have the keys {found}, and neither input, output and step nor resourceSpans")
    raise ValueError("it is neither Parquet nor UTF-8 text with one JSON object on each line")


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]


def _refuse_mixed_dumps(dumps: Sequence[Source]) -> None:
    """A dump is named after its step, so two of one name are training and validation, or two runs."""
    by_name: dict[str, Path] = {}
    for path, _ in dumps:
        if (other := by_name.setdefault(path.name, path)) != path:
            raise RunError(
                f"{other} and {path} seem to hold the same step. Import each folder by itself: another run with "
                "another --run, and validation rollouts with --validation"
            )


def find_sources(paths: Sequence[Path], tell: Callable[[str], None]) -> list[Source]:
    """A file that was named must be of a known kind. In a folder, others are passed over."""
    found: dict[Path, Source] = {}
    for given in paths:
        inside = (path for path in given.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
        problems, count = [], 0
        for path in sorted(inside, key=_in_natural_order) if given.is_dir() else [given]:
            try:
                found.setdefault(path.resolve(), Source(path, _kind_of(path)))
                count += 1
            except ValueError as error:
                problems.append(f"{path} cannot be imported: {error}")
        if not count:
            cause = problems[0] if problems else f"{given} holds no {', '.join(_SUFFIXES[:-1])} or .parquet file"
            raise RunError(f"{cause}. {_KNOWN}")
        _refuse_mixed_dumps([each for each in found.values() if given in each.path.parents and each.kind != OTLP])
        for problem in problems:
            tell(problem)
    return list(found.values())
