"""`otel-rollout import`"""

import itertools
import math
from pathlib import Path

import click

from otel_rollout._base.log import printable
from otel_rollout._base.settings import parse_run_id
from otel_rollout._importing.importer import import_files
from otel_rollout._importing.ledger import Flags
from otel_rollout._importing.tables import COLUMNS, parse_column
from otel_rollout._journal.layout import RunError
from otel_rollout.analysis._finding import counted
from otel_rollout.cli._options import directory_option, json_option, parsed_by
from otel_rollout.cli._output import line, print_json, progress_bar

_MOST_TOLD = 100
_DETAILS = """
PATHS are files or folders, whose kind is told from their content. JSON may be in UTF-8 or UTF-16, on lines or indented,
and compressed with gzip or, with the `zstd` extra, with zstd. A broken line is named and skipped, and so is a line or
an indented file of over 256 MB. One step's rows and the ids of the run's spans are held in memory. Without --run, the
run is named after the files' folder, after a table that you name alone, or for OTLP after the run that the spans name.

Text in a ChatML template is split into its roles, and a tool's message holds the result without the template's tags. If
the template opened the thinking, the reply begins with its `<think>`. Text in any other template stays one user
message.

When you import again, a file that was written or scored anew replaces the rollouts that it gave before. A rollout that
says the same as before keeps its trace id and its labels. A backend keeps what it was already sent, and `export` may
send it some rollouts a second time. The run remembers --validation, --weights and --eval-steps.

Training and validation are never merged. Two files that hold the same step are refused, unless they are tables in one
folder whose names differ only in their numbers, as rank0.jsonl and rank1.jsonl do. So is train.jsonl together with
val.jsonl, or folders that are named in that way. Import each by itself, or add --training if the name misleads.

From verl, the rows that pad a batch are left out. The outputs of one session are one rollout, with a thread for each
and the last one's score. A step's rows are a group if they have the same `uid`, or without one, the same prompt and
ground truth. A reward function's own `score` overwrites verl's in the dump, so the reward is the row's `reward` if it
has one, and otherwise `score` plus any `overlong_reward` that it lacks. With neither, DAPO's length penalty may be
missing from a function's own `score`. You are told so, and rows that have DAPO's `acc` and `pred` get no reward until
you give `--column reward=score`, which can also name another key. Other numbers become reward parts, and the rest
become fields.

TRL and ms-swift save each function's score but not their sum. The weights come from ms-swift's args.json, or else they
are taken to be 1 if the rewards in trainer_state.json, or the advantages, bear that out. If not, the rollouts get no
reward until you give --weights, and you are warned if those do not explain the advantages. A rollout that no function
scored has no reward. A batch that is logged again at a later step is imported once. Other columns become fields.

Both log an evaluation's last batch as if it were training, and TRL writes it over the step's file. Such a batch is left
out, since it is only a part of the evaluation and may be mixed with training rows. Its step is known from the latest
checkpoint's trainer_state.json, from ms-swift's logging.jsonl, or from --eval-steps. Without those, evaluations are
recognised by the prompts that return at regular steps, which takes at least two. To import an evaluation's file anyway,
name it with --validation.

A lone evaluation's file looks like any other. So where none is known, a batch is taken for training only if the log
covers it, if it has not come again after as many steps, or if its last prompt is in such a batch. The others get the
field `maybe_evaluation`, which keeps them out of data sets until you import with --eval-steps or --training.

A table's columns are found by these names, in any case. `prompt`: prompt, input, question, query, problem or
instruction. `completion`: completion, response, output, reply, generation, completions or responses. Both hold text or
messages. `messages`, for the whole chat in place of those two: messages, conversation or conversations. `reward` and
`advantage`: the same, or with an s. `parts`, an object of numbers: parts or reward_parts. `step`: step or global_step.
`group`: group or group_id. `sample`: sample, sample_index, example_id or prompt_id. `ground_truth`: ground_truth or
gts. `validate`, true, false or a word such as train or val: validate or split.

In --column, `info.score` reaches into an object, and `parts=right,tidy` takes several columns. A row may hold a list of
completions, with a list of rewards beside it. Without a group, a step's siblings are those that share a sample. Without
a sample, the prompt and the ground truth tell.

OTLP is what a Collector's file exporter writes, with any `format` and `compression`, or single requests in JSON or
protobuf. Ids may be in hex or base64. A process that began after the others had ended, and did one of their rollouts
again, is a new attempt. Processes are told apart by their resource, such as `host.name` and `process.pid`.
"""


def _numbers(text: str) -> list[float]:
    numbers = [float(each) for each in text.strip("[]() ").replace(",", " ").replace(";", " ").split()]
    if not (numbers and all(map(math.isfinite, numbers))):
        raise ValueError("give one number for each reward function, as in 1,0.5")
    return numbers


@click.command("import", epilog=_DETAILS)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@directory_option
@click.option(
    "--run",
    "run_id",
    metavar="ID",
    type=parsed_by(parse_run_id),
    help="The run to make or add to. Default: one named after the files.",
)
@json_option
@click.option("--validation", is_flag=True, help="The files hold validation rollouts.")
@click.option("--training", is_flag=True, help="The files hold training rollouts, whatever they look like.")
@click.option("--weights", metavar="NUMBERS", type=parsed_by(_numbers), help="The job's reward_weights, such as 1,0.5.")
@click.option("--eval-steps", metavar="N", type=click.IntRange(1), help="TRL or ms-swift evaluated every N steps.")
@click.option(
    "--column",
    "columns",
    metavar="MEANING=NAME",
    multiple=True,
    type=parsed_by(parse_column),
    help=f"What a table's column holds, as in reward=score. The meanings: {', '.join(COLUMNS)}.",
)
def import_(
    paths: tuple[Path, ...],
    directory: Path,
    run_id: str | None,
    as_json: bool,
    validation: bool,
    training: bool,
    weights: list[float] | None,
    eval_steps: int | None,
    columns: tuple[tuple[str, str], ...],
) -> None:
    """Make a run from what verl, TRL, ms-swift or verifiers saved, from OTLP, or from any table. Safe to repeat."""
    if validation and training:
        raise click.UsageError("give --validation or --training, not both")
    told, flags = itertools.count(), Flags(weights, eval_steps, dict(columns))
    is_validation = validation if validation or training else None

    def tell(text: str) -> None:
        if (number := next(told)) <= _MOST_TOLD:
            click.echo(printable(text) if number < _MOST_TOLD else "Further problems are only counted.", err=True)

    with progress_bar("Importing") as on_progress:
        found = import_files(paths, directory, run_id, is_validation, flags, tell, on_progress)
    if not found["runs"]:
        raise RunError(f"nothing was imported: {counted(found['files'], 'file')} held no usable rollout or span")
    if as_json:
        print_json(found)
        return
    for run in found["runs"]:
        again = f" {counted(run['already_there'], 'span')} had been imported before." * bool(run["already_there"])
        added = f"{counted(run['rollouts'], 'rollout')} ({counted(run['spans'], 'span')})"
        line(f"Added {added} to run {run['run_id']} in {directory}.{again}")
        if run["removed"]:
            line(f"Removed {counted(run['removed'], 'rollout')} that the same files had given before.")
    if found["skipped"]:
        line(f"Skipped {counted(found['skipped'], 'broken line')}.", "red")
    line(f"Next: otel-rollout findings --run {found['runs'][-1]['run_id']}", "dim")
