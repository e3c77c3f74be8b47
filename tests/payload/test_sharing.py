"""Whatever a history has seen, a payload that refers to it gives the JSON that the plain encoder does."""

import dataclasses
import json
import random
import threading

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.history import History
from otel_rollout._payload.json_text import SharedJson
from otel_rollout._payload.pieces import TemplateParser

WORDS = ["plain ", 'a "quote"\n', "é😀", "\\", "\x01\x1d", "password=hunter2hunter2 ", "Bearer ", "12,"]


class Reply(pydantic.BaseModel):
    role: str = "assistant"
    content: str
    parts: list = []


@dataclasses.dataclass
class Note:
    role: str
    content: object


class Plain:
    def __init__(self, content):
        self.role, self.content = "user", content


def text(rng, size):
    return "".join(rng.choices(WORDS, [200, 5, 5, 5, 5, 1, 1, 5], k=size))


def message(rng):
    content = text(rng, rng.choice([1, 20, 500]))
    return rng.choice(
        [
            {"role": "user", "content": content},
            {"role": "user", "content": "again"},
            {"role": "tool", "content": [{"type": "text", "text": content}], "n": 1, "ids": list(range(20))},
            {"role": "user", "content": content, "score": np.float32(1), "blob": b"x" * 300},
            Reply(content=content),
            Note("user", [content]),
            Plain(content),
        ]
    )


def edit_message(rng, each):
    fields = each if type(each) is dict else vars(each)
    if "n" in fields:
        fields["n"] = rng.choice([1, 1.0, True, 0.0, -0.0])
        fields["ids"][1] = rng.choice([1, True, 1.0])
    elif type(fields["content"]) is list:
        fields["content"].append("more")
    elif "parts" in fields:
        fields["parts"].append(1)
    else:
        fields["content"] += "!"


def step(rng, state):
    chat, ids, mask = state["chat"], state["ids"], state["mask"]
    chat += [message(rng) for _ in range(rng.randrange(4))]
    ids += [rng.randrange(50) for _ in range(rng.choice([0, 1, 300, 3000]))]
    mask += [rng.choice([0, 1, float("nan")])] * rng.choice([0, 400])
    state["text"] += text(rng, rng.choice([0, 3, 400]))
    change = rng.randrange(12)
    if change < 3 and chat:
        edit_message(rng, rng.choice(chat))
    elif change == 3:
        del chat[: rng.randrange(3)], ids[: rng.randrange(3)]
    elif change == 4 and ids:
        ids[rng.randrange(len(ids))] = rng.choice([7, 70, True, None, [1, 2], "a,b"])
    elif change == 5:
        del chat[-2:], ids[-5:]
        state["text"] = state["text"][:-9]
    elif change == 6:
        ids[:] = [each for each in ids if type(each) is int]
    return state | {"response": ids[300:], "other": chat[1::2]}


@pytest.mark.parametrize("seed", range(25))
def test_a_payload_is_the_same_whatever_came_before(seed):
    rng, encoder, history, parser = random.Random(seed), Encoder(8 << 20, hurried=False), History(), TemplateParser()
    state, made = {"chat": [], "ids": [], "mask": [], "text": ""}, []
    for _ in range(25):
        value = step(rng, state)
        made.append((encoder.encode_for_journal(value, history), encoder.encode(value)))
    assert any(type(shared) is SharedJson for shared, _ in made)
    for shared, plain in made:
        assert (shared.whole(), shared.is_cut) == (plain, plain.is_cut)
        if type(shared) is SharedJson:
            assert len(shared) == len(plain.encode())
            assert parser.parse(shared.template, shared.pieces()) == json.loads(plain)


def test_threads_may_share_a_history():
    encoder, history, wrong = Encoder(8 << 20), History(), []

    def converse(name):
        chat, ids = [{"role": "system", "content": "same"}] * 6, list(range(600))
        for turn in range(150):
            chat.append({"role": "user", "content": f"{name} {turn}"})
            ids += [name, turn]
            if json.loads(encoder.encode_for_journal([chat, ids], history).whole()) != [chat, ids]:
                wrong.append((name, turn))

    threads = [threading.Thread(target=converse, args=(name,)) for name in range(6)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert not wrong


def test_a_credential_that_straddles_two_turns_is_masked():
    encoder, history, start = Encoder(8 << 20), History(), "words " * 1000 + "Authorization: Bearer"
    encoder.encode_for_journal(start, history)
    assert "hunter2" not in encoder.encode_for_journal(start + " hunter2hunter2hunter2", history).whole()


def test_what_is_shared_counts_against_the_limit():
    encoder, history, chat = Encoder(20_000), History(), []
    for turn in range(40):
        chat.append({"role": "user", "content": f"{turn} " * 400})
        payload = encoder.encode_for_journal(chat, history)
        assert len(payload.whole().encode()) <= 20_000
    assert payload.is_cut


def test_a_chat_that_takes_too_long_is_cut_visibly_after_what_is_known():
    encoder, history = Encoder(1 << 23), History()
    chat = [{"role": "user", "content": str(turn)} for turn in range(10)]
    encoder.encode_for_journal(chat, history)
    payload = encoder.encode_for_journal(chat + [{"role": "user", "content": ["a"] * 30}] * 100_000, history)
    *shown, mark = json.loads(payload.whole())
    assert (shown[:10], payload.is_cut) == (chat, True)
    assert mark == f"[cut: {100_010 - len(shown)} more items]"


SMALL = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a", "token=abcdefgh", "é", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(lambda some: [1] * 20 + some + [1] * 50)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["a", "b", "password", 1]), SMALL) | SMALL)
def test_a_small_value_is_written_as_the_walk_writes_it(value):
    encoder = Encoder(8 << 20)
    walked = encoder.encode(value)
    assert encoder.encode_for_journal(value) == walked
