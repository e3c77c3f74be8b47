import collections
import dataclasses
import enum
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.json_text import CutJsonText


def recorded(value, limit=8 << 20, **options):
    text = Encoder(limit, **options).encode(value)
    assert len(text.encode()) <= limit
    return json.loads(text, parse_constant=pytest.fail)


class Turn(pydantic.BaseModel):
    ids: list[int]
    api_key: str = "sk-1"


@dataclasses.dataclass
class Point:
    x: float
    tags: set


class Hostile:
    def __repr__(self):
        raise RuntimeError


class Client:
    def __repr__(self):
        return "Client(url='u', api_key='sk-123')"


class Plain:
    def __init__(self):
        self.shown, self._hidden = 1, 2


class OnGpu:
    shape, dtype, device, is_cpu = (3,), "float16", "cuda:0", False

    def tolist(self):
        raise AssertionError("this would wait for the device")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a\ud800b", "a\\ud800b"),
        ({"\ud800": 1}, {"\\ud800": 1}),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        ([0.5] * 10 + [float("nan")] + [0.5] * 20, [0.5] * 10 + ["NaN"] + [0.5] * 20),
        ([1] * 10 + [2**70] + [1] * 20, [1] * 10 + [str(2**70)] + [1] * 20),
        ([1] * 3 + [{"password": "p"}] + [1] * 20, [1] * 3 + [{"password": "[masked]"}] + [1] * 20),
        ({1: "a", "1": "b", None: "c"}, {"1 (int)": "a", "1": "b", "None": "c"}),
        (b"\xff\x00", "b'\\xff\\x00'"),
        (Path("/a/b"), "/a/b"),
        (enum.Enum("Colour", "RED").RED, "RED"),
        (collections.namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        (Turn(ids=[1, 2]), {"ids": [1, 2], "api_key": "[masked]"}),
        (Point(np.float32(0.5), {"t"}), {"x": 0.5, "tags": ["t"]}),
        ([np.int64(3), np.bool_(True), np.array([[1, 2]]), np.array(np.nan)], [3, True, [[1, 2]], "NaN"]),
        ([Hostile(), 1], ["<Hostile: unreadable, RuntimeError>", 1]),
        (Client(), "Client(url='u', api_key=[masked])"),
        (Plain(), {"shown": 1}),
        (OnGpu(), {"type": "OnGpu", "shape": [3], "dtype": "float16", "device": "cuda:0"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_odd_values_are_readable(value, expected):
    assert recorded(value) == expected


def test_a_cycle_is_named_but_a_shared_value_is_not_one():
    shared, loop = [1], {}
    loop |= {"self": loop, "a": shared, "b": shared}
    assert recorded(loop) == {"self": "[cycle]", "a": [1], "b": [1]}


def test_an_iterator_is_not_consumed():
    numbers = iter([1, 2])
    assert "iterator" in recorded(numbers)
    assert list(numbers) == [1, 2]


def test_a_large_array_is_only_described():
    found = recorded(np.zeros((5000, 5000), np.float32))
    assert (found["shape"], found["dtype"]) == ([5000, 5000], "float32")


@pytest.mark.parametrize(
    "key", ["api_key", "Authorization", "X-Api-Key", "OPENAI_API_KEY", "db password", "hf_token", "clientSecret"]
)
def test_credentials_are_masked(key):
    assert recorded([{"deep": {key: "x"}}]) == [{"deep": {key: "[masked]"}}]


def test_tokens_of_text_are_not_credentials():
    value = {"token_ids": [1], "max_tokens": 5, "eos_token": "<|im_end|>", "token": " the", "tokenizer": "gpt2"}
    assert recorded(value) == value
    assert recorded({"token": "hf_abcdefghijklmnop"}) == {"token": "[masked]"}


def test_users_add_keys_or_a_function():
    assert recorded({"Patient-ID": 7}, mask_keys=["patient_id"]) == {"Patient-ID": "[masked]"}
    assert recorded({"a": "x"}, mask=lambda value: {"a": value["a"].upper()}) == {"a": "X"}


def test_a_mask_function_that_raises_records_nothing():
    assert "secret" not in recorded("secret", mask=lambda value: 1 / 0)


def test_logprobs_give_way_before_ids_and_text_last():
    value = {"logprobs": [-0.123456] * 8000, "ids": [12345] * 8000, "text": "x" * 30_000, "answer": 4}
    found = recorded(value, 100_000)
    assert (found["ids"], found["text"], found["answer"]) == (value["ids"], value["text"], 4)
    assert found["logprobs"][-1] == f"[cut: {8001 - len(found['logprobs'])} more items]"
    tighter = recorded(value, 50_000)
    assert tighter["text"] == value["text"]
    assert tighter["ids"][-1].startswith("[cut:")


@pytest.mark.parametrize(
    "huge", [lambda n: "é" * n, lambda n: [7] * n, lambda n: [{"a": "b"}] * n], ids=["text", "ids", "rows"]
)
def test_cutting_takes_memory_that_does_not_grow_with_the_excess(huge):
    value = {"huge": huge(20_000_000), "logprobs": [0.5] * 20, "answer": "kept"}
    tracemalloc.start()
    text = Encoder(50_000).encode(value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = json.loads(text)
    assert isinstance(text, CutJsonText)
    assert (found["answer"], found["logprobs"]) == ("kept", [0.5] * 20)
    assert len(text.encode()) > 20_000
    assert "[cut: " in text
    assert peak < 8_000_000, "a single copy of the value would be 20 MB or more"


def nested(leaves, keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=12) | st.dictionaries(keys, inner), max_leaves=30
    )


JSON_LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
ANY_TEXT = st.text(st.characters(), max_size=30) | st.builds(
    str.__mul__, st.text(st.characters(), max_size=3), st.integers(0, 2000)
)
NUMBER_LISTS = st.builds(list.__mul__, st.lists(st.integers() | st.floats(), max_size=3), st.integers(0, 500))


@given(nested(JSON_LEAVES, st.text("xyzé\n", max_size=4)))
def test_json_values_come_back_unchanged(value):
    assert recorded(value) == value


@given(
    nested(JSON_LEAVES | st.floats() | st.binary() | ANY_TEXT | NUMBER_LISTS, ANY_TEXT | st.integers()),
    st.integers(1000, 5000),
)
def test_anything_becomes_one_line_of_json_within_the_limit(value, limit):
    before = repr(value)
    recorded(value, limit)
    assert not set("\n\t\x1e\0") & set(Encoder(limit).encode(value))
    assert repr(value) == before
