"""A run as DuckDB views, which every query and the public Run stand on."""

import contextlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from otel_rollout._journal import sql, table
from otel_rollout._journal.damage import Damage
from otel_rollout._journal.formats import open_raw
from otel_rollout._journal.image_files import ImageReader, image_files
from otel_rollout._journal.layout import HostDir, RunDir, RunError, Segment
from otel_rollout._journal.reader import read_traces
from otel_rollout._journal.span_record import SpanRecord, dump_json
from otel_rollout._journal.staging import Staging
from otel_rollout._payload.images import NAME_START
from otel_rollout._payload.pieces import TemplateParser
from otel_rollout.analysis import _views
from otel_rollout.analysis._attempts import later_attempts
from otel_rollout.analysis._messages_view import message_rows
from otel_rollout.analysis._trace import Trace, build_trace

Row = dict[str, Any]
Result = TypeVar("Result")
_ID_LENGTH = 32
_TRACES_PER_READ = 1000
_BYTES_PER_READ = 16 << 20
_IMAGE_NAME = NAME_START.decode()


class Database:
    """Without `live_payloads`, spans that are not compacted yet have no input and output in the views."""

    def __init__(self, run: RunDir, *, live_payloads: bool = False) -> None:
        self.run_id = run.run_id
        self.run_dir = run
        self._scratch = tempfile.TemporaryDirectory(prefix="otel_rollout_")
        self._segments: dict[str, tuple[HostDir, Segment]] = {}
        self._open_outcomes: dict[str, str] = {}
        self._has_rollouts_table = False
        self.damage = Damage()
        self._images = ImageReader(*run.hosts())
        self._live = self._stage_raw_segments(live_payloads)
        self._db = self._connect()
        self._despite_damage(self._create_views)

    def _connect(self) -> Any:
        connection = sql.connect(temp_directory=self._scratch.name)
        connection.execute("SET parquet_metadata_cache = true")
        return connection

    def _despite_damage(self, action: Callable[[], Result]) -> Result:
        """Damage inside a file shows only when a query reads that part. The file is then left out."""
        try:
            return action()
        except (sql.DatabaseError, UnicodeError) as error:
            segments = [each for _, each in self._segments.values() if each.compacted and sql.may_be_damage(error)]
            if not (damaged := [segment for segment in segments if sql.is_damaged(segment.path)]):
                raise
        for segment in damaged:
            self.damage.add_file(segment)
            del self._segments[segment.name]
        self._db.close()
        self._db, self._has_rollouts_table = self._connect(), False
        if action != self._create_views:
            self._create_views()
        return action()

    def _create_views(self) -> None:
        compacted = [segment for _, segment in self._segments.values() if segment.compacted]
        self._create("VIEW", _stored=table.stored_rows(self._live, compacted))
        self._create(
            "TABLE",
            _rare_stored=_views.RARE_ROWS,
            _late_steps=_views.LATE_STEPS,
            _late_identities=_views.LATE_IDENTITIES,
            _first_step=_views.FIRST_STEP,
        )
        segments = [segment for _, segment in self._segments.values()]
        attempts = later_attempts(segments, self._rows)
        if attempts:
            values = ", ".join(f"({sql.literal(name)}, {number})" for name, number in attempts.items())
            self._create("TABLE", _later_attempts=f"FROM (VALUES {values}) AS given(segment, later_attempt)")
        facts = (
            sql.literal(self.run_id),
            "BIGINT" if self._rows(_views.SAMPLES_ARE_NUMBERS)[0]["numbers"] else "VARCHAR",
            bool(self._rows("FROM _late_steps LIMIT 1")),
            bool(self._rows("FROM _late_identities LIMIT 1")),
            bool(attempts),
        )
        self._create("VIEW", _all=_views.completed("_stored", *facts), _rare=_views.completed("_rare_stored", *facts))
        self._create("VIEW", _sharing=_views.completed(f"({table.sharing_rows('_stored')})", *facts))
        has_failed_rollouts = self._rows("SELECT 1 FROM _rare WHERE kind = 'rollout' LIMIT 1")
        self._create(
            "TABLE",
            _redone=_views.REDONE + ("" if attempts else " LIMIT 0"),
            _retried=_views.RETRIED + ("" if has_failed_rollouts else " LIMIT 0"),
        )
        self._create(
            "VIEW",
            _current_rare=_views.CURRENT_RARE,
            _with_kinds=_views.with_kinds(has_old_segments=not all(segment.launch_id for segment in segments)),
            _uncounted=_views.UNCOUNTED,
            _rollouts=_views.ROLLOUT_FIGURES,
            _current=_views.CURRENT,
            **_views.public_views(sql.literal(quote(os.fsencode(self.run_dir.path.absolute().parent)))),
        )

    def _create(self, kind: str, **queries: str) -> None:
        for name, query in queries.items():
            self._db.execute(f'CREATE {kind} "{name}" AS {query}')

    def _create_messages(self) -> None:
        """It takes the message model to read a rollout's calls, so this view is filled from Python."""
        path = Path(self._scratch.name, "messages.jsonl")
        longest = 1 << 20
        with open(path, "wb") as file:
            for ids in self._rollouts_in_batches():
                for trace in self._each_trace(ids, images=False):
                    for row in message_rows(trace):
                        longest = max(longest, file.write(dump_json(row) + b"\n"))
        columns = ", ".join(f"{name}: '{kind}'" for name, kind in _views.MESSAGE_COLUMNS.items())
        self._db.execute(f"""
            CREATE TABLE messages AS SELECT said.*, {_views.MESSAGE_IDENTITY}
            FROM read_ndjson({sql.file_list([path])}, columns = {{{columns}}}, maximum_object_size = {2 * longest}) said
            JOIN (FROM _all WHERE kind = 'rollout') root USING (trace_id)
            ORDER BY root.start_ns, trace_id, thread, said.position""")
        path.unlink()

    def _rollouts_in_batches(self) -> Iterator[list[str]]:
        ids: list[str] = []
        size = 0
        for row in self.query("SELECT segment, list(trace_id) AS ids FROM _all WHERE kind = 'rollout' GROUP BY ALL"):
            with contextlib.suppress(FileNotFoundError):
                size += self._segments[row["segment"]][1].path.stat().st_size
            for trace_id in row["ids"]:
                ids.append(trace_id)
                if len(ids) >= _TRACES_PER_READ:
                    yield ids
                    ids = []
            if size > _BYTES_PER_READ and ids:
                yield ids
                ids, size = [], 0
        if ids:
            yield ids

    def _with_messages(self, action: Callable[[], Result]) -> Result:
        try:
            return self._despite_damage(action)
        except sql.UnknownName as error:
            if not re.search(r"name messages does not exist", str(error), re.IGNORECASE):
                raise
        self._create_messages()
        return self._despite_damage(action)

    def _stage_raw_segments(self, payloads: bool) -> Path:
        """One scratch file, shaped like a compacted segment, for all those that are not compacted yet."""
        staging = Staging(Path(self._scratch.name, "live.tsv"))
        for host in self.run_dir.hosts():
            for segment in self.damage.whole_segments(host):
                if not segment.compacted:
                    outcome = self._open_outcomes[segment.name] = host.open_outcome(segment)
                    try:
                        with open_raw(segment) as reader:
                            staging.add(segment.name, reader.spans(include_open=True), payloads, outcome)
                            if outcome != "open":
                                reader.note_that_writer_is_gone()
                        self.damage.add_records(segment.path, reader.damaged)
                    except FileNotFoundError:
                        segment = host.segment(segment.name)
                self._segments[segment.name] = (host, segment)
        live = staging.path.with_suffix(".parquet")
        with self._connect() as connection:
            connection.execute(f"COPY ({staging.query()}) TO {sql.literal(live)} (FORMAT parquet)")
        staging.path.unlink()
        return live

    def keep_rollouts(self) -> None:
        """For callers that will ask many questions of `_current`."""
        if not self._has_rollouts_table:
            # In two statements, so that the first one's memory is free again for the second.
            for view in ("_uncounted", "_current"):
                self.query(
                    f"CREATE TABLE _kept{view} AS FROM {view}; CREATE OR REPLACE VIEW {view} AS FROM _kept{view}"
                )
            self._has_rollouts_table = True

    def query(self, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._despite_damage(lambda: self._rows(query, parameters))

    def _rows(self, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
        result = self._db.execute(query, parameters or None)
        names: list[str] = []
        for name, *_ in result.description or ():
            names.append(name if name not in names else f"{name}_{len(names)}")
        return [dict(zip(names, values, strict=True)) for values in result.fetchall()]

    def user_query(self, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """For SQL that a user wrote. A view's name stands for all its rows."""
        try:
            rows = self._with_messages(lambda: self._rows(_as_query(query), parameters))
            return [{name: self._with_images(value) for name, value in row.items()} for row in rows]
        except sql.DatabaseError as error:
            raise RunError(f"{error}\nThe views are {', '.join(_views.VIEWS)}.") from None

    def last_columns(self) -> list[str]:
        return [name for name, *_ in self._db.description or ()]

    def dataframe(self, query: str, parameters: Sequence[Any]) -> Any:
        frame = self._with_messages(lambda: self._db.execute(_as_query(query), parameters or None).df())
        if any(map(image_files, self.run_dir.hosts())):
            for name in frame.select_dtypes(["object", "string"]):
                frame[name] = frame[name].map(self._with_images)
        return frame

    def _with_images(self, value: Any) -> Any:
        """SQL sees only their names, since an image is stored once for all traces."""
        if isinstance(value, str):
            return self._images.complete(value.encode()).decode() if _IMAGE_NAME in value else value
        if isinstance(value, dict):
            return {key: self._with_images(item) for key, item in value.items()}
        return list(map(self._with_images, value)) if isinstance(value, list) else value

    def trace(self, trace_id: str) -> Trace:
        """One rollout's, or any other trace's, tree and transcript. The start of an id is enough."""
        wanted = trace_id.strip().lower().removeprefix("tr-")
        if len(wanted) == _ID_LENGTH and (whole := self.traces([wanted], images=True)):
            return whole[wanted]
        ids = self.query(
            f"SELECT DISTINCT trace_id FROM _stored WHERE starts_with(trace_id, {sql.literal(wanted)}) LIMIT 2"
        )
        if len(ids) != 1:
            raise RunError(f"{'more than one' if ids else 'no'} trace in run {self.run_id} has an id like {trace_id!r}")
        if (found := self.traces([ids[0]["trace_id"]], images=True).get(ids[0]["trace_id"])) is None:
            raise RunError(f"the trace {trace_id!r} is in a damaged file")
        return found

    def traces(self, trace_ids: Collection[str], images: bool = False) -> dict[str, Trace]:
        return {trace.trace_id: trace for trace in self._each_trace(trace_ids, images)}

    def _each_trace(self, trace_ids: Collection[str], images: bool) -> Iterator[Trace]:
        records: dict[str, list[SpanRecord]] = defaultdict(list)
        open_outcomes = {}
        for row in self.query(f"SELECT DISTINCT segment FROM _stored WHERE {sql.in_traces(set(trace_ids))}"):
            for record in read_traces(*self._segments[row["segment"]], set(trace_ids), self.damage, include_open=True):
                records[record.trace_id].append(record)
                if record.end_ns is None:
                    open_outcomes[record.span_id] = self._open_outcomes[row["segment"]]
        while records:
            parser = TemplateParser(self._images.complete if images else bytes)
            yield build_trace(records.popitem()[1], open_outcomes, parser)

    def close(self) -> None:
        self._db.close()
        self._scratch.cleanup()

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_query(query: str) -> str:
    name = query.strip().lower()
    return f'FROM "{name}"' if name in _views.VIEWS else query
