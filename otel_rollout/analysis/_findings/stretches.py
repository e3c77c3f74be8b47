"""Reads a bounded sample of a run's texts, one stretch of steps at a time, and keeps what it works out of each."""

import contextlib
import functools
import itertools
import os
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from otel_rollout._base.launch import digest
from otel_rollout._journal.files import scratch_path
from otel_rollout._journal.sql import in_traces
from otel_rollout.analysis._database import FINDINGS_FOLDER
from otel_rollout.analysis._findings.group_figures import CHARACTERS, GROUP, PART, REWARD, ROLLOUTS, WAS_TRAINED_ON
from otel_rollout.analysis._findings.series import Series
from otel_rollout.analysis._findings.words import EDGES, Gram, grams, letters, spaced, tokens

# Raise it when the same rollouts would give another stretch.
_VERSION = 1
MOST_SIBLINGS = 16
_GRAM_LENGTHS = (1, 2, 3, 5)
# A stretch is closed at the first end of a step past so many rollouts. The first is short, since it is the baseline.
_FIRST_ROLLOUTS, _ROLLOUTS = 64, 192
_MOST_TEXTS, _FEWEST_TEXTS, _CHARACTERS = 320, 64, 300_000
_LONGEST_TEXT, _LONGEST_PROMPT = 24_000, 1500
_SPREAD, _LAST, _ADDED = 20, 4, 10
_COMMON, _MOST_COMMON, _MOST_PAID, _JUMP = 0.04, 4000, 10, 0.4
_UNUSED_S = 3600


class Text(NamedTuple):
    trace_id: str
    step: int
    group: int
    prompt_key: str | None
    written: str
    prompt: str
    fields: str
    is_broken: bool
    characters: int
    # None if it had no reward, or was not trained on.
    reward: float | None
    parts: dict[str, float]
    # What it wrote, as `spaced` words.
    words: str


class Stretch:
    """A set of its texts is an integer with one bit for each."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.texts = [Text(*each) for each in stored["texts"]]
        # The phrases that many of its texts have, and those that the reward or a part seems to pay most for.
        self.common: dict[str, int] = {phrase: int(bits, 16) for phrase, bits in stored["common"].items()}
        self.paid: dict[str, float] = stored["paid"]
        # Each word's texts, in hex.
        self._words: dict[str, str] = stored["words"]
        self._searched: dict[str, int] = {}

    def having(self, phrase: str) -> int:
        """`phrase` is `spaced`."""
        if (found := self.common.get(phrase, self._searched.get(phrase))) is None:
            with_its_words = (1 << len(self.texts)) - 1
            for word in phrase.split():
                with_its_words &= int(self._words.get(word, "0"), 16)
            maybe = (at for at in range(with_its_words.bit_length()) if with_its_words >> at & 1)
            found = self._searched[phrase] = set_of(at for at in maybe if phrase in self.texts[at].words)
        return found

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        return {phrase: bits.bit_count() / len(self.texts) for phrase, bits in self.common.items()}


def set_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def less_their_groups(texts: Sequence[Text], values: Sequence[float | None]) -> list[float]:
    """Each value less the mean of its group. A missing one gives 0."""
    found: list[float] = []
    for _, members in itertools.groupby(texts, lambda text: text.group):
        own = values[len(found) : len(found) + len(list(members))]
        known = [value for value in own if value is not None]
        mean = sum(known) / (len(known) or 1)
        found += [0 if value is None else value - mean for value in own]
    return found


def values_of(texts: Sequence[Text], part: str | None) -> list[float | None]:
    """Of a part, or of the whole reward."""
    return [text.reward if part is None or text.reward is None else text.parts.get(part) for text in texts]


def _best_paid(texts: list[Text], holders: dict[Gram, list[int]]) -> dict[str, float]:
    alike: dict[tuple[int, ...], list[Gram]] = defaultdict(list)
    for words, numbers in holders.items():
        if len(words) <= 3 and len(numbers) < len(texts):
            alike[tuple(numbers)].append(words)
    found: dict[str, float] = {}
    for part in (None, *(name for name, _ in Counter(name for text in texts for name in text.parts).most_common(20))):
        gains = less_their_groups(texts, values_of(texts, part))
        if (squares := sum(gain**2 for gain in gains)) > 1e-12:
            scores = [
                (gained**2 / squares / (len(numbers) * (1 - len(numbers) / len(texts))), numbers)
                for numbers in alike
                if (gained := sum(map(gains.__getitem__, numbers))) > 0
            ]
            for score, best in sorted(scores, reverse=True)[:_MOST_PAID]:
                for words in sorted(alike[best], key=lambda words: (len(words), -letters(words), words))[:2]:
                    found[spaced(words)] = max(found.get(spaced(words), 0), score)
    return found


def _stored(texts: list[Text]) -> dict[str, Any]:
    own_grams = [set(grams(text.words.split(), _GRAM_LENGTHS)) for text in texts]
    seen: set[Gram] = set()
    twice: set[Gram] = set()
    for own in own_grams:
        twice |= seen & own
        seen |= own
    holders: dict[Gram, list[int]] = {words: [] for words in twice if not EDGES.issuperset(words)}
    for at, own in enumerate(own_grams):
        for words in holders.keys() & own:
            holders[words].append(at)
    # What only siblings share comes from their prompt.
    holders = {words: at for words, at in holders.items() if texts[at[0]].group != texts[at[-1]].group}
    common = [words for words, numbers in holders.items() if len(numbers) >= _COMMON * len(texts)]
    common.sort(key=lambda words: (-len(holders[words]), words))
    with_word: dict[str, int] = defaultdict(int)
    for at, text in enumerate(texts):
        for word in set(text.words.split()):
            with_word[word] |= 1 << at
    return {
        "texts": list(map(list, texts)),
        "words": {word: f"{bits:x}" for word, bits in with_word.items()},
        "common": {spaced(words): f"{set_of(holders[words]):x}" for words in common[:_MOST_COMMON]},
        "paid": _best_paid(texts, holders),
    }


def _ends_of(text: str, limit: int) -> str:
    return f"if(length({text}) > {limit}, left({text}, {limit // 2}) || chr(10) || right({text}, {limit // 2}), {text})"


def _texts(series: Series, wanted: Sequence[list[int]]) -> Iterator[list[Text]]:
    def size(steps: list[int]) -> int:
        length = min(series.total(CHARACTERS, steps).mean, _LONGEST_TEXT)
        return min(max(int(_CHARACTERS / (length + 1)), _FEWEST_TEXTS), _MOST_TEXTS)

    ranges = ", ".join(f"({steps[0]}, {steps[-1]}, {size(steps)})" for steps in wanted)
    in_steps = f"step IN ({', '.join(str(step) for steps in wanted for step in steps)})"
    # Where not all fit, many groups of four say more than a few whole ones.
    rows = series.run.tuples(f"""
        SELECT trace_id, step, grp, prompt_key, fields, list_has_any(flags, ['repetition', 'garbled']), characters,
               if(abs(reward) < 1e100 AND {WAS_TRAINED_ON}, reward, NULL), parts, first
        FROM (SELECT *, {GROUP} AS grp, row_number() OVER (PARTITION BY grp ORDER BY hash(trace_id)) - 1 AS sibling
              FROM {series.rollouts} WHERE {in_steps} AND characters IS NOT NULL)
        JOIN (VALUES {ranges}) AS given(first, last, most) ON step BETWEEN first AND last
        QUALIFY row_number() OVER (PARTITION BY first ORDER BY sibling // 4, grp, sibling) <= most
        ORDER BY step, grp, sibling""")
    chosen = f"(FROM _current WHERE {in_steps} AND {in_traces({row[0] for row in rows})})"
    read = series.run.tuples(f"""
        SELECT trace_id, {_ends_of("written", _LONGEST_TEXT)},
               {_ends_of("system", _LONGEST_PROMPT)} || chr(10) || {_ends_of("asked", _LONGEST_PROMPT)}
        FROM {series.run.texts_of(chosen)} WHERE written IS NOT NULL""")
    said = {trace_id: rest for trace_id, *rest in read}
    for steps in wanted:
        texts = []
        for trace_id, step, group, prompt_key, fields, is_broken, characters, reward, parts, first in rows:
            if first == steps[0] and trace_id in said:
                written, prompt = said[trace_id]
                known = {name: value for name, value in (parts or {}).items() if abs(value) < 1e100}
                about = (written, prompt, fields, is_broken, characters, reward, known, spaced(tokens(written)))
                texts.append(Text(trace_id, step, group, prompt_key, *about))
        yield texts


@functools.lru_cache(maxsize=2 * (_SPREAD + _LAST + _ADDED))
def _loaded(path: Path) -> Stretch:
    """A file's name changes with its content, so a watcher need not read it again."""
    return Stretch(orjson.loads(zlib.decompress(path.read_bytes())))


def _path(series: Series, steps: list[int]) -> Path:
    figures = (ROLLOUTS, CHARACTERS, REWARD, *(PART + name for name in sorted(series.parts)))
    totals = [(total.size, f"{total.sum:.9g}") for name in figures if (total := series.total(name, steps)).size]
    return series.run.run_dir.cache / FINDINGS_FOLDER / f"{digest((_VERSION, series.place, steps, totals), 24)}.stretch"


def _keep(path: Path, stored: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        # Not with `parents`: a run that was deleted must stay so.
        path.parent.parent.mkdir(exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        draft = scratch_path(path)
        try:
            draft.write_bytes(zlib.compress(orjson.dumps(stored), 1))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _read(series: Series, wanted: list[list[int]]) -> list[Stretch]:
    paths, found = [_path(series, steps) for steps in wanted], {}
    for at, path in enumerate(paths):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, zlib.error):
            found[at] = _loaded(path)
            os.utime(path)
    if missing := [at for at in range(len(wanted)) if at not in found]:
        for at, texts in zip(missing, _texts(series, [wanted[at] for at in missing]), strict=True):
            found[at] = Stretch(stored := _stored(texts))
            _keep(paths[at], stored)
        with contextlib.suppress(OSError):
            for path in set(paths[0].parent.glob("*.stretch")).difference(paths):
                if time.time() - path.stat().st_mtime > _UNUSED_S:
                    path.unlink()
    return [found[at] for at in range(len(wanted))]


def _all_stretches(series: Series) -> list[list[int]]:
    """Counted from the run's start, so that a new step changes only the last."""
    found: list[list[int]] = []
    room = 0
    for step in series.steps:
        if total := series.totals.get(CHARACTERS, {}).get(step):
            if room <= 0:
                room = _ROLLOUTS if found else _FIRST_ROLLOUTS
                found.append([])
            found[-1].append(step)
            room -= total.size
    return found


def _largest_jump(before: Stretch, after: Stretch) -> float:
    return max((share - before.shares.get(phrase, 0) for phrase, share in after.shares.items()), default=0)


def sampled_stretches(series: Series) -> list[Stretch]:
    """All of a small run. Of a large one: the first, the last, some between, and more wherever a phrase shot up."""
    steps = _all_stretches(series)
    stride = 1 << max((len(steps) - 1) // _SPREAD, 0).bit_length()
    if len(steps) <= _SPREAD + _LAST:
        stride = 1
    chosen = [at for at in range(len(steps)) if at < 2 or at % stride == 0 or at >= len(steps) - _LAST]
    found = dict(zip(chosen, _read(series, [steps[at] for at in chosen]), strict=True))
    jump = functools.cache(lambda low, high: _largest_jump(found[low], found[high]))
    for _ in range(_ADDED):
        gaps = [(jump(low, high), low, high) for low, high in itertools.pairwise(sorted(found)) if high > low + 1]
        size, low, high = max(gaps, default=(0, 0, 0))
        if size < _JUMP:
            break
        (found[(low + high) // 2],) = _read(series, [steps[(low + high) // 2]])
    return [found[at] for at in sorted(found) if found[at].texts]
