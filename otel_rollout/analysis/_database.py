"""A run's index as DuckDB views, which every question, the viewer and the public Run stand on."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from otel_rollout._index.fold import StoredSpans
from otel_rollout._index.manifest import File
from otel_rollout._index.merge import attempts_table, rows_in, table_in
from otel_rollout._index.parts import OnProgress
from otel_rollout._index.run_index import RunIndex
from otel_rollout._index.trace import Trace, build_trace
from otel_rollout._journal import checksums, sql, table
from otel_rollout._journal.files import names_in
from otel_rollout._journal.image_files import ImageReader, image_files
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._payload.images import NAME_START
from otel_rollout._payload.pieces import TemplateParser
from otel_rollout.analysis import _views
from otel_rollout.analysis._question_files import answers_view

Row = dict[str, Any]
Result = TypeVar("Result")

# In the run's cache, beside the answers of `by_step`.
FINDINGS_FOLDER = "findings"
_ID_LENGTH = 32
_IMAGE_NAME = NAME_START.decode()
# These read every segment or every part, so they are made only when a query has failed for lack of them.
_COSTLY = ("spans", "messages", "_texts", "_messages", "_stored")


class NotFound(RunError):
    pass


def connect(scratch: Path | str, **config: Any) -> Any:
    connection = sql.connect(temp_directory=os.path.join(scratch, "spill"), python_enable_replacements=False, **config)
    connection.execute("SET GLOBAL parquet_metadata_cache = true")
    return connection


def modest_resources() -> dict[str, Any]:
    """DuckDB's settings, since training may share the machine. What does not fit in memory goes to disk."""
    return {"memory_limit": "700MB", "threads": min(os.cpu_count() or 1, 4)}


class Database:
    """Opens a run as it is now. Any thread may query it.

    Besides the public views there are `_rollouts` with every column of the index, `_current` with those rollouts that
    are not superseded, and `_events` and `_current_events` with steps, phases, metrics and failures.
    """

    def __init__(
        self,
        run: RunDir,
        on_progress: OnProgress = lambda done, total: None,
        *,
        shared: tuple[Any, str] | None = None,
        **config: Any,
    ) -> None:
        """`shared` is a connection that several runs use, and the name of this one's schema in it."""
        self.run_id, self.run_dir = run.run_id, run
        self.opened_ns = time.time_ns()
        self._temporary = tempfile.TemporaryDirectory(prefix="otel_rollout_", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name)
        self.index = RunIndex(run, self.scratch, on_progress)
        self.damage = self.index.damage
        self.last_columns: list[str] = []
        self._images = ImageReader(*run.hosts())
        self._db, self._schema = (
            (shared[0].cursor(), shared[1]) if shared else (connect(self.scratch, **config), "main")
        )
        self._db.execute(f"CREATE SCHEMA IF NOT EXISTS {self._schema}")
        self._making = threading.RLock()
        self._made: dict[str, str] = {}
        self._by_step: dict[str, str] = {}

    @property
    def _sample_type(self) -> str:
        return "BIGINT" if all(file.samples_are_numbers for file in self._files) else "VARCHAR"

    @property
    def _files(self) -> list[File]:
        return self.index.manifest.files["rollouts"]

    def _table(self, name: str) -> str:
        return table_in(self.index.manifest, name)

    def _rollouts_in(self, files: Sequence[File]) -> str:
        bare = ", ".join(map(sql.literal, self.index.bare_segments))
        lost = f"""REPLACE (has_text AND segment NOT IN ({bare}) AS has_text,
                            if(segment IN ({bare}), NULL, characters) AS characters)"""
        return f"""
            SELECT * {lost if bare else ""}, {sql.literal(self.run_id)} AS run_id,
                   sample_key::{self._sample_type} AS sample_index
            FROM {rows_in([file.path for file in files], "rollouts")}"""

    def _definitions(self) -> dict[str, Callable[[], str]]:
        run_id, attempts = sql.literal(self.run_id), attempts_table(self.index.manifest.attempts)
        return {
            "_rollouts": lambda: f"VIEW AS {self._rollouts_in(self._files)}",
            "_current": lambda: "VIEW AS FROM _rollouts WHERE NOT superseded",
            "_later_attempts": lambda: f"TABLE AS FROM {attempts}",
            "_events": lambda: f"TABLE AS {_views.events(self._table('events'), '_later_attempts')}",
            "_redone_steps": lambda: f"TABLE AS {_views.REDONE_STEPS}",
            "_current_events": lambda: f"VIEW AS {_views.CURRENT_EVENTS}",
            "_messages": lambda: f"VIEW AS FROM {self.messages_of('_rollouts')}",
            "_texts": lambda: f"VIEW AS {_views.texts('_messages', '_rollouts')}",
            "_stored": lambda: f"VIEW AS FROM {self.stored_spans(self.index.segments, checks=True)}",
            "spans": lambda: (
                "VIEW AS "
                + _views.spans(
                    "_stored", table.sharing_rows("_stored"), self._table("notes"), run_id, self._sample_type
                )
            ),
            "rollouts": lambda: self._public_rollouts(has_reply=False),
            "reward_parts": lambda: f"VIEW AS {_views.REWARD_PARTS}",
            "groups": lambda: f"VIEW AS {_views.groups('_rollouts')}",
            "steps": lambda: f"VIEW AS {_views.steps(self.by_step(_views.STEP_TOTALS))}",
            "metrics": lambda: f"VIEW AS {_views.metrics(self._table('events'), run_id)}",
            "messages": lambda: f"VIEW AS {_views.MESSAGES}",
            "flags": lambda: f"VIEW AS {_views.FLAGS}",
            "config": lambda: f"VIEW AS {_views.config(self._table('events'), run_id)}",
            "answers": lambda: f"TABLE AS {answers_view(self.run_dir)}",
            "labels": lambda: f"VIEW AS {_views.labels(self._table('labels'), run_id)}",
        }

    def _public_rollouts(self, has_reply: bool) -> str:
        directory = sql.literal(quote(os.fsencode(self.run_dir.path.absolute().parent)))
        return f"VIEW AS {_views.rollouts(directory, has_reply)}"

    def define(self, name: str, definition: str) -> None:
        """Makes a view or a table, such as "VIEW AS SELECT 1", unless it is there just so."""
        with self._making:
            if self._made.get(name) != definition:
                kind, _, query = definition.partition(" AS ")
                self.query(f'CREATE OR REPLACE {kind} "{name}" AS {query}', defining=name)
                self._made[name] = definition

    def _make(self, name: str) -> None:
        with self._making:
            try:
                if name not in self._made:
                    self.define(name, self._definitions()[name]())
            except (sql.DatabaseError, UnicodeError) as error:
                if name != "_stored" or not self._leave_out_damaged(error):
                    raise

    def _answer(
        self, query: str, parameters: Sequence[Any], read: Callable[[Any], Result], defining: str = ""
    ) -> Result:
        """First makes the views that the query names."""
        known = self._definitions().keys() - {defining}
        # A failed query is slow to learn from, so the cheap ones are made on suspicion.
        for name in known.intersection(re.findall(r"(?:from|join)\s+(\w+)", query.lower())).difference(_COSTLY):
            self._make(name)
        while True:
            made = set(self._made)  # another thread may make what this query fails for
            try:
                with self._db.cursor() as cursor:
                    result = cursor.execute(f"USE {self._schema}").execute(query, parameters or None)
                    self.last_columns = [name for name, *_ in result.description or ()]
                    return read(result)
            except sql.UnknownName as error:
                if (name := missing_view(error)) not in known or name in made:
                    raise
                self._make(name)
            except (sql.DatabaseError, UnicodeError) as error:
                if "_stored" not in self._made or not self._leave_out_damaged(error):
                    raise

    def _leave_out_damaged(self, error: Exception) -> bool:
        """A file of an earlier release has no checksum, so its damage shows only when a query reads that part."""
        segments = [
            each for _, each in self.index.segments.values() if each.compacted and self.damage.is_readable(each)
        ]
        for segment in (damaged := sql.damaged_among(segments, error)):
            self.damage.add_file(segment)
        if damaged:
            self.define("_stored", self._definitions()["_stored"]())
        return bool(damaged)

    def query(self, query: str, parameters: Sequence[Any] = (), defining: str = "") -> list[Row]:
        return self._answer(query, parameters, rows_of, defining)

    def tuples(self, query: str) -> list[tuple[Any, ...]]:
        """For answers of many rows, where a dict for each would cost."""
        return self._answer(query, (), lambda result: list(result.fetchall()))

    def first_rows(self, query: str, count: int) -> list[Row]:
        return self._answer(query, (), lambda result: rows_of(result, count))

    def by_step(self, query: str) -> str:
        """SQL for the answer of `query` on the whole run. It is worked out anew only for the steps that have changed.

        The query reads `these`, which has the columns of `_rollouts` and some of the run's steps, each of them whole.
        """
        with self._making:
            if query not in self._by_step:
                key = hashlib.sha256(ascii((query, self._rollouts_in([]))).encode()).hexdigest()[:16]
                self._forget_old_answers()
                answers = [self._answer_for(file, query, key) for file in self._files]
                empty = f"(WITH these AS ({self._rollouts_in([])}) FROM ({query}))"
                self._by_step[query] = f"read_parquet({sql.file_list(answers)})" if answers else empty
            return self._by_step[query]

    def _answer_for(self, file: File, query: str, key: str) -> Path:
        name, kept = f"{key}.parquet", self.run_dir.cache / file.path.stem
        with contextlib.suppress(OSError):
            if checksums.is_sound(kept / name, is_sealed=True):
                return kept / name
        query = f"WITH these AS NOT MATERIALIZED ({self._rollouts_in([file])}) FROM ({query})"
        with contextlib.suppress(OSError, sql.FileError):
            if file.path.parent == self.run_dir.index:
                # Not with `parents`: a run that was deleted must stay so.
                self.run_dir.cache.mkdir(exist_ok=True)
                kept.mkdir(exist_ok=True)
                return self._write(query, kept / name)
        return self._write(query, self.scratch / f"{file.path.stem}.{name}")

    def _write(self, query: str, target: Path) -> Path:
        with self._db.cursor() as cursor:
            sql.write_parquet(cursor, query, target)
        return target

    def _forget_old_answers(self) -> None:
        for name in () if self._by_step else names_in(self.run_dir.cache):
            if name != FINDINGS_FOLDER and not (self.run_dir.index / f"{name}.parquet").exists():
                shutil.rmtree(self.run_dir.cache / name, ignore_errors=True)

    def messages_of(self, rollouts: str) -> str:
        """SQL for `trace_id`, `part` and `messages` in the parts that hold these rollouts. Join on both keys."""
        return self.index.messages_in({part for (part,) in self.tuples(f"SELECT DISTINCT part FROM {rollouts}")})

    def texts_of(self, rollouts: str) -> str:
        """SQL for the rows of `_texts` of some of `_rollouts`. It reads only the parts that hold them."""
        return f"({_views.texts(self.messages_of(rollouts), rollouts)})"

    def stored_spans(self, segments: Collection[str], checks: bool = False) -> str:
        """SQL for the spans of these segments, as they are stored."""
        with self._making:
            return f"({table.stored_rows(*self.index.stored_spans(segments, checks))})"

    def prepare_for_user(self, query: str) -> str:
        """For SQL that a user wrote. A view's name stands for all its rows."""
        query = as_query(query)
        self.define("rollouts", self._public_rollouts(has_reply=self._may_read_replies(query)))
        return query

    def _may_read_replies(self, query: str) -> bool:
        if not re.search(r"\brollouts\b", query, re.IGNORECASE):
            return False
        (row,) = self.query("SELECT json_serialize_sql(?::VARCHAR) AS tree", [query])
        return "reply" in query.lower() or '"class":"STAR"' in row["tree"] or json.loads(row["tree"])["error"] is True

    def user_query(self, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            return list(map(self.with_images, self.query(self.prepare_for_user(query), parameters)))
        except sql.DatabaseError as error:
            raise RunError(f"{error}\nThe views are {', '.join(_views.VIEWS)}.") from None

    def dataframe(self, query: str, parameters: Sequence[Any]) -> Any:
        frame = self._answer(self.prepare_for_user(query), parameters, lambda result: result.df())
        if any(map(image_files, self.run_dir.hosts())):
            for name in frame.select_dtypes(["object", "string"]):
                frame[name] = frame[name].map(self.with_images)
        return frame

    def with_images(self, value: Any) -> Any:
        """SQL sees only their names, since an image is stored once for all traces."""
        if isinstance(value, str):
            return self._images.complete(value.encode()).decode() if _IMAGE_NAME in value else value
        if isinstance(value, dict):
            return {key: self.with_images(item) for key, item in value.items()}
        return list(map(self.with_images, value)) if isinstance(value, list) else value

    def trace(self, trace_id: str) -> Trace:
        """One rollout's, or any other trace's, tree and transcript. The start of an id is enough."""
        return self.as_trace(self.spans_of_trace(trace_id), images=True)

    def spans_of_trace(self, trace_id: str) -> StoredSpans:
        wanted = trace_id.strip().lower().removeprefix("tr-")
        ids = [wanted] if len(wanted) == _ID_LENGTH else []
        for source in ("_rollouts", "_stored"):
            starts = (
                f"SELECT DISTINCT trace_id FROM {source} WHERE starts_with(trace_id, {sql.literal(wanted)}) LIMIT 2"
            )
            ids = ids or [each for (each,) in self.tuples(starts)]
        if len(ids) > 1:
            raise RunError(f"more than one trace in run {self.run_id} has an id like {trace_id!r}")
        for spans in self._spans_of(set(ids)):
            return spans
        cause = ", or it is in a damaged file" if self.damage.count() else ""
        raise NotFound(f"no trace in run {self.run_id} has an id like {trace_id!r}{cause}")

    def traces(self, trace_ids: Collection[str], images: bool = False) -> dict[str, Trace]:
        found = (self.as_trace(spans, images) for spans in self._spans_of(set(trace_ids)))
        return {trace.trace_id: trace for trace in found}

    def as_trace(self, spans: StoredSpans, images: bool) -> Trace:
        parser = TemplateParser(self._images.complete if images else bytes)
        return build_trace(spans.records, spans.open_outcomes, parser)

    def _spans_of(self, trace_ids: set[str]) -> Iterator[StoredSpans]:
        chosen = sql.in_traces(trace_ids)
        found = self.tuples(f"SELECT trace_id, segments, {_views.HAS_ENDED} FROM _rollouts WHERE {chosen}")
        segments_of = {trace_id: segments for trace_id, segments, _ in found}
        for trace_id, segment in self.tuples(
            f"SELECT DISTINCT trace_id, segment FROM {self._table('labels')} WHERE {chosen}"
        ):
            segments_of.get(trace_id, []).append(segment)
        unsettled = trace_ids - {trace_id for trace_id, _, has_ended in found if has_ended}
        return self.index.spans_of(segments_of, unsettled)

    def close(self) -> None:
        self._db.close()
        self._temporary.cleanup()

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rows_of(result: Any, most: int | None = None) -> list[Row]:
    names: list[str] = []
    for name, *_ in result.description or ():
        names.append(name if name not in names else f"{name}_{len(names)}")
    rows = result.fetchall() if most is None else result.fetchmany(most)
    return [dict(zip(names, values, strict=True)) for values in rows]


def columns_of_views() -> dict[str, list[str]]:
    """As an empty run has them."""
    with tempfile.TemporaryDirectory(prefix="otel_rollout_") as folder, Database(RunDir(Path(folder))) as run:
        return {view: [name for name, *_ in run.tuples(f'DESCRIBE FROM "{view}"')] for view in _views.VIEWS}


def missing_view(error: Exception) -> str:
    found = re.search(r"Table with name (\w+) does not exist", str(error), re.IGNORECASE)
    return found[1].lower() if found else ""


def as_query(query: str) -> str:
    name = query.strip().lower()
    return f'FROM "{name}"' if name in _views.VIEWS else query
