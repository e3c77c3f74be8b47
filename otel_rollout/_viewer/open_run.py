"""A run as it was at one moment, with the views that pages read beside those of the index."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from otel_rollout._index.parts import OnProgress
from otel_rollout._index.rows import SET_NAME
from otel_rollout._journal.layout import RunDir
from otel_rollout.analysis._database import Database, modest_resources

Shape = TypeVar("Shape")

# Experiments and Tune trials that share a run each count their own steps.
SERIES = "concat_ws(' / ', experiment_name, trial)"
# The order in which pages list rollouts.
IN_ORDER = "series, step, place"
UNFINISHED = ("open", "unknown", "interrupted")
_GROUP = f"experiment_name, trial, step, validate, {SET_NAME}, group_id, attempt"


def series_name(experiment: str | None, trial: str | None) -> str:
    return " / ".join(each for each in (experiment, trial) if each is not None)


def shaped(shape: type[Shape], row: Mapping[str, Any], **given: Any) -> Shape:
    """One of `shapes`, with each key taken from `given` or else from the row of a query."""
    return cast(Shape, {name: given[name] if name in given else row[name] for name in shape.__annotations__})


def open_for_pages(run_dir: RunDir, on_progress: OnProgress = lambda done, total: None) -> Database:
    run_dir.check_format()
    return with_page_views(Database(run_dir, on_progress, **modest_resources()))


def with_page_views(run: Database) -> Database:
    """`listed` has the rollouts, with their `series`, their `set_name` and numbers for their group and their prompt."""
    keys = f"hash({_GROUP}) AS grp, hash(coalesce(prompt_key, trace_id)) AS prompt_id"
    run.define("listed", f"VIEW AS SELECT *, {SERIES} AS series, {SET_NAME} AS set_name, {keys} FROM _rollouts")
    return run


def rollout_count(run: Database) -> int:
    counts = run.by_step("SELECT count(*) AS count FROM these WHERE NOT superseded")
    return int(run.tuples(f"SELECT coalesce(sum(count), 0) FROM {counts}")[0][0])
