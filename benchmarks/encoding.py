"""The CPU time of encoding one value: ordinary ones, the largest that stay whole, and those that must be cut."""

import collections
import functools
import gc
import itertools
import math
import random
import time
import types

import numpy as np
import pydantic

from benchmarks.harness import report
from otel_rollout._payload.encoder import Encoder
from otel_rollout._payload.history import History

PROSE = "Let us think step by step: the first train leaves at nine, and the well-known second one an hour later. "
CODE = "def f(x: int, key=None):\n    total_count = g(x, 'a', y=[1, 2]) - 1\n    return {'n': total_count}\n"
_serial = itertools.count()


class Function(pydantic.BaseModel):
    name: str
    arguments: str


class ToolCall(pydantic.BaseModel):
    id: str
    type: str = "function"
    function: Function


class Message(pydantic.BaseModel):
    role: str
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None


class Printed:
    def __init__(self, rows):
        self.rows = rows

    def __repr__(self):
        return f"Printed({self.rows})"


def rollout(tokens, kind=list, infinite_every=0):
    draw = random.Random(0)
    logprobs = [-draw.random() for _ in range(tokens)]
    if infinite_every:
        logprobs[::infinite_every] = [-math.inf] * len(logprobs[::infinite_every])
    ids = [draw.randrange(150_000) for _ in range(tokens)]
    return {"ids": kind(ids), "logprobs": kind(logprobs), "mask": kind([1] * tokens)}


def chat(messages, text=PROSE * 5):
    """New text each time, which no earlier encoding has seen."""
    return [{"role": "user", "content": f"{next(_serial)} {text}"} for _ in range(messages)]


def chat_with_tools(messages):
    def call(number):
        function = {"name": "search", "arguments": f'{{"query": "trains {next(_serial)}"}}'}
        return {"id": f"call_{number:020}", "type": "function", "function": function}

    return [{**message, "tool_calls": [call(number)]} for number, message in enumerate(chat(messages, PROSE * 2))]


def rows(count=300_000):
    return [{"question": "2 + 2", "id": number} for number in range(count)]


def doubling(depth=35):
    return functools.reduce(lambda inner, _: [inner, inner], range(depth), ["x"])


WHOLE = {
    "128k-token rollout": lambda: rollout(131_072),
    "128k-token rollout, arrays": lambda: rollout(131_072, np.array),
    "128k-token rollout, arrays, some -inf": lambda: rollout(131_072, np.array, 100),
    "128k-token rollout, arrays, half -inf": lambda: rollout(131_072, np.array, 2),
    "128k-token rollout, numpy scalars": lambda: rollout(131_072, lambda values: list(np.array(values))),
    "2,000 messages": lambda: chat(2000),
    "2,000 messages of 2 kB": lambda: chat(2000, PROSE * 20),
    "2,000 messages of code": lambda: chat(2000, CODE * 5),
    "2,000 messages of Chinese": lambda: chat(2000, "火车九点出发。" * 50),
    "2,000 messages in parts": lambda: [
        {"role": "user", "content": [{"type": "text", "text": each["content"]}] * 2} for each in chat(2000)
    ],
    "2,000 messages with tool calls": lambda: chat_with_tools(2000),
    "2,000 pydantic messages with tool calls": lambda: [Message(**each) for each in chat_with_tools(2000)],
}
CUT = {
    "an object with 300,000 rows": lambda: types.SimpleNamespace(rows=rows()),
    "25,000 rows": lambda: rows(25_000),
    "a million strings": lambda: [f"word {number}" for number in range(1_000_000)],
    "100,000 sentences": lambda: [f"{next(_serial)} is the well-known answer: yes" for _ in range(100_000)],
    "a set of a million": lambda: set(range(1_000_000)),
    "a dict of 500,000": lambda: {f"k{number}": number for number in range(500_000)},
    "tuples as keys": lambda: {(number, "a"): 1 for number in range(20_000)},
    "shared lists, 35 deep": doubling,
    "50 MB of text": lambda: PROSE * 500_000,
    "7 MB of code": lambda: CODE * 70_000,
    "5 million non-ASCII characters": lambda: "é: " * 1_700_000,
    "text full of credentials": lambda: "password=a1 token=token= " * 200_000,
    "2,000 messages of 10 kB": lambda: chat(2000, PROSE * 100),
    "3 million floats and a NaN": lambda: [0.123456789] * 5 + [math.nan] + [0.123456789] * 3_000_000,
    "500,000 NaNs": lambda: [math.nan] * 500_000 + [[1]] * 200_000,
    "100 long arrays": lambda: [np.random.default_rng(0).random(200_000)] * 100,
    "huge integers": lambda: [7**4000] * 5000 + [1 << 10_000_000],
    "a repr of 300,000 rows": lambda: Printed(rows()),
    "20,000 small reprs": lambda: [Printed([1, 2])] * 20_000,
    "a UserList": lambda: collections.UserList(rows()),
    "a partial": lambda: functools.partial(print, doubling()),
}


def measure(make, repeats=2):
    times = []
    for _ in range(repeats):
        value, encoder = {"value": make(), "action": "open the door"}, Encoder(8 << 20)
        encoder.encode("compile: the patterns first")
        gc.collect()
        start = time.thread_time()
        text = encoder.encode_for_journal(value, History())
        times.append(time.thread_time() - start)
    return f"{min(times) * 1000:.1f} ms, {'cut' if text.is_cut else 'whole'}, {len(text) // 1000} kB"


def main():
    for name, make in (WHOLE | CUT).items():
        report(f"encoding {name}", measure(make))
