"""Prints how many graphs torch.compile makes of each kind of traced code, and of the same code untraced."""

import contextlib
import json

import torch

from otel_rollout import configure, phase, rollout_trace_attr, rollout_trace_op, set_reward, training_step
from otel_rollout.trackers import DummyTracker

graphs = []
tracker = DummyTracker()


def compiled(name, function, fullgraph=True):
    def backend(graph, inputs):
        graphs.append(name)
        return graph.forward

    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@rollout_trace_op
def double(x):
    return x * 2


@phase("halve")
def halve(x):
    return x / 2


@rollout_trace_op
def pieces(x):
    yield x
    yield x


class Model(torch.nn.Module):
    @rollout_trace_op
    def forward(self, x):
        return double(x)


def blocks(x):
    with training_step(1), phase("p"), tracker.timed("t"), rollout_trace_attr(1) as rollout:
        set_reward(x.sum())
        rollout.set_output(x)
        return x * 2


def broken(block):
    def function(x):
        with block("p"):
            x = x * 4
            torch._dynamo.graph_break()
            return x / 2

    function.__code__ = function.__code__.replace(co_name=block.__name__)
    return function


functions = [
    compiled("op", double),
    compiled("inner", lambda x: halve(double(double(x)))),
    compiled("generator", lambda x: sum(pieces(x))),
    compiled("module", Model()),
    compiled("blocks", blocks),
    compiled("broken", broken(phase), fullgraph=False),
    compiled("timed", broken(tracker.timed), fullgraph=False),
    compiled("broken bare", broken(lambda name: contextlib.nullcontext()), fullgraph=False),
    rollout_trace_op(compiled("under", lambda x: x + x), name="under"),
    # More functions than torch recompiles one code object for.
    *(compiled("many", rollout_trace_op(eval(f"{chr(10) * i}lambda x: x * 2"))) for i in range(10)),
]


def call_all():
    for function in functions * 2:
        assert function(torch.ones(3)).tolist() == [2, 2, 2]


call_all()
double(1)
call_all()
configure()
call_all()
with rollout_trace_attr(1):
    call_all()
print(json.dumps({name: graphs.count(name) for name in graphs}))
