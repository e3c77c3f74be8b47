"""A sample of a run's texts, spread over its steps. A set of its rollouts is an integer with one bit for each."""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from otel_rollout.analysis._findings.flags import flagged
from otel_rollout.analysis._findings.series import Series

Key = TypeVar("Key", bound=Hashable)
Gram = tuple[str, ...]

# Scripts that put no space between words are read one character at a time.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[^\W{UNSPACED}]+|\S")
_EVEN_WINDOWS = 12
_MOST_PER_WINDOW, _FEWEST_PER_WINDOW = 192, 64
_CHARACTERS = 10_000_000
_LONGEST_TEXT, _LONGEST_PROMPT = 24_000, 1500
_SIBLINGS = 4


class Text(NamedTuple):
    step: int
    group: int
    prompt_key: str | None
    written: str
    prompt: str
    is_broken: bool
    window: int


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.lower())


def grams(words: Sequence[str], lengths: Iterable[int]) -> Iterator[Gram]:
    return itertools.chain(*(zip(*(words[at:] for at in range(length)), strict=False) for length in lengths))


def set_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _window_starts(steps: list[int]) -> list[int]:
    """Narrow at both ends: the first steps are the baseline, and the last are a live run's news."""
    count = len(steps)
    starts = {count * part // _EVEN_WINDOWS for part in range(_EVEN_WINDOWS)}
    starts |= {edge for power in range(4) for edge in (3**power, count - 3**power)}
    return [steps[start] for start in sorted(starts) if 0 <= start < count]


def _ends_of(text: str, limit: int) -> str:
    return f"if(length({text}) > {limit}, left({text}, {limit // 2}) || chr(10) || right({text}, {limit // 2}), {text})"


class Sample:
    def __init__(self, series: Series) -> None:
        starts = _window_starts(series.steps)
        ((length,),) = series.run.tuples(f"SELECT avg(least(characters, {_LONGEST_TEXT})) FROM {series.rollouts}")
        size = min(max(_CHARACTERS // len(starts) // int((length or 0) + 1), _FEWEST_PER_WINDOW), _MOST_PER_WINDOW)
        rows = series.run.tuples(f"""
            WITH chosen AS MATERIALIZED (
                FROM (SELECT *, len([start FOR start IN {starts} IF start <= step]) - 1 AS part,
                             row_number() OVER (PARTITION BY grp ORDER BY rollout_n, trace_id) - 1 AS place
                      FROM {series.rollouts} WHERE step IS NOT NULL AND characters IS NOT NULL)
                QUALIFY row_number() OVER (PARTITION BY part ORDER BY place // {_SIBLINGS}, grp, place) <= {size})
            SELECT step, grp, prompt_key, {_ends_of("written", _LONGEST_TEXT)},
                   {_ends_of("system", _LONGEST_PROMPT)} || chr(10) || {_ends_of("asked", _LONGEST_PROMPT)},
                   {flagged("repetition", "garbled")}, part
            FROM chosen JOIN _texts USING (trace_id) ORDER BY step, grp, place""")
        self.series = series
        self.texts = [Text(*row) for row in rows]
        self.everything = (1 << len(self.texts)) - 1
        self.windows = list(self.sets_by(lambda text: text.window).values())
        self.broken = self.sets_by(lambda text: text.is_broken)[True]
        self._siblings = set_of(
            at for at, (one, other) in enumerate(itertools.pairwise(self.texts)) if one.group == other.group
        )
        sizes = Counter(text.group for text in self.texts).values()
        self._group_size = sum(size**2 for size in sizes) / max(sum(sizes), 1)

    def sets_by(self, key: Callable[[Text], Key]) -> dict[Key, int]:
        found: dict[Key, int] = defaultdict(int)
        for at, text in enumerate(self.texts):
            found[key(text)] |= 1 << at
        return found

    def members(self, chosen: int) -> list[Text]:
        return [text for text, bit in zip(self.texts, bin(chosen)[:1:-1], strict=False) if bit == "1"]

    def length_ratio(self, before: int, after: int) -> float:
        early, late = ([len(text.written) for text in self.members(each)] for each in (before, after))
        return sum(late) * len(early) / max(sum(early) * len(late), 1)

    def stretch(self, before: int, after: int) -> float:
        """How many times longer the later texts are, which gives any word more room to appear in. At least 1."""
        return max(self.length_ratio(before, after), 1) if after.bit_count() >= 10 else 1

    def common(self, traits_of: Callable[[Text], Iterable[Key]], share: float) -> dict[Key, int]:
        """The traits that this share of some window has, each with the set of all that have it."""
        wanted: set[Key] = set()
        for window in self.windows:
            counts: Counter[Key] = Counter()
            for text in (texts := self.members(window)):
                counts.update(set(traits_of(text)))
            fewest = max(share * len(texts), 3)
            wanted.update(trait for trait, count in counts.items() if count >= fewest)
        found = {trait: bytearray(len(self.texts) // 8 + 1) for trait in wanted}
        for at, text in enumerate(self.texts):
            byte, bit = at >> 3, 1 << (at & 7)
            for trait in wanted.intersection(traits_of(text)):
                found[trait][byte] |= bit
        return {trait: int.from_bytes(bits, "little") for trait, bits in found.items()}

    @functools.cached_property
    def kinds(self) -> list[int]:
        """The rollouts whose prompts have each common word, pair of words, field or length."""

        @functools.lru_cache(maxsize=16)
        def of_prompt(prompt: str) -> set[Hashable]:
            return {*grams(tokens(prompt), (1, 2)), len(prompt).bit_length(), str(prompt.isascii())}

        def traits(text: Text) -> set[Hashable]:
            return of_prompt(text.prompt) | {*self.series.groups[text.group].fields.items()}

        return sorted(set(self.common(traits, 0.08).values()))

    def likeness(self, chosen: int, among: int = -1) -> float | None:
        """From 0 to 1, how far siblings agree on being in the set. None if each window is all in it or all out."""
        both = chosen & chosen >> 1 & self._siblings
        excess = room = 0.0
        for window in (window & among for window in self.windows):
            share, pairs = share_of(chosen, window), (self._siblings & window).bit_count()
            excess += (both & window).bit_count() - pairs * share**2
            room += pairs * share * (1 - share)
        return min(max(excess / room, 0), 1) if room >= 3 else None

    def redundancy(self, chosen: int, among: int = -1) -> float:
        """How many rollouts it takes to give the evidence of one that is independent of the others."""
        likeness = self.likeness(chosen, among)
        return 1 + (self._group_size - 1) * (1 if likeness is None else likeness)


def share_of(chosen: int, among: int) -> float:
    return (chosen & among).bit_count() / (among.bit_count() or 1)


def overlap(one: int, other: int, share: float) -> bool:
    """Whether this share of the rollouts in either set are in both."""
    return (one & other).bit_count() >= share * (one | other).bit_count()


def _log_likelihood(count: int, total: float) -> float:
    return sum(part * math.log(part / total) for part in (count, total - count) if part)


def evidence_of_rise(chosen: int, before: int, after: int, stretch: float = 1) -> float:
    """The G statistic for a larger share after than before, in texts `stretch` times as long. 0 if it is not larger."""
    early, late = (chosen & before).bit_count(), (chosen & after).bit_count()
    earlier, later = before.bit_count(), after.bit_count() * stretch
    if late * earlier <= early * later:
        return 0
    apart = _log_likelihood(early, earlier) + _log_likelihood(late, later)
    return 2 * (apart - _log_likelihood(early + late, earlier + later))
