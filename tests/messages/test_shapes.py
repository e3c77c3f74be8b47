"""Wire forms, and stand-ins for the engines' objects."""

from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_rollout._messages import (
    Threads,
    count_tokens,
    engine_output_as_data,
    is_raw,
    message_row,
    message_text,
    read_foreign_span,
    read_prompt,
    read_reply,
    read_request,
    read_usage,
    sequence_lengths,
)
from tests.messages import samples
from tests.messages.samples import REPLY, assistant, call, chat_chunk, recorded, system, user

CHAT = [user("Peru?")]


class RequestOutput:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __repr__(self):
        return "RequestOutput(request_id=0, prompt='Peru?')"


def vllm(text, ids, reason=None, index=0):
    output = SimpleNamespace(index=index, text=text, token_ids=ids, finish_reason=reason, stop_reason=None)
    return RequestOutput(
        request_id="0",
        prompt="Peru?",
        prompt_token_ids=[1, 2],
        outputs=[output],
        finished=bool(reason),
        num_cached_tokens=1,
    )


def sglang(text, ids, count, reason=None):
    return {
        "text": text,
        "output_ids": ids,
        "meta_info": {"prompt_tokens": 2, "completion_tokens": count, "finish_reason": reason and {"type": reason}},
    }


@pytest.mark.parametrize("name", ["CHAT", "RESPONSE", "ANTHROPIC", "GEMINI"])
@pytest.mark.parametrize("suffix", ["", "_STREAM"])
def test_wire_forms(name, suffix):
    output = getattr(samples, name + suffix)
    assert read_reply(output) == [[REPLY]]
    usage = read_usage(output)
    assert (*usage[:3], usage.model, usage.response_id) == (30, 9, 20, "m", "r1")


@pytest.mark.parametrize(
    "arguments",
    [
        {"messages": CHAT},
        {"kwargs": {"messages": CHAT}},
        {"dialogue": CHAT, "tools": [{"type": "function"}]},
        {"args": [CHAT]},
        {"args": ["Peru?"]},
        {"args": ["model-1", CHAT]},
        {"request": {"body": {"messages": CHAT}}},
        {"prompt": "Peru?"},
        {"prompts": ["Peru?"]},
        {"q": "Peru?", "n": 1},
        {"q": "Peru?", "request_id": "ab"},
        {"input": [["human", "Peru?"]]},
        {"chats": [CHAT]},
        {"history": [], "message": "Peru?"},
    ],
)
def test_the_prompt_under_any_argument(arguments):
    assert read_prompt(arguments) == CHAT


def test_prompts_from_several_arguments_or_the_output():
    assert read_prompt({"history": CHAT, "message": "Well?", "system": "Hush."}) == [
        system("Hush."),
        *CHAT,
        user("Well?"),
    ]
    assert read_prompt({"prompt_ids": [1], "request_id": "ab"}, {"prompt_text": "Peru?"}) == CHAT
    for arguments in (
        {"prompt_ids": [1], "tag": "ab"},
        {"prompts": ["a", "b"]},
        {"messages": [CHAT, CHAT]},
        {"args": ["model-1", "Peru?"]},
    ):
        assert [*map(is_raw, read_prompt(arguments))] == [True]


@pytest.mark.parametrize(
    "output",
    [
        "Lima.",
        ["Lima."],
        {"text": "Lima."},
        {"response_text": "Lima.", "token_ids": [1]},
        {"message": assistant("Lima.")},
        {"messages": [*CHAT, assistant("Lima.")]},
        [{"generated_text": "Peru?Lima."}],
        [{"generated_text": [*CHAT, assistant("Lima.")]}],
        ["Lima.", {"prompt_tokens": 1}],
        [vllm("Lima.", [3], "stop")],
        sglang("Lima.", [3], 1, "stop"),
    ],
)
def test_replies(output):
    assert read_reply(recorded(engine_output_as_data(output)), CHAT) == [[assistant("Lima.")]]


@pytest.mark.parametrize(
    "output",
    [
        {"score": 1},
        7,
        [1, 2],
        {"text": {"format": "x"}},
        {"error": "busy", "message": "Retry."},
        {"status": 503, "message": "Retry."},
        {"token_ids": [1, 2]},
        ["Lima", "Quito"],
        iter(()),
        vllm("Lima.", [3], "stop"),
        "[cut: too large to record]",
    ],
)
def test_an_unknown_reply_is_raw(output):
    [[message]] = read_reply(recorded(output))
    assert is_raw(message) and message_row(message)["role"] == "raw" and message_text(message).startswith("[raw data]")


def test_lists_of_strings():
    assert read_reply(["Blue ", "sky"]) == read_reply(["Bl", "ue sky"], streamed=True) == [[assistant("Blue sky")]]
    assert read_reply(["a", "b"], streamed=False) == [[assistant("a")], [assistant("b")]]


def test_a_stream_of_unknown_chunks_is_raw():
    [[message]] = read_reply([{"text": "a"}, {"text": "b"}], streamed=True)
    assert is_raw(message)


def test_images():
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAECAwQF" * 99}}
    [message] = read_prompt({"messages": [user([picture, {"type": "text", "text": "Ducks?"}])]})
    assert message["content"][0]["image_url"]["url"].startswith("data:image/png;base64,AAEC")
    assert message_text(message) == message_row(message)["text"] == "[image: image/png]\nDucks?"
    assert "AAECAwQF" not in message_text(read_reply({"odd": picture})[0][0])


@pytest.mark.parametrize(
    ("chunks", "text", "count"),
    [
        ([vllm("a", [1]), vllm("ab", [1, 2]), vllm("ab", [1, 2, 0], "stop")], "ab", 3),
        ([vllm("a", [1]), vllm("a", [1, 0], "stop")], "a", 2),
        ([vllm("a", [1]), vllm("a", [1]), vllm("a", [1], "length")], "aaa", 3),
        ([vllm("a", [1]), vllm("ab", [2]), vllm("", [0], "stop")], "aab", 3),
        ([sglang("a", [1], 1), sglang("ab", [2], 2), sglang("abc", [3], 3, "length")], "abc", 3),
        ([sglang("a", [1], 1), sglang("ab", [1, 2], 2), sglang("a", [1, 2, 3], 3, "stop")], "a", 3),
        ([sglang("a", [1], 1), sglang("ab", [2], 2), sglang("c", [3], 3, "stop")], "aabc", 3),
        ([sglang("a", [1], 1), sglang("ab", [2], 2), sglang("", [0], 3, "stop")], "aab", 3),
    ],
)
def test_engine_streams(chunks, text, count):
    assert read_reply(chunks) == [[assistant(text)]]
    assert read_usage(chunks)[:2] == (2, count)


def test_streams_with_several_choices_and_calls():
    chunks = [chat_chunk({"content": text}, index=index) for index, text in enumerate("ab")] * 2
    assert read_reply(chunks) == [[assistant("aa")], [assistant("bb")]]
    calls = [call(id="c1"), call(id="c2")]
    assert read_reply([chat_chunk({"tool_calls": [{"index": 0, **each}]}) for each in calls]) == [
        [assistant("", tool_calls=calls)]
    ]
    assert read_reply([*chunks[:1], "[cut: 9 more items]"]) == [[assistant("a[cut: 9 more items]")]]
    assert read_usage(samples.ANTHROPIC_STREAM[:5]).output_tokens is None


@pytest.mark.parametrize(
    ("output", "hit"),
    [
        ({"choices": [{"finish_reason": "length"}]}, True),
        (sglang("a", [], 8, "length"), True),
        ({"choices": [{"finish_reason": "stop"}] * 2, "usage": {"completion_tokens": 12}}, False),
        ({"choices": [{}] * 2, "usage": {"completion_tokens": 12}}, False),
        ({"token_ids": [1] * 10, "stop_reason": "completed"}, True),
        ({"token_ids": [1] * 10, "finish_reason": "stop"}, False),
        ({"response_ids": [1] * 12, "response_mask": [1] * 4 + [0] * 8}, False),
        ({"stop_reason": "max_tokens"}, True),
        ({"candidates": [{"finishReason": "MAX_TOKENS"}]}, True),
        (samples.RESPONSE | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, True),
    ],
)
def test_the_length_limit(output, hit):
    assert read_usage(output, 10).hit_length_limit is hit


def test_requests():
    assert read_request({"kwargs": {"model": "m", "sampling_params": SimpleNamespace(max_tokens=5)}}) == ("m", 5)
    assert read_request({"model": object(), "max_tokens": True}) == (None, None)


@pytest.mark.extras
def test_padding_and_masks():
    import numpy as np

    ids, mask = [[0, 0, 5], [6, 0, 7]], [[0, 0, 1], [1, 1, 1]]
    for form in (list, np.array):
        assert sequence_lengths(form(ids), form(mask)) == sequence_lengths(form(ids), pad_id=0) == [1, 3]
        assert count_tokens(form([5, 0, 0]), pad_id=0, pad_ends=True) == 2
        assert count_tokens(form([[5, 6]])) == 2
    assert count_tokens(np.array(ids)) is None
    on_device = type("Tensor", (), {"shape": (1, 3), "is_cpu": False})()
    assert (count_tokens(on_device), count_tokens(on_device, on_device)) == (3, None)


NAMES = "role content type text parts choices message messages delta tool_calls function usage output outputs candidates generations meta_info index image source data kwargs args name id system response generated_text token_ids chunk events input.value gen_ai.input.messages gen_ai.output.messages"
WORDS = "user assistant tool text image tool_use tool_result reasoning function_call message_start content_block_delta response.completed AIMessageChunk chunk"
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from([*WORDS.split(), ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4),
    max_leaves=15,
)


@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(VALUES)
def test_any_json_is_read_without_an_error(value):
    threads, prompt = Threads(), read_prompt(value)
    threads.add_call("s", "policy", prompt, read_reply(value, prompt))
    read_usage(value, 1), read_request(value), read_reply([value], streamed=True)
    read_foreign_span({"gen_ai.operation.name": "chat", **(value if isinstance(value, dict) else {})})
    assert all(isinstance(message_text(message), str) for thread in threads.threads() for message in thread.messages)
