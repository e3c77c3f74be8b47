"""Tables that take Python to make, kept in the run's `cache` folder with one file for each segment."""

import contextlib
import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otel_rollout._journal import sql
from otel_rollout._journal.files import names_in, scratch_path
from otel_rollout._journal.span_record import dump_json

# Raise it when the same spans would give other rows or findings.
VERSION = 1
# Another reader may still be using a file that is out of date for this one.
_GRACE_S = 600


class Part(NamedTuple):
    segment: str
    # Changes whenever the part's rows might.
    state: str
    rollouts: int

    @property
    def name(self) -> str:
        """Its file's name goes on with the file's checksum."""
        return f"{self.segment}.{hashlib.sha256(f'{VERSION} {self.state}'.encode()).hexdigest()[:16]}"


def _checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"


class CachedTable:
    """The files of a run that cannot be written to stay in `scratch`."""

    def __init__(self, name: str, columns: Mapping[str, str], cache: Path, scratch: Path) -> None:
        self._columns = columns
        self._kept, self._scratch = cache / name, scratch / name

    def _files(self) -> dict[str, Path]:
        paths = (folder / name for folder in (self._kept, self._scratch) for name in names_in(folder))
        return {path.name.rsplit(".", 2)[0]: path for path in paths}

    def missing(self, parts: Iterable[Part]) -> list[Part]:
        there = self._files()
        return [part for part in parts if part.name not in there]

    def query(self, parts: list[Part], rows_of: Callable[[Part], Iterable[Mapping[str, Any]]]) -> str:
        """Makes the files that are missing or damaged, and returns the SQL that reads them all."""
        if not parts:
            return f"SELECT {', '.join(f'NULL::{kind} AS {name}' for name, kind in self._columns.items())} LIMIT 0"
        wanted, names = list(self.files(parts, rows_of)), {part.name for part in parts}
        for stale in (path for name, path in self._files().items() if name not in names):
            with contextlib.suppress(OSError):
                if time.time() - stale.stat().st_mtime > _GRACE_S:
                    stale.unlink()
        return f"FROM read_parquet({sql.file_list(wanted)})"

    def files(self, parts: Iterable[Part], rows_of: Callable[[Part], Iterable[Mapping[str, Any]]]) -> Iterator[Path]:
        """Each part's file in turn, made first if it is missing or damaged."""
        self._scratch.mkdir(exist_ok=True)
        files = self._files()
        with sql.connect(threads=1) as connection:
            for part in parts:
                path = files.get(part.name)
                if path is None or path.name != f"{part.name}.{_checksum(path)}.parquet":
                    self._write(connection, rows_of(part), made := self._scratch / part.name)
                    path = self._keep(made.rename(f"{made}.{_checksum(made)}.parquet"))
                yield path

    def _write(self, connection: Any, rows: Iterable[Mapping[str, Any]], target: Path) -> None:
        lines, longest = scratch_path(target), 1 << 20
        with open(lines, "wb") as file:
            for row in rows:
                longest = max(longest, file.write(dump_json(row) + b"\n"))
        columns = ", ".join(f"{name}: '{kind}'" for name, kind in self._columns.items())
        options = f"columns = {{{columns}}}, maximum_object_size = {2 * longest}"
        connection.execute(f"""
            COPY (FROM read_ndjson({sql.file_list([lines])}, {options})) TO {sql.literal(target)}
            (FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1)""")
        lines.unlink()

    def _keep(self, made: Path) -> Path:
        draft = scratch_path(self._kept / made.name)
        with contextlib.suppress(OSError):
            # Not with `parents`: a run that was deleted must stay so.
            self._kept.parent.mkdir(exist_ok=True)
            self._kept.mkdir(exist_ok=True)
            try:
                shutil.copyfile(made, draft)
                os.replace(draft, self._kept / made.name)
            finally:
                draft.unlink(missing_ok=True)
            made.unlink()
            return self._kept / made.name
        return made
