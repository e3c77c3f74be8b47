"""Runs the workload under one tracer and prints what it cost: python -m benchmarks.tracers NAME PAYLOAD STEPS"""

import asyncio
import contextlib
import contextvars
import functools
import gc
import inspect
import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks import conversation, workload


def build(op, rollout, payload, *more):
    return (conversation if payload in conversation.SHAPES else workload).build(op, rollout, payload, *more)


def untraced(payload):
    return build(lambda kind: lambda function: function, lambda *ids: contextlib.nullcontext(), payload), bool


def ours(payload, tokenizer=None):
    import otel_rollout as o

    def op(kind):
        return o.rollout_trace_op(kind=kind)

    return build(op, o.rollout_trace_attr, payload, o.set_reward, tokenizer), lambda: o.flush(300)


def decoding(payload):
    from benchmarks.tokens import tokenizer

    return ours(payload, tokenizer())


def stock(payload):
    """What one would write by hand: the SDK, its batch processor and exporter, and json.dumps."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer, current = provider.get_tracer("stock"), contextvars.ContextVar("identity")

    def decorate(function):
        names = list(inspect.signature(function).parameters)[1:]

        @functools.wraps(function)
        async def traced(self, *args):
            attributes = {**current.get(), "input.value": json.dumps(dict(zip(names, args, strict=True)))}
            with tracer.start_as_current_span(function.__qualname__, attributes=attributes) as span:
                result = await function(self, *args)
                span.set_attribute("output.value", json.dumps(result))
                return result

        return traced

    def rollout(sample, step, number):
        identity = {
            "sample_index": sample,
            "step": step,
            "rollout_n": number,
            "validate": False,
            "experiment_name": "b",
        }
        current.set(identity)
        return tracer.start_as_current_span("rollout", attributes=identity)

    return build(lambda kind: decorate, rollout, payload), provider.force_flush


def logfire(payload):
    import logfire

    logfire.configure(send_to_logfire=False, console=False, metrics=False)

    def rollout(sample, step, number):
        return logfire.span("rollout", sample_index=sample, step=step, rollout_n=number)

    return build(lambda kind: logfire.instrument(record_return=True), rollout, payload), logfire.force_flush


def verl_mlflow(payload):
    import mlflow
    from verl.utils import rollout_trace as verl

    verl.RolloutTraceConfig.init("bench", "bench", "mlflow")
    run_step = build(lambda kind: verl.rollout_trace_op, verl.rollout_trace_attr, payload)
    return run_step, mlflow.flush_trace_async_logging


def bytes_written():
    return int(Path("/proc/self/io").read_text().split()[3])


def main(name, payload, steps):
    run_step, flush = globals()[name](payload)
    asyncio.run(run_step(0, rollouts=8))
    flush()
    gc.collect(), gc.freeze()
    print(flush=True), input()  # the caller notes the shipper's CPU time here
    costs, growths, written, steps = [], [], bytes_written(), int(steps)
    for step in range(1, steps + 1):
        began = time.process_time()
        asyncio.run(run_step(step))
        flush()
        costs.append((time.process_time() - began) * 1e6 / run_step.spans)
        if turns := getattr(run_step, "turn_times", None):
            growths.append(statistics.median(turns[-7:]) / statistics.median(turns[6:13]))
    found = {"us": statistics.median(costs), "growth": statistics.median(growths or [0])}
    found |= {"timed": steps * run_step.spans, "made": steps * run_step.spans + run_step.warm_up_spans}
    print(json.dumps(found | {"written_mb": (bytes_written() - written) / steps / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
