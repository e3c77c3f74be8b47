"""qianfan's real Pipeline with local actions: one succeeds; one fails and is resumed; one runs in a child process."""

import os
import tempfile
import time

from otel_rollout import training_step
from otel_rollout.analysis import open_run

cache = tempfile.TemporaryDirectory()
os.environ["QIANFAN_CACHE_DIR"] = cache.name

from qianfan.trainer.base import BaseAction, with_event
from qianfan.trainer.consts import ActionState
from qianfan.trainer.event import EventHandler
from qianfan.trainer.pipeline import Pipeline

calls, events = [], []


class Local(BaseAction):
    def resume(self, **kwargs):
        raise NotImplementedError

    def _action_dict(self):
        return {"id": self.id, "type": type(self).__name__}

    @classmethod
    def _load_from_dict(cls, meta):
        return cls(id=meta["id"])


class Load(Local):
    @with_event
    def exec(self, input=None, **kwargs):
        calls.append("load")
        return {**input, "rows": 8}


class Train(Local):
    @with_event
    def exec(self, input=None, **kwargs):
        calls.append("train")
        self.last_input = input
        for epoch in (1, 2):
            self.action_event(ActionState.Running, "training", {"epoch": epoch, "loss": 1 / epoch})
        if input["fail"]:
            raise RuntimeError("planted failure")
        return {**input, "model": "m1"}

    @with_event
    def resume(self, **kwargs):
        calls.append("train.resume")
        return {**self.last_input, "model": "m2"}


class Publish(Local):
    def exec(self, input=None, **kwargs):
        calls.append("publish")
        return {**input, "published": True}


class UserHandler(EventHandler):
    def dispatch(self, event):
        events.append(event)


def build():
    pipeline = Pipeline(actions=[Load(name="load"), Train(name="train"), Publish(name="publish")])
    pipeline.register_event_handler(UserHandler())
    return pipeline


def has_ended_pipeline():
    with open_run() as run:
        return bool(run.sql("FROM spans WHERE kind = 'pipeline' AND end_ns IS NOT NULL"))


def main():
    # Pipeline.exec polls its thread every 10 s.
    sleep, time.sleep = time.sleep, lambda seconds: sleep(min(seconds, 0.05))
    with training_step(9):
        child = build().start(input={"fail": False})
    while not has_ended_pipeline():
        sleep(0.2)
    child.stop().wait()
    events.clear()
    assert build().exec(input={"fail": False})["published"]
    second = build()
    try:
        second.exec(input={"fail": True})
    except RuntimeError:
        assert second.resume()["model"] == "m2"
    else:
        raise AssertionError("the planted failure was swallowed")
    print(f"pipelines=2 resumes=1 actions={len(calls)} failed_actions=1 user_handler_events={len(events)}")


if __name__ == "__main__":
    main()
