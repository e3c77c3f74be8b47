import time

import pytest

from otel_rollout._messages import Threads, read_messages, read_reply
from otel_rollout._messages.threads import transcript_of
from tests.messages.samples import assistant, call, system, tool, user


def fed(*calls):
    threads = Threads()
    for number, (prompt, reply) in enumerate(calls):
        prompt = [user(prompt)] if isinstance(prompt, str) else read_messages(prompt)
        threads.add_call(str(number), "policy", prompt, read_reply(reply, streamed=False))
    return threads


def shown(threads):
    return [(thread.number, message["content"]) for thread in threads.threads() for message in thread.messages]


Q = [system("S"), user("Q")]
START = [(0, "S"), (0, "Q")]


def test_harmless_differences_continue_a_thread():
    reply = assistant("", reasoning="hm", tool_calls=[call('{"a":1,"b":2}')])
    again = assistant(None, tool_calls=[call('{"b": 2, "a": 1}', id="other")])
    threads = fed((Q, reply), ([*Q, again, tool("T")], "A\n"), ([*Q, again, tool("T"), assistant("A"), user("U")], "B"))
    assert transcript_of(threads.threads()) == [*Q, reply, tool("T"), assistant("A\n"), user("U"), assistant("B")]
    assert [(thread.source, thread.span_ids) for thread in threads.threads()] == [("policy", list("0001122"))]


def test_a_judge_is_apart():
    threads = fed((Q, "A"))
    threads.add_call("j", "judge", [user("Grade")], [[assistant("PASS")]])
    assert transcript_of(threads.threads()) == [*Q, assistant("A")]
    assert threads.threads()[1].messages == [user("Grade"), assistant("PASS")]


@pytest.mark.parametrize(
    ("calls", "expected"),
    {
        "compacted": ([(Q, "A"), ([system("S"), user("Summary")], "B")], [(0, "A"), (1, "Summary"), (1, "B")]),
        "sampled twice": ([(Q, "A"), (Q, "A")], [(0, "A"), (1, "A")]),
        "retried": ([(Q, None), (Q, "A")], [(0, "A")]),
        "second choice goes on": (
            [(Q, ["A", "B"]), ([*Q, assistant("B"), user("U")], "C")],
            [(0, "A"), (1, "B"), (1, "U"), (1, "C")],
        ),
        "branches": (
            [(Q, "A"), ([*Q, assistant("A"), user("U")], "B"), ([*Q, assistant("A"), user("V")], "C")],
            [(0, "A"), (0, "U"), (0, "B"), (1, "V"), (1, "C")],
        ),
        "sub-agent": (
            [(Q, "A"), ([user("Sub")], "B"), ([*Q, assistant("A"), tool("B")], "C")],
            [(0, "A"), (0, "B"), (0, "C"), (1, "Sub"), (1, "B")],
        ),
        "dropped thinking": (
            [(Q, "<think>t</think>A"), ([*Q, assistant("A"), user("U")], "B")],
            [(0, "<think>t</think>A"), (1, "U"), (1, "B")],
        ),
        "parsed tool call": (
            [(Q, "A <tool_call>weather</tool_call>"), ([*Q, assistant("A", tool_calls=[call()]), tool("T")], "B")],
            [(0, "A <tool_call>weather</tool_call>"), (1, "T"), (1, "B")],
        ),
        "window with equal results": (
            [(Q, "A"), ([*Q, assistant("A"), tool("ok")], "A"), ([Q[0], assistant("A"), tool("ok")], "B")],
            [(0, "A"), (0, "ok"), (0, "A"), (1, "ok"), (1, "B")],
        ),
        "another model's turn": (
            [(Q, "A"), ([*Q, assistant("Z"), user("U")], "B")],
            [(0, "A"), (1, "Z"), (1, "U"), (1, "B")],
        ),
        "prefilled reply": (
            [([*Q, assistant("So")], " A"), ([*Q, assistant("So A"), user("U")], "B")],
            [(0, "So"), (0, " A"), (1, "U"), (1, "B")],
        ),
        "no history is kept": (
            [(Q, "A"), ([Q[0], user("Wall")], "B"), ([Q[0], user("Door")], "C"), ([Q[0], user("Wall")], "D")],
            [(0, "A"), (1, "Wall"), (1, "B"), (2, "Door"), (2, "C"), (3, "Wall"), (3, "D")],
        ),
    }.values(),
)
def test_chats(calls, expected):
    assert shown(fed(*calls)) == START + expected


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (
            [("Q ", "A"), ("Q A\nT ", "B"), ("Q A\nT B U", "C")],
            [(0, "Q "), (0, "A"), (0, "T"), (0, "B"), (0, "U"), (0, "C")],
        ),
        ([("Q", "A"), ("Q\nAssistant: A\nT", "B")], [(0, "Q"), (0, "A"), (0, "T"), (0, "B")]),
        (
            [("Q:files? ", "<think>list them</think>RUN ls"), ("Q:files? RUN ls OUT:notes.txt ", "One file.")],
            [(0, "Q:files? "), (0, "<think>list them</think>RUN ls"), (1, "OUT:notes.txt"), (1, "One file.")],
        ),
        (
            [("Q<think>\n", "t</think>A"), ("QA T<think>\n", "u</think>B"), ("QA TB T<think>\n", "C")],
            [(0, "Q<think>\n"), (0, "t</think>A"), (1, "T<think>"), (1, "u</think>B"), (2, "T<think>"), (2, "C")],
        ),
        ([("Q", "A"), ("Q and more", "B")], [(0, "Q"), (0, "A"), (1, "Q and more"), (1, "B")]),
        ([("Q", "A"), ("Q", "B"), ("QA T", "C")], [(0, "Q"), (0, "A"), (0, "T"), (0, "C"), (1, "B")]),
        ([("Q", "A"), ("QA T", "B"), ("QA U", "C")], [(0, "Q"), (0, "A"), (0, "T"), (0, "B"), (1, "U"), (1, "C")]),
        (
            [("Q", "A"), ("QA T", None), ("QA T", "B"), ("QA TB U", "C")],
            [(0, "Q"), (0, "A"), (0, "T"), (0, "B"), (0, "U"), (0, "C")],
        ),
        (
            [("Q", "A"), ("QA T", "B"), ("QA T", "C"), ("QA TC U", "D")],
            [(0, "Q"), (0, "A"), (0, "T"), (0, "B"), (1, "C"), (1, "U"), (1, "D")],
        ),
    ],
)
def test_plain_text(calls, expected):
    assert shown(fed(*calls)) == expected


def test_a_tool_spans_result_is_shown_until_a_prompt_has_it():
    reply = assistant("", tool_calls=[call()])
    threads = fed((Q, reply))
    threads.add_tool_result("t", "policy", "weather", {"sky": "fog"})
    (thread,) = threads.threads()
    assert thread.messages[3:] == [tool('{"sky":"fog"}', tool_call_id="c1", name="weather")]
    assert thread.span_ids[3:] == ["t"]
    threads.add_call("s", "policy", [*Q, reply, tool("Fog")], [[assistant("A")]])
    assert transcript_of(threads.threads()) == [*Q, reply, tool("Fog"), assistant("A")]


def test_a_tool_spans_result_that_is_the_next_prompt_is_shown_once():
    threads = fed((Q, "A"))
    threads.add_tool_result("t", "policy", "step", "Wall")
    threads.add_call("s", "policy", [Q[0], user("Wall")], [[assistant("B")]])
    assert shown(threads) == [*START, (0, "A"), (1, "Wall"), (1, "B")]


def test_a_later_prompt_supplies_a_reply_that_was_unreadable():
    assert shown(fed((Q, {"odd": 1}), ([*Q, assistant("A"), user("U")], "B")))[2:] == [
        (0, '[raw data] {"odd":1}'),
        (0, "A"),
        (0, "U"),
        (0, "B"),
    ]


@pytest.mark.parametrize("thought", ["", "<think>t</think>"])
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("window", [1000, 10])
def test_300_turns(thought, as_text, window):
    history, calls = [], []
    for turn in range(300):
        chat = [user("Q"), *history[-window:]]
        calls.append(("\n".join(each["content"] for each in chat) if as_text else chat, f"{thought}{turn} {'a' * 300}"))
        history += [assistant(f"{turn} {'a' * 300}"), tool("the same result every time")]
    start = time.process_time()
    transcript = transcript_of(fed(*calls).threads())
    assert time.process_time() - start < 5
    assert len(transcript) == 600
