import sys
from types import SimpleNamespace

import pytest

from otel_rollout.trackers import BaseTracker, DummyTracker, SequentialTracker, TimerDevice, initialize_trackers


class Memory(BaseTracker):
    def __init__(self):
        self.logged, self.finished = [], 0

    def log(self, metrics, step):
        self.logged.append((metrics, step))

    def finish(self):
        self.finished += 1


class Broken(BaseTracker):
    def log(self, metrics, step):
        raise OSError("down")


def test_timers_add_up_until_the_next_log_also_when_the_body_raises(captured):
    tracker = Memory()
    with tracker.timed("forward") as first:
        pass
    with pytest.raises(KeyError), tracker.timed("forward") as second:
        raise KeyError
    tracker.log({"loss": 1}, 1), tracker.log({}, 2)
    assert tracker.logged == [({"forward": first.elapsed_time + second.elapsed_time, "loss": 1}, 1), ({}, 2)]
    captured.assert_tree("forward [phase]\nforward [phase] error")


def test_one_failing_tracker_stops_no_other_and_finish_can_be_repeated(capsys):
    memory = Memory()
    tracker = SequentialTracker([Broken(), memory])
    tracker.log({"a": 1}, 1), tracker.log({"a": 2}, 2), tracker.finish(), tracker.finish()
    assert (len(memory.logged), memory.finished) == (2, 1)
    assert capsys.readouterr().err.count("Broken failed to log") == 1


def test_names_are_checked():
    assert isinstance(initialize_trackers([" None "], "e", {}, "."), DummyTracker)
    with pytest.raises(ValueError, match="'tensorboard': use none, otel, wandb, mlflow"):
        initialize_trackers(["otel", "tensorboard"], "e", {}, ".")


def test_without_cuda_it_says_so_once_and_uses_the_cpus_clock(capsys):
    for _ in range(2):
        with Memory().timed("a", TimerDevice.CUDA) as timer:
            pass
    assert timer.elapsed_time > 0
    assert capsys.readouterr().err.count("CUDA is not available") == 1


@pytest.mark.parametrize(("device_sync", "in_block"), [(False, []), (True, ["device", "device", "event", "event"])])
def test_cuda_timers_wait_for_the_stream_only_when_asked_or_read(monkeypatch, device_sync, in_block):
    waits = []
    event = SimpleNamespace(
        record=lambda: None, synchronize=lambda: waits.append("event"), elapsed_time=lambda end: 250.0
    )
    cuda = SimpleNamespace(
        is_available=lambda: True, synchronize=lambda: waits.append("device"), Event=lambda **_: event
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    tracker = Memory()
    with tracker.timed("kernel", "cuda", device_sync):
        pass
    assert waits == in_block
    tracker.log({}, 1)
    assert tracker.logged == [({"kernel": 0.25}, 1)]
    assert waits.count("event") >= 2, "both events must be complete before they are read"


def test_phases_take_their_step_from_the_next_log(work):
    work.record("""
        from otel_rollout.trackers import initialize_trackers
        tracker = initialize_trackers(["otel"], "exp", {}, ".")
        for step in (5, 6):
            with tracker.timed("forward"): pass
            tracker.log({"loss": float("nan"), "nested": {"lr": 0.1}, "note": "text"}, step)
    """)
    assert work.sql("SELECT step, experiment_name FROM spans WHERE kind = 'phase' ORDER BY 1") == [
        (5, "exp"),
        (6, "exp"),
    ]
    assert work.sql("SELECT name, isnan(value) FROM metrics WHERE step = 6 ORDER BY 1") == [
        ("forward", False),
        ("loss", True),
        ("nested/lr", False),
    ]


@pytest.mark.extras
@pytest.mark.slow
def test_real_wandb_and_mlflow_get_the_metrics_and_rollouts_link_to_the_run(work):
    result = work.python(
        """
        import mlflow
        from otel_rollout.trackers import initialize_trackers
        tracker = initialize_trackers(["wandb", "mlflow", "otel"], "exp", {"lr": 0.1, "api_key": "k"}, "logs")
        wandb, mlflow_tracker, _ = tracker.trackers
        with rollout_trace_attr(1, 1, 0): pass
        tracker.log({"pass@1": 0.5}, 3)
        assert flush(80)
        tracker.finish(), tracker.finish()
        run = mlflow.MlflowClient("sqlite:///mlflow.db").get_run(mlflow_tracker.run_id)
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        print(run.data.metrics, run.data.params, run.info.status, len(mlflow.search_traces(run_id=run.info.run_id, locations=[run.info.experiment_id])))
        """,
        WANDB_MODE="offline",
        OTEL_TRACES_EXPORTER="mlflow",
    )
    assert result.stdout == "{'pass_at_1': 0.5} {'lr': '0.1', 'api_key': '[masked]'} FINISHED 1\n"
    assert b"pass@1" in next(work.path.glob("logs/wandb/offline-run-*/*.wandb")).read_bytes()
    assert work.sql("SELECT step, name, value FROM metrics") == [(3, "pass@1", 0.5)]
