"""What an asynchronous trainer learns of a rollout only when it uses it."""

import gc

from otel_rollout.integrations._shared.late import ByObject

MOVED = """
    from otel_rollout.integrations._shared.late import settle
    ask = rollout_trace_op(lambda messages: "The fourth.", kind="llm")
    with rollout_trace_attr(7, step=2, rollout_n=1) as rollout:
        ask([{"role": "user", "content": "Which step?"}])
        set_reward(1)
    settle(rollout.ref, step=3)
    settle(rollout.ref, step=4, advantage=0.5, policy_versions=(1, 2))
"""


def test_a_rollout_and_all_its_spans_move_to_the_step_that_used_it_last(work):
    work.record(MOVED)
    assert work.sql("SELECT step, staleness, advantage, turns FROM rollouts") == [(4, 2, 0.5, 1)]
    assert work.sql("SELECT DISTINCT step FROM spans") == work.sql("SELECT DISTINCT step FROM messages") == [(4,)]
    assert [step["step"] for step in work.json("summary")["steps"]] == [4]
    assert "step 4, sample_index 7" in (shown := work.cli("show", "--step", 4, "--worst").stdout)
    assert "staleness 2" in shown


def test_a_value_is_kept_only_while_the_framework_holds_its_object():
    class Sample:
        pass

    values, kept = ByObject(), [Sample(), []]
    for thing in (*kept, Sample(), []):
        values.put(thing, "ref")
    del thing
    gc.collect(), values.sweep()
    assert (list(map(values.get, kept)), len(values._values)) == (["ref", "ref"], 2)
