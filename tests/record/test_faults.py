"""Real processes, real signals."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.workspace import eventually, notices

HANGS = """
    @rollout_trace_op(kind="tool")
    def tool(query, then=None):
        if then:
            print("hanging")
            then()
    with rollout_trace_attr(sample_index=7, step=3, rollout_n=1):
        tool("quick")
        tool("stuck", {then})
"""
SLEEP = HANGS.format(then="lambda: time.sleep(600)")


def outcomes(receiver, count=3):
    eventually(lambda: len(receiver.spans) >= count)
    return sorted((span.kind, span.outcome) for span in receiver.spans)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, "os._exit"], ids=str)
def test_a_killed_process_loses_nothing(work, receiver, ending):
    if ending == "os._exit":
        work.python(HANGS.format(then="lambda: os._exit(9)"), status=9)
    else:
        process = work.spawn(SLEEP)
        process.send_signal(ending)
        work.finish(process, status=-ending)
    assert outcomes(receiver) == [("rollout", "interrupted"), ("tool", "interrupted"), ("tool", "ok")]
    (stuck,) = [span for span in receiver.of_kind("tool") if span.outcome == "interrupted"]
    assert (stuck.input["query"], stuck.attributes["sample_index"], stuck.proto.status.code) == ("stuck", 7, 2)
    assert stuck.proto.end_time_unix_nano >= stuck.proto.start_time_unix_nano


def test_a_sigterm_handler_that_exits_interrupts_the_rollout(work, receiver):
    process = work.spawn("    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))" + SLEEP)
    process.terminate()
    work.finish(process, status=0)
    assert outcomes(receiver) == [("rollout", "interrupted"), ("tool", "interrupted"), ("tool", "ok")]


def test_ctrl_c_cancels_and_the_users_handlers_are_left_alone(work, receiver):
    process = work.spawn("    signal.signal(signal.SIGINT, signal.default_int_handler)" + SLEEP)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in work.finish(process, status=-signal.SIGINT).stderr
    assert outcomes(receiver) == [("rollout", "cancelled"), ("tool", "cancelled"), ("tool", "ok")]
    handlers = "[signal.getsignal(number) for number in signal.valid_signals()]"
    work.python(f"before = {handlers}\nwith phase('p'): flush()\nassert before == {handlers}")


def test_status_names_a_hung_tool_before_and_after_sigkill(work):
    process = work.spawn(SLEEP, OTEL_ROLLOUT_DIR=work.traces)
    (row,) = work.json("status")["open"]
    assert (row["span"], row["sample_index"], row["state"], row["pid"]) == ("tool", 7, "open", process.pid)
    assert work.sql("SELECT outcome FROM rollouts") == [("open",)]
    process.kill()
    assert "tool [tool]" in work.cli("status").stdout
    work.settle()
    after = work.json("status")
    assert (after["open"], [(row["span"], row["step"]) for row in after["interrupted"]]) == ([], [("tool", 3)])


def test_another_shipper_takes_over_while_training_runs(work, receiver):
    process = work.spawn("""
        for i in range(2):
            with rollout_trace_attr(i): pass
            print(i)
            input()
    """)
    eventually(lambda: work.json("status")["exporters"][0]["sent"])
    first = work.shipper_pid()
    os.kill(first, signal.SIGKILL)
    process.stdin.write("\n"), process.stdin.flush()
    eventually(lambda: len(receiver.spans) == 2 and work.shipper_pid() != first)
    process.stdin.write("\n")
    work.finish(process)
    assert [span.attributes["sample_index"] for span in receiver.spans] == [0, 1]


def test_after_the_host_dies_export_delivers_what_reached_the_disk(work, receiver):
    receiver.answer = lambda spans: 503
    process = work.spawn(SLEEP)
    shipper = work.shipper_pid()
    process.send_signal(signal.SIGSTOP), os.kill(shipper, signal.SIGKILL), process.kill(), process.wait()
    with open(work.host.raw_segments()[0].path, "ab") as segment:
        segment.write(b'\x1eE0123{"time":')
    work.host.heartbeat.write_text(json.dumps(json.loads(work.host.heartbeat.read_text()) | {"time": time.time() - 60}))
    work.host.path.rename(work.host.path.with_name("node-17"))
    receiver.answer = lambda spans: None

    assert work.sql("SELECT outcome FROM rollouts") == [("unknown",)]
    assert "2 spans are open on a silent host" in work.cli("export").stderr
    assert outcomes(receiver, 1) == [("tool", "ok")]
    work.cli("export", "--close-open"), work.cli("export", "--close-open")
    assert outcomes(receiver) == [("rollout", "interrupted"), ("tool", "interrupted"), ("tool", "ok")]


def test_close_open_leaves_a_live_rollout_alone(work, receiver):
    work.spawn(SLEEP)
    assert "2 spans are open in processes that are alive" in work.cli("export", "--close-open").stderr
    assert outcomes(receiver, 1) == [("tool", "ok")]


@pytest.mark.slow
def test_a_burst_of_50000_spans_loses_none(work, receiver):
    assert (
        work.python("op = rollout_trace_op(abs)\nfor i in range(50_000): op(i)\nprint(flush(120))").stdout == "True\n"
    )
    assert sorted(span.output for span in receiver.spans) == list(range(50_000))


def test_an_unwritable_directory_warns_once_and_counts(work):
    (work.path / "file").touch()
    source = "for i in range(5):\n  with rollout_trace_attr(i): pass\nprint(flush())"
    result = work.python(source, OTEL_ROLLOUT_DIR="file/runs")
    warning, count = notices(result.stderr)
    assert result.stdout == "False\n"
    assert "cannot write to" in warning
    assert count.startswith("5 spans were dropped")


def test_a_full_disk_warns_once_counts_and_recovers(work):
    # A file size limit fails writes as a full disk does, a short write included.
    result = work.record("""
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        op = rollout_trace_op(abs)
        op(0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, -1))
        for i in range(1, 100): op(i)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        op(100)
    """)
    warning, count = notices(result.stderr)
    kept = [output for (output,) in work.sql("SELECT output FROM spans WHERE outcome = 'ok'")]
    assert "cannot write to" in warning
    assert {"0", "100"} <= set(kept)
    assert int(count.split()[0]) == 101 - len(kept) == work.json("status")["hosts"][0]["dropped"] > 50


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_seeded_children_share_one_run_with_distinct_ids_and_untouched_streams(work, receiver, method):
    source = f"""
        import multiprocessing, random
        import numpy
        def child(number):
            random.seed(0), numpy.random.seed(0)
            for i in range(20):
                with rollout_trace_attr(number, 1, i): rollout_trace_op(abs)(i)
            return random.random(), numpy.random.random()
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(3) as pool:
                print(pool.map(child, range(3)))
    """
    assert work.python(source).stdout == work.python(source, OTEL_SDK_DISABLED="true").stdout
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 120
    assert len({span.trace_id for span in receiver.spans}) == 60
    assert len({span.resource["rollout.run_id"] for span in receiver.spans}) == 1


def test_a_forked_child_does_not_keep_its_parents_spans_alive(work, receiver):
    work.python(
        """
        with rollout_trace_attr(1):
            if os.fork() == 0:
                os.close(1), os.close(2)
                rollout_trace_op(abs)(1), set_reward(0.5)
                open("ready", "w")
                time.sleep(600)
            while not os.path.exists("ready"): time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        status=-signal.SIGKILL,
    )
    assert outcomes(receiver) == [("annotation", "ok"), ("op", "ok"), ("rollout", "interrupted")]
    assert work.sql("SELECT reward FROM rollouts") == [(0.5,)]


def test_forking_while_other_threads_trace_does_not_deadlock(work):
    work.record("""
        import threading
        op = rollout_trace_op(abs)
        def busy():
            while True: op(0), time.sleep(0.0001)
        for _ in range(3): threading.Thread(target=busy, daemon=True).start()
        for i in range(1, 21):
            if (pid := os.fork()) == 0:
                op(i), os._exit(0)
            os.waitpid(pid, 0)
    """)
    assert work.sql("SELECT count(*) FROM spans WHERE output <> '0'") == [(20,)]


def test_a_later_process_annotates_into_the_rollouts_own_run(work, receiver):
    ref = work.python("with rollout_trace_attr(1, 1, 0) as r: set_reward(0)\nprint(r.ref)").stdout.strip()
    work.python(f"configure()\nannotate({ref!r}, reward=2)")
    eventually(lambda: receiver.of_kind("annotation"))
    assert (len(work.json("runs")), work.sql("SELECT reward FROM rollouts")) == (1, [(2.0,)])


def test_the_shipper_leaves_when_its_run_is_removed(work, receiver):
    receiver.answer = lambda spans: 503
    work.python("with phase('p'): pass")
    shipper = work.shipper_pid()
    shutil.move(work.traces, work.path / "moved")
    assert eventually(lambda: _is_gone(shipper))


def _is_gone(pid):
    """A zombie has ended too: in a container nobody may reap it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")
