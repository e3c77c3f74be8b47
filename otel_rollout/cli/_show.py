"""`otel-rollout show`"""

import dataclasses
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import click

from otel_rollout._base import keys
from otel_rollout._base.log import printable
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._messages import POLICY, Message, message_text, read_foreign_span
from otel_rollout._messages.message import role_of, without_base64
from otel_rollout.analysis import Span, Trace
from otel_rollout.analysis._queries.rollouts import PICKS, backend_links, find_rollout
from otel_rollout.analysis._queries.training import training_of
from otel_rollout.analysis._token_values import TokenValue, token_values_in, worst_tokens
from otel_rollout.cli._options import json_option, reads_run
from otel_rollout.cli._output import as_text, json_line, line, lines, print_json
from otel_rollout.cli._reading import opened

_ROLE_STYLES = {"assistant": "bold blue", "tool": "bold yellow"}
_NOT_TRAINED = {
    "masked": "Not trained on. It was in the batch, but masked from the loss",
    "dropped": "Not trained on. It was dropped before the batch",
}
_FIGURES = ("trained_tokens", "mismatch", "mismatch_max", "entropy")
_TOKENS_SHOWN = 3
_PAYLOAD_SHOWN = 300
_MESSAGE_SHOWN = 4000

# Text, and its style.
_Line = tuple[str, str]
_DETAILS = """
A message is cut at 4,000 characters unless you add --full. An image is printed as its type, and only --json holds its
data.
"""


def _payload(value: Any) -> str:
    """As JSON, so that a string has its quotes."""
    return without_base64(printable(json_line(value)))


def _tree(root: Span) -> Iterator[_Line]:
    pending = [(root, "")]
    while pending:
        span, indent = pending.pop()
        for child in reversed(span.children):
            pending.append((child, indent + "  "))
        found = span.attributes
        took = span.outcome if (seconds := span.duration_s) is None else f"{seconds:.3f} s"
        notes = [span.message] if span.message else []
        if keys.OUTPUT_TOKENS in found:
            notes.append(f"{found.get(keys.INPUT_TOKENS, '?')} tokens in, {found[keys.OUTPUT_TOKENS]} out")
        if keys.DRIFT_POSITION in found:
            notes.append(f"DRIFT: differs from the previous turn at token {found[keys.DRIFT_POSITION]}")
        if found.get(keys.HIT_LENGTH_LIMIT):
            notes.append("cut off by the length limit")
        start = f"+{(span.start_ns - root.start_ns) / 1e9:.3f}"
        text = f"{start:>9} {took:>10}  {indent}{span.name} [{span.kind or 'other'}]  {'; '.join(notes)}"
        yield " ".join(text.splitlines()).rstrip(), "red" if span.message else ""
        for name, payload in (("in", span.input), ("out", span.output)) if span.kind == "tool" else ():
            if payload is not None:
                yield f"{'':24}{indent}{name}: {_payload(payload)[:_PAYLOAD_SHOWN]}", "dim"


def _indented(text: str) -> _Line:
    """So that a model cannot pass its text off as ours."""
    return "  " + "\n  ".join(text.splitlines()) if text else "", ""


def _message(message: Message, number: int, whole: bool) -> Iterator[_Line]:
    role, text = role_of(message), message_text(message)
    name = f" ({as_text(message['name'], 80)})" if role == "tool" and message.get("name") else ""
    yield "\n" + " ".join(f"{role}{name}:".splitlines()), _ROLE_STYLES.get(role, "bold")
    yield _indented(as_text(text, None if whole else _MESSAGE_SHOWN))
    if not whole and len(text) > _MESSAGE_SHOWN:
        yield f"--message {number} prints all of it.", "dim"


def _threads(trace: Trace, whole: bool) -> Iterator[_Line]:
    numbers = itertools.count(1)
    for thread in trace.threads:
        if len(trace.threads) > 1 or thread.source != POLICY:
            note = ", without what earlier threads show" if thread.number and thread.source == POLICY else ""
            yield f"\nThread {thread.number} ({thread.source}{note})", "bold underline"
        for message in thread.messages:
            yield from _message(message, next(numbers), whole)


def _calls(trace: Trace) -> Iterator[_Line]:
    for span in trace.root.walk():
        if span.kind in ("llm", "tool", "reward"):
            yield "\n" + " ".join(f"{span.name} [{span.kind}] {span.span_id}".splitlines()), "bold"
            payloads = {"in": span.input, "out": span.output}
            if span.input is None:  # another library's span has them in its attributes
                foreign = read_foreign_span(span.attributes)
                payloads["in"] = foreign.prompt or foreign.tool_arguments
                payloads["out"] = foreign.choices or foreign.tool_result or span.output
            for name, payload in payloads.items():
                if payload is not None:
                    yield _indented(f"{name}: {_payload(payload)}")


def _numbered_message(trace: Trace, number: int) -> Message:
    messages = [message for thread in trace.threads for message in thread.messages]
    if number > len(messages):
        raise RunError(f"trace {trace.trace_id} has {len(messages)} messages, so there is no message {number}")
    return messages[number - 1]


def _training(found: dict[str, Any], tokens: list[TokenValue]) -> Iterator[_Line]:
    reason = " ".join(f": {found['fate_reason']}".splitlines()) if found["fate_reason"] else ""
    if found["fate"] in _NOT_TRAINED:
        yield f"{_NOT_TRAINED[found['fate']]}{reason}", "yellow"
        return
    figures = [f"{name} {as_text(found[name])}" for name in _FIGURES if found[name] is not None]
    if found["fate"] or figures:
        yield ", ".join([f"fate {found['fate'] or 'unknown'}{reason}", *figures]), ""
    for token in tokens:
        spelling = repr(token.text) if token.text is not None else f"id {token.token_id}"
        which = f"token {token.position}" + ("" if token.token_id is None else f" ({spelling})")
        logprobs = f"{as_text(token.logprob)} in the trainer, {as_text(token.sampler_logprob)} in the sampler"
        yield f"  {which}: logprob {logprobs}", "dim"


def _print_trace(trace: Trace, training: list[_Line], links: dict[str, str], whole: bool, calls: bool) -> None:
    found = trace.root.attributes
    identity = ", ".join(f"{key} {found[key]}" for key in keys.IDENTITY if key in found)
    line(f"Trace {trace.trace_id}: {identity}", "bold")
    facts: dict[str, Any] = {
        "outcome": trace.root.outcome,
        "reward": trace.reward,
        **trace.reward_parts,
        **trace.annotations,
    }
    if keys.POLICY_VERSION_MIN in found and isinstance(found.get(keys.STEP), int) and not found.get(keys.VALIDATE):
        facts["staleness"] = found[keys.STEP] - found.get(keys.FIRST_STEP, 1) - found[keys.POLICY_VERSION_MIN]
    line(", ".join(f"{name} {as_text(value, _PAYLOAD_SHOWN)}" for name, value in facts.items()))
    lines(training)
    if trace.fields:
        fields = ", ".join(
            f"{name} {as_text(value, None if whole else _PAYLOAD_SHOWN)}" for name, value in trace.fields.items()
        )
        line(" ".join(f"Fields: {fields}".splitlines()))
    if found.get(keys.BATCH_TIMED):
        line("Generation was batched: these times are the batch's.", "dim")
    line()
    lines(
        _tree(trace.root)
        if trace.root.start_ns != keys.UNKNOWN_TIME_NS
        else [("It was imported without times.", "dim")]
    )
    lines(_calls(trace) if calls else _threads(trace, whole))
    for name, link in links.items():
        line(f"\n{name}: {link}")


@click.command(epilog=_DETAILS)
@click.argument("trace_id", required=False)
@reads_run
@json_option
@click.option("--step", type=int)
@click.option("--sample", help="The sample_index.")
@click.option("--rollout", type=int, help="The rollout_n.")
@click.option("--trial", help="The Tune trial's id.")
@click.option("--validation", is_flag=True, help="Look among validation rollouts, not training ones.")
@click.option("--worst", is_flag=True, help="The lowest reward.")
@click.option("--best", is_flag=True, help="The highest reward.")
@click.option("--slowest", is_flag=True, help="The longest time.")
@click.option("--full", is_flag=True, help="Print every message whole.")
@click.option("--message", type=click.IntRange(1), help="Print only this message, whole. The first is 1.")
@click.option("--calls", is_flag=True, help="Print each call's own input and output in place of the threads.")
def show(run_dir: RunDir, trace_id: str | None, as_json: bool, validation: bool, **given: Any) -> None:
    """One rollout: its spans, conversation, tool calls and reward. Name it by TRACE_ID or by the options."""
    whole, number, calls = given.pop("full"), given.pop("message"), given.pop("calls")
    picks = [name for name in PICKS if given.pop(name)]
    by_options = bool(picks) or any(value is not None for value in given.values())
    if len(picks) > 1 or by_options == bool(trace_id):
        raise click.UsageError("give a trace id, or --step --sample --rollout, or one of --worst, --best and --slowest")
    wanted = {"step": given["step"], "sample_index": given["sample"], "rollout_n": given["rollout"]}
    gc.disable()  # a large trace is millions of objects, none of them garbage
    click.get_current_context().call_on_close(gc.enable)
    with opened(run_dir) as run:
        pick = picks[0] if picks else None
        trace_id = trace_id or find_rollout(run, pick, **wanted, trial=given["trial"], validate=validation)
        trace = run.as_trace(spans := run.spans_of_trace(trace_id), images=True)
        training, tokens = training_of(run, trace.trace_id), worst_tokens(token_values_in(spans), _TOKENS_SHOWN)
    if number and as_json:
        print_json(_numbered_message(trace, number))
    elif number:
        lines(_message(_numbered_message(trace, number), number, whole=True))
    elif as_json:
        identity = {key: trace.root.attributes.get(key) for key in keys.IDENTITY}
        shown = dataclasses.asdict(trace)
        if trace.root.start_ns == keys.UNKNOWN_TIME_NS:
            shown["root"] |= {"start_ns": None, "end_ns": None}
        shown["worst_tokens"] = [token._asdict() for token in tokens]
        print_json({**identity, **shown, **training, "links": backend_links(run_dir, trace)})
    else:
        _print_trace(trace, list(_training(training, tokens)), backend_links(run_dir, trace), whole, calls)
