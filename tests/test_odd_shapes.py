"""Messages of any shape, from recording through every command and every page."""

import json
import random

import pytest
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider

from otel_rollout import configure, rollout_trace_attr, rollout_trace_op, set_reward, shutdown
from otel_rollout.analysis import open_run
from otel_rollout.cli import main
from tests.support.viewer import viewing

SEED, STEPS, SAMPLES, SIBLINGS = 0, 3, 8, 4
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
PARTS = [
    {"type": "text", "text": "look"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}},
    {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "2"}]},
    {"type": "thinking", "thinking": "hm"},
    {"function_call": {"name": "add", "args": {"a": 1}}},
]
ASKED, ANSWER = {"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}
CHAT = [ASKED, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "2"}]
PROMPTS = [
    {"messages": [ASKED]},
    {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "add"}}]},
    {"messages": [{"role": "user", "content": PARTS}], "system": "be brief"},
    {"contents": [{"role": "user", "parts": PARTS}]},
    {"input": [ASKED, {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}]},
    {"prompt": "question"},
    {"prompt_ids": [1, 2, 3]},
]
LOGPROBS = {"content": [{"token": "a", "logprob": -1.0}]}
REPLIES = [
    "answer",
    {"choices": [{"message": ANSWER, "finish_reason": "stop", "logprobs": LOGPROBS}], "usage": {"prompt_tokens": 1}},
    {"choices": [{"message": {"role": "assistant", "reasoning": "hm", "tool_calls": [CALL]}}]},
    {"type": "message", "role": "assistant", "content": PARTS},
    {"candidates": [{"content": {"parts": PARTS}}]},
    [{"choices": [{"index": 0, "delta": {"content": "a", "tool_calls": [CALL]}}]}] * 2,
    {
        "token_ids": [4, 5, 6],
        "log_probs": [-1.0] * 3,
        "prompt_text": "q",
        "response_text": "a",
        "special_tokens": ["<"],
    },
]
WHOLE = {"messages": [*CHAT, ANSWER], "prompt_ids": [1], "response_ids": [2, 3, 4], "response_mask": [1, 0, 1]}
DEEP = '{"a": ' * 1000 + "1" + "}" * 1000
ODD = [
    None,
    "",
    " ",
    0,
    -1.5,
    True,
    float("nan"),
    2**70,
    [],
    {},
    [None],
    [[]],
    [{}],
    {"": None},
    "\x00",
    "\ud800",
    b"\xff",
]
ODD += ["user", "raw_data", "[cut: 1]", '{"a": 1e999}', DEEP, [1, "a", 2], ASKED, [ANSWER], CALL]


def spoiled(value, rng, rate):
    """A copy in which some keys are missing, and some values are empty or of another type."""
    if rng.random() < rate:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: spoiled(item, rng, rate) for key, item in value.items() if rng.random() > rate / 2}
    return [spoiled(item, rng, rate) for item in value] if isinstance(value, list) else value


def call(kind, arguments, result):
    arguments = arguments if isinstance(arguments, dict) else {"messages": arguments}
    rollout_trace_op(lambda **kwargs: result, name="add", kind=kind)(**arguments)


def odd_rollout(rng, rollout, tracer):
    rate = rng.choice([0.03, 0.1, 0.3])

    def odd(*shapes):
        return spoiled(rng.choice(shapes), rng, rate)

    def foreign_call():
        given = {"gen_ai.input.messages": odd(CHAT), "gen_ai.output.messages": odd([ANSWER])}
        attributes = {name: json.dumps(value, default=str) for name, value in given.items()}
        tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", **attributes}).end()

    def model_call():
        call("llm", odd(*PROMPTS), odd(*REPLIES))

    actions = [
        *[model_call] * 5,
        foreign_call,
        rollout_trace_op(model_call, name="judge", kind="reward"),
        lambda: call("tool", odd({"a": 1}), odd(PARTS, "2")),
        lambda: call("op", odd({"raw_prompt": CHAT}), odd(WHOLE)),
        lambda: rollout.set_input(odd({"messages": CHAT}, CHAT)),
        lambda: rollout.set_output(odd(WHOLE, CHAT)),
    ]
    for action in rng.choices(actions, k=rng.randint(1, 5)):
        action()
    set_reward(rng.random())


def record(work, rollouts, provider=None):
    """`rollouts` maps each one's sample, step and number to what it does."""
    configure(directory=work.traces, run_id="odd", exporters="none", tracer_provider=provider)
    for identity, act in rollouts.items():
        with rollout_trace_attr(*identity) as rollout:
            act(rollout)
    shutdown()


def command(work, *words):
    done = CliRunner().invoke(main, [*map(str, words), "--dir", str(work.traces)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.slow
def test_no_shape_breaks_a_command_or_a_page(work, caplog):
    rng, steps = random.Random(SEED), range(1, STEPS + 1)
    identities = [(sample, step, n) for step in steps for sample in range(SAMPLES) for n in range(SIBLINGS)]
    tracer = (provider := TracerProvider()).get_tracer("another library")
    rollouts = dict.fromkeys(identities, lambda rollout: odd_rollout(rng, rollout, tracer))
    # One rollout with many shapes, for the commands that show one at a time.
    rollouts[0, 1, 0] = lambda rollout: [odd_rollout(rng, rollout, tracer) for _ in range(40)]
    rollouts[0, 1, 1] = lambda _: call("llm", {"messages": [{"role": "user", "content": ""}]}, "answer")
    deep = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": DEEP}}]}
    rollouts[0, 1, 2] = lambda _: call("llm", {"messages": [ASKED]}, deep)
    record(work, rollouts, provider)

    one = ("--step", 1, "--sample", 0)
    shown = json.loads(command(work, "show", *one, "--rollout", 1, "--json"))
    assert shown["transcript"] == shown["root"]["output"]["messages"] == [{"role": "user", "content": ""}, ANSWER]
    searched = json.loads(command(work, "grep", "answer", "--json"))
    assert [each["rollouts"] for each in searched["steps"]] == [SAMPLES * SIBLINGS] * STEPS
    for words in (
        *(["runs"], ["status"], ["summary"], ["findings"], ["grep", "."], ["compare", "odd", "odd"], ["report"]),
        *(["show", *one, "--rollout", 0, flag] for flag in ("--full", "--calls", "--json")),
        *(["group", *one], ["group", "--sample", 0], ["sql", "FROM messages JOIN flags USING (trace_id)"]),
        *(["dataset", "--format", form, "-o", work.path / form] for form in ("sft", "preference")),
    ):
        command(work, *words)
    assert "could not be parsed" not in caplog.text

    with viewing(work.traces) as viewer:
        for page in ("", "/status", "/overview", "/curves", "/config", "/choices", "/steps/1"):
            viewer.ask(f"runs/odd{page}")
        assert viewer.rows("odd", text="answer")
        viewer.ask("compare", a="odd", b="odd")
        assert viewer.ask("runs/odd/dataset", {}, format="sft")["examples"]
        for trace_id, sample, number in work.sql("SELECT trace_id, sample_index, rollout_n FROM rollouts"):
            page = viewer.ask(path := f"runs/odd/rollouts/{trace_id}")
            parts = ["tokens", f"spans/{page['spans'][-1]['span_id']}"]
            for part in [*parts, "group", "prompt"] if sample == number == 0 else parts:
                viewer.ask(f"{path}/{part}")


def test_a_rollout_that_cannot_be_parsed_is_raw_data_and_said_once(work, monkeypatch, caplog):
    record(work, {(0, 1, n): lambda _: call("llm", {"messages": [ASKED]}, "answer") for n in range(2)})
    monkeypatch.setattr("otel_rollout._messages.rollout_threads.read_prompt", lambda *_: {}["gone"])
    assert "2 messages in 2 of 2 rollouts" in command(work, "grep", "answer", "--role", "raw")
    with open_run(work.traces) as run:
        trace = run.trace(run.sql("rollouts")[0]["trace_id"])
    assert (trace.parse_error, trace.transcript[-1]["content"]) == ("KeyError: 'gone'", "[raw data] answer")
    assert caplog.text.count("could not be parsed") == 1
