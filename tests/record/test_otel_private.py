"""Our shortcuts through the SDK: equal to the stock way, and given up if the SDK changes."""

import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk import trace as sdk

from otel_rollout import rollout_trace_attr, rollout_trace_op, set_reward
from otel_rollout._record import otel_private
from otel_rollout.testing import capture_spans
from tests.support.workspace import ROOT, notices

KEYS = st.sampled_from(["a", "b", "step"])
VALUES = st.integers(-5, 5) | st.text("xy", max_size=3) | st.booleans() | st.lists(st.integers(0, 3), max_size=2)
CALLS = st.one_of(
    st.tuples(st.just("set_attribute"), KEYS, VALUES),
    st.tuples(st.just("add_event"), KEYS, st.dictionaries(KEYS, VALUES)),
    st.tuples(st.just("set_status"), st.sampled_from(trace.StatusCode)),
    st.tuples(st.just("update_name"), KEYS),
    st.tuples(st.just("add_link"), st.just(trace.SpanContext(1, 2, True))),
    st.tuples(st.sampled_from(["is_recording", "get_span_context"])),
    st.tuples(st.just("reward"), st.integers(0, 3)),
)


def recorded(calls, sampler):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_TRACES_SAMPLER", sampler)
        with capture_spans() as captured, rollout_trace_attr(1, 2, 3):
            span = trace.get_current_span()
            assert isinstance(span, otel_private.LazySpan) == (not sampler)
            for name, *arguments in calls:
                (set_reward if name == "reward" else getattr(span, name))(*arguments)
            rollout_trace_op(lambda x: abs(x), name="abs")(-1)
    events = [[(event["name"], event["attributes"]) for event in each.events] for each in captured.spans]
    stored = [
        (each.name, each.outcome, each.attributes, each.links, each.input, each.output) for each in captured.spans
    ]
    return stored, events, span.name, dict(span.attributes), span.status.status_code, span.is_recording()


@settings(max_examples=60)
@given(st.lists(CALLS, max_size=6))
def test_a_lazy_span_is_recorded_and_reads_as_the_sdks_own(calls):
    assert recorded(calls, sampler="") == recorded(calls, sampler="parentbased_always_on")


@pytest.mark.parametrize(
    "name", ["_SPAN_KEY", "_TRACER_PROVIDER", "_Span", "_dict", "_attributes", "_end_time", "_events", "_span_limits"]
)
def test_a_renamed_private_name_costs_nothing(work, name):
    # The namespace package's other parts are still found where they are installed.
    for package in (
        Path(trace.__file__).parent,
        Path(trace.__file__).parents[1] / "attributes",
        Path(sdk.__file__).parents[1],
    ):
        copy = shutil.copytree(package, work.path / "changed/opentelemetry" / package.name)
        for file in copy.rglob("*.py"):
            if name in (text := file.read_text()):  # the others keep their bytecode
                file.write_text(re.sub(rf"\b{name}\b", f"{name}_renamed", text))
    work.add_to_path(work.path / "changed")
    source = """
        from opentelemetry import trace
        assert "changed" in trace.__file__
        with rollout_trace_attr(1):
            set_reward(1)
            trace.get_current_span().add_event("seen")
            rollout_trace_op(lambda x: abs(x), name="abs")(-2)
    """
    assert work.python(source).stderr == ""
    assert notices(work.record(source).stderr) == []
    assert work.sql("SELECT reward, outcome FROM rollouts") == [(1, "ok")]
    assert work.sql("SELECT input, output FROM spans WHERE kind = 'op'") == [('{"x":-2}', "2")]


def test_an_sdk_that_turns_our_payloads_into_plain_text_still_fills_the_columns(work):
    work.record(
        """
        from opentelemetry.sdk import trace as sdk
        plain = lambda given: {key: "".join(list(value)) if isinstance(value, str) else value for key, value in given.items()}
        start, put = sdk.Tracer.start_span, sdk.Span.set_attribute
        sdk.Tracer.start_span = lambda self, *a, attributes=None, **k: start(self, *a, attributes=plain(attributes or {}), **k)
        sdk.Span.set_attribute = lambda self, key, value: put(self, key, plain({key: value})[key])
        rollout_trace_op(lambda x: abs(x), name="abs")(-2)
    """,
        OTEL_TRACES_SAMPLER="parentbased_always_on",
    )
    assert work.sql("SELECT input, output FROM spans") == [('{"x":-2}', "2")]


def test_no_other_module_uses_a_private_name_of_the_sdk():
    private = re.compile(
        r"_SPAN_KEY\b|_TRACER_PROVIDER|\b_Span\b|(?<!self)\._(attributes|events|links|end_time|context)\b(?!\(| import)"
    )
    files = [*(ROOT / "otel_rollout").rglob("*.py"), *(ROOT / "exporters").rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text().replace("Walk._", ""))] == [
        "otel_private.py"
    ]
