"""`otel-rollout group`"""

from typing import Any

import click

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._messages import message_text
from otel_rollout._messages.message import role_of
from otel_rollout.analysis._queries.groups import group_across_steps, group_in_step
from otel_rollout.cli._options import json_option, reads_run
from otel_rollout.cli._output import as_text, print_json, table, table_of
from otel_rollout.cli._reading import opened

_SIDE_BY_SIDE = 4
_MESSAGE_SHOWN = 400


def _difference_text(row: dict[str, Any]) -> str | None:
    if (found := row["first_difference"]) is None:
        return None if row["compared_with"] is None else f"nowhere: the same as rollout {row['compared_with']}"
    return (
        f"message {found['message'] + 1} ({found['role']}), after {found['shared']!r}: "
        f"{found['then']!r} where rollout {row['compared_with']} has {found['instead_of']!r}"
    )


def _first_columns(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The prompt is shown only where a step has several under this index, as two data sets may."""
    has_several = len({(row["step"], row["group_id"]) for row in rows}) > len({row["step"] for row in rows})
    return {"trial": "trial"} | ({"prompt": "which_prompt"} if has_several else {})


def _print_step(rows: list[dict[str, Any]]) -> None:
    columns = _first_columns(rows) | {
        "rollout": "rollout_n",
        **{name: name for name in ("reward", "advantage", "outcome")},
    }
    columns |= {
        "fate": "fate",
        "why": "fate_reason",
        "mismatch": "mismatch",
        "failed": "failed_spans",
        "turns": "turns",
        "time s": "duration_s",
        "trace": "id",
        "first differs": "at",
    }
    title = f"Step {rows[0]['step']}, sample {rows[0]['sample_index']}"
    table_of(title, columns, [row | {"id": row["trace_id"][:12], "at": _difference_text(row)} for row in rows])
    for begin in range(0, len(rows), _SIDE_BY_SIDE):
        some = rows[begin : begin + _SIDE_BY_SIDE]
        cells = [
            [f"{role_of(each)}: {as_text(message_text(each), _MESSAGE_SHOWN)}" for each in row["transcript"]]
            for row in some
        ]
        lines = [[cell[i] if i < len(cell) else "" for cell in cells] for i in range(max(map(len, cells)))]
        if lines:
            table(" ", [f"rollout {row['rollout_n']}: reward {as_text(row['reward'])}" for row in some], lines)


@click.command()
@reads_run
@json_option
@click.option("--sample", required=True, help="The sample_index.")
@click.option("--step", type=int, help="Without it: the prompt across training.")
@click.option("--validation", is_flag=True, help="Look among validation rollouts, not training ones.")
def group(run_dir: RunDir, as_json: bool, sample: str, step: int | None, validation: bool) -> None:
    """One prompt's rollouts side by side, or that prompt across training."""
    with opened(run_dir) as run:
        rows = (
            group_across_steps(run, sample, validation)
            if step is None
            else group_in_step(run, sample, step, validation)
        )
    if not rows:
        where = "" if step is None else f" in step {step}"
        raise RunError(
            f"run {run_dir.run_id} has no rollout of sample {sample}{where}; `otel-rollout sql groups` lists them"
        )
    if as_json:
        print_json(rows)
    elif step is None:
        columns = _first_columns(rows) | {
            "step": "step",
            "rollouts": "size",
            "reward": "reward_mean",
            "std": "reward_std",
        }
        shown = [row | {"each": " ".join(map(as_text, row["rewards"]))} for row in rows]
        table_of(
            f"Sample {sample} across training",
            columns | {"trained on": "trained", "mismatch": "mismatch", "each": "each"},
            shown,
        )
    else:
        _print_step(rows)
