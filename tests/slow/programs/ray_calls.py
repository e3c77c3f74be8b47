"""Every kind of Ray call from inside a rollout, on each node, then two ways for an actor to die."""

import asyncio
import inspect
import os
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from otel_rollout import rollout_trace_attr, rollout_trace_op, set_reward


@rollout_trace_op(name="work")
def work(label):
    return label


@ray.remote
def task(label, **kwargs):
    assert not kwargs
    return work(label)


@ray.remote
def generator_task():
    yield work("generator task")


@ray.remote
class Actor:
    def method(self):
        set_reward(0.5)
        return work("method")

    def generator(self):
        yield work("generator")

    @staticmethod
    def static(**kwargs):
        return kwargs

    def outside(self):
        return work("outside")

    def hang(self, label):
        with rollout_trace_attr(label):
            open(f"{os.environ['MARKS']}/{label}", "w").close()
            time.sleep(600)


@ray.remote
class AsyncActor:
    async def method(self):
        await asyncio.sleep(0)
        return work("async method")

    async def generator(self):
        yield work("async generator")


@ray.remote(runtime_env={"env_vars": {"PYTHONPATH": os.environ["WITHOUT_PACKAGE"], "OTEL_SDK_DISABLED": "true"}})
class Bare:
    def method(self):
        try:
            import otel_rollout  # noqa: F401
        except ImportError:
            return "ran without the package"

    def generator(self):
        yield "ran without the package"


ray.init(address=os.environ["RAY_ADDRESS"], runtime_env={"env_vars": {"MARKS": os.environ["MARKS"]}})
assert "secret" not in str(ray.get_runtime_context().runtime_env)
assert list(inspect.signature(work).parameters) == ["label"]
while len(ray.nodes()) < 2:
    time.sleep(0.1)
for number, node in enumerate(ray.nodes()):
    here = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), "num_cpus": 0}
    actor, async_actor = Actor.options(**here).remote(), AsyncActor.options(**here).remote()
    with rollout_trace_attr(7, 3, number):
        ray.get([task.options(**here).remote("task"), actor.method.remote(), async_actor.method.remote()])
        for results in (
            generator_task.options(**here).remote(),
            actor.generator.remote(),
            async_actor.generator.remote(),
        ):
            ray.get(list(results))
        assert ray.get(actor.static.remote()) == {}
    ray.get(actor.outside.remote())

with rollout_trace_attr(8):
    bare = Bare.remote()
    bare_task = ray.remote(runtime_env=Bare._default_options["runtime_env"])(lambda: "ran without the package")
    results = ray.get([bare.method.remote(), *bare.generator.remote(), bare_task.remote()])
    assert results == ["ran without the package"] * 3, results

killed = Actor.options(num_cpus=0).remote()
hanging = [killed.hang.remote("killed"), actor.hang.remote("shut down")]
while len(os.listdir(os.environ["MARKS"])) < 2:
    time.sleep(0.1)
ray.kill(killed)
ray.shutdown()
