"""Several launches share a run, and each one's spans go only where it sent them."""

import shlex
import sys

import pytest

from otel_rollout._journal.layout import list_runs
from otel_rollout.analysis import open_run
from tests.support.receiver import Receiver
from tests.support.workspace import notices


def says(text):
    return f"with rollout_trace_attr(1) as rollout: rollout_trace_op(len)({text!r})\n"


def texts(receiver):
    return sorted(span.input["obj"] for span in receiver.of_kind("op"))


@pytest.fixture
def other():
    server = Receiver()
    yield server
    server.stop()


def test_commands_in_one_run_keep_their_own_backends(work, receiver, other):
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    first = work.spawn(says("first") + "print(); input()")
    work.python(says("private"), OTEL_TRACES_EXPORTER="none")
    work.python(says("second"), OTEL_EXPORTER_OTLP_ENDPOINT=other.url)
    first.stdin.write("\n")
    work.finish(first)
    work.settle()
    work.cli("export")
    assert (texts(receiver), texts(other)) == (["first"], ["second"])
    assert [(row["sent"], row["backlog"]) for row in work.json("status")["exporters"]] == [(2, 0)] * 2
    assert len(work.json("runs")) == 1


def test_commands_of_one_script_under_run_keep_their_own_backends(work, receiver, other):
    commands = [
        f"{variables} {shlex.quote(sys.executable)} {work.script(says(name), name + '.py')}"
        for name, variables in (("a", ""), ("b", f"OTEL_EXPORTER_OTLP_ENDPOINT={other.url}"))
    ]
    work.cli("run", "--", "sh", "-c", "; ".join(commands))
    assert (texts(receiver), texts(other)) == (["a"], ["b"])


@pytest.mark.parametrize(("given", "runs"), [((), 3), (("--run", "r"), 1)])
def test_each_training_of_a_sweep_under_run_is_a_run_of_its_own(work, given, runs):
    helper = [sys.executable, work.script("with rollout_trace_attr(1, 1): set_reward(int(sys.argv[1]))", "helper.py")]
    program = f"with rollout_trace_attr(0, 1): set_reward(int(sys.argv[1]))\nos.spawnv(os.P_WAIT, sys.executable, {helper} + sys.argv[1:])"
    train = f"{shlex.quote(sys.executable)} {work.script(program)}"
    restart = f"TORCHELASTIC_RESTART_COUNT=1 {train} 4"
    work.cli("run", *given, "--", "sh", "-c", f"{train} 1; {train} 2; {train} 3; {restart}", OTEL_ROLLOUT_ALERTS="none")
    found = []
    for run in list_runs(work.path / "rollout_traces"):
        with open_run(run.path) as opened:
            found += [(row["rollouts"], row["reward_mean"]) for row in opened.sql("FROM steps")]
    assert found == [(2, 1), (2, 2), (2, 4)][-runs:]


def test_a_child_with_no_exporter_sends_nothing(work, receiver):
    child = [sys.executable, work.script(says("private"), "child.py")]
    work.python(
        says("parent")
        + f"import subprocess; subprocess.run({child}, env=os.environ | {{'OTEL_TRACES_EXPORTER': 'none'}})"
    )
    work.settle()
    assert texts(receiver) == ["parent"]
    assert work.sql("SELECT count(*) FROM rollouts") == [(2,)]


def test_a_child_with_another_address_or_credential_shares_nothing_with_its_parent(work, receiver, other):
    work.python(f"""
        configure()
        for name, value in [("ENDPOINT", {other.url!r}), ("HEADERS", "x-key=childs")]:
            if not os.fork():
                os.environ["OTEL_EXPORTER_OTLP_" + name] = value
                rollout_trace_op(len)(name), flush(60), os._exit(0)
            os.wait()
        rollout_trace_op(len)("parent")
    """)
    assert (texts(receiver), texts(other)) == (["HEADERS", "parent"], ["ENDPOINT"])
    assert [headers.get("x-key") for headers in receiver.headers] == ["childs", None]


def test_each_launch_sends_with_its_own_credentials(work, receiver):
    keys = {}

    def answer(spans):
        if (key := receiver.headers[-1]["x-key"]) == "wrong":
            return 401
        keys.update({span.input["obj"]: key for span in spans if span.kind == "op"})

    receiver.answer = answer
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    work.python(says("refused"), OTEL_EXPORTER_OTLP_HEADERS="x-key=wrong")
    result = work.python(says("corrected") + "print(flush())", OTEL_EXPORTER_OTLP_HEADERS="x-key=right")
    assert (result.stdout, notices(result.stderr), texts(receiver)) == ("True\n", [], ["corrected"])
    work.cli("export", OTEL_EXPORTER_OTLP_HEADERS="x-key=right")
    assert texts(receiver) == ["corrected", "refused"]


def test_a_restart_with_the_same_settings_delivers_the_earlier_backlog(work, receiver):
    work.env["OTEL_ROLLOUT_RUN_ID"] = "r"
    receiver.answer = lambda spans: 503
    work.python(says("earlier"))
    work.close()
    receiver.answer = lambda spans: None
    work.python(says("later"))
    work.settle()
    assert texts(receiver) == ["earlier", "later"]


@pytest.mark.extras
@pytest.mark.slow
def test_each_launch_has_its_own_project(work):
    import mlflow

    work.env |= {"OTEL_TRACES_EXPORTER": "mlflow", "OTEL_ROLLOUT_RUN_ID": "r"}
    work.python(says("a"), OTEL_ROLLOUT_PROJECT="first")
    work.python(says("b") + says("c"))
    client = mlflow.MlflowClient(f"sqlite:///{work.path}/mlflow.db")
    experiments = [client.get_experiment_by_name(name).experiment_id for name in ("first", "otel_rollout")]
    assert [len(client.search_traces(locations=[each])) for each in experiments] == [1, 2]


def test_annotating_from_elsewhere_reaches_the_real_run_and_uploads_nothing_else(work, receiver):
    ref = work.python(says("private") + "print(rollout.ref)", OTEL_TRACES_EXPORTER="none").stdout.strip()
    result = work.python(f"os.mkdir('elsewhere'); os.chdir('elsewhere'); annotate({ref!r}, reward=5)")
    work.settle()
    assert [span.kind for span in receiver.spans] == ["annotation"]
    assert (work.sql("SELECT reward FROM rollouts"), notices(result.stderr)) == ([(5,)], [])
    assert not list((work.path / "elsewhere").iterdir())


def test_annotate_says_when_it_cannot_reach_the_run(work):
    ref = work.record(says("x") + "print(rollout.ref)").stdout.strip()
    (told,) = notices(work.python(f"annotate({ref!r}, reward=5)").stderr)
    assert "tracing is off here" in told
    work.settle()
    work.traces.rename(work.path / "moved")
    assert notices(work.python(f"annotate({ref!r}, reward=6)", OTEL_ROLLOUT_DIR="moved").stderr) == []
    (told,) = notices(work.record(f"annotate({ref!r}, reward=5)").stderr)
    assert told.startswith("annotate cannot find the run")
