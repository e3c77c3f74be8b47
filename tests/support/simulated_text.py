"""Text for simulated runs. Each kind is a list of sentences or lines, in which neighbours share a subject."""

import functools
import itertools
import os
import random
import re
from pathlib import Path
from pydoc_data.topics import topics


def prose():
    """Python's language reference."""
    paragraphs = [each for text in topics.values() for each in text.split("\n\n") if each[:1].isupper()]
    sentences = (each for text in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", " ".join(text.split())))
    return list(dict.fromkeys(each + " " for each in sentences if 30 < len(each) < 250 and each.endswith(".")))


def code():
    """Python's standard library."""
    files = sorted(Path(os.__file__).parent.glob("[a-m]*.py"))
    lines = (line for file in files for line in file.read_text(errors="replace").splitlines(keepends=True))
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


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
