"""A rollout's figures, worked out from the trainer's values for each of its tokens."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_rollout._base.interruptions import reraise_interruption

# Past this, exp() is no longer a float.
_LARGEST_EXPONENT = 709


class UnfitArrays(ValueError):
    """The message is for the user."""


def _vector(name: str, value: Any) -> Any:
    """Floats, with NaN for None. numpy is many times faster, and is used if the program has imported it."""
    numpy: Any = sys.modules.get("numpy")
    if numpy is not None and type(value) is numpy.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":
        return value.astype(float)
    try:
        if getattr(value, "shape", None) == () or isinstance(value, int | float):
            value = [value]
        elif len(value) == 1 and isinstance(value[0], list | tuple) | bool(getattr(value[0], "shape", ())):
            value = value[0]
        if isinstance(value, str | Mapping):
            raise TypeError
        if numpy is None:
            return [math.nan if each is None else float(each) for each in value]
        if (array := numpy.asarray(value, dtype=float)).ndim == 1:
            return array
    except (TypeError, ValueError, LookupError) as error:
        reraise_interruption(error)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise UnfitArrays(f"{name} must have one number for each token of one rollout, not a {type(value).__name__}{shape}")


def _flags(vector: Any) -> bytes:
    return bytes(map(bool, vector)) if isinstance(vector, list) else bytes(vector != 0)


def _both(one: bytes, other: bytes) -> bytes:
    return (int.from_bytes(one, "big") & int.from_bytes(other, "big")).to_bytes(len(one), "big")


@dataclass
class TokenRow:
    """One row of a batch. Most rollouts have one."""

    # By the name of `record_training`'s argument.
    vectors: dict[str, Any]
    # A byte for each token: 1 if it is in the loss mask, and 1 if it is still in the loss after the filters.
    offered: bytes
    trained: bytes
    # The filter that left none of its tokens.
    emptied_by: str | None = None

    def trained_values(self, name: str) -> Any:
        if isinstance(vector := self.vectors[name], list):
            return list(itertools.compress(vector, self.trained))
        return vector[sys.modules["numpy"].frombuffer(self.trained, dtype=bool)]


def read_row(arrays: Mapping[str, Any], filters: Mapping[str, Any]) -> TokenRow:
    vectors = {name: _vector(name, value) for name, value in arrays.items() if value is not None}
    lengths = {name: len(vector) for name, vector in vectors.items()}
    kept = {reason: _flags(_vector("a filter", value)) for reason, value in filters.items() if value is not None}
    lengths |= {f"the filter {reason!r}": len(flags) for reason, flags in kept.items() if len(flags) != 1}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise UnfitArrays(f"its arrays must have the same length, one value for each token, but {listed}")
    length = max(lengths.values(), default=0)
    offered = _flags(vectors.pop("loss_mask")) if "loss_mask" in vectors else b"\1" * length
    row = TokenRow(vectors, offered, offered)
    for reason, flags in kept.items():
        if 1 in row.trained:
            row.trained = _both(row.trained, flags * length if len(flags) == 1 else flags)
            row.emptied_by = None if 1 in row.trained else reason
    return row


class Figures(NamedTuple):
    """Over the trained tokens. None where there are none, or the values were not given."""

    trained_tokens: int
    mismatch: float | None
    mismatch_max: float | None
    entropy: float | None
    sampler_logprob: float | None


def _joined(rows: Sequence[TokenRow], name: str) -> Any:
    if not all(name in row.vectors for row in rows):
        return None
    pieces = [row.trained_values(name) for row in rows]
    return list(itertools.chain(*pieces)) if isinstance(pieces[0], list) else sys.modules["numpy"].concatenate(pieces)


def _mean(values: Any) -> float | None:
    if values is None or not len(values):
        return None
    return float(sum(values) if isinstance(values, list) else values.sum()) / len(values)


def _mismatch(trainers: Any, samplers: Any) -> tuple[float | None, float | None]:
    """vLLM gives NaN or None for a token that it could not score, which says nothing of a mismatch."""
    if trainers is None or samplers is None:
        return None, None
    if isinstance(trainers, list):
        gaps = [ours - theirs for ours, theirs in zip(trainers, samplers, strict=True) if not math.isnan(theirs)]
        mean = _mean([math.inf if gap > _LARGEST_EXPONENT else math.expm1(gap) - gap for gap in gaps])
        return mean, math.nan if any(map(math.isnan, gaps)) else max(map(abs, gaps), default=None)
    numpy = sys.modules["numpy"]
    gaps = (trainers - samplers)[~numpy.isnan(samplers)]
    mean = _mean(numpy.where(gaps > _LARGEST_EXPONENT, math.inf, numpy.expm1(gaps) - gaps))
    return mean, float(abs(gaps).max()) if len(gaps) else None


def _figures(rows: Sequence[TokenRow]) -> Figures:
    trainers, samplers, entropies = (_joined(rows, name) for name in ("logprobs", "sampler_logprobs", "entropy"))
    trained_tokens = sum(row.trained.count(1) for row in rows)
    return Figures(trained_tokens, *_mismatch(trainers, samplers), _mean(entropies), _mean(samplers))


def figures_of(rows: Sequence[TokenRow]) -> Figures:
    if (numpy := sys.modules.get("numpy")) is None:
        return _figures(rows)
    with numpy.errstate(all="ignore"):  # the job may have asked numpy to warn or to raise
        return _figures(rows)
