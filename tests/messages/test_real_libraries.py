"""The libraries' own objects: live, as the encoder records them, and as they dump themselves."""

import pytest

from otel_rollout._messages import (
    StreamAssembler,
    is_stream_chunk,
    message_text,
    read_prompt,
    read_reply,
    read_request,
    read_usage,
)
from tests.messages import samples
from tests.messages.clients import client, transport
from tests.messages.samples import COUNTS, REPLY, assistant, recorded, system, tool, user
from tests.support.workspace import ROOT

pytestmark = pytest.mark.extras
ASKED = {"model": "m", "messages": [user("Lima?")]}


def check_reply(reply, counts=COUNTS):
    for form in (reply, recorded(reply), reply.model_dump(mode="json", warnings=False)):
        assert read_reply(form) == [[REPLY]]
        assert read_usage(form)[:4] == counts
        assert not read_usage(form, 100).hit_length_limit


def check_stream(chunks, counts=COUNTS):
    assembler, kept = StreamAssembler(), []
    for chunk in chunks:
        assert kept or is_stream_chunk(chunk)
        assembler.add(chunk)
        kept.append(recorded(chunk))
    assert not assembler.unknown_chunks
    for form in (assembler.reply(), kept):
        assert read_reply(form) == [[REPLY]]
        assert read_usage(form)[:4] == counts


def test_openai_chat():
    import openai

    chat = client("openai", "OpenAI", samples.CHAT, samples.CHAT_STREAM, samples.CHAT_STREAM).chat.completions
    check_reply(reply := chat.create(**ASKED))
    assert read_usage(reply)[4:] == (("tool_calls",), False, "m", "r1")
    check_stream(chat.create(**ASKED, stream=True))
    with chat.stream(**ASKED) as stream:
        check_stream(stream)
        check_reply(stream.get_final_completion())
    arguments = {
        "messages": [user("Lima?"), reply.choices[0].message],
        "instructions": openai.omit,
        "system": openai.NOT_GIVEN,
    }
    assert read_prompt(recorded(arguments)) == [user("Lima?"), REPLY]
    assert read_request({"model": "m", "max_completion_tokens": openai.omit, "max_tokens": 5}) == ("m", 5)


def test_openai_completions():
    def body(text, reason):
        return {"object": "text_completion", "choices": [{"index": 0, "text": text, "finish_reason": reason}]}

    create = client(
        "openai", "OpenAI", body("a b", "length"), [body("a", None), body(" b", "length")]
    ).completions.create
    for reply in (create(model="m", prompt="q"), list(create(model="m", prompt="q", stream=True))):
        assert read_reply(recorded(reply)) == [[assistant("a b")]]
        assert read_usage(reply).hit_length_limit


def test_openai_responses():
    responses = client("openai", "OpenAI", samples.RESPONSE, *[samples.RESPONSE_STREAM] * 3).responses
    check_reply(reply := responses.create(model="m", input="Lima?"))
    check_stream(responses.create(model="m", input="Lima?", stream=True))
    check_stream(list(responses.create(model="m", input="Lima?", stream=True))[:-1], (None,) * 4)
    with responses.stream(model="m", input="Lima?") as stream:
        check_stream(stream)
        check_reply(stream.get_final_response())
    items = [user("Lima?"), *reply.output, {"type": "function_call_output", "call_id": "c1", "output": "Fog"}]
    found = read_prompt(recorded({"input": items, "instructions": "Be brief."}))
    assert found == [system("Be brief."), user("Lima?"), REPLY, tool("Fog", tool_call_id="c1")]


def test_anthropic():
    messages = client("anthropic", "Anthropic", samples.ANTHROPIC, *[samples.ANTHROPIC_STREAM] * 3).messages
    counts = (30, 9, 20, None)
    check_reply(reply := messages.create(**ASKED, max_tokens=100), counts)
    check_stream(messages.create(**ASKED, max_tokens=100, stream=True), counts)
    with messages.stream(**ASKED, max_tokens=100) as stream:
        check_stream(stream, counts)
        check_reply(stream.get_final_message(), counts)
    result = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Fog"}]},
        {"type": "text", "text": "Go on."},
    ]
    arguments = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [assistant(reply.content), user(result)],
    }
    assert read_prompt(recorded(arguments)) == [
        system("Be brief."),
        REPLY,
        tool("Fog", tool_call_id="c1"),
        user("Go on."),
    ]
    unread = messages.create(**ASKED, max_tokens=100, stream=True)
    assert read_reply(recorded(unread))[0][0].get("name") == "raw_data"


def test_gemini():
    import httpx
    from google import genai
    from google.genai import types

    session = httpx.Client(transport=transport(httpx, [samples.GEMINI, samples.GEMINI_STREAM]))
    gemini = genai.Client(
        api_key="test",
        vertexai=False,
        http_options=types.HttpOptions(base_url="http://127.0.0.1", httpx_client=session),
    )
    check_reply(reply := gemini.models.generate_content(model="m", contents="Lima?"))
    check_stream(gemini.models.generate_content_stream(model="m", contents="Lima?"))
    config = types.GenerateContentConfig(system_instruction="Be brief.", max_output_tokens=7)
    result = types.Content(
        role="user", parts=[types.Part.from_function_response(name="weather", response={"sky": "fog"})]
    )
    arguments = {
        "model": "m",
        "contents": [types.UserContent("Lima?"), reply.candidates[0].content, result],
        "config": config,
    }
    assert read_prompt(recorded(arguments)) == [
        system("Be brief."),
        user("Lima?"),
        REPLY,
        tool('{"sky":"fog"}', name="weather"),
    ]
    assert read_request(arguments) == ("m", 7)
    picture = types.Part.from_bytes(data=bytes(range(256)) * 9, mime_type="image/png")
    assert [*map(message_text, read_prompt(recorded({"contents": [picture, "Ducks?"]})))] == ["[image]\nDucks?"]


def test_langchain():
    from langchain_core import load, messages, outputs, prompt_values

    usage = {
        "input_tokens": 30,
        "output_tokens": 9,
        "total_tokens": 39,
        "input_token_details": {"cache_read": 20},
        "output_token_details": {"reasoning": 4},
    }
    calls = [{"id": "c1", "name": "weather", "args": {"city": "Lima"}}]
    reply = messages.AIMessage(samples.BLOCKS, tool_calls=calls, usage_metadata=usage)
    check_reply(reply)
    single = recorded(outputs.ChatResult(generations=[outputs.ChatGeneration(message=reply)]))
    assert (read_reply(single), read_usage(single)[:4]) == ([[REPLY]], COUNTS)
    result = outputs.LLMResult(generations=[[outputs.ChatGeneration(message=reply)] * 2])
    assert read_reply(recorded(result)) == [[REPLY]] * 2
    assert read_usage(result)[:4] == COUNTS
    chunks = [
        messages.AIMessageChunk("", additional_kwargs={"reasoning_content": "Ask the tool."}),
        messages.AIMessageChunk("Let me "),
        messages.AIMessageChunk(
            "see.", tool_call_chunks=[{"index": 0, "id": "c1", "name": "weather", "args": '{"city":'}]
        ),
        messages.AIMessageChunk("", tool_call_chunks=[{"index": 0, "args": '"Lima"}'}], usage_metadata=usage),
    ]
    check_stream(chunks)
    check_reply(sum(chunks[1:], chunks[0]))
    chat = [
        messages.SystemMessage("Be brief."),
        messages.HumanMessage("Lima?"),
        reply,
        messages.ToolMessage("Fog", tool_call_id="c1"),
    ]
    for form in (
        chat,
        [chat],
        prompt_values.ChatPromptValue(messages=chat),
        load.dumpd(chat),
        messages.messages_to_dict(chat),
    ):
        assert read_prompt(recorded({"input": form})) == [
            system("Be brief."),
            user("Lima?"),
            REPLY,
            tool("Fog", tool_call_id="c1"),
        ]


@pytest.mark.slow
def test_litellm(work):
    folder = ROOT / ".venv-litellm"
    assert (folder / "litellm").is_dir(), "run `make .venv-litellm/stamp`"
    work.add_to_path(ROOT)
    work.env["PYTHONPATH"] = f"{folder}:{work.env['PYTHONPATH']}"
    work.python(f"import {__name__} as tests; tests.check_litellm()", LITELLM_LOCAL_MODEL_COST_MAP="True")


def check_litellm():
    import litellm

    check_reply(litellm.ModelResponse(**samples.CHAT))
    chunks = [litellm.ModelResponseStream(**chunk) for chunk in samples.CHAT_STREAM]
    check_stream(chunks)
    assert read_reply(recorded(litellm.stream_chunk_builder(chunks))) == [[REPLY]]
    both = litellm.Usage(prompt_tokens=30, completion_tokens=9, cache_read_input_tokens=20)
    assert read_usage({"usage": both})[:3] == (30, 9, 20)
