"""Records a run with asynchronous steps, a restart, retries, late values and two hosts, or prints its views.

python eventful_run.py SEED records it in OTEL_ROLLOUT_DIR, and python eventful_run.py views prints it as JSON.
It also runs on commit 245e2c1, whose SQL worked each rollout out from its spans.
"""

import contextlib
import json
import random
import socket
import subprocess
import sys

from otel_rollout import (
    annotate,
    continue_rollout,
    phase,
    rollout_trace_attr,
    rollout_trace_op,
    set_reward,
    training_step,
)
from otel_rollout.analysis import open_run
from otel_rollout.integrations._shared.late import settle
from otel_rollout.trackers import initialize_trackers

VIEWS = ("spans", "rollouts", "reward_parts", "groups", "steps", "metrics", "messages", "flags", "labels")


@rollout_trace_op(kind="llm", name="ask", ignore=["say"])
def ask(messages, say):
    usage = {"prompt_tokens": len(str(messages)), "completion_tokens": len(say)}
    reason = "length" if len(say) > 99 else "stop"
    return {"choices": [{"message": {"role": "assistant", "content": say}, "finish_reason": reason}], "usage": usage}


@rollout_trace_op(kind="tool", name="divide")
def divide(by):
    return 1 / by


@rollout_trace_op(kind="reward", name="judge")
def judge(by):
    ask([{"role": "user", "content": "Grade it."}], "Fine.")
    return 1 / by


def rollout(rng, key, sample, number, fails=False, **identity):
    fields = {"key": key, "data_source": "ab"[sample % 2]}
    with (
        contextlib.suppress(KeyError),
        rollout_trace_attr(sample, rollout_n=number, attributes=fields, **identity) as one,
    ):
        chat = [{"role": "user", "content": f"Question {sample}"}]
        for _ in range(rng.randrange(3)):
            ask(chat, said := rng.choice(["One.", "Two.", "", "again and " * 40]))
            chat += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
            with contextlib.suppress(ZeroDivisionError):
                divide(rng.randrange(4))
        if fails:
            raise KeyError("no luck")
        with contextlib.suppress(ZeroDivisionError):
            judge(rng.randrange(5))
        set_reward(rng.choice([0, 0, 1, 0.25, float("nan"), None]), {"format": rng.randrange(2)})
    return one.ref


def train(rng, steps, attempt):
    tracker, refs = initialize_trackers(["none"], "e", {}, "."), []
    for step in steps:
        with training_step(step):
            with phase("generate"):
                for sample, number in ((sample, number) for sample in range(3) for number in range(2)):
                    key = f"{attempt} {step} {sample} {number}"
                    if rng.random() < 0.15:
                        rollout(rng, f"{key} failed", sample, number, fails=True)
                    refs.append(rollout(rng, key, sample, number, policy_version=step - rng.randrange(1, 3)))
            for name in ("maths", "code")[: step % 3]:
                rollout(rng, f"{attempt} {step} {name}", 0, 0, validate=True, name=name)
            tracker.log({"loss": rng.random()}, step)
    return refs


def elsewhere(rng, refs):
    """What another host learns of the rollouts afterwards."""
    for ref in refs:
        if rng.random() < 0.3:
            annotate(ref, rng.random(), parts={"late": rng.random()}, advantage=rng.gauss(0, 1))
        if rng.random() < 0.1:
            annotate(ref, parts={"format": 7})
        if rng.random() < 0.15:
            settle(ref, step=rng.randrange(4, 7), group_id=f"late {rng.randrange(2)}", policy_versions=(1, 2))
        if rng.random() < 0.2:
            with continue_rollout(ref), contextlib.suppress(ZeroDivisionError):
                rng.choice([judge, divide, rollout_trace_op(lambda x: x, kind="reward", name="abs")])(rng.randrange(3))


def start(*arguments, **options):
    return subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.PIPE, **options).stdout


if __name__ == "__main__":
    if sys.argv[1] == "views":
        with open_run() as run:
            print(json.dumps({view: run.sql(view) for view in VIEWS}))
    elif len(sys.argv) == 2:
        refs = start(sys.argv[1], "1") + start(sys.argv[1], "2")
        start(sys.argv[1], "3", input=refs)
    elif (part := int(sys.argv[2])) < 3:
        socket.gethostname = lambda: "node-1"
        print(*train(random.Random(f"{sys.argv[1]} {part}"), [(1, 2, 3), (3, 4)][part - 1], part), sep="\n")
    else:
        socket.gethostname = lambda: "node-2"
        elsewhere(random.Random(sys.argv[1]), sys.stdin.read().split())
