"""The task that every RL framework's test trains on: ask a tool how many of an item are in stock, and say the number.

A group has three rollouts. The second asks about the wrong item and gets 0. The third of "nails" breaks the tool and
gets -1. While the file that HOLD names exists, the tool hangs on "screws".
"""

import collections
import functools
import json
import os
import re
import threading
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = {"bolts": 12, "nuts": 30, "nails": 7, "screws": 41, "hinges": 5, "washers": 99}
TRAIN, EVALUATION, GROUP = ["bolts", "nuts", "nails", "screws"], ["hinges"], 3
# All rollouts of "washers" are right, so a filter on equal rewards takes its group out.
WITH_FLAT_GROUP = ["bolts", "washers", *TRAIN[1:]]
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]
# A bound on a rollout's mean importance ratio, which a few of them miss.
LOWEST_RATIO = 0.968
_asked, _lock = collections.Counter(), threading.Lock()


def question(item):
    return f"How many {item} are in stock?"


def chat(item):
    return [{"role": "user", "content": question(item)}]


def item_in(text):
    return re.search(r"How many (\w+) are in stock", text)[1]


def count(item: str) -> str:
    """Count an item.

    Args:
        item: Its name.
    """
    while item == "screws" and os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.05)
    return f"{STOCK[item]} left"


def count_or_error(item, tool=count):
    try:
        return tool(item)
    except KeyError:
        return "no such item"


def item_to_ask_about(text):
    item = item_in(text)
    with _lock:
        number, _asked[item] = _asked[item] % GROUP, _asked[item] + 1
    return "washers" if number == 1 else "gold" if (item, number) == ("nails", 2) else item


def answer_from(text):
    found = re.search(r"(\d+) left", text)
    return f"We have {found[1]}." if found else "I cannot tell."


def reply(text):
    """The policy, for frameworks whose tool calls are plain text."""
    return answer_from(text) if "COUNT " in text else f"COUNT {item_to_ask_about(text)}"


def reply_with_tool_calls(text):
    if "<tool_response>" in text:
        return answer_from(text)
    return f"<tool_call>\n{json.dumps({'name': 'count', 'arguments': {'item': item_to_ask_about(text)}})}\n</tool_call>"


def score(item, answer):
    return -1.0 if "cannot tell" in answer else float(f"We have {STOCK[item]}." in answer)


@functools.cache
def model_folder():
    from huggingface_hub import hf_hub_download

    return os.path.dirname(hf_hub_download(MODEL, "config.json", local_files_only=True))


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder())


def ids_of(text):
    return tokenizer().encode(text + "<|im_end|>", add_special_tokens=False)


def trainers_logprobs(ids):
    """For a tensor. The sampler's are all -0.5."""
    return -0.5 - ids % 7 / 100


def note(step, text, reward, advantage=None, validate=False):
    """One rollout, as the framework itself accounts for it. Any process may call this."""
    row = [step, validate, item_in(text), float(reward), None if advantage is None else round(float(advantage), 4)]
    with open(os.environ["ACCOUNT"], "a") as file:
        file.write(json.dumps(row) + "\n")
