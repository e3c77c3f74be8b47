"""Chooses what goes into a report, so that it stays under 20 MB on any run, and notes what is left out."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

from otel_rollout._journal.layout import RunError
from otel_rollout._journal.sql import literal
from otel_rollout._viewer import shapes
from otel_rollout._viewer.json_text import to_json
from otel_rollout._viewer.open_run import with_page_views
from otel_rollout._viewer.queries import choices, findings, overview, related
from otel_rollout._viewer.queries.questions import question_page
from otel_rollout._viewer.queries.rollout import rollout_page
from otel_rollout._viewer.queries.rows import rows_of, rows_of_traces
from otel_rollout._viewer.queries.tokens import token_view
from otel_rollout._viewer.shortening import within
from otel_rollout._viewer.spelling import stored_spelling
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._findings.collect import find
from otel_rollout.analysis._queries.config import latest_config
from otel_rollout.analysis._queries.rollouts import backend_links
from otel_rollout.analysis._queries.runs import describe_run
from otel_rollout.analysis._queries.status import run_status
from otel_rollout.analysis._queries.summary import evenly
from otel_rollout.analysis._question_files import stored_questions
from otel_rollout.analysis._token_values import token_values

OfStep = TypeVar("OfStep", bound=shapes.StepRewards | shapes.StepTime)

# The app takes about 1 MB.
MAX_DATA_BYTES = 18_000_000
_MAX_STEPS, _MAX_DETAILED_STEPS = 2000, 40
_MAX_FIELDS, _MAX_TRACES_LISTED = 12, 200
# No step takes more than a quarter of the room, unless it was asked for, and no rollout more than an eighth.
_STEP_SHARE, _ROLLOUT_SHARE = 4, 8
_ROLLOUTS_PER_READ = 256


def _size(value: Any) -> int:
    """With room for its key."""
    return len(to_json(value)) + 50


def _step_of(row: shapes.StepRewards | shapes.StepTime) -> shapes.StepKey:
    return row["series"], row["step"]


def _steps_by_interest(whole: shapes.Overview) -> Iterator[shapes.StepKey]:
    training, validation = ([row for row in whole["steps"] if row["validate"] == each] for each in (False, True))
    yield from map(_step_of, training[-1:] + validation[-1:])
    if training:
        trained = set(map(_step_of, training))
        yield _step_of(max(whole["times"], key=lambda row: (_step_of(row) in trained, row["tail_s"] or 0)))
        yield _step_of(min(training, key=lambda row: (row["reward_min"] is None, row["reward_min"])))
    for count in (2, 5, 9, 17, _MAX_DETAILED_STEPS):
        yield from map(_step_of, evenly(training or validation, count))


def _rows_by_interest(run: Database, step: shapes.StepKey) -> list[tuple[str, int | None]]:
    """Group by group, in case not all fit. The slowest and the worst take turns, as do training and validation."""
    return run.tuples(f"""
        WITH own AS (
            SELECT trace_id, step, place, grp, validate, end_ns, reward FROM listed
            WHERE series = {literal(step[0])} AND {related.in_step(step[1])} AND NOT superseded),
        ranked AS (
            SELECT grp, least(row_number() OVER (PARTITION BY validate ORDER BY max(coalesce(end_ns, 9e18)) DESC, grp),
                              row_number() OVER (PARTITION BY validate ORDER BY min(reward) NULLS FIRST, grp)) AS turn
            FROM own GROUP BY grp, validate)
        SELECT trace_id, step FROM own JOIN ranked USING (grp) ORDER BY turn, grp, place""")


class _Report:
    def __init__(self, run: Database, wanted: Sequence[int]) -> None:
        self._run, run_dir = run, run.run_dir
        found = find(run)
        whole = overview.overview(run, lambda: found)
        if not whole["steps"]:
            raise RunError(f"run {run_dir.run_id} has no rollouts to report; `otel-rollout status` shows what it has")
        every = list(dict.fromkeys(map(_step_of, whole["steps"])))
        if missing := set(wanted) - {step for _, step in every}:
            raise RunError(f"run {run_dir.run_id} has no training rollouts in step {min(missing)}, nor validation ones")
        self._is_asked = bool(wanted)
        asked = [step for step in every if step[1] in wanted]
        self._detailed = asked or list(dict.fromkeys(_steps_by_interest(whole)))[:_MAX_DETAILED_STEPS]
        validated = list(dict.fromkeys(_step_of(row) for row in whole["steps"] if row["validate"]))
        most = _MAX_STEPS
        while True:
            self._left_out = {*every} - {*evenly(every, most), *evenly(validated, most // 4 + 2), *self._detailed}
            shown = whole | {"steps": self._thinned(whole["steps"]), "times": self._thinned(whole["times"])}
            if _size(shown) < MAX_DATA_BYTES // 4 or (most := most // 2) < 2:
                break
        status = run_status(run_dir)
        self._steps = list(map(_step_of, whole["times"]))
        self._tokens: dict[str, shapes.Tokens] = {}
        self._tokens_size = 0
        activity: shapes.Activity = {
            "version": whole["version"],
            "is_current": True,
            "now_s": whole["as_of_s"],
            "rollouts": whole["rollouts"],
            "error": None,
            "unsent_labels": {},
        }
        self.data: shapes.Report = {
            "run": cast(shapes.RunNow, describe_run(run_dir) | activity),
            "status": overview.short_status(run_dir, status, _MAX_TRACES_LISTED),
            "overview": shown,
            "curves": findings.curves(run, found),
            "choices": choices.choices(run),
            "config": {"settings": latest_config(run)},
            "questions": {each.name: question_page(run, each.name) for each in stored_questions(run_dir)},
            "splits": {},
            "metrics": {},
            "rollouts": {},
            "tokens": {},
            "group_sizes": {},
            "prompt_sizes": {},
            "timelines": [],
            "whole_steps": [],
            "detailed_steps": [],
            "left_out": {"steps": len(self._left_out), "shortened": 0, "named": 0},
        }
        self._left = MAX_DATA_BYTES - _size(self.data)

    def _thinned(self, rows: list[OfStep]) -> list[OfStep]:
        return [row for row in rows if _step_of(row) not in self._left_out]

    def _takes(self, value: Any, floor: int = 0) -> bool:
        """Whether it fits with `floor` bytes to spare. If so, its room is taken."""
        if fits := (size := _size(value)) <= self._left - floor:
            self._left -= size
        return fits

    def add_figures(self) -> None:
        floor, offered = self._left - self._left // 4, self.data["choices"]
        for name in offered["metrics"]:
            found = [
                each | {"steps": evenly(each["steps"], _MAX_STEPS), "values": evenly(each["values"], _MAX_STEPS)}
                for each in overview.metric(self._run, name)
            ]
            if self._takes([name, found], floor + (self._left - floor) // 3):
                self.data["metrics"][name] = found
        for field in sorted(offered["fields"], key=lambda field: field["distinct_values"])[:_MAX_FIELDS]:
            split = overview.split_steps(self._run, field["name"])
            if self._takes([field["name"], split := split | {"steps": self._thinned(split["steps"])}], floor):
                self.data["splits"][field["name"]] = split

    def _add_rollouts(
        self, rows: dict[str, shapes.Row | None], most_each: int, floor: int, shortens: bool = True
    ) -> bool:
        """Whether all of them fitted. Unless it `shortens`, those over `most_each` bytes are passed over."""
        wanted = {trace_id for trace_id in rows if trace_id not in self.data["rollouts"]}
        traces = self._run.traces(wanted, images=True) if wanted else {}
        for trace in (traces[trace_id] for trace_id in rows if trace_id in traces):
            row = rows[trace.trace_id]
            page = rollout_page(trace, row, backend_links(self._run.run_dir, trace))
            if not shortens and _size(page) > most_each:
                continue
            page = within(page, most_each)
            # The list takes its rows from these pages, and two counts go with each.
            if not self._takes([page, " " * 50], floor):
                return False
            self.data["rollouts"][trace.trace_id] = page
            self.data["left_out"]["shortened"] += bool(page["shortened"])
            if page["has_tokens"] and self._tokens_size < self._left:
                values = token_values(self._run, trace.trace_id) if row and row["has_token_values"] else None
                self._tokens[trace.trace_id] = token_view(trace, stored_spelling(self._run.run_dir, trace), values)
                self._tokens_size += _size(self._tokens[trace.trace_id])
        return len(traces) == len(wanted)  # the others are in a damaged file

    def add_named(self) -> None:
        found = self.data["overview"]["findings"]
        named = list(dict.fromkeys(each for finding in found for each in (*finding["trace_ids"], *finding["pair"])))
        status = self.data["status"]
        stuck = [row["trace_id"] for row in (*status["open"][:10], *status["interrupted"][:10])]
        quoted = [each["row"]["trace_id"] for page in self.data["questions"].values() for each in page["quotes"]]
        # The large ones come last, so that they get the room that the others left.
        for shortens in (False, True):
            wanted = [each for each in dict.fromkeys(named + stuck + quoted) if each not in self.data["rollouts"]]
            for begin in range(0, len(wanted), _ROLLOUTS_PER_READ):
                some = wanted[begin : begin + _ROLLOUTS_PER_READ]
                rows = {row["trace_id"]: row for row in rows_of_traces(self._run, some)}
                most = min(self._left * 2 // 3 // (len(wanted) - begin), MAX_DATA_BYTES // _ROLLOUT_SHARE)
                self._add_rollouts({trace_id: rows.get(trace_id) for trace_id in some}, most, 0, shortens)
        self.data["left_out"]["named"] = sum(trace_id not in self.data["rollouts"] for trace_id in named)
        self._add_tokens(self._left - self._left // 10)

    def _add_timeline(self, step: shapes.StepKey, room: int) -> None:
        if any((each["series"], each["step"]) == step for each in self.data["timelines"]):
            return
        timeline = related.step_timeline(self._run, *step)
        if _size(timeline) > room // 3:
            timeline["rollouts"] = [row | {"calls": []} for row in timeline["rollouts"]]
        if self._takes(timeline, self._left - room):
            self.data["timelines"].append(timeline)

    def add_linked_timelines(self) -> None:
        """Those of the steps that findings lead to."""
        for finding in self.data["overview"]["findings"]:
            for series, step in self._steps if finding["has_timeline"] else ():
                if step == finding["step"] and finding["series"] in (None, series):
                    self._add_timeline((series, step), self._left // _STEP_SHARE)

    def _add_step(self, step: shapes.StepKey, room: int) -> None:
        floor, chosen = self._left - room, _rows_by_interest(self._run, step)
        self._add_timeline(step, room)
        had = len(self.data["rollouts"])
        for begin in range(0, len(chosen), _ROLLOUTS_PER_READ):
            rows = rows_of(self._run, chosen[begin : begin + _ROLLOUTS_PER_READ])
            most = min(room // 2, MAX_DATA_BYTES // _ROLLOUT_SHARE)
            if not (is_whole := self._add_rollouts({row["trace_id"]: row for row in rows}, most, floor)):
                break
        if is_whole and self._takes(step):
            self.data["whole_steps"].append(step)
        if (is_whole or len(self.data["rollouts"]) > had) and self._takes(step):
            self.data["detailed_steps"].append(step)

    def add_steps(self) -> None:
        shares = len(self._detailed) if self._is_asked else min(len(self._detailed), _STEP_SHARE)
        room = self._left // shares
        for step in self._detailed:
            if self._is_asked or self._left > room // 4:
                self._add_step(step, min(room, self._left) - 200)
        self._add_tokens(0)

    def _add_tokens(self, floor: int) -> None:
        for trace_id, tokens in self._tokens.items():
            if trace_id not in self.data["tokens"] and self._takes(tokens, floor):
                self.data["tokens"][trace_id] = tokens

    def add_sizes(self) -> None:
        """So that a group's or a prompt's page can say how many of its rollouts the report lacks."""
        rows = [page["row"] for page in self.data["rollouts"].values() if page["row"]]
        self.data["group_sizes"] = self._sizes("grp", {row["group"] for row in rows}, "true")
        self.data["prompt_sizes"] = self._sizes("prompt_id", {row["prompt_key"] for row in rows}, "NOT superseded")

    def _sizes(self, column: str, keys: set[str], chosen: str) -> dict[str, int]:
        sizes = self._run.tuples(f"""
            SELECT {column}::VARCHAR, count(*) FROM listed
            WHERE {chosen} AND {column} IN (SELECT unnest([{", ".join(keys)}]::UBIGINT[])) GROUP BY {column}""")
        return dict(sizes)


def report_data(run: Database, wanted_steps: Sequence[int] = ()) -> shapes.Report:
    report = _Report(with_page_views(run), wanted_steps)
    report.add_figures()
    report.add_named()
    report.add_linked_timelines()
    report.add_steps()
    report.add_sizes()
    return report.data
