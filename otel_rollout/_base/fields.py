"""Tells a rollout's fields, which are the user's own values, from the other attributes of its spans."""

from collections.abc import Mapping
from typing import Any

from otel_rollout._base import keys

OUR_KEYS = (*keys.IDENTITY, keys.INPUT, keys.OUTPUT, keys.ERROR_TYPE)
OUR_PREFIXES = ("rollout.", "gen_ai.")
# The field of an imported rollout whose file does not show whether it is training or an evaluation.
MAYBE_EVALUATION = "maybe_evaluation"


def fields_of(root_attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in root_attributes.items() if key not in OUR_KEYS and not key.startswith(OUR_PREFIXES)
    }
