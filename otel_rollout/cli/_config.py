"""`otel-rollout config`"""

import click

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout.analysis._queries.config import latest_config
from otel_rollout.cli._options import json_option, reads_run, typed_text
from otel_rollout.cli._output import print_json, table
from otel_rollout.cli._reading import opened

_DETAILS = """
With WORD, only the settings that have it in their name, in any case. A job that was started again shows its latest
values. The `config` view has those of every attempt, and `compare` lists the settings in which two runs differ.
"""


@click.command(epilog=_DETAILS)
@click.argument("word", type=typed_text, required=False)
@reads_run
@json_option
def config(run_dir: RunDir, as_json: bool, word: str | None) -> None:
    """The job's model, hyperparameters, versions and command."""
    with opened(run_dir) as run:
        settings = latest_config(run)
    if not settings:
        raise RunError(f"run {run_dir.run_id} recorded no settings; in your own loop, use configure(config=...)")
    chosen = {name: value for name, value in settings.items() if (word or "").strip().lower() in name.lower()}
    if as_json:
        print_json(chosen)
    elif not chosen:
        raise RunError(f"no setting of run {run_dir.run_id} has {word!r} in its name")
    else:
        table("", ("setting", "value"), chosen.items())
