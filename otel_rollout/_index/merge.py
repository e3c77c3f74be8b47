"""Merges parts into a run's index: notes are laid over their rollouts, and only changed steps are written again."""

import bisect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from otel_rollout._index.manifest import NO_STEP, File, Manifest, SegmentFacts
from otel_rollout._index.parts import OnProgress, write_part
from otel_rollout._index.rows import FAILED, SET_NAME, TRAINING_COLUMNS, columns_of
from otel_rollout._journal import sql

# Folds whole traces again. It is given the segments that hold each, and gives their rollouts' rows as JSON.
Refold = Callable[[dict[str, list[str]]], Iterable[bytes]]

PROMPT_CHARACTERS = 200
# A file of rollouts is closed at the first end of a step past this.
ROLLOUTS_PER_FILE = 20_000
_ROLLOUTS_PER_BATCH, _ROWS_PER_LOG_FILE = 50_000, 100_000
_SHARED_OPENING = 100
_STEP = "experiment_name, trial, step"
_STEP_KEY = f"coalesce(step, {NO_STEP + 1} - 1)"
_LOGS = {"notes": "note", "labels": "label", "events": "event"}

# What the merge adds to a rollout's row. `part` names the part that has its messages.
_KEPT = {"part": "VARCHAR", "own_reward_s": "DOUBLE"}
_FROM_NOTES = {name: columns_of("note")[name] for name in (*TRAINING_COLUMNS, "has_token_values")}
_DERIVED = {
    "attempt": "BIGINT",
    "redone": "BOOLEAN",
    "retried": "BOOLEAN",
    "superseded": "BOOLEAN",
    "staleness": "BIGINT",
    "prompt": "VARCHAR",
    "prompt_key": "VARCHAR",
    "place": "BIGINT",
}


def columns_in(table: str) -> dict[str, str]:
    folded = {name: kind for name, kind in columns_of(_LOGS.get(table, "rollout")).items() if name != "row_type"}
    if table != "rollouts":
        return folded
    return {name: kind for name, kind in folded.items() if name != "messages"} | _KEPT | _FROM_NOTES | _DERIVED


def table_in(manifest: Manifest, table: str) -> str:
    """SQL for all its rows."""
    return rows_in(manifest.paths(table), table)


def rows_in(paths: Sequence[Path], table: str) -> str:
    if paths:
        return f"read_parquet({sql.file_list(paths)})"
    nulls = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in columns_in(table).items())
    return f"(SELECT {nulls} LIMIT 0)"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def same(columns: str, one: str, other: str) -> str:
    return " AND ".join(f"{one}.{name} IS NOT DISTINCT FROM {other}.{name}" for name in columns.split(", "))


def attempts_table(attempts: Mapping[str, int]) -> str:
    values = "".join(f", ({sql.literal(name)}, {number:d})" for name, number in attempts.items())
    return f"(FROM (VALUES ('', 1){values}) AS given(segment, later_attempt))"


def facts_of(connection: Any, parts: Collection[Path]) -> dict[str, SegmentFacts]:
    if not parts:
        return {}
    rows = connection.execute(f"""
        SELECT segment, coalesce(max(coalesce(end_ns, start_ns)), 0),
               coalesce(bool_or(row_type = 'rollout' OR kind IN ('step', 'metrics')), false)
        FROM read_parquet({sql.file_list(parts)}) GROUP BY segment""").fetchall()
    return {segment: SegmentFacts(last_ns, has_work) for segment, last_ns, has_work in rows}


def _with_notes(rows: str, notes: str) -> str:
    """Applying a note twice changes nothing, so `rows` may have been merged before."""
    moved = ("reward", "advantage", "step", "validate", "group_id", "rollout_n", "policy_version")
    latest = ", ".join(f"arg_max({name}, time_ns) AS late_{name}" for name in (*moved, *_FROM_NOTES))
    # A rollout's last fate decides which of the earlier values still hold.
    figures = ", ".join(
        f"if(late_fate <> 'trained', NULL, late_{name}) AS {name}" for name in ("mismatch", "mismatch_max", "entropy")
    )
    return f"""
        WITH own AS MATERIALIZED (FROM {notes} SEMI JOIN {rows} USING (trace_id)),
        late AS (
            SELECT trace_id, {latest}, list(DISTINCT segment) AS late_segments,
                   arg_max(coalesce(fate, ''), time_ns) FILTER (fate_reason IS NOT NULL) AS explained_fate,
                   if(bool_or(needs_refold), 0, sum(reward_s)) AS late_reward_s
            FROM own GROUP BY trace_id),
        named AS (
            SELECT trace_id, map(list(key ORDER BY key), list(value ORDER BY key)) AS late_parts FROM (
                SELECT trace_id, entry.key AS key, arg_max(entry.value, time_ns) AS value
                FROM (SELECT trace_id, time_ns, unnest(map_entries(parts)) AS entry FROM own) GROUP BY ALL)
            GROUP BY trace_id)
        SELECT given.* REPLACE (
            {", ".join(f"coalesce(late_{name}, {name}) AS {name}" for name in moved)},
            late_fate AS fate, if(explained_fate IN ('', late_fate), late_fate_reason, NULL) AS fate_reason,
            if(late_fate <> 'trained', 0, nullif(late_trained_tokens, 0)) AS trained_tokens, {figures},
            coalesce(late_has_token_values, false) AS has_token_values,
            own_reward_s + coalesce(late_reward_s, 0) AS reward_s,
            list_sort(list_distinct(list_concat(segments, coalesce(late_segments, [])))) AS segments,
            CASE WHEN late_parts IS NULL THEN parts ELSE map_concat(parts, late_parts) END AS parts)
        FROM {rows} given LEFT JOIN late USING (trace_id) LEFT JOIN named USING (trace_id)"""


def _with_groups_apart(rows: str, attempts: str) -> str:
    """Two data sets may use the same indices, which gives their rollouts the same default group.

    It shows when one rollout_n was used for two prompts. Each prompt's id then gets an ending of its own.
    """
    group = f"{_STEP}, validate, {SET_NAME}, recorded, later_attempt"
    return f"""
        WITH known AS (
            SELECT trace_id, {_STEP}, validate, name, rollout_n, outcome, later_attempt,
                   regexp_replace(group_id, '#[0-9a-f]{{6}}$', '') AS recorded,
                   md5(concat(asked_key, ' ', fields ->> 'data_source', if(validate, '', name)))[:6] AS prompt
            FROM {rows} LEFT JOIN {attempts} USING (segment)
            WHERE recorded = concat(coalesce(step::VARCHAR, 'None'), if(validate, '/val/', '/train/'), sample_key)),
        numbered AS (
            SELECT *, rollout_n IS NOT NULL AND min(if({FAILED}, NULL, prompt)) OVER same_number
                                             <> max(if({FAILED}, NULL, prompt)) OVER same_number AS is_shared
            FROM known WINDOW same_number AS (PARTITION BY {group}, rollout_n)),
        apart AS (
            SELECT trace_id, recorded || if(bool_or(is_shared) OVER (PARTITION BY {group}), '#' || prompt, '') AS own_id
            FROM numbered)
        SELECT given.* REPLACE (coalesce(own_id, group_id) AS group_id)
        FROM {rows} given LEFT JOIN apart USING (trace_id)"""


def _with_derived(rows: str, events: str, attempts: str) -> str:
    """`rows` are whole steps. `_openings` says how much of each long question all those like it share."""
    order = f"""experiment_name, trial, validate, {SET_NAME}, attempt, TRY_CAST(sample_key AS BIGINT), sample_key,
                group_id, rollout_n, start_ns, trace_id"""
    differing = f"""if(shared IS NULL, question[:{PROMPT_CHARACTERS + 1}],
                       '…' || substr(question, shared + 1, {PROMPT_CHARACTERS}))"""
    return f"""
        WITH narrow AS MATERIALIZED (
            SELECT trace_id, {_STEP}, validate, name, group_id, rollout_n, sample_key, asked_key, outcome, start_ns,
                   end_ns, coalesce(later_attempt, 1) AS attempt
            FROM {rows} LEFT JOIN {attempts} USING (segment)),
        timed AS (
            SELECT {_STEP}, max(later_attempt) AS timed_attempt FROM {events} JOIN {attempts} USING (segment)
            WHERE kind = 'step' GROUP BY ALL),
        retried AS (  -- It failed, and was then begun again under the same number.
            SELECT DISTINCT failed.trace_id FROM (FROM narrow WHERE {FAILED}) failed JOIN narrow again
                ON failed.group_id = again.group_id AND failed.rollout_n = again.rollout_n
                AND {same(f"{_STEP}, validate, name, attempt", "failed", "again")}
            WHERE again.start_ns >= failed.end_ns AND again.trace_id <> failed.trace_id),
        placed AS (
            SELECT narrow.*, if(NOT validate, timed_attempt, NULL) AS timed_attempt
            FROM narrow LEFT JOIN timed ON {same(_STEP, "narrow", "timed")}),
        derived AS (
            SELECT trace_id, attempt, trace_id IN (FROM retried) AS retried,
                   step IS NOT NULL AND attempt < greatest(
                       timed_attempt, max(attempt) OVER (PARTITION BY {_STEP}, validate, {SET_NAME})) AS redone,
                   -- A sample_index may be only a place in the batch, so a prompt is known by its text. Where many
                   -- samples share a text, such as "Solve the puzzle in the picture", the index is needed too.
                   CASE WHEN asked_key IS NULL THEN 'sample ' || sample_key
                        WHEN count(DISTINCT sample_key) OVER (PARTITION BY {_STEP}, validate, asked_key) > 2
                        THEN concat(asked_key, ' ', sample_key) ELSE asked_key END AS prompt_key,
                   row_number() OVER (PARTITION BY step ORDER BY {order}) AS place
            FROM placed)
        SELECT given.* REPLACE (list_sort(list_concat(
                   [flag FOR flag IN flags IF flag <> 'reward_error'],
                   if(reward_failed AND isfinite(reward), ['reward_error'], []))) AS flags),
               attempt::BIGINT AS attempt, redone, retried, redone OR retried AS superseded,
               if(validate, NULL, TRY_CAST(step::HUGEINT - first_step - policy_version AS BIGINT)) AS staleness,
               {sql.shortened(differing, PROMPT_CHARACTERS)} AS prompt,
               prompt_key, place
        FROM {rows} given JOIN derived USING (trace_id)
        LEFT JOIN _openings ON opening = {_OPENING}"""


_OPENING = f"if(length(question) > {PROMPT_CHARACTERS}, left(question, {_SHARED_OPENING}), NULL)"


def _shared_length(one: str, other: str) -> int:
    """Of their common beginning, up to the start of the line, sentence or word in which they part."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071  (these are no paths)
    ends = [found.end() for found in re.finditer(r"\n|[.?!\u3002] ", shared) if len(shared) - found.end() < 100]
    last_space = shared.rfind(" ", -40) + 1
    return ends[-1] if ends else last_space or len(shared)


class Merge:
    """Writes its new files into `folder`, and leaves those of `manifest` as they are."""

    def __init__(self, connection: Any, manifest: Manifest, folder: Path, refold: Refold) -> None:
        self.manifest = manifest
        self._db, self._folder, self._refold = connection, folder, refold
        self._kept = _listed(name for name in columns_in("rollouts") if name not in _DERIVED)
        self._written: set[Path] = set()

    def add(self, parts: Mapping[str, Path], attempts: dict[str, int], on_progress: OnProgress) -> None:
        """`parts` are in the order of time. `attempts` covers all the run's segments."""
        known = self.manifest.segments.keys()
        has_new_order = any(self.manifest.attempts.get(name) != attempts.get(name) for name in known)
        self.manifest = replace(self.manifest, attempts=attempts)
        batches = list(self._batches(parts)) or [{}]
        for number, batch in enumerate(batches):
            self._add_batch(batch, rewrites_all=has_new_order and not number)
            if batches[1:]:
                on_progress(number + 1, len(batches))
        for path in self._written - {file.path for files in self.manifest.files.values() for file in files}:
            path.unlink()

    def _batches(self, parts: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
        batch, rows = {}, 0
        for name, path in parts.items():
            batch[name] = path
            if len(parts) > 1:
                rows += self._db.execute(f"SELECT count(*) FROM read_parquet({sql.file_list([path])})").fetchone()[0]
            if rows >= _ROLLOUTS_PER_BATCH:
                yield batch
                batch, rows = {}, 0
        if batch:
            yield batch

    def _make(self, **tables: str) -> None:
        for name, query in tables.items():
            self._db.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {query}")

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])

    def _new_path(self, table: str) -> Path:
        self._written.add(path := self._folder / f"{table}-{os.urandom(8).hex()}.parquet")
        return path

    def _new_rollouts(self, rows: str) -> str:
        # Of a root that was imported twice, one is taken.
        return f"""
            SELECT {self._kept} FROM (SELECT *, reward_s AS own_reward_s FROM {rows} WHERE row_type = 'rollout')
            QUALIFY row_number() OVER (PARTITION BY trace_id ORDER BY segment) = 1"""

    def _add_batch(self, parts: Mapping[str, Path], rewrites_all: bool) -> None:
        if parts:
            is_one = len(parts) == 1
            part = sql.literal(next(iter(parts))) if is_one else "segment"
            given = sql.file_list(parts.values())
            self._make(_new=f"SELECT * EXCLUDE (messages), {part} AS part FROM read_parquet({given})")
        else:
            columns = columns_of("rollout", *_LOGS.values()) | {"part": "VARCHAR"}
            self._make(
                _new=f"""SELECT {", ".join(f'NULL::{kind} AS "{name}"' for name, kind in columns.items())} LIMIT 0"""
            )
        for table, row_type in _LOGS.items():
            self._append(table, f"SELECT {_listed(columns_in(table))} FROM _new WHERE row_type = '{row_type}'")
        self._make(_touched="SELECT DISTINCT trace_id FROM _new WHERE row_type IN ('rollout', 'note')")
        # In two passes, since only the few files that hold such a rollout need be read whole.
        before = self._db.execute(f"""
            SELECT DISTINCT {_STEP_KEY} FROM {table_in(self.manifest, "rollouts")}
            SEMI JOIN _touched USING (trace_id)""").fetchall()
        changed = self._files_of(step for (step,) in before)
        files = self.manifest.files["rollouts"]
        self._make(_rows=self._new_rollouts("_new"))
        self._db.execute(f"""
            INSERT INTO _rows SELECT {self._kept} FROM {rows_in([files[at].path for at in changed], "rollouts")}
            SEMI JOIN _touched USING (trace_id) ANTI JOIN _rows USING (trace_id)""")
        self._fold_again()
        self._make(_rows=_with_notes("_rows", table_in(self.manifest, "notes")))
        restarted = "AND false" if not self.manifest.attempts else "AND step IS NOT NULL"
        after = self._db.execute(f"""
            SELECT {_STEP_KEY} FROM _rows UNION SELECT step FROM _new WHERE kind = 'step' {restarted}""").fetchall()
        self._rewrite(
            range(len(files) or 1) if rewrites_all else {*changed, *self._files_of(step for (step,) in after)}
        )

    def _append(self, table: str, query: str) -> None:
        if not (count := self._count(f"({query})")):
            return
        files = list(self.manifest.files[table])
        # Small files are joined when they are of like size, so that no row is written more than a few times.
        while files and files[-1].rows < min(4 * count, _ROWS_PER_LOG_FILE):
            last = files.pop()
            query, count = f"FROM {rows_in([last.path], table)} UNION ALL {query}", count + last.rows
        sql.write_parquet(self._db, query, path := self._new_path(table))
        self.manifest = self.manifest.with_files(table, [*files, File(path, count)])

    def _fold_again(self) -> None:
        """Rollouts with calls or failures that were recorded apart from their root, such as in another process."""
        segments_of = self._db.execute(f"""
            WITH stray AS (
                SELECT trace_id, list(DISTINCT segment) AS others FROM {table_in(self.manifest, "notes")}
                WHERE needs_refold IS NOT NULL AND trace_id IN (
                    SELECT trace_id FROM _new WHERE row_type = 'rollout' OR needs_refold IS NOT NULL)
                GROUP BY trace_id HAVING bool_or(needs_refold))
            SELECT trace_id, list_distinct(list_append(others, segment)) FROM _rows JOIN stray USING (trace_id)
            ORDER BY segment""").fetchall()
        if segments_of:
            write_part(self._db, self._refold(dict(segments_of)), path := self._new_path("refolded"))
            files = [*self.manifest.files["refolded"], File(path, len(segments_of))]
            self.manifest = self.manifest.with_files("refolded", files)
            whole = f"(SELECT *, {sql.literal(path.name)} AS part FROM read_parquet({sql.file_list([path])}))"
            self._make(_whole=self._new_rollouts(whole))
            self._make(_rows="FROM _rows ANTI JOIN _whole USING (trace_id) UNION ALL FROM _whole")

    def _files_of(self, steps: Iterable[int]) -> list[int]:
        """The places of the files that these steps belong in."""
        starts = [file.first_step for file in self.manifest.files["rollouts"]]
        return sorted({max(bisect.bisect_right(starts, step) - 1, 0) for step in steps})

    def _rewrite(self, places: Collection[int]) -> None:
        old = self.manifest.files["rollouts"]
        new: dict[int, list[File]] = defaultdict(list, {at: [file] for at, file in enumerate(old)})
        for at in places:
            limits = [f"{_STEP_KEY} >= {old[at].first_step}"] if at else []
            limits += [f"{_STEP_KEY} < {old[at + 1].first_step}"] if at + 1 < len(old) else []
            self._make(
                _steps=f"""
                SELECT {self._kept} FROM {rows_in([file.path for file in old[at : at + 1]], "rollouts")}
                ANTI JOIN _rows USING (trace_id) UNION ALL FROM _rows WHERE {" AND ".join(limits) or "true"}"""
            )
            new[at] = list(self._write_steps())
        self.manifest = self.manifest.with_files("rollouts", list(itertools.chain(*map(new.__getitem__, sorted(new)))))

    def _write_steps(self) -> Iterator[File]:
        self._find_openings()
        attempts, events = attempts_table(self.manifest.attempts), table_in(self.manifest, "events")
        self._make(_steps=_with_groups_apart("_steps", attempts))
        steps = self._db.execute(f"""
            SELECT {_STEP_KEY}, count(*),
                   coalesce(bool_and(regexp_full_match(sample_key, '0|-?[1-9][0-9]{{0,17}}')), true)
            FROM _steps GROUP BY 1 ORDER BY 1""").fetchall()
        while steps:
            totals = list(itertools.accumulate(count for _, count, _ in steps))
            last = min(bisect.bisect_left(totals, ROLLOUTS_PER_FILE), len(steps) - 1)
            some, steps = steps[: last + 1], steps[last + 1 :]
            rows = f"(FROM _steps WHERE {_STEP_KEY} BETWEEN {some[0][0]} AND {some[-1][0]})"
            query = f"{_with_derived(rows, events, attempts)} ORDER BY step NULLS FIRST, place"
            sql.write_parquet(self._db, query, path := self._new_path("rollouts"))
            yield File(path, totals[last], some[0][0], all(are_numbers for _, _, are_numbers in some))

    def _find_openings(self) -> None:
        """Long questions that begin alike share an instruction or examples, which `prompt` leaves out."""
        alike = self._db.execute(f"""
            SELECT {_OPENING} AS opening, min(question), max(question) FROM _steps WHERE opening IS NOT NULL
            GROUP BY opening HAVING min(question) <> max(question)""").fetchall()
        values = "".join(
            f", ({sql.any_text(opening)}, {length})"
            for opening, first, last in alike
            if (length := _shared_length(first, last)) >= _SHARED_OPENING // 2
        )
        self._make(_openings=f"FROM (VALUES (NULL::VARCHAR, 0){values}) AS given(opening, shared)")
