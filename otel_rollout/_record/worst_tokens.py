"""Which rollouts of a step keep their values for each token, and the payload that holds them."""

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Any

from otel_rollout._base.interruptions import ignoring
from otel_rollout._index.text_cache import TokenTexts
from otel_rollout._record.recorder import Recorder
from otel_rollout._record.token_figures import Figures, TokenRow

_BY_MEAN, _BY_LARGEST = 3, 2
# Rollouts that come one by one, each worse than the last, would all be kept. Past this many, one must be far worse.
_KEPT_FREELY, _FAR_WORSE = 24, 2
_REMEMBERED_STEPS = 8
_DECIMALS = 5


class _Ranking:
    def __init__(self, places: int) -> None:
        self._worst = [0.0] * places
        self._kept = 0

    def admits(self, score: float | None) -> bool:
        score = 0 if score is None else math.inf if math.isnan(score) else score
        if score <= (self._worst[0] if self._kept < _KEPT_FREELY else _FAR_WORSE * max(self._worst)):
            return False
        heapq.heapreplace(self._worst, score)
        self._kept += 1
        return True


_rankings: dict[Hashable, tuple[_Ranking, _Ranking]] = {}


def _scores(figures: Figures) -> tuple[float | None, float | None]:
    """With no mismatch, the worst are those that the sampler found least likely, or else the least certain."""
    if figures.mismatch is not None:
        return figures.mismatch, figures.mismatch_max
    return figures.entropy if figures.sampler_logprob is None else -figures.sampler_logprob, None


def worst_of(figures: Sequence[Figures], step: Hashable) -> set[int]:
    """The places of those that are among the worst which this process has seen in the step so far."""
    rankings = _rankings.setdefault(step, (_Ranking(_BY_MEAN), _Ranking(_BY_LARGEST)))
    if len(_rankings) > _REMEMBERED_STEPS:
        _rankings.pop(next(iter(_rankings)), None)
    chosen: set[int] = set()
    for ranking, scores in zip(rankings, zip(*map(_scores, figures), strict=True), strict=False):
        ranked = [math.inf if score and math.isnan(score) else score or 0 for score in scores]
        worst_first = heapq.nlargest(_BY_MEAN, range(len(ranked)), key=ranked.__getitem__)
        chosen.update(at for at in worst_first if ranking.admits(scores[at]))
    return chosen


_spellings = TokenTexts(None)


def _words(ids: list[int], tokenizer: Any, recorder: Recorder) -> dict[str, list[Any]]:
    """A mask cannot find text that is split into tokens, so they are left out wherever it might have hidden some."""
    global _spellings
    if recorder.encoder.mask is not None:
        return {}
    if tokenizer is not None and recorder.decodes:
        if _spellings.tokenizer is not tokenizer:
            _spellings = TokenTexts(tokenizer)
        with ignoring(Exception):  # an id that the tokenizer does not have
            whole = "".join(texts := list(map(_spellings.__getitem__, ids)))
            return {"token_ids": ids, "texts": texts} if recorder.encoder.secrets.mask_content(whole) == whole else {}
    return {"token_ids": ids}


def token_payload(rows: Sequence[TokenRow], tokenizer: Any, recorder: Recorder) -> dict[str, list[Any]]:
    """Lists of one length, from each row's first token in the loss mask to its last."""
    names = [name for name in rows[0].vectors if all(name in row.vectors for row in rows)]
    payload: dict[str, list[Any]] = {name: [] for name in ("trained", *names)}
    for row in rows:
        part = slice(max(row.offered.find(1), 0), row.offered.rfind(1) + 1)
        payload["trained"] += row.trained[part]
        for name in names:
            values = row.vectors[name][part]
            payload[name] += values if isinstance(values, list) else values.round(_DECIMALS).tolist()
    if "token_ids" in payload:
        payload |= _words(list(map(int, payload.pop("token_ids"))), tokenizer, recorder)
    return payload
