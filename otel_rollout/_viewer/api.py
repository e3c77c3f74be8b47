"""The JSON API. Each method answers one route, from the route's values and the URL's query."""

import os
import re
import secrets
import threading
import time
from pathlib import Path
from typing import Any, cast

from otel_rollout._journal.layout import RunDir, RunError, list_runs
from otel_rollout._journal.sql import literal
from otel_rollout._viewer import shapes
from otel_rollout._viewer.queries import choices, findings, listing, overview, related
from otel_rollout._viewer.queries.filters import Filters, one
from otel_rollout._viewer.queries.questions import question_page
from otel_rollout._viewer.queries.rollout import rollout_page, span_details
from otel_rollout._viewer.queries.rows import rows_of_traces
from otel_rollout._viewer.queries.tokens import Spelling, token_view
from otel_rollout._viewer.snapshot import PATIENCE_S, Jobs, Pending, Snapshot, result_of
from otel_rollout._viewer.spelling import stored_spelling
from otel_rollout._viewer.tasks import reading
from otel_rollout._viewer.tasks.sql_filter import filter_by_sql
from otel_rollout._viewer.tasks.text_search import search_text
from otel_rollout._viewer.watched_run import Throttled, WatchedRun
from otel_rollout.analysis._answers.review import ReviewState, draw_for_review
from otel_rollout.analysis._confined_sql import SQL_LIMITS
from otel_rollout.analysis._database import NotFound
from otel_rollout.analysis._datasets import FORMATS
from otel_rollout.analysis._finding import Finding
from otel_rollout.analysis._findings.collect import find
from otel_rollout.analysis._jobs import Job
from otel_rollout.analysis._queries.config import latest_config
from otel_rollout.analysis._queries.questions import QuestionSummary, list_questions, question_named
from otel_rollout.analysis._queries.rollouts import backend_links
from otel_rollout.analysis._queries.runs import describe_run
from otel_rollout.analysis._token_values import token_values_in

_MOST_OPEN_RUNS = 4
_MOST_TRACES_LISTED = 2000


def _whole_number(text: str, what: str) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", text):
        raise RunError(f"{what} must be a whole number, unlike {text[:40]!r}.")
    return int(text)


def _trace_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise NotFound(f"A trace id has 32 hex digits, unlike {text[:40]!r}.")
    return text


def _findings(snapshot: Snapshot) -> list[Finding]:
    return snapshot.kept("findings", find)


class Api:
    """`directory` holds runs, or is one run's own folder."""

    def __init__(self, directory: Path, scratch: Path, spelling: Spelling | None = None) -> None:
        self._directory, self._scratch, self._spelling = directory.absolute(), scratch, spelling
        self._lock = threading.Lock()
        self._runs: dict[str, WatchedRun] = {}
        self._descriptions = Throttled(lambda: list(map(describe_run, self._run_dirs())))
        self._recent: list[WatchedRun] = []
        self._comparisons, self._datasets = Jobs(), Jobs()
        self._downloads: dict[str, Path] = {}

    def close(self) -> None:
        for run in list(self._runs.values()):
            run.stop()
        self._comparisons.close()
        self._datasets.close()

    def _run_dirs(self) -> list[RunDir]:
        return [RunDir(self._directory)] if RunDir(self._directory).manifest.is_file() else list_runs(self._directory)

    def _run(self, run_id: str) -> WatchedRun:
        known = self._runs.get(run_id)
        found = [known.run_dir] if known else [each for each in self._run_dirs() if each.run_id == run_id]
        if not (found and found[0].manifest.is_file()):
            raise NotFound(f"There is no run {run_id} in {self._directory}.")
        found[0].check_format()
        with self._lock:
            run = self._runs.setdefault(run_id, known or WatchedRun(found[0]))
            recent = [*(each for each in self._recent if each is not run), run]
            old, self._recent = recent[:-_MOST_OPEN_RUNS], recent[-_MOST_OPEN_RUNS:]
        for each in old:
            each.close()
        return run

    def _with_labels(self, run_id: str) -> tuple[Snapshot, str]:
        snapshot = (watched := self._run(run_id)).snapshot()
        return snapshot, watched.labels.table(snapshot.run)

    def runs(self, query: Filters) -> list[shapes.Run]:
        """As `otel-rollout runs --json` gives them."""
        return cast(list[shapes.Run], self._descriptions())

    def home(self, query: Filters) -> shapes.Home:
        return {"directory": str(self._directory)}

    def run(self, query: Filters, run: str) -> shapes.RunNow:
        watched = self._run(run)
        return cast(shapes.RunNow, watched.description() | watched.activity())

    def status(self, query: Filters, run: str) -> shapes.Status:
        return overview.short_status((watched := self._run(run)).run_dir, watched.status(), _MOST_TRACES_LISTED)

    def overview(self, query: Filters, run: str) -> shapes.Overview:
        snapshot = self._run(run).snapshot()
        return snapshot.kept("overview", lambda opened: overview.overview(opened, lambda: _findings(snapshot)))

    def curves(self, query: Filters, run: str) -> dict[str, list[shapes.Curve]]:
        snapshot = self._run(run).snapshot()
        return snapshot.kept("curves", lambda opened: findings.curves(opened, _findings(snapshot)))

    def choices(self, query: Filters, run: str) -> shapes.Choices:
        snapshot, labels = self._with_labels(run)
        return snapshot.kept("choices", choices.choices) | {"labels": choices.label_choices(snapshot.run, labels)}

    def config(self, query: Filters, run: str) -> shapes.Config:
        return {"settings": self._run(run).snapshot().kept("config", latest_config)}

    def questions(self, query: Filters, run: str) -> list[QuestionSummary]:
        return self._run(run).snapshot().kept("questions", list_questions)

    def question(self, query: Filters, run: str, name: str) -> shapes.QuestionPage:
        snapshot, labels = self._with_labels(run)
        return question_page(snapshot.run, name, labels)

    def draw_review(self, query: Filters, run: str, name: str, body: Any) -> ReviewState:
        snapshot, count = self._run(run).snapshot(), _whole_number(one(query, "count"), "The count")
        return draw_for_review(snapshot.run, question_named(snapshot.run.run_dir, name), max(count, 1))

    def split(self, query: Filters, run: str) -> shapes.Split:
        snapshot, field = self._run(run).snapshot(), one(query, "by")
        return snapshot.kept(("split", field), lambda opened: overview.split_steps(opened, field))

    def metric(self, query: Filters, run: str) -> list[shapes.Metric]:
        snapshot = self._run(run).snapshot()
        return overview.metric(snapshot.run, one(query, "name"))

    def step(self, query: Filters, run: str, step: str) -> shapes.Timeline:
        snapshot = (watched := self._run(run)).snapshot()
        series = one(query, "series") if "series" in query else next(iter(choices.all_series(snapshot.run)), "")
        found = related.step_timeline(snapshot.run, series, None if step == "none" else _whole_number(step, "A step"))
        # A run that hangs writes nothing, so what was open then is open still.
        return found | {"as_of_s": time.time()} if watched.is_current(snapshot) else found

    def _by_sql(self, watched: WatchedRun, snapshot: Snapshot, query: Filters) -> list[Path] | None:
        if not (condition := one(query, "where").strip()):
            return None
        arguments = (snapshot.run.run_dir.path, condition, SQL_LIMITS)
        # Labels are all that changes while a list holds still.
        key = (condition, watched.labels.changes if "labels" in condition.lower() else None)
        job = snapshot.jobs.get(key, lambda: Job(self._scratch, filter_by_sql, *arguments))
        result_of(job, "Running the query")
        return job.files

    def _search(self, snapshot: Snapshot, query: Filters) -> Job | None:
        if not one(query, "text"):
            return None
        wanted = {name: one(query, name) for name in ("text", "regex", "role")}
        arguments = (snapshot.run.run_dir.path, wanted)
        job = snapshot.jobs.get(tuple(wanted.values()), lambda: Job(self._scratch, search_text, *arguments))
        deadline = time.monotonic() + PATIENCE_S
        while not (job.files or job.done.wait(0.02)) and time.monotonic() < deadline:
            pass
        if job.error:
            raise RunError(job.error)
        return job

    def rollouts(self, query: Filters, run: str) -> shapes.ListPage:
        snapshot = (watched := self._run(run)).snapshot(one(query, "version"))
        watched.pin(snapshot)
        try:
            by_sql = self._by_sql(watched, snapshot, query)
        except Pending as pending:
            pending.version = snapshot.version
            raise
        search = self._search(snapshot, query)
        is_whole = search is None or search.done.is_set()
        searching = None if search is None or is_whole else search.progress or (0, snapshot.rollouts)
        by_text = list(search.files) if search else None
        found = listing.page(snapshot.run, query, watched.labels.table(snapshot.run), by_sql, by_text, is_whole)
        return {**found, "version": snapshot.version, "rollouts": snapshot.rollouts, "searching": searching}

    def rollout(self, query: Filters, run: str, trace: str) -> shapes.Rollout:
        as_of_s, (snapshot, labels) = time.time(), self._with_labels(run)
        found = snapshot.run.trace(_trace_id(trace))
        row = next(iter(rows_of_traces(snapshot.run, [trace], labels)), None)
        page = rollout_page(found, row, backend_links(snapshot.run.run_dir, found))
        # One that is newer than the index has no row, and may have labels all the same.
        given = snapshot.run.tuples(f"SELECT name, value FROM {labels} WHERE trace_id = {literal(trace)} ORDER BY name")
        return page | {"labels": dict(given), "as_of_s": as_of_s}

    def tokens(self, query: Filters, run: str, trace: str) -> shapes.Tokens:
        snapshot = self._run(run).snapshot()
        found = snapshot.run.as_trace(spans := snapshot.run.spans_of_trace(_trace_id(trace)), images=False)
        spelling = stored_spelling(snapshot.run.run_dir, found) or self._spelling
        return token_view(found, spelling, token_values_in(spans))

    def span(self, query: Filters, run: str, trace: str, span: str) -> shapes.SpanDetails:
        snapshot = self._run(run).snapshot()
        return span_details(snapshot.run.trace(_trace_id(trace)), span)

    def group(self, query: Filters, run: str, trace: str) -> shapes.Related:
        snapshot, labels = self._with_labels(run)
        return related.group_of(snapshot.run, trace, labels)

    def prompt(self, query: Filters, run: str, trace: str) -> shapes.Related:
        snapshot, labels = self._with_labels(run)
        return related.prompt_of(snapshot.run, trace, labels)

    def set_labels(self, query: Filters, run: str, trace: str, body: Any) -> shapes.StoredLabels:
        if not (isinstance(body, dict) and body and all(isinstance(value, str) for value in body.values())):
            raise RunError('Send the labels as an object of texts, such as {"verdict": "good"}. "" takes one away.')
        if not os.access((watched := self._run(run)).run_dir.path, os.W_OK):
            raise RunError(f"Labels are stored in the run, and you may not write to {watched.run_dir.path}.")
        snapshot = watched.snapshot()
        watched.labels.store(snapshot.run, _trace_id(trace), body)
        return {"stored_s": time.time()}

    def dataset(self, query: Filters, run: str, body: Any) -> shapes.SavedDataset:
        """Of the rollouts that the list shows for the same query."""
        if (form := one(query, "format")) not in FORMATS:
            raise RunError(f"A data set's format is {' or '.join(FORMATS)}.")
        snapshot = (watched := self._run(run)).snapshot(one(query, "version"))
        selections = [files] if (files := self._by_sql(watched, snapshot, query)) is not None else []
        if search := self._search(snapshot, query):
            result_of(search, "Searching")
            selections.append(search.files)
        condition = listing.matching(query, selections, watched.labels.table(snapshot.run))
        has_validation = one(query, "set") == "validation" or bool(one(query, "with_validation"))
        options = (form, has_validation, bool(one(query, "with_suspect")))

        def start() -> Job:
            chosen = self._scratch / f"{secrets.token_hex(8)}.parquet"
            snapshot.run.query(f"COPY (SELECT trace_id, validate FROM listed WHERE {condition}) TO {literal(chosen)}")
            return Job(self._scratch, reading.write_dataset, watched.run_dir.path, chosen, *options)

        job = self._datasets.get((run, snapshot.version, condition, *options), start)
        found: shapes.WrittenDataset = result_of(job, "Writing the data set")
        self._downloads[job.folder.name] = job.folder / reading.DATASET_FILE
        return {**found, "url": f"api/datasets/{job.folder.name}"}

    def download(self, query: Filters, name: str) -> Path:
        if name not in self._downloads or not self._downloads[name].exists():
            raise NotFound("This data set is no longer kept. Save it again.")
        return self._downloads[name]

    def compare(self, query: Filters) -> shapes.Comparison:
        """Worked out again only for a new `at`, which a page changes when the user asks for that."""
        paths = [self._run(one(query, name)).run_dir.path for name in ("a", "b")]
        options = {
            "by": one(query, "by") or None,
            "validation": one(query, "set") == "validation",
            "from_step": _whole_number(step, "The first step") if (step := one(query, "from_step").strip()) else None,
            "to_step": _whole_number(step, "The last step") if (step := one(query, "to_step").strip()) else None,
        }
        key = (*paths, *options.values(), one(query, "at"))
        job = self._comparisons.get(key, lambda: Job(self._scratch, reading.compare, *paths, options))
        return cast(shapes.Comparison, result_of(job, "Pairing the runs' prompts"))
