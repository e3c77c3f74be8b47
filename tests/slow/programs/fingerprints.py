"""Prints the fingerprints that `datasets` gives traced functions, before and after they are called."""

import functools
import json

import cloudpickle
import dill
from datasets import Dataset
from datasets.fingerprint import Hasher
from preparation import in_module

from otel_rollout import phase, rollout_trace_attr, rollout_trace_op


@rollout_trace_op
def in_main(row, *, alpha=1, beta=2, gamma=3, delta=4):
    return {"b": row["a"] + alpha}


@phase("prepare")
def in_phase(row):
    return in_main(row)


@rollout_trace_op
@functools.lru_cache
def cached(number):
    return number + 1


def through_cache(row):
    return {"b": cached(row["a"])}


def fingerprints():
    data = Dataset.from_dict({"a": [1, 2]})
    functions = (in_main, in_module, in_phase, through_cache)
    return [(Hasher.hash(function), data.map(function)._fingerprint) for function in functions]


before = fingerprints()
with rollout_trace_attr(1):
    assert fingerprints() == before
for pickler in (cloudpickle, dill):
    for function in (in_main, in_module, in_phase):
        assert pickler.loads(pickler.dumps(function))({"a": 1}) == {"b": 2}
print(json.dumps(before))
