"""Reads each file with its kind's reader, into the run where it belongs."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from otel_rollout._base import keys
from otel_rollout._base.launch import digest
from otel_rollout._base.settings import read_settings
from otel_rollout._importing.files import OTLP, TRL, Reading, Source, find_sources
from otel_rollout._importing.imported_run import ImportedRun
from otel_rollout._importing.otlp_json import otlp_spans
from otel_rollout._importing.rollouts import DumpRow, Privacy, RootSpans
from otel_rollout._importing.trl_completions import batch_signature, reward_weights, trl_rows
from otel_rollout._importing.verl_dumps import verl_rows
from otel_rollout._journal import sql
from otel_rollout._journal.layout import RunDir


def _run_id_from(name: object) -> str:
    return "import-" + re.sub(r"[^\w.+=@:-]", "_", str(name), flags=re.ASCII)[-100:]


def _run_id_of_folder(sources: Sequence[Source]) -> str:
    folder = Path(os.path.commonpath([source.path.resolve().parent for source in sources]))
    return _run_id_from(f"{folder.name}-{digest(str(folder), 6)}")


def _dump_rows(
    sources: Sequence[Source], weights: Sequence[float] | None, reading: Reading
) -> Iterator[Iterator[DumpRow]]:
    """For each file."""
    of_trl = [source.path for source in sources if source.kind == TRL]
    by_column, previous, repeats = reward_weights(of_trl, weights, reading) if of_trl else {}, None, 0
    for path, kind in sources:
        if kind != TRL:
            yield verl_rows(path, reading)
            continue
        try:
            signature = batch_signature(path)
        except sql.DatabaseError:
            reading.skip(str(path), "it is damaged")
            continue
        if signature is not None and signature == previous:
            repeats += 1
            reading.advance(path.stat().st_size)
        else:
            yield trl_rows(path, by_column, reading)
        previous = signature
    if of_trl:
        reading.tell("If the run had evaluations, TRL wrote each over its step's file, and it counts as training here.")
    if repeats:
        reading.tell(f"{repeats} of TRL's files only repeat the batch before them, and are left out.")


def import_files(
    paths: Sequence[Path],
    directory: Path,
    run_id: str | None,
    is_validation: bool,
    weights: Sequence[float] | None,
    tell: Callable[[str], None],
    on_progress: Callable[[float, float], None],
) -> dict[str, Any]:
    """Without `run_id`, OTLP's spans go by the run that they name, and the rest by the folder that holds the files."""
    sources, settings = find_sources(paths, tell), read_settings()
    privacy = Privacy(settings)
    done, total, default_id = (
        0.0,
        sum(source.path.stat().st_size for source in sources),
        run_id or _run_id_of_folder(sources),
    )
    runs: dict[str, ImportedRun] = {}

    def advance(size: float) -> None:
        nonlocal done
        on_progress(done := done + size, total)

    def run_named(name: str) -> ImportedRun:
        if name not in runs:
            runs[name] = stack.enter_context(contextlib.closing(ImportedRun(RunDir(directory / name), tell)))
            if settings.project_name:
                runs[name].name_project(settings.project_name)
        return runs[name]

    reading = Reading(tell, advance)
    with contextlib.ExitStack() as stack:
        for rows in _dump_rows([source for source in sources if source.kind != OTLP], weights, reading):
            for span in map(RootSpans(default_id, is_validation, privacy).of, rows):
                run_named(default_id).add(span)
        for path in (source.path for source in sources if source.kind == OTLP):
            for span in otlp_spans(path, privacy, reading):
                recorded_as = None if run_id else span.resource.get(keys.RUN_ID)
                run_named(_run_id_from(recorded_as) if recorded_as else default_id).add(span)
    counts = [
        {"run_id": name, "spans": run.spans, "rollouts": run.rollouts, "already_there": run.already_there}
        for name, run in runs.items()
    ]
    return {"files": len(sources), "skipped": reading.skipped, "runs": counts}
