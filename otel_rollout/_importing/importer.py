"""Reads each file with its kind's reader, into the run where it belongs."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.launch import digest
from otel_rollout._base.settings import read_settings
from otel_rollout._importing.files import Reading, records
from otel_rollout._importing.grpo_logs import GrpoJob
from otel_rollout._importing.imported_run import ImportedRun
from otel_rollout._importing.ledger import Flags, Ledger
from otel_rollout._importing.rollouts import DumpRow, Privacy, RootSpans
from otel_rollout._importing.sources import OTLP, SWIFT, TABLE, TRL, VERIFIERS, VERL, Source, find_sources
from otel_rollout._importing.tables import table_rows
from otel_rollout._importing.verifiers_results import verifiers_rows
from otel_rollout._importing.verl_dumps import verl_rows
from otel_rollout._journal.layout import RunDir, RunError


def _run_id_from(name: object) -> str:
    return "import-" + re.sub(r"[^\w.+=@:-]", "_", str(name), flags=re.ASCII)[-100:]


def _run_id_of(paths: Sequence[Path], sources: Sequence[Source]) -> str:
    """Tables that lie side by side may be different runs, so one that is named alone is a run of its own."""
    place = Path(os.path.commonpath([source.path.resolve().parent for source in sources]))
    if len(paths) == 1 and paths[0].is_file() and sources[0].kind == TABLE:
        place = paths[0].resolve()
    return _run_id_from(f"{place.name}-{digest(str(place), 6)}")


class _Dumps:
    """The files that hold rows, checked against each other and against those that the run has."""

    def __init__(
        self, sources: Sequence[Source], ledger: Ledger, is_validation: bool | None, given: Flags, reading: Reading
    ) -> None:
        self._ledger, self._reading = ledger, reading
        self.entries = ledger.enter(sources, is_validation)
        self._flags = {source: ledger.flags_for(source.path, given) for source in self.entries}
        self._jobs: dict[Source, GrpoJob] = {}
        logs = sorted((each for each in self.entries if each.kind in (TRL, SWIFT)), key=lambda each: each.path.parent)
        for _, in_folder in itertools.groupby(logs, lambda source: source.path.parent):
            said = {source: self.entries[source].is_validation for source in in_folder}
            flags = self._flags[next(iter(said))]
            self._jobs |= dict.fromkeys(said, GrpoJob(said, flags.weights, flags.eval_steps, reading))
        if not logs and (given.weights or given.eval_steps):
            raise RunError("--weights and --eval-steps are only for the completions that TRL and ms-swift log")

    def _read(self, source: Source, reading: Reading) -> Iterator[DumpRow]:
        if source in self._jobs:
            return self._jobs[source].rows(source, reading)
        found, columns = records(source.path, reading), self._flags[source].columns
        if source.kind == VERL:
            return verl_rows(found, columns.get("reward"), reading)
        return verifiers_rows(found, reading) if source.kind == VERIFIERS else table_rows(found, columns, reading)

    def rows(self, source: Source, reading: Reading) -> Iterator[DumpRow]:
        entry = self.entries[source]
        for row in self._read(source, reading):
            row.is_validation = bool(entry.is_validation if row.is_validation is None else row.is_validation)
            self._ledger.claim(entry, row.step, row.is_validation)
            yield row
        if source.looks_like_validation and entry.is_validation is None:
            reading.tell_once("The rows have `reward`, as in verl's validation dumps. If they are, add --validation.")

    def refuse_clashes(self) -> None:
        """Before anything is written. A clash deep inside a file shows only as that is read."""
        if len({source.path.parent for source in self.entries}) > 1:
            for source in self.entries:
                next(self.rows(source, Reading()), None)


def import_files(
    paths: Sequence[Path],
    directory: Path,
    run_id: str | None,
    is_validation: bool | None,
    flags: Flags,
    tell: Callable[[str], None],
    on_progress: Callable[[float, float], None],
) -> dict[str, Any]:
    """Without `run_id`, OTLP's spans go by the run that they name, and the rest by where the files lie."""
    sources, settings = find_sources(paths, flags.columns, tell), read_settings()
    privacy, default_id = Privacy(settings), run_id or _run_id_of(paths, sources)
    done, total = 0.0, sum(source.path.stat().st_size for source in sources)
    runs: dict[str, ImportedRun] = {}

    def advance(size: float) -> None:
        nonlocal done
        if size:
            on_progress(min(done := done + size, total), total)

    def run_named(name: str) -> ImportedRun:
        if name not in runs:
            runs[name] = stack.enter_context(contextlib.closing(ImportedRun(RunDir(directory / name), tell)))
            if settings.project_name:
                runs[name].name_project(settings.project_name)
        return runs[name]

    reading = Reading(tell, advance)
    with contextlib.ExitStack() as stack:
        if with_rows := [source for source in sources if source.kind != OTLP]:
            # A new run is made only once there is something to put in it.
            if (target := RunDir(directory / default_id)).manifest.exists():
                run_named(default_id)  # which waits for other imports
            ledger = Ledger(target)
            dumps = _Dumps(with_rows, ledger, is_validation, flags, reading)
            dumps.refuse_clashes()
            spans = RootSpans(default_id, False, privacy)
            for source, entry in dumps.entries.items():
                first = list(itertools.islice(rows := dumps.rows(source, reading), 1))
                if first or runs:
                    (run := run_named(default_id)).adopt(ledger)
                    spans.begin_file(functools.partial(run.is_another_files, entry.key))
                    run.replace_file(entry.key, map(spans.with_calls, itertools.chain(first, rows)))
        for path in (source.path for source in sources if source.kind == OTLP):
            from otel_rollout._importing.otlp import otlp_spans  # protobuf is slow to load

            for span in otlp_spans(records(path, reading), privacy, reading):
                recorded_as = None if run_id else span.resource.get(keys.RUN_ID)
                run_named(_run_id_from(recorded_as) if recorded_as else default_id).add(span, has_process=True)
    counts = [
        {"run_id": name} | {key: getattr(run, key) for key in ("spans", "rollouts", "already_there", "removed")}
        for name, run in runs.items()
    ]
    return {"files": len(sources), "skipped": reading.skipped, "runs": counts}
