"""The kit that integrations are written with."""

import asyncio
import dataclasses
import importlib
import inspect
import sys

import pytest

from otel_rollout import phase
from otel_rollout._base import guard
from otel_rollout.integrations import Hook, Integration, after, around, before, record_rollout


@pytest.fixture
def library(tmp_path, monkeypatch, request):
    """Writes a package of one file, and returns its name."""
    name = f"library_{abs(hash(request.node.nodeid))}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
        importlib.invalidate_caches()
        return name

    yield write
    sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "fits"),
    [
        ("def score(outputs, row, *, step=0): pass", True),
        ("def score(outputs, row, added=1, step=0): pass", True),
        ("def score(output, row, step=0): pass", False),
        ("def score(row, outputs, step=0): pass", False),
        ("def score(outputs, row): pass", False),
        ("async def score(outputs, row, step=0): pass", False),
        ("def renamed(outputs, row, step=0): pass", False),
    ],
)
def test_a_hook_that_does_not_fit_is_left_off_with_one_line(library, capsys, source, fits):
    name = library(source + "\ndef log(): pass")
    hooks = [
        Hook(name, "score", before(print), "rewards", "outputs row * step"),
        Hook(name, "log", before(print), "logs"),
    ]
    integration = Integration(name, ("1.0", "1.2"), hooks)
    assert integration.missing() == ([] if fits else ["rewards"])
    integration.apply()
    module = importlib.import_module(name)
    assert hasattr(getattr(module, "score", None), "__wrapped__") == fits
    assert hasattr(module.log, "__wrapped__")
    line = f"otel_rollout: this {name} differs from {name} 1.0 to 1.2, so these are not traced: rewards. Training goes on\n"
    assert capsys.readouterr().err == ("" if fits else line)


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("0.7.1", True), ("0.9.5.dev0", True), ("0.7", False), ("0.10.0", False), ("unknown", False)],
)
def test_the_tested_range(version, is_tested):
    assert Integration("x", ("0.7.1", "0.9"), []).was_tested_with(version) == is_tested


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


def timed(*args):
    with phase("call"):
        yield


@pytest.mark.parametrize("error", [Frozen(), StopIteration(), KeyboardInterrupt()], ids=repr)
def test_around_spans_the_call_and_passes_its_exception_on(captured, error):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        around(timed)(fail)()
    assert raised.value is error
    assert captured.one("call").attributes["error.type"] == type(error).__name__


@pytest.mark.parametrize("wrap", [around(timed), before(lambda *args: None), after(lambda *args: None)])
def test_a_coroutine_stays_one(wrap):
    wrapped = wrap(asyncio.sleep)
    assert inspect.iscoroutinefunction(wrapped)
    assert asyncio.run(wrapped(0, "result")) == "result"


def test_an_observers_error_never_reaches_the_program():
    def early():
        yield 1 / 0

    def late():
        {}[(yield)]

    def hides():
        try:
            yield
        except OSError:
            return

    assert [around(observe)(lambda: 7)() for observe in (early, late, lambda wrong: None)] == [7] * 3
    with pytest.raises(OSError):
        around(hides)(lambda: open("/"))()  # noqa: SIM115
    assert guard.internal_errors.total() == 3
    guard.internal_errors.clear()


def test_a_rollout_is_recorded_after_the_fact(captured):
    question = {"role": "user", "content": "2 + 2?"}
    rollout = record_rollout("episode", sample_index=3, step=1, rollout_n=0, prompt=[question], start_ns=10)
    rollout.add_tool_call("add", {"a": 2}, error="b is missing", start_ns=11, end_ns=12)
    rollout.add_turn([question], "4", input_tokens=5, output_tokens=1, start_ns=12, end_ns=20)
    rollout.set_reward(1, {"exact": 1}, advantage=0.5)
    rollout.end(end_ns=30)
    rollout.set_reward(2)
    captured.assert_tree("episode [rollout]\n  add [tool] error\n  generate [llm]\n  annotation [annotation]")
    root = captured.one("episode")
    assert (root.start_ns, root.end_ns) == (10, 30)
    assert root.output == {"messages": [question, {"role": "assistant", "content": "4"}]}
    assert (root.attributes["rollout.reward"], root.attributes["rollout.annotation.advantage"]) == (1, 0.5)
