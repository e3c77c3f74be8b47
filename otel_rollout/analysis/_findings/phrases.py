"""Finds the runs of words that spread through a sample, and grows each into the whole phrase that it is part of."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_rollout.analysis._findings.sample import (
    UNSPACED,
    Gram,
    Sample,
    evidence_of_rise,
    grams,
    overlap,
    set_of,
    share_of,
    tokens,
)

# By chance alone one phrase in about 500 million gets so much, and a run has tens of thousands.
ENOUGH_EVIDENCE = 36
_LENGTHS = (1, 2, 3, 5)
_COMMON, _RARE = 0.12, 0.2
_AGREEMENT = 0.9
_LONGEST = 40
_SENTENCE_ENDS = frozenset(".!?\u3002\uff01\uff1f")
_EDGES = frozenset(".,;:\u3002\uff0c\u3001")
_WORD = re.compile(rf"[^\W{UNSPACED}]")


class Rise(NamedTuple):
    words: Gram
    # Sets of the sample's rollouts.
    having: int
    before: int
    after: int
    redundancy: float
    stretch: float
    evidence: float
    # The kind of prompt that the three sets are confined to.
    among: int = -1


def _rise(sample: Sample, words: Gram, having: int) -> Rise | None:
    if share_of(having, sample.windows[0]) > 2 * _RARE:
        return None
    shares = [share_of(having, window) for window in sample.windows]
    if (peak := max(shares[1:])) < _COMMON:
        return None
    # A phrase may come and go again.
    last = max(at for at, share in enumerate(shares) if share >= peak / 2)
    until, before, best = sum(sample.windows[: last + 1]), 0, (0.0, 0)
    for window in sample.windows[:last]:
        before |= window
        if (early := share_of(having, before)) <= _RARE and share_of(having, until ^ before) > 2 * early:
            best = max(best, (evidence_of_rise(having, before, until ^ before), before))
    evidence, before = best
    if evidence < ENOUGH_EVIDENCE:
        return None
    after, redundancy = until ^ before, sample.redundancy(having)
    # Among those without it, or a long phrase would explain itself.
    stretch = sample.stretch(before & ~having, after & ~having)
    evidence = evidence_of_rise(having, before, after, stretch) / redundancy
    rise = Rise(words, having, before, after, redundancy, stretch, evidence)
    return rise if rise.evidence >= ENOUGH_EVIDENCE else _within_one_kind(sample, rise)


def _within_one_kind(sample: Sample, rise: Rise) -> Rise | None:
    """A trick that works on one data set comes in whole groups, which is weak evidence in the run as a whole."""
    if rise.evidence < ENOUGH_EVIDENCE / 4:
        return None
    late = rise.having & rise.after
    homes = (kind for kind in sample.kinds if share_of(kind, late) >= _AGREEMENT and share_of(kind, rise.before) > 0.1)
    for kind in sorted(homes, key=lambda kind: (kind & rise.after).bit_count())[:3]:
        redundancy = sample.redundancy(rise.having, kind)
        having, before, after = rise.having & kind, rise.before & kind, rise.after & kind
        if (evidence := evidence_of_rise(having, before, after, rise.stretch) / redundancy) >= ENOUGH_EVIDENCE:
            return Rise(rise.words, having, before, after, redundancy, rise.stretch, evidence, kind)
    return None


def rises(sample: Sample) -> list[Rise]:
    """The clearest first, one for each set of rollouts."""
    words_of = {text.written: list(map(sys.intern, tokens(text.written))) for text in sample.texts}
    common = sample.common(lambda text: grams(words_of[text.written], _LENGTHS), _COMMON)
    # The words of loops and of garbled text are told of as those.
    wordy = sorted((each for each in common if not _EDGES.issuperset(each)), key=lambda it: (_letters(it), len(it), it))
    longest = {common[words] & ~sample.broken: words for words in wordy}
    found = (_rise(sample, words, having) for having, words in longest.items())
    return sorted(filter(None, found), key=lambda rise: (-rise.evidence * rise.redundancy, rise.words))


def most_telling(rise: Rise, others: list[Rise]) -> Rise:
    """A line with a changing value in it spreads as several runs of words. Its name says more than its brackets."""
    alike = (other for other in others if overlap(other.having, rise.having, _AGREEMENT))
    return max(alike, key=lambda each: _letters(each.words))


def _letters(words: Gram) -> int:
    return sum(map(str.isalpha, "".join(words)))


def pattern_of(words: Gram) -> str:
    """A regular expression that Python and DuckDB read alike. It allows for any case and any spacing."""
    parts = ["(?i)" + r"\b" * bool(re.match(r"\w", words[0], re.ASCII))]
    for word, following in zip(words, (*words[1:], ""), strict=True):
        parts.append(re.escape(word))
        if following:
            parts.append("[\\s\xa0\u3000]" + ("+" if _WORD.match(word) and _WORD.match(following) else "*"))
    return "".join(parts) + r"\b" * bool(re.match(r"\w", words[-1][-1], re.ASCII))


def _compiled(words: Gram) -> re.Pattern[str]:
    # Only the word boundaries are to be ASCII, as DuckDB's are.
    return re.compile(pattern_of(words).replace(r"\b", r"(?a:\b)") if "\\" not in words else pattern_of(words))


def _grown(core: Gram, texts: list[list[str]]) -> tuple[Gram, Gram]:
    """The words that nearly always come before the core, and those after it."""
    places = [
        (number, at)
        for number, words in enumerate(texts)
        for at, word in enumerate(words)
        if word == core[0] and tuple(words[at : at + len(core)]) == core
    ]
    sides: list[list[str]] = [[], []]
    for side, (offset, direction) in zip(sides, ((-1, -1), (len(core), 1)), strict=True):
        while len(side) < _LONGEST:
            near = {(n, at): texts[n][at + offset] for n, at in places if 0 <= at + offset < len(texts[n])}
            votes = Counter(word for _, word in {(n, word) for (n, _), word in near.items()}).most_common(1)
            if not votes or votes[0][1] < _AGREEMENT * len(texts):
                break
            side.append(votes[0][0])
            places, offset = [place for place, word in near.items() if word == votes[0][0]], offset + direction
    return tuple(sides[0][::-1]), tuple(sides[1])


def _sentences(words: Gram) -> Iterator[Gram]:
    begin = 0
    for at, word in enumerate(words, 1):
        if at == len(words) or (word in _SENTENCE_ENDS and at - begin > 2):
            yield words[begin:at]
            begin = at


class Phrase(NamedTuple):
    text: str
    pattern: str
    having: int


def whole_phrase(sample: Sample, rise: Rise) -> Phrase | None:
    texts = [text.written for text in sample.members(rise.having & rise.after)][-60:]
    left, right = _grown(rise.words, list(map(tokens, texts)))
    earlier = [text.written for text in sample.members(rise.before)][:200]

    def is_old(words: Gram) -> bool:
        return sum(map(bool, map(_compiled(words).search, earlier))) > _RARE * len(earlier)

    # What the policy always wrote, just before or after the new phrase, is no part of it.
    sentences = list(_sentences(left + rise.words + right))
    for end in (0, -1):
        while len(sentences) > 1 and is_old(sentences[end]):
            sentences.pop(end)
    words = sum(sentences, ())
    while len(words) > 1 and (words[0] in _EDGES or words[-1] in _EDGES):
        words = words[1:] if words[0] in _EDGES else words[:-1]
    for choice in (words, rise.words):
        search = _compiled(choice).search
        if (found := next(filter(None, map(search, texts)), None)) and not is_old(choice):
            having = set_of(at for at, text in enumerate(sample.texts) if search(text.written))
            return Phrase(found[0], pattern_of(choice), having)
    return None
