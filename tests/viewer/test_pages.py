"""What the pages are given. tests/slow/test_viewer.py looks at them in browsers."""

import json
import re

import msgspec
import pytest

from otel_rollout import rollout_trace_attr, rollout_trace_op
from otel_rollout._index.trace import Span, Trace
from otel_rollout._journal.layout import RunDir, RunError
from otel_rollout._messages import Thread
from otel_rollout._viewer import report, shapes
from otel_rollout._viewer.json_text import to_json
from otel_rollout._viewer.page import report_page
from otel_rollout._viewer.queries import listing, overview, related
from otel_rollout._viewer.queries.rollout import rollout_page
from otel_rollout._viewer.queries.tokens import token_view
from otel_rollout._viewer.shortening import within
from otel_rollout._viewer.spelling import load_spelling
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._findings.collect import find
from otel_rollout.analysis._queries.comparison import compare_runs
from otel_rollout.analysis._queries.summary import summarise
from tests.support import viewer_run


def listed(index, **filters):
    return listing.page(index, {name: [value] for name, value in filters.items()})


def trace_of(index, **filters):
    return index.trace(listed(index, **filters)["rows"][0]["trace_id"])


def sample(index, name):
    (row,) = [row for row in listed(index, step="3")["rows"] if row["sample"] == name]
    return index.trace(row["trace_id"])


def test_filters_choose_what_sql_does(index):
    cases = [
        ({}, "true"),
        ({"step": "2-3", "set": "training"}, "step IN (2, 3) AND NOT validate"),
        ({"step": "none"}, "step IS NULL"),
        ({"set": "validation"}, "validate"),
        ({"reward_min": "0.9996"}, "reward >= 0.9996 AND NOT isnan(reward)"),
        ({"reward_max": "-0.5"}, "reward = -1"),
        ({"outcome": "failed_span"}, "failed_spans > 0"),
        ({"flag": "drift"}, "drift_position IS NOT NULL"),
        ({"tool": "weather", "field": "data_source=america"}, "sample_index = '1'"),
    ]
    with Database(index.run_dir) as run:
        for filters, condition in cases:
            expected = {row["trace_id"] for row in run.query(f"SELECT trace_id FROM rollouts WHERE {condition}")}
            page = listed(index, **filters)
            assert expected
            assert ({row["trace_id"] for row in page["rows"]}, page["total"]) == (expected, len(expected)), filters


def test_a_range_takes_what_is_shown_and_any_figure_sorts(mixed):
    def samples(**filters):
        return [row["sample"] for row in listed(mixed, **filters)["rows"]]

    assert samples(reward_min="0.57", reward_max="0.57", sort="reward") == ["line", "logprobs"]
    assert samples(reward_min="0.57004", reward_max="0.57004") == ["logprobs"]
    assert samples(figure="part:right", figure_min="0", sort="-part:right") == ["logprobs", "line"]
    assert samples(figure="mismatch", figure_min="0.1") == samples(token_values="1") == ["logprobs"]
    assert (samples(fate="dropped"), samples(sort="-entropy")[0]) == (["line"], "logprobs")
    assert (samples(set_name="easy", step="2"), samples(failed="search")) == (["0", "1"], ["late"])
    assert [row["failures"] for row in listed(mixed, outcome="failed_tool", series="first")["rows"]] == [
        [{"kind": "tool", "name": "search", "error": "TimeoutError: no answer", "count": 1}]
    ]
    with pytest.raises(RunError, match="lower one first"):
        samples(reward_min="1", reward_max="0")


def test_what_a_report_holds_is_just_what_the_types_say(index, mixed):
    for run in (index, mixed):
        sent = json.loads(to_json(report.report_data(run)))
        assert json.loads(to_json(msgspec.convert(sent, shapes.Report))) == sent


def test_a_report_has_the_timelines_that_findings_lead_to(mixed):
    data = report.report_data(mixed, [1])
    (failure,) = [each for each in data["overview"]["findings"] if "phase update" in each["text"]]
    assert (failure["series"], failure["step"], failure["failed"], failure["examples"]) == ("first", 2, None, [])
    assert ("first", 2) in {(each["series"], each["step"]) for each in data["timelines"]}
    assert failure["trace_ids"][0] in data["rollouts"]


def test_a_compared_pair_differs_as_its_means_do(index, tmp_path):
    viewer_run.record(tmp_path, "better", gain=1)
    with Database(RunDir(tmp_path / "better")) as better:
        for a, b in ((index, better), (better, index)):
            pairs = compare_runs(a, b)["moved_most"]
            assert len(pairs) == 3
            for pair in pairs:
                first, second = (run.trace(each).reward for run, each in zip((a, b), pair["trace_ids"], strict=True))
                assert second - first == (1 if pair["difference"] > 0 else -1)


def test_the_share_is_of_each_whole_step(index):
    shares = listed(index, reward_min="1", reward_max="1", step="1", set="training")["shares"]
    found = {row["step"]: (row["matching"], row["rollouts"]) for row in shares}
    assert found == {1: (3, 12), 2: (5, 12), 3: (9, 15), None: (0, 1)}


def test_pages_follow_each_other_in_the_order_asked(index, monkeypatch):
    whole = [row["trace_id"] for row in listed(index, sort="-reward")["rows"]]
    monkeypatch.setattr(listing, "PAGE_SIZE", 20)
    first, second, third = (listed(index, sort="-reward", page=str(number)) for number in (1, 2, 3))
    assert [row["trace_id"] for page in (first, second, third) for row in page["rows"]] == whole
    assert listed(index, sort="-reward", page="9")["first"] == third["first"]
    around = listed(index, sort="-reward", around=whole[25])
    assert (around["first"], [row["trace_id"] for row in around["rows"]]) == (15, whole[15:35])
    # One that no longer matches keeps its place.
    assert listed(index, sort="-reward", reward_min="1234", around=whole[25])["rows"][1]["trace_id"] == whole[25]
    assert (first["rows"][0]["reward"], str(third["rows"][-1]["reward"])) == (1234, "nan")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("step", "x", "10-20"),
        ("reward_min", "nan", "a number"),
        ("sort", "1; DROP", "sorted by"),
        ("page", "0", "from 1"),
        ("step", "20-10", "as in 10-20"),
        ("figure_min", "1", "Choose the figure"),
        ("field", "data_sorce=europe", "the field 'data_sorce'. There is 'data_source'"),
        ("field", "data_source=Europe", "the data_source 'Europe'. There is 'europe', 'america'"),
        ("tool", "wether", "There is 'weather'"),
        ("label", "verdict=good", "none at all"),
    ],
)
def test_a_bad_filter_is_explained(index, name, value, message):
    with pytest.raises(RunError, match=message):
        listed(index, **{name: value})


def test_a_split_has_the_figures_of_summary(index, monkeypatch):
    with Database(index.run_dir) as run:
        summary = summarise(run, by="data_source")
    rows = [*summary["steps"], *summary["validation"]]
    expected = {(row["step"], "name" in row, row["fields"]["data_source"]): row["reward_mean"] for row in rows}
    split = overview.split_steps(index, "data_source")
    names = dict(enumerate(split["values"]))
    found = {(row["step"], row["validate"], names.get(row["value"])): row["reward_mean"] for row in split["steps"]}
    assert found == pytest.approx(expected)
    monkeypatch.setattr(overview, "_MOST_VALUES", 1)
    split = overview.split_steps(index, "data_source")
    assert (split["values"], split["other_values"]) == (["europe"], 1)
    assert {row["value"] for row in split["steps"]} == {0, -1, None}


def test_the_overview_has_phases_metrics_and_marked_cuts(index):
    shown = overview.overview(index, lambda: find(index))
    (step,) = [row for row in shown["times"] if row["step"] == 2]
    assert (step["phases"], step["outside_phases_s"], step["duration_s"]) == ({"gen": 5, "update": 3}, 2, 10)
    assert overview.metric(index, "actor/loss")[0]["values"] == pytest.approx([1, 1 / 2, 1 / 3])
    cut = [each["text"] for each in shown["findings"] if "no such city" in each["text"]]
    assert [text[-2:] for text in cut] == ["x…"]


def test_a_rollout_has_its_calls_errors_and_judge(index):
    page = rollout_page(trace_of(index, reward_max="-1"), None, {"mlflow": "http://here/1", "odd": "javascript:1"})
    policy, judge = page["threads"]
    (call,) = policy["messages"][1]["calls"]
    assert (call["name"], call["arguments"], call["ran"]["duration_s"]) == ("weather", [("city", "Lima")], 0.35)
    assert json.loads(call["written"]) == {"city": "Lima"}
    assert viewer_run.LONG_ERROR in call["ran"]["error"]
    assert (judge["source"], judge["messages"][-1]["parts"]) == ("judge", [{"text": "No."}])
    assert page["links"] == {"mlflow": "http://here/1"}
    parts = rollout_page(sample(index, "picture"), None, {})["threads"][0]["messages"][0]["parts"]
    assert parts[1:] == [{"image": viewer_run.picture()}, {"text": "[image: http://127.0.0.1:9/elsewhere.png]"}]


def span(name, kind, start, input=None, output=None, children=()):
    return Span(f"{name}{start}", name, kind, "ok", "", start, start + 1, {}, input, output, list(children))


def test_a_call_is_joined_only_to_the_span_that_ran_it():
    calls = [{"id": "", "function": {"name": "add", "arguments": json.dumps({"x": x})}} for x in (1, 2, 3, 3)]
    ran = [span("add", "tool", 4, {"x": 2}, "two"), span("add", "tool", 5, {"arguments": {"x": 1}}, "one")]
    root = span("root", "rollout", 2, children=[span("ask", "llm", 3), *ran, span("add", "tool", 6, {"x": 3}, "three")])
    thread = Thread(0, "policy", [{"role": "assistant", "content": "", "tool_calls": calls}], ["ask3"])
    shown = rollout_page(Trace("t", root, [], None, {}, {}, threads=[thread]), None, {})["threads"][0]["messages"][0]
    # Of the two calls with 3, it is not known which one ran.
    assert [(bool(call["written"]), call["ran"] and call["ran"]["result"]) for call in shown["calls"]] == [
        *[(True, "one"), (True, "two"), (True, None), (True, None)],
        (False, "three"),
    ]


def test_tokens_show_what_the_model_wrote_and_where_it_drifted(index):
    stretches = token_view(sample(index, "tokens"))["stretches"]
    assert [(each["kind"], each["position"], each["ids"], each["logprobs"]) for each in stretches] == [
        ("given", 0, [1, 2, 3], None),
        ("model", 3, [4, 5], [-0.01, -3.5]),
        ("replaced", 4, [5], None),
        ("given", 4, [6, 7], None),
        ("model", 6, [8], [-1.0]),
    ]
    assert stretches[3]["drift"] == 4


def test_tokens_come_from_a_mask_and_from_openais_logprobs():
    given = {"prompt_ids": [1], "response_ids": [2, 3, 4, 5], "response_mask": [1, 1, 0, 1]}
    turn = span("generate", "llm", 3, None, {"token_ids": [2, 3], "log_probs": [-1]})
    stretches = token_view(Trace("t", span("root", "rollout", 2, None, given, [turn]), [], None, {}, {}))["stretches"]
    # One logprob for two ids belongs to neither.
    assert stretches[1]["stray_logprobs"] == 1
    assert [(each["kind"], each["ids"], each["logprobs"]) for each in stretches[1:]] == [
        ("model", [2, 3], None),
        ("given", [4], None),
        ("model", [5], None),
    ]
    reply = {"choices": [{"logprobs": {"content": [{"token": "Hi", "logprob": -0.5}]}}]}
    root = span("root", "rollout", 2, children=[span("chat", "llm", 3, None, reply)])
    (stretch,) = token_view(Trace("t", root, [], None, {}, {}))["stretches"]
    assert (stretch["texts"], stretch["logprobs"]) == (["Hi"], [-0.5])


@pytest.mark.extras
def test_a_tokenizer_spells_tokens_only_if_it_is_the_jobs_own(index, tmp_path):
    def spelling(letters, decoder=None):
        model = {"type": "BPE", "vocab": {letter: at for at, letter in enumerate(letters)}, "merges": []}
        stored = {"version": "1.0", "added_tokens": [], "decoder": decoder, "model": model}
        (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
        return load_spelling(tmp_path)

    def view(letters):
        return token_view(sample(index, "tokens"), spelling(letters))

    right, wrong = view("?abcdefgh"), view("?hgfedcba")
    assert (right["stretches"][1]["texts"], right["has_wrong_tokenizer"]) == (["d", " e"], False)
    assert (wrong["stretches"][1]["texts"], wrong["has_wrong_tokenizer"]) == (None, True)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    # As such tokenizers spell the bytes of "a你b".
    assert spelling("aä½łb", by_bytes)(range(5)) == ["a", "", "", "你", "b"]
    with pytest.raises(RunError, match=r"cannot be read as a tokenizer\.json"):
        load_spelling(index.run_dir.manifest)


def test_a_group_a_prompt_and_a_step_have_their_own_rollouts(index):
    trace_id = trace_of(index, reward_max="-1").trace_id
    assert [row["reward"] for row in related.group_of(index, trace_id)["rows"]] == [1, -1, 0, 0]
    rows = related.prompt_of(index, trace_id)["rows"]
    assert ({row["prompt"] for row in rows}, len(rows)) == ({"How warm is it in Lima?"}, 14)
    timeline = related.step_timeline(index, rows[0]["series"], 2)
    (lane,) = [each for each in timeline["rollouts"] if each["trace_id"] == trace_id]
    assert (len(timeline["rollouts"]), lane["calls"][1]) == (12, ("tool", "weather", 0.5, 0.85, "error"))
    assert [(each["name"], each["depth"], each["end"]) for each in timeline["phases"]] == [
        ("step", 0, 10),
        ("gen", 1, 5),
        ("update", 1, 8),
    ]


def test_the_report_keeps_to_its_size_and_holds_what_findings_name(index, monkeypatch):
    whole = report.report_data(index, ())
    assert (len(whole["rollouts"]), len(whole["whole_steps"]), len(whole["tokens"])) == (46, 4, 1)
    monkeypatch.setattr(report, "MAX_DATA_BYTES", len(to_json(whole)) // 2)
    smaller, chosen = report.report_data(index, ()), report.report_data(index, [1])
    named = {trace_id for finding in whole["overview"]["findings"] for trace_id in finding["trace_ids"]}
    for data in (smaller, chosen):
        assert len(to_json(data)) <= report.MAX_DATA_BYTES
        assert named < data["rollouts"].keys() < whole["rollouts"].keys()
    assert [step for _, step in chosen["detailed_steps"]] == [1]
    assert {page["validate"] for page in chosen["rollouts"].values()} == {False, True}
    (embedded,) = re.findall('<script id="report" type="application/json">(.*?)</script>', report_page(to_json(whole)))
    assert ("<" in embedded, json.loads(embedded)["rollouts"].keys()) == (False, whole["rollouts"].keys())


def test_a_large_rollout_that_a_finding_names_gets_the_room_that_small_ones_leave(index, monkeypatch):
    named = [each for finding in report.report_data(index)["overview"]["findings"] for each in finding["trace_ids"]]
    monkeypatch.setattr(report, "MAX_DATA_BYTES", 1_000_000)
    monkeypatch.setattr(report, "_ROLLOUT_SHARE", 1)
    padding = "x" * 400_000
    assert len(set(named)) > 1  # so an equal share would be too small

    def page(trace, *more):
        return rollout_page(trace, *more) | {"fields": {"large": padding * (trace.trace_id == named[0])}}

    monkeypatch.setattr(report, "rollout_page", page)
    assert report.report_data(index)["rollouts"][named[0]]["fields"]["large"] == padding


def test_a_shortened_rollout_says_what_it_lacks():
    messages = [{"role": "user", "content": f"{at} " + "x" * 5000} for at in range(100)]
    thread = Thread(0, "policy", messages, ["root2"] * 100)
    page = within(
        rollout_page(Trace("t", span("root", "rollout", 2), [], 1, {}, {}, threads=[thread]), None, {}), 20_000
    )
    texts = [message["parts"][0]["text"] for message in page["threads"][0]["messages"]]
    assert len(to_json(page)) <= 20_000
    assert (texts[0][:2], texts[-1][:3], texts[8]) == ("0 ", "99 ", "[84 messages left out of this report]")
    assert "[4,490 characters left out of this report]" in texts[0]


def test_a_long_error_is_cut_with_a_mark(captured):
    @rollout_trace_op
    def fails():
        raise ValueError("word " * 2000)

    with pytest.raises(ValueError, match="word"), rollout_trace_attr():
        fails()
    assert {span.message[-1] for span in captured.spans} == {"…"}
