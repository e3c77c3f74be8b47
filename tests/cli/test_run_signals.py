"""`otel-rollout run` with real signals and a real terminal."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.workspace import eventually

RUN = (sys.executable, "-m", "otel_rollout", "run", "--")
# SIGUSR2 ends it. `run` passes signals on in order, so a second copy of an earlier one would come first.
COUNT = """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: os.write(1, b'%d\\n' % number))
    signal.signal(signal.SIGUSR2, lambda *_: (time.sleep(0.1), os._exit(0)))
    print(os.getpid())
    while True:
        time.sleep(0.01)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def children(pid):
    """The command and the two witnesses, once one of those has left the group."""

    def found():
        pids = []
        for entry in filter(str.isdigit, os.listdir("/proc")):
            try:
                fields = Path(f"/proc/{entry}/stat").read_text().rpartition(")")[2].split()
            except OSError:
                continue
            pids += [int(entry)] * (int(fields[1]) == pid)
        return len(pids) == 3 and os.getpgid(max(pids)) != os.getpgid(pid) and pids

    return eventually(found)


def start(work, first="", before=()):
    process = work.start(*before, *RUN, sys.executable, "-u", work.script(f"    {first}{COUNT}"))
    process.stdout.readline()
    return process, children(process.pid)


def assert_one_more(work, process, number):
    assert process.stdout.readline() == f"{number:d}\n"
    assert_no_more(work, process)


def assert_no_more(work, process):
    process.send_signal(signal.SIGUSR2)
    assert process.stdout.read() == ""
    work.finish(process)


@pytest.mark.parametrize("first", ["", "os.setsid()"], ids=["in our group", "in its own"])
@pytest.mark.parametrize("to", ["run", "group", "each, run first", "each, run last"])
def test_a_signal_arrives_once(work, to, first):
    process, others = start(work, first)
    targets = {
        "run": [process.pid],
        "group": [-process.pid],
        "each, run first": [process.pid, *others],
        "each, run last": [*others, process.pid],
    }
    for pid in targets[to]:
        os.kill(pid, signal.SIGTERM)
    assert_one_more(work, process, signal.SIGTERM)


def test_one_to_the_group_does_not_hide_the_next_to_run_alone(work):
    process, _ = start(work)
    os.killpg(process.pid, signal.SIGUSR1)
    assert process.stdout.readline() == f"{signal.SIGUSR1:d}\n"
    eventually(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text())
    process.send_signal(signal.SIGUSR1)
    assert_one_more(work, process, signal.SIGUSR1)


def test_killing_the_group_leaves_no_process(work):
    process, others = start(work)
    os.killpg(process.pid, signal.SIGKILL)
    eventually(lambda: {state(pid) for pid in others} == {"Z"})


def test_what_nohup_ignores_stays_ignored(work):
    process, _ = start(work, "assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN", before=["nohup"])
    os.killpg(process.pid, signal.SIGHUP)
    assert_no_more(work, process)


def test_signals_are_passed_on_when_the_witnesses_are_gone(work):
    process, others = start(work)
    for pid in sorted(others)[1:]:
        os.kill(pid, signal.SIGKILL)
    process.terminate()
    assert_one_more(work, process, signal.SIGTERM)


# Does what a shell does: it owns the terminal, and gives it to the job's group.
SHELL = """
    import fcntl, subprocess, termios
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    def foreground():
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(0, os.getpid())
        for number in (signal.SIGTTOU, signal.SIGTSTP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
    subprocess.run(sys.argv[1:], preexec_fn=foreground)
"""


def test_the_terminal_gives_input_ctrl_z_and_one_ctrl_c(work):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, work.script(SHELL, "shell.py"), *RUN, sys.executable, "-u"]
    command.append(work.script(f"    print(input(), os.getppid()){COUNT}"))
    options = {"stdin": terminal, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=work.path, **options) as shell:
        os.write(keyboard, b"typed\n")
        typed, run = shell.stdout.readline().split()
        run, child = int(run), int(shell.stdout.readline())
        try:
            children(run)
            os.write(keyboard, b"\x1a")
            eventually(lambda: state(run) == state(child) == "T")
            os.killpg(run, signal.SIGCONT)
            os.write(keyboard, b"\x03")
            assert shell.stdout.readline() == f"{signal.SIGINT:d}\n"
        finally:
            os.killpg(run, signal.SIGCONT)
            os.kill(run, signal.SIGUSR2)
        assert (typed, shell.stdout.read()) == ("typed", "")
    os.close(keyboard)
    os.close(terminal)
