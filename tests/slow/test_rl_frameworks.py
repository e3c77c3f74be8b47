"""Each RL framework trains on one task, and what we record must equal the framework's own account of it."""

import collections
import json
import os
from dataclasses import dataclass, field

import pytest

from otel_rollout._base import fates
from tests.slow.browsers import tour_in_each_browser
from tests.slow.conftest import FRAMEWORKS, OLDEST, OLDEST_RAY, PROGRAMS, SWIFT, UNSLOTH, VERIFIERS_BIN
from tests.slow.programs.rl import stock
from tests.support.workspace import ROOT, eventually, notices

RL = PROGRAMS / "rl"
TOOL = {"tool": "count", "hangs_in": "count"}


@dataclass
class Case:
    command: str
    # What `status` names while a rollout hangs.
    hangs_in: str | None
    phases: set
    parts: set
    fields: set
    tool: str | None = None
    turns: int = 2
    path: list = field(default_factory=list)
    python: object = FRAMEWORKS / "python"
    accounts_for_evaluation: bool = True
    evaluates: bool = True
    logs_metrics: bool = True
    # One case of each framework also runs with tracing off.
    compared_with_untraced: bool = False
    # How many training rollouts were not trained on, by fate and reason. None where no fate is known.
    left_out: dict | None = field(default_factory=dict)
    # The end of the name of a figure that the framework logs, and the same worked out from a step's rollouts.
    logged: dict = field(default_factory=dict)
    has_schemas: bool = False
    model: str | None = None

    def start(self, work, account, **env):
        program, *arguments = self.command.split()
        path = os.pathsep.join(map(str, [*self.path, RL, *filter(None, [os.environ.get("PYTHONPATH")])]))
        command = ["sh", "-c", 'exec "$@" > output 2>&1', "-", self.python, RL / f"with_{program}.py", *arguments]
        return work.start(*command, ACCOUNT=work.path / account, PYTHONPATH=path, RAY_TMPDIR="/tmp", **env)


def verl(command, version=None, **options):
    path = [ROOT / f".venv-verl-{version}"] if version else []
    about = {"phases": {"gen", "adv", "update_actor"}, "parts": {"right"}, "fields": {"data_source", "aisle"}}
    about |= {"has_schemas": True, "model": "SmolLM2"}
    return Case(f"verl {command}", **TOOL, **about, path=path, accounts_for_evaluation=False, **options)


SKYRL = {"phases": {"generate", "train_critic_and_policy"}, "parts": {"right"}, "fields": {"env_class", "item"}}
TINKER = {"parts": {"right"}, "fields": {"tags"}}
AREAL = {"phases": {"rollout", "update_weights"}, "parts": {"right"}, "fields": {"item"}, "has_schemas": True}
TRL = {"phases": {"graded"}, "parts": {"graded", "graded_2"}, "fields": {"item", "shelf"}}
VERIFIERS = {"phases": set(), "parts": {"right", "lost"}, "fields": {"item"}, "tool": "warehouse_count"}
VERIFIERS |= {"hangs_in": "episode", "python": VERIFIERS_BIN / "python", "logs_metrics": False}
SLIME = {"phases": {"rollout"}, "parts": {"right"}, "fields": {"label"}, "path": [RL / "slime_stand_in"]}
OPENRLHF = {"hangs_in": "env.step", "phases": {"generation", "ppo_train"}, "parts": {"right"}, "fields": {"label"}}
OPENRLHF |= {"accounts_for_evaluation": False}
FLAT = {("dropped", fates.EQUAL_REWARDS): 3}
OFF_POLICY, MASKED_SHARE = ("masked", fates.OFF_POLICY), "count_if(fate = 'masked') / count_if(fate <> 'dropped')"
WORST = "max(mismatch_max)"
SKYRL |= {"model": "Qwen", "logged": {"rollout_train_logprobs_abs_diff_max": WORST}}
TINKER |= {"model": "SmolLM2", "logged": {"sample_train_max_abs_diff": WORST}}
TRL |= {"model": "SmolLM2"}
VERIFIERS |= {"left_out": None, "has_schemas": True}
SLIME |= {"has_schemas": True}
SLIME |= {"model": "SmolLM2", "left_out": FLAT, "logged": {"drop_zero_std_1.0": "count(fate_reason) / 3"}}
OPENRLHF |= {"model": "SmolLM2", "left_out": {("dropped", fates.REWARD_OUT_OF_RANGE): 3, OFF_POLICY: 2}}
PASS_RATE = "300 * count_if(fate <> 'dropped') / count(*)"
OPENRLHF |= {"logged": {"dynamic_filtering_pass_rate": PASS_RATE, "is_filter_ratio": MASKED_SHARE}}
CORRECTING = " ".join(
    f"trainer.algorithm.off_policy_correction.{each}"
    for each in ("sequence_mask_metric=geometric", f"geo_mask_low={stock.LOWEST_RATIO}")
)
REJECTING = " ".join(
    f"algorithm.rollout_correction.{each}"
    for each in ("bypass_mode=false", "rollout_rs=seq_max_k2", "rollout_rs_threshold=1")
)
# verl's own means are from before the rejection, so they are ours only in a step that has none.
VERL_MEANS = {
    name: f"if(bool_and(fate = 'trained'), sum({column} * trained_tokens) / sum(trained_tokens), NULL)"
    for name, column in (("rollout_corr/k3_kl", "mismatch"), ("actor/entropy", "entropy"))
}
FIRST = {"compared_with_untraced": True}
CASES = {
    "verl ReMax": verl(
        f"plain algorithm.adv_estimator=remax {REJECTING}",
        left_out={("masked", fates.OFF_POLICY): 1},
        logged=VERL_MEANS | {"rollout_corr/rollout_rs_seq_masked_fraction": "avg((fate = 'masked')::INT)"},
    ),
    "verl one step off": verl("one_step_off"),
    "verl fully async": verl("fully_async"),
    "TRL GRPO": Case("trl grpo", **TOOL, **TRL, has_schemas=True, **FIRST),
    "Unsloth": Case("trl unsloth_grpo", None, **TRL, tool="count", has_schemas=True, path=[UNSLOTH]),
    "TRL RLOO": Case("trl rloo", "completion", **TRL, turns=1),
    "TRL async": Case(
        "trl async_grpo",
        None,
        set(),
        {"whole_score"},
        {"item"},
        "count",
        evaluates=False,
        has_schemas=True,
        model="SmolLM2",
    ),
    "SkyRL": Case(
        f"skyrl {CORRECTING}",
        **TOOL,
        **SKYRL | {"logged": {"geo_sequence_mask_masked_ratio": MASKED_SHARE}},
        left_out={("dropped", fates.EQUAL_REWARDS): 6, OFF_POLICY: 2},
        **FIRST,
    ),
    "SkyRL batched": Case("skyrl batched", None, **SKYRL, turns=1, left_out={("masked", fates.EQUAL_REWARDS): 3}),
    "tinker": Case("tinker_cookbook", **TOOL, phases={"sampling"}, left_out=FLAT, has_schemas=True, **TINKER, **FIRST),
    "tinker async": Case("tinker_cookbook async", **TOOL, phases=set(), **TINKER),
    "tinker own loop": Case("tinker_cookbook own_loop", None, phases={"sampling"}, left_out=FLAT, **TINKER),
    "OpenRLHF": Case("openrlhf", **OPENRLHF, **FIRST),
    "AReaL": Case("areal", "episode", **AREAL, left_out={("dropped", fates.FILTERED): 3}, **FIRST),
    "AReaL async": Case("areal async", "episode", **AREAL),
    "AReaL controller": Case("areal controller", None, **AREAL),
    "verifiers": Case("verifiers", **VERIFIERS, **FIRST),
    "verifiers env server": Case("verifiers server", **VERIFIERS),
    "slime": Case("slime", "sample", **SLIME),
    "slime group reward": Case("slime group_rm", "sample", **SLIME, evaluates=False),
}
OLD_CASES = {
    "verl 0.7.1": verl("plain", "0.7.1"),
    "verl 0.8": verl("plain", "0.8.0"),
    "SkyRL 0.4.0": Case("skyrl", **TOOL, **SKYRL, left_out={("dropped", fates.EQUAL_REWARDS): 6}, path=[OLDEST]),
    # It does not log its largest mismatch.
    "tinker 0.6.1": Case(
        "tinker_cookbook", **TOOL, phases={"sampling"}, left_out=FLAT, **TINKER | {"logged": {}}, path=[OLDEST]
    ),
    "OpenRLHF on the oldest Ray": Case("openrlhf", **OPENRLHF, path=[OLDEST_RAY]),
}
ALL_CASES = [pytest.param(case, id=name) for name, case in CASES.items()]
ALL_CASES += [pytest.param(case, id=name, marks=pytest.mark.old_version) for name, case in OLD_CASES.items()]


def finish(work, process):
    status, output = process.wait(work.timeout_s), (work.path / "output").read_text()
    assert (status, notices(output)) == (0, []), output[-6000:]


def account(work, name):
    return collections.Counter(tuple(json.loads(line)) for line in (work.path / name).read_text().splitlines())


def wait_until_it_hangs(work, process, span):
    def hangs():
        if process.poll() is not None:
            finish(work, process)
            pytest.fail("it ended")
        rows = work.json("status")["open"] if list(work.traces.glob("*/run.json")) else []
        return [row for row in rows if row["in_rollout"] and row["span"] == span and row["span_age_s"] > 2]

    eventually(hangs, 240, pause_s=2)


def check_what_the_trainer_did(work, case, used):
    known = work.sql(f"SELECT DISTINCT validate, fate IS NOT NULL FROM rollouts WHERE {used}")
    assert all(has_fate == (case.left_out is not None and not validate) for validate, has_fate in known)
    left_out = work.sql("SELECT fate, fate_reason, count(*) FROM rollouts WHERE fate <> 'trained' GROUP BY ALL")
    assert {(fate, reason): count for fate, reason, count in left_out} == (case.left_out or {})
    assert work.sql("SELECT count(*) FROM rollouts WHERE trained_tokens > output_tokens") == [(0,)]
    for name, figure in case.logged.items():
        pairs = work.sql(f"""
            SELECT ours, value FROM (SELECT step, {figure} AS ours FROM rollouts WHERE NOT validate GROUP BY step)
            JOIN metrics USING (step) WHERE name LIKE '%{name}' AND ours IS NOT NULL""")
        assert any(theirs for _, theirs in pairs), name
        assert [ours for ours, _ in pairs] == pytest.approx([theirs for _, theirs in pairs], rel=1e-3), name
    config = dict(work.sql("SELECT name, value FROM config"))
    assert case.model in config["model"] if case.model else not config
    assert "0123456789abcdef" not in str(config)
    if case.has_schemas:
        schemas = work.sql(
            """SELECT DISTINCT attributes ->> '$."gen_ai.tool.definitions"' FROM spans WHERE kind = 'rollout' AND outcome = 'ok'"""
        )
        assert [[each["function"]["name"] for each in json.loads(text)] for (text,) in schemas] == [
            [case.tool or "count"]
        ]
    assert work.sql("SELECT max(length(output)) < 100000 FROM spans") == [(True,)]


@pytest.mark.parametrize("case", ALL_CASES)
def test_our_record_is_the_frameworks_own_account(work, case):
    hold = work.path / "hold"
    process = case.start(work, "traced", OTEL_ROLLOUT_DIR=work.traces, HOLD=hold)
    if case.hangs_in:
        hold.touch()
        wait_until_it_hangs(work, process, case.hangs_in)
        hold.unlink()
    finish(work, process)

    said = dict(work.sql("SELECT trace_id, string_agg(text, '\n' ORDER BY position) FROM messages GROUP BY 1"))
    used = "step IS NOT NULL AND name <> 'remax_baseline' AND fate IS DISTINCT FROM 'dropped'"
    rows = work.sql(
        f"SELECT trace_id, step, validate, reward, advantage, turns, sample_index FROM rollouts WHERE {used}"
    )
    ours = collections.Counter(
        (step, validate, stock.item_in(said[id]), reward, None if advantage is None else round(advantage, 4))
        for id, step, validate, reward, advantage, *_ in rows
        if case.accounts_for_evaluation or not validate
    )
    assert ours == account(work, "traced")
    assert all(stock.score(stock.item_in(said[id]), said[id]) == reward for id, _, _, reward, *_ in rows)
    assert {turns for *_, turns, _ in rows} == {case.turns}
    samples = {(stock.item_in(said[id]), (validate, sample)) for id, _, validate, *_, sample in rows}
    assert len(samples) == len(dict(samples)) == len({sample for _, sample in samples})
    if case.evaluates:
        assert work.sql(
            f"SELECT DISTINCT list_sort(list(rollout_n)) FROM rollouts WHERE {used} GROUP BY step, group_id"
        ) == [([0, 1, 2],)]
        assert {reward for _, _, validate, reward, *_ in rows if validate} == {0, 1}
    assert work.sql("SELECT count(*) FROM rollouts WHERE staleness < 0") == [(0,)]

    assert {name for (name,) in work.sql("SELECT name FROM reward_parts")} == case.parts
    assert all(
        case.fields <= json.loads(fields).keys() for (fields,) in work.sql(f"SELECT fields FROM rollouts WHERE {used}")
    )
    assert case.phases <= {name for (name,) in work.sql("SELECT name FROM spans WHERE kind = 'phase' AND step = 1")}
    assert work.sql("SELECT count(*) > 0 FROM metrics WHERE step = 1") == [(case.logs_metrics,)]
    if case.tool:
        calls = work.sql(
            f"SELECT tool_name, outcome FROM spans SEMI JOIN (FROM rollouts WHERE {used}) USING (trace_id) WHERE kind = 'tool'"
        )
        assert sorted(calls) == sorted((case.tool, "error" if reward == -1 else "ok") for _, _, _, reward, *_ in rows)

    check_what_the_trainer_did(work, case, used)

    if case is CASES["TRL GRPO"]:
        tour_in_each_browser(work, "assistant", "Tool call", case.tool)
    if case is CASES["verifiers"]:
        columns = "step, validate, sample_index, round(reward, 4), round(advantage, 3), parts, prompt, reply, turns"
        columns += ", input_tokens, output_tokens, failed_spans, round(llm_s, 3), round(tool_s, 3), outcome"
        work.import_gives_the_same("traces.jsonl", f"SELECT {columns} FROM rollouts", "SELECT role, text FROM messages")
    if case.compared_with_untraced:
        finish(work, case.start(work, "bare"))
        assert account(work, "bare") == ours


def test_verls_sample_limit_counts_for_each_step_of_the_fully_async_trainer(work):
    case = verl("fully_async actor_rollout_ref.rollout.trace.max_samples_per_step_per_worker=1")
    finish(work, case.start(work, "traced", OTEL_ROLLOUT_DIR=work.traces))
    query = "SELECT step, count(DISTINCT sample_index), count(*) FROM rollouts WHERE NOT validate GROUP BY 1 ORDER BY 1"
    assert work.sql(query) == [(1, 1, 3), (2, 1, 3)]


def test_ms_swifts_grpo_is_traced_with_its_filters(work):
    work.add_to_path(SWIFT)
    env = {"OTEL_ROLLOUT_DIR": work.traces, "MODELSCOPE_CACHE": work.path, "HF_DATASETS_CACHE": work.path}
    result = work.call(FRAMEWORKS / "python", PROGRAMS / "swift_grpo.py", **env)
    assert notices(result.stderr) == []
    theirs = json.loads(result.stdout.splitlines()[-1])
    assert work.sql("SELECT count(*), count(fate), count(reply) FROM rollouts") == [(theirs["scored"],) * 3]
    ours = work.sql("""
        SELECT avg(reward), avg(hit_length_limit::INT), count(advantage), count(DISTINCT group_id)
        FROM rollouts WHERE fate <> 'dropped' GROUP BY step ORDER BY step""")
    assert ours == [pytest.approx((log["reward"], log["completions/clipped_ratio"], 8, 2)) for log in theirs["logs"]]
    assert work.sql(f"SELECT DISTINCT reward FROM rollouts WHERE fate_reason = '{fates.EQUAL_REWARDS}'") == [(0,)]
    assert work.sql(f"""
        SELECT DISTINCT hit_length_limit = (fate_reason IS NOT DISTINCT FROM '{fates.TRUNCATED}')
        FROM rollouts WHERE fate <> 'dropped'""") == [(True,)]
    trained = work.sql("""
        SELECT min(entropy), sum(trained_tokens) < sum(output_tokens)
        FROM rollouts WHERE fate = 'trained' GROUP BY step ORDER BY step""")
    for (lowest, are_some_masked), log in zip(trained, theirs["logs"], strict=True):
        assert are_some_masked and lowest >= log["entropy/threshold"] - 1e-6
    assert theirs["reads"] == {"between batches": 2, "end": 1}, "the last is for the masks of the last batch's loss"
    in_batch = "FROM rollouts WHERE fate IS DISTINCT FROM 'dropped'"
    work.import_gives_the_same(
        "out", f"SELECT step, prompt, trim(reply), round(reward, 4), round(advantage, 3) {in_batch}"
    )
    assert work.sql("SELECT value FROM config WHERE name = 'overlong_filter'") == [("true",)]
    assert {"generate", "rewards", "logprobs", "compute_loss", "backward", "optimizer"} == set(
        work.json("summary")["phases"]
    )
