"""`otel-rollout dataset`"""

import json
from pathlib import Path

import click

from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout.analysis._datasets import FORMATS, Dataset
from otel_rollout.analysis._finding import counted
from otel_rollout.cli._options import json_option, reads_run, typed_text
from otel_rollout.cli._output import line, print_json
from otel_rollout.cli._output_file import OUTPUT_PATH, force_option, output_file
from otel_rollout.cli._reading import opened

_DETAILS = """
--where is SQL on the `rollouts` view. It may name a reward part, as `correct` or `parts.correct`, and may use the other
views. Validation rollouts are taken only if it names `validate`, and superseded ones only if it names `superseded` or
`attempt`.

A line of `sft` has `messages`, which is one of the policy's threads up to its last reply, with reasoning and tool
calls. It also has `run_id` and `trace_id`. A judge's threads are never included.

A line of `preference` has `prompt`, `chosen` and `rejected`, with `run_id`, `chosen_trace_id` and `rejected_trace_id`.
The two sides have the same prompt, tools and `ground_truth` field. Their rewards differ by at least a hundredth of
their size, or of the size of the run's median reward if that is more. Unless only the chosen side solved the problem,
they also differ by a tenth of the range from the run's 5th to its 95th percentile, and by five standard deviations of
the noise that equal replies show.

The chosen side must have solved its problem, unless you give `--margin 0`. A part with a name such as `correct` decides
that, or else the reward. If its scores lie in two heaps, the upper one is solved. Otherwise anything above the part's
lowest score counts, and without such a part every rollout does.

A line also has `tools` if the model was offered them in OpenAI's form. If any rollout has an image, every line has the
`images` column from which TRL takes the pixels, and the lines with images come first.

A rollout is left out, and counted, if a critical finding or an exploit names it, if it failed or hit the length limit,
if its transcript was cut or not wholly recorded, or if masking rewrote a reply. So is one with an image that was not
recorded or is in a tool's result, and a line that repeats an earlier one. So is one that `import` marked
`maybe_evaluation`, unless the condition names that field. Rollouts with other flags are kept unless you add
`trace_id NOT IN (SELECT trace_id FROM flags)`.

The file appears only once it is whole. -o may also name a pipe.
"""


@click.command(epilog=_DETAILS)
@reads_run
@json_option
@click.option("--format", "form", type=click.Choice(FORMATS, case_sensitive=False), default="sft", show_default=True)
@click.option("--where", type=typed_text, help='Only the rollouts that match, such as "reward >= 1 AND step > 100".')
@click.option(
    "--margin",
    type=click.FloatRange(0),
    help="How much more reward a pair's chosen side needs. Default: one that noise does not reach.",
)
@click.option("--keep-suspect", is_flag=True, help="Keep the rollouts that a critical finding or an exploit names.")
@click.option("-o", "--output", required=True, type=OUTPUT_PATH, help="The file to write, or - for stdout.")
@force_option
def dataset(
    run_dir: RunDir,
    as_json: bool,
    form: str,
    where: str | None,
    margin: float | None,
    keep_suspect: bool,
    output: Path,
    force: bool,
) -> None:
    """Write rollouts as JSON Lines for TRL: chats for SFT, or each group's best and worst as a preference pair."""
    output, written = output.expanduser(), 0
    with output_file(output, force) as file, opened(run_dir) as run:
        chosen = Dataset(run, where, keeps_suspect=keep_suspect)
        for example in chosen.sft() if form == "sft" else chosen.preference(margin):
            file.write(json.dumps(example, ensure_ascii=False).encode() + b"\n")
            written += 1
        reasons = [f"{counted(count, unit)} {reason}" for (unit, reason), count in chosen.left_out.most_common()]
        if not written:
            cause = "; ".join(reasons) or ("no rollout matches" if where else f"run {run_dir.run_id} has no rollouts")
            raise RunError(f"nothing was written: {cause}")
    if as_json:
        print_json({"path": output, "examples": written, "rollouts": chosen.chosen, "left_out": reasons})
        return
    examples = counted(written, "example" if form == "sft" else "pair")
    line(f"Wrote {examples} from {counted(chosen.chosen, 'rollout')} to {output}.")
    for reason in reasons:
        line(f"Left out: {reason}.")
