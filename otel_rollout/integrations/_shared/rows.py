"""Reads fields, reward parts and advantages from a framework's rows."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from otel_rollout._base.fields import fields_of
from otel_rollout._payload import arrays
from otel_rollout._record.values import as_number

# Fields go on every span of a rollout, and become tags.
_MAX_FIELDS, _MAX_FIELD_CHARACTERS = 32, 200


def small_fields(row: Any, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """A data set row's numbers, booleans and short texts, to give a rollout as its `attributes`."""
    small = {}
    for name, value in row.items() if isinstance(row, Mapping) else ():
        if arrays.is_array(value) and not value.shape:
            value = arrays.array_values(value)
        is_short = isinstance(value, str) and len(value) <= _MAX_FIELD_CHARACTERS
        if isinstance(name, str) and name not in leave_out and (is_short or isinstance(value, int | float)):
            small[name] = value
    return dict(itertools.islice(fields_of(small).items(), _MAX_FIELDS))


def numeric_parts(values: Any, leave_out: Sequence[str] = ()) -> dict[str, float]:
    """Reward functions also return text, such as the parsed answer. Only numbers are parts."""
    items = values.items() if hasattr(values, "items") else ()
    numbers = {name: None if isinstance(value, str) else as_number(value) for name, value in items}
    return {name: number for name, number in numbers.items() if number is not None and name not in leave_out}


def distinct_names(names: Iterable[str]) -> list[str]:
    """The second "bonus" becomes "bonus_2"."""
    found: list[str] = []
    for name in names:
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        found.append(next(each for each in numbered if each not in found))
    return found


def scored_parts(names: Any, values: Any) -> dict[str, float]:
    """A row of scores as reward parts. NaN, which stands for no score, is left out, and a repeated name is numbered."""
    return {name: value for name, value in zip(distinct_names(names), values, strict=True) if not math.isnan(value)}


def mean_advantages(advantages: Any, mask: Any) -> list[float | None]:
    """For each row of a tensor, the mean over the model's tokens. Under GRPO they all have the same advantage."""
    counts = mask.sum(-1)
    means = ((advantages * mask).sum(-1) / counts.clamp(min=1)).tolist()
    return [mean if count else None for mean, count in zip(means, counts.tolist(), strict=True)]
