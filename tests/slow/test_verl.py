import collections
import os
import statistics
from pathlib import Path

import mlflow
import pytest

from otel_rollout._base.fates import EQUAL_REWARDS, SURPLUS
from tests.slow.browsers import tour_in_each_browser
from tests.slow.conftest import FRAMEWORKS, PROGRAMS
from tests.slow.test_mlflow_servers import traces_of_the_one_run
from tests.support.workspace import notices


def train(work, *arguments, **env):
    result = work.call(FRAMEWORKS / "python", PROGRAMS / "verl_training.py", *arguments, **env)
    assert notices(result.stderr) == []
    return result.stdout


def assert_advantages_are_grpos(work):
    groups = collections.defaultdict(list)
    for group, reward, advantage in work.sql("SELECT group_id, reward, advantage FROM rollouts WHERE fate = 'trained'"):
        groups[group].append((reward, advantage))
    assert groups
    for rows in groups.values():
        rewards = [reward for reward, _ in rows]
        expected = [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for reward in rewards]
        assert [advantage for _, advantage in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "exporters", "database"),
    [
        ("--trainer v0", "mlflow,otlp", "mlflow.db"),
        ("--trainer v0 --in-actor", "mlflow,otlp", "mlflow.db"),
        # verl's own setting adds MLflow here, at verl's default place.
        ("--trainer v1 --in-actor actor_rollout_ref.rollout.trace.backend=mlflow", "otlp", "mlruns.db"),
    ],
    ids=["v0", "v0 in an actor", "v1 in an actor"],
)
def test_an_unchanged_run_is_whole_in_both_backends_when_it_returns(
    work, receiver, tmp_path_factory, arguments, exporters, database
):
    env = {"OTEL_TRACES_EXPORTER": exporters, "TMPDIR": work.path, "RAY_TMPDIR": "/tmp"}
    assert "rollouts=48 llm_calls=96 tool_calls=96 reward_sums=[14.0, 12.0, 14.0]" in train(
        work, *arguments.split(), **env
    )
    assert [row["backlog"] for row in work.json("status")["exporters"]] == [0, 0]

    rollouts, steps = receiver.of_kind("rollout"), {span.attributes["step"]: span for span in receiver.of_kind("step")}
    identities = {tuple(span.attributes[key] for key in ("step", "sample_index", "rollout_n")) for span in rollouts}
    assert (len(rollouts), len(identities), len(receiver.of_kind("llm")), len(receiver.of_kind("reward"))) == (
        48,
        48,
        96,
        48,
    )
    assert collections.Counter(span.name for span in receiver.of_kind("tool")) == {"calculator": 48, "lookup": 48}
    assert [
        sum(s.attributes["rollout.reward"] for s in rollouts if s.attributes["step"] == step) for step in (1, 2, 3)
    ] == [14, 12, 14]
    (failed,) = [span for span in receiver.spans if span.outcome != "ok"]
    assert [failed.attributes[key] for key in ("step", "sample_index", "gen_ai.tool.name", "error.type")] == [
        2,
        105,
        "calculator",
        "ValueError",
    ]
    assert all(
        [link.span_id.hex() for link in span.proto.links] == [steps[span.attributes["step"]].span_id]
        for span in rollouts
    )
    in_step_2 = {span.name: span.attributes["step"] for span in receiver.spans if span.parent_id == steps[2].span_id}
    assert {"gen": 2, "adv": 2, "update_actor": 2, "metrics": 2}.items() <= in_step_2.items()

    client = mlflow.MlflowClient(f"sqlite:///{work.path / database}")
    traces = client.search_traces(locations=[client.get_experiment_by_name("demo").experiment_id], max_results=500)
    assert {trace.info.state for trace in traces} == {"OK"}
    assert {span.span_id for trace in traces for span in trace.data.spans} == {span.span_id for span in receiver.spans}
    (worst,) = [
        trace for trace in traces if {each.name: each.value for each in trace.info.assessments}.get("reward") == -1
    ]
    rollout_n = failed.attributes["rollout_n"]  # the workload fails whichever sibling comes third
    assert worst.info.request_preview == f"[step 2, sample 105, rollout {rollout_n}] What is 105+7?"
    assert worst.info.response_preview == "I give up."
    assert {
        "step": "2",
        "sample_index": "105",
        "validate": "False",
        "experiment_name": "run1",
    }.items() <= worst.info.tags.items()
    assert {each.name for each in worst.info.assessments} == {
        "reward",
        "reward_acc",
        "advantage",
        "fate",
        "trained_tokens",
    } | ({"mismatch", "mismatch_max", "entropy"} if "v1" in arguments else set())

    if arguments == "--trainer v0":
        tour_in_each_browser(work, "What is 10", "calculator")
    assert_advantages_are_grpos(work)
    assert work.sql("SELECT DISTINCT staleness, drift_position FROM rollouts") == [(0, None)]
    assert work.sql("SELECT value FROM metrics WHERE name = 'critic/score/mean' ORDER BY step") == [
        (0.875,),
        (0.75,),
        (0.875,),
    ]
    assert "went to step 2, sample 105" in work.cli("summary").stdout
    assert (3, 102) in work.sql("SELECT step, sample_index FROM spans WHERE tool_name = 'lookup' AND duration_s >= 3")
    slowest = work.json("show", "--step", 3, "--slowest")
    assert [(slowest["trace_id"],)] == work.sql("SELECT arg_max(trace_id, duration_s) FROM rollouts WHERE step = 3")
    assert slowest["transcript"][2]["role"] == "tool"


def test_a_custom_loop_with_no_index_split_groups_and_late_rewards(work):
    train(work, "--unusual", "--trainer", "v1", OTEL_ROLLOUT_DIR=work.traces)
    assert_the_custom_loop_is_whole(work)


def test_the_same_loop_in_an_actor_of_the_older_trainer_lands_in_its_loggers_file(work):
    built_in = Path("/tmp/mlruns.db")
    was_there, project = built_in.exists(), f"beside-{os.urandom(4).hex()}"
    logger = ["trainer.logger=[mlflow]", f"trainer.project_name={project}"]
    try:
        train(work, "--unusual", "--trainer", "v0", "--in-actor", *logger, OTEL_TRACES_EXPORTER="mlflow")
        assert len(traces_of_the_one_run(f"sqlite:///{built_in}", project)) == 36
        assert not (work.path / "mlflow.db").exists()
    finally:
        for file in () if was_there else (built_in, built_in.with_name("mlruns.db.lock")):
            file.unlink(missing_ok=True)
    assert_the_custom_loop_is_whole(work)


def assert_the_custom_loop_is_whole(work):
    assert (
        work.sql("SELECT list_sort(list(rollout_n)) FROM rollouts GROUP BY step, sample_index") == [([0, 1, 2, 3],)] * 9
    )
    assert work.sql(
        "SELECT count(DISTINCT sample_index), bool_and(sample_index BETWEEN 1000 AND 2**53) FROM rollouts"
    ) == [(6, True)]
    assert work.sql("SELECT list_sort(list(reward)) FROM rollouts GROUP BY step") == [(list(range(12)),)] * 3
    assert_advantages_are_grpos(work)
    best = work.json("show", "--step", 1, "--best")
    assert [span["name"] for span in best["root"]["children"]] == ["OneTurn.render", "LLMServerClient.generate"]
    assert [message["role"] for message in best["transcript"]] == ["user", "assistant"]


def test_a_rollout_with_several_outputs_counts_once_and_filtered_groups_are_dropped(work):
    settings = ["actor_rollout_ref.rollout.agent.default_agent_loop=two", "algorithm.filter_groups.enable=true"]
    settings += [
        "algorithm.filter_groups.metric=acc",
        "data.gen_batch_size=1",
        f"trainer.rollout_data_dir={work.path}/dump",
    ]
    assert "rollouts=96" in train(work, "--trainer", "v1", *settings, OTEL_ROLLOUT_DIR=work.traces)
    trained = "FROM rollouts WHERE fate = 'trained'"
    assert work.sql(f"SELECT count(*), avg(reward) {trained} GROUP BY group_id") == [(4, 1.5)] * 12
    assert work.sql(
        f"SELECT DISTINCT turns, reward - rollout_n, drift_position, trained_tokens - output_tokens {trained}"
    ) == [(2, 0, None, 0)]
    threads = f"SELECT count(DISTINCT (trace_id, thread)) FROM messages SEMI JOIN ({trained}) USING (trace_id)"
    assert work.sql(f"{threads} WHERE role = 'assistant'") == [(96,)]
    assert_advantages_are_grpos(work)

    def logged(name):
        return work.sql(f"SELECT step, value FROM metrics WHERE name LIKE '%{name}' ORDER BY step")

    for name, reason in (("filter_groups/evicted_samples", EQUAL_REWARDS), ("discarded_surplus_samples", SURPLUS)):
        dropped = f"SELECT step, count(*) / 4 FROM rollouts WHERE fate_reason = '{reason}' GROUP BY 1 ORDER BY 1"
        assert work.sql(dropped) == logged(name) != []
    assert work.sql("SELECT count(*) FROM rollouts WHERE fate IS NULL") == [(0,)]
    ours = work.sql(f"SELECT step, sum(entropy * trained_tokens) / sum(trained_tokens) {trained} GROUP BY 1 ORDER BY 1")
    assert dict(ours) == pytest.approx(dict(logged("actor/entropy")), rel=1e-4)
    used = "(FROM rollouts WHERE fate IS DISTINCT FROM 'dropped')"
    work.import_gives_the_same(
        "dump",
        f"SELECT step, count(*), avg(reward) FROM {used} GROUP BY step, group_id",
        f"SELECT step, thread, trim(text) FROM messages SEMI JOIN {used} USING (trace_id) WHERE role = 'assistant'",
    )


def test_with_tracing_off_verl_is_untouched(work):
    source = "import sys, verl.utils.rollout_trace as t; print(hasattr(t.rollout_trace_op, '__wrapped__'), 'otel_rollout' in sys.modules)"
    assert work.call(FRAMEWORKS / "python", "-c", source).stdout.splitlines()[-1] == "False False"
