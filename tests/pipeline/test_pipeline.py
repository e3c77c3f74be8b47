import json
import threading

import pytest

from otel_rollout import rollout_trace_attr, training_step
from otel_rollout.pipeline import ActionState, BaseAction, EventHandler, Pipeline, PipelineError, Trainer, with_event
from tests.support.workspace import ROOT, eventually


class Note(BaseAction):
    """Adds its id to the list in its input, changing that input as it does."""

    def __init__(self, id, fails=0, error=None):
        super().__init__(id, name=id)
        self.runs, self.fails, self.error = 0, fails, error

    @with_event
    def exec(self, input=None, **kwargs):
        self.runs += 1
        input.setdefault("seen", []).append(self.id)
        if self.runs <= self.fails:
            if self.error:
                return {"error": self.error}
            raise ValueError("planted")
        return input


class Waits(BaseAction):
    def exec(self, input=None, **kwargs):
        eventually(lambda: self.state is ActionState.Stopped or kwargs.get("go"))
        return {"waited": True, **input}


class Log(EventHandler):
    def __init__(self):
        self.events = []

    def dispatch(self, event):
        self.events.append((event.action_id, event.action_state.value))


def test_pipelines_nest_and_leave_the_callers_input_alone(captured):
    given, post = {"seen": []}, Note("post")
    pipeline = Pipeline([Note("a"), Pipeline([Note("b")], name="inner")], [post], name="outer")
    with training_step(4):
        assert pipeline.exec(given) == {"seen": ["a", "b"]}
    assert (given, post.runs, pipeline.state, pipeline["a"].state) == ({"seen": []}, 1, "Done", "Done")
    captured.assert_tree(
        """
        training_step [step] step=4
          outer [pipeline] step=4
            a [action] step=4
            inner [pipeline] step=4
              b [action] step=4
            post [action] step=4
        """,
        ["step"],
    )
    span = captured.one("b")
    assert (span.input, span.output) == ({"input": {"seen": ["a"]}}, {"seen": ["a", "b"]})
    assert [event["name"] for event in span.events] == ["Preceding", "Done"]


@pytest.mark.parametrize(("error", "raised"), [(None, ValueError), ("text", PipelineError), (KeyError(), KeyError)])
def test_resume_goes_on_from_the_failed_action_and_links_to_it(captured, error, raised):
    first, post = Note("a"), Note("post")
    pipeline = Pipeline([first, Pipeline([Note("b", 1, error)], name="inner"), Note("c")], [post])
    with pytest.raises(raised):
        pipeline.exec({})
    assert (pipeline.state, post.runs) == (ActionState.Error, 0)
    assert pipeline.resume() == pipeline.resume() == {"seen": ["a", "b", "c"]}
    assert (first.runs, post.runs) == (1, 1)
    failed, resumed = [span for span in captured.spans if span.name == "b"]
    assert (failed.outcome, resumed.outcome, resumed.links) == ("error", "ok", [failed.span_id])
    assert resumed.attributes["rollout.action_method"] == "resume"


def test_stop_from_another_thread_then_resume(captured):
    waits, last, post = Waits(), Note("last"), Note("post")
    pipeline = Pipeline([Note("a"), waits, last], [post])
    stopper = threading.Thread(
        target=lambda: eventually(lambda: waits.state is ActionState.Running) and pipeline.stop()
    )
    stopper.start()
    assert pipeline.exec() == {"seen": ["a"]}
    stopper.join()
    assert (pipeline.state, last.runs, post.runs) == (ActionState.Stopped, 0, 0)
    assert pipeline.resume(go=True) == {"waited": True, "seen": ["a", "last"]}
    captured.assert_tree("""
        Pipeline [pipeline] cancelled
          a [action]
          Waits [action] cancelled
        Pipeline [pipeline]
          Waits [action]
          last [action]
          post [action]
    """)


def test_exec_from_takes_an_index_or_an_id():
    pipeline = Pipeline([Note("a"), Note("b")])
    assert pipeline.exec_from({}, 1) == pipeline.exec_from({}, "b") == {"seen": ["b"]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Pipeline([Note("a"), Note("a")]), "two actions have the id 'a'"),
        (lambda: Pipeline([Note]), "BaseAction objects"),
        (lambda: Pipeline([Note("a")]).exec_from({}, 1), "start must be"),
        (lambda: Pipeline([Note("a")])["b"], "no action has the id"),
        (lambda: Pipeline([Note("a")]).resume(), "nothing to resume"),
        (lambda: Pipeline([Note("a")]).register_event_handler(Log(), "b"), "no action has the id"),
        (lambda: Trainer([]).register_event_handler(Log(), "p"), "no pipeline has the id"),
    ],
)
def test_mistakes_get_a_clear_error(mistake, message):
    with pytest.raises(Exception, match=message):
        mistake()


def test_handlers_honour_ids_and_one_that_raises_fails_nothing(capsys):
    everything, only_b, broken = Log(), Log(), Log()
    broken.events = None
    pipeline = Pipeline([Note("a"), Pipeline([Note("b")], id="inner"), Note("c")], event_handler=everything)
    pipeline.register_event_handler(only_b, "b")
    pipeline.register_event_handler(broken, "c")
    assert pipeline.exec() == {"seen": ["a", "b", "c"]}
    assert only_b.events == [("b", "Preceding"), ("b", "Done")]
    assert {action for action, _ in everything.events} == {pipeline.id, "a", "inner"}
    assert capsys.readouterr().err.count("Log.dispatch raised") == 1


def test_actions_carry_a_rollouts_identity_and_rollouts_link_to_their_action(captured):
    class Train(BaseAction):
        def exec(self, input=None):
            with training_step(1), rollout_trace_attr(5):
                Note("inside").exec({})

    Train().exec()
    assert set(captured.one("rollout_trace").links) == {
        captured.one("Train").span_id,
        captured.one("training_step").span_id,
    }
    assert captured.one("inside").attributes["sample_index"] == 5


def build(fails=0):
    return Pipeline([Note("a"), Pipeline([Note("b", fails)], id="inner")], [Note("post")], id="outer")


def saved():
    pipeline = build(fails=1)
    with pytest.raises(ValueError):
        pipeline.exec({"n": 1})
    return pipeline.dumps()


@pytest.mark.parametrize(
    "state", [saved, (ROOT / "tests/fixtures/pipeline-state-1.json").read_bytes], ids=["new", "stored"]
)
def test_saved_progress_resumes_in_a_new_pipeline(state):
    pipeline = build().loads(state())
    assert pipeline.resume() == {"n": 1, "seen": ["a", "b"]}
    assert (pipeline["a"].runs, pipeline["post"].runs) == (0, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: b"\x80\x04pickle", "not saved pipeline state"),
        (lambda state: "[]", "did not come from dumps"),
        (lambda state: json.dumps(state | {"version": 2}), "version 2"),
        (lambda state: json.dumps(state).replace('"b"', '"other"'), "is of the Note 'other'"),
        (lambda state: json.dumps(state).replace('"position": 1', '"position": 9'), "damaged"),
        (lambda state: json.dumps(state).replace('"steps"', '"stops"'), "damaged"),
    ],
)
def test_bad_or_foreign_state_is_refused_and_changes_nothing(spoil, message):
    pipeline = build()
    with pytest.raises(ValueError, match=message):
        pipeline.loads(spoil(json.loads(saved())))
    assert pipeline.dumps() == build().dumps()


@pytest.mark.parametrize("value", [{"model": object()}, {1: "a"}])
def test_progress_that_json_would_change_is_refused(value):
    pipeline = Pipeline([Note("a")])
    pipeline.exec(value)
    with pytest.raises(TypeError, match="cannot save the progress"):
        pipeline.dumps()


def test_a_trainer_runs_and_resumes_its_pipelines(captured):
    log = Log()
    trainer = Trainer([Pipeline([Note("a")], id="p"), Pipeline([Note("b", 1)], id="q")])
    trainer.register_event_handler(log, "q")
    assert trainer.status == "Preceding"
    with pytest.raises(ValueError):
        trainer.run()
    assert (trainer.status, trainer.output, type(trainer.result[1])) == ("Error", None, ValueError)
    assert (trainer.resume().status, trainer.output, trainer.actions["a"].runs) == ("Done", {"seen": ["b"]}, 1)
    assert {action for action, _ in log.events} == {"q", "b"}
    assert [span.outcome for span in captured.spans if span.kind == "run"] == ["error", "ok"]
    assert Trainer().ppls == Trainer().result == []
