"""Text for simulated runs. Each kind is a list of sentences or lines, in which neighbours share a subject."""

import functools
import itertools
import json
import lzma
import random
from pathlib import Path

# From Python 3.11.7, under its licence. They are stored, so that a seed gives the same run on every Python.
_STORED = Path(__file__).parents[1] / "fixtures/python_text/sentences.json.xz"


def prose():
    """Sentences of Python's language reference."""
    return json.loads(lzma.decompress(_STORED.read_bytes()))["prose"]


def code():
    """Lines of Python's standard library."""
    return json.loads(lzma.decompress(_STORED.read_bytes()))["code"]


def chinese():
    """Made-up words of common characters, used as unevenly as real words are."""
    rng = random.Random(0)
    characters = [bytes([row, cell]).decode("gb2312") for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF)]
    words = ["".join(rng.sample(characters, rng.choice((1, 2, 2, 3)))) for _ in range(6000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [
        "".join(rng.choices(words, cum_weights=weights, k=rng.randint(4, 14))) + rng.choice("\uff0c\u3002")
        for _ in range(8000)
    ]


def arithmetic():
    """Few forms and many numbers, as a small model reasons."""
    rng = random.Random(0)
    forms = (
        "First I add {} and {}, which gives {}. ",
        "So {} + {} = {}. ",
        "Next, take {} more than {} to get {}. ",
        "Let me try {} plus {}: that is {}. ",
        "The total of {} and {} is {}.\n",
        "We know that {} + {} makes {}, so we can go on. ",
    )
    pairs = [(rng.randint(2, 99), rng.randint(2, 99)) for _ in range(6000)]
    return [rng.choice(forms).format(a, b, a + b) for a, b in pairs]


KINDS = {"prose": prose, "code": code, "Chinese": chinese, "arithmetic": arithmetic}


@functools.cache
def sentences_of(kind):
    return KINDS[kind]()
