"""What the trainer did with each rollout, and the job's settings."""

import dataclasses
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from otel_rollout import configure, record_training, rollout_trace_attr, shutdown, training_step
from otel_rollout._journal.layout import find_run
from otel_rollout.analysis._database import Database
from otel_rollout.analysis._token_values import token_values
from otel_rollout.integrations import record_training_batch

COLUMNS = "fate, fate_reason, trained_tokens, mismatch, mismatch_max, entropy"
KEY = "0123456789abcdef0123456789abcdef01234567"


class Letters:
    def decode(self, ids):
        return "".join(map(chr, ids))


def new_refs(count, step=1):
    refs = []
    for number in range(count):
        with rollout_trace_attr(0, step, number) as rollout:
            refs.append(rollout.ref)
    return refs


def rows(work, columns=COLUMNS):
    shutdown()
    return work.sql(f"SELECT {columns} FROM rollouts ORDER BY step, rollout_n")


def stored_tokens(work):
    shutdown()
    with Database(find_run(work.traces, None)) as run:
        having = run.tuples("SELECT step, rollout_n, trace_id FROM _rollouts WHERE has_token_values")
        return {(step, number): token_values(run, trace_id) for step, number, trace_id in having}


@pytest.mark.parametrize("has_numpy", [True, False])
def test_the_figures_are_over_the_trained_tokens(work, monkeypatch, has_numpy):
    configure(directory=work.traces)
    refs, given = new_refs(5), np.array if has_numpy else list
    with monkeypatch.context() as patch, np.errstate(all="raise"):
        if not has_numpy:
            patch.delitem(sys.modules, "numpy")
        record_training(
            refs[0],
            loss_mask=given([1, 0, 1, 1]),
            logprobs=given([-1, math.nan, -2, -3]),
            sampler_logprobs=[-1.5, 0, -1, None],
            entropy=given([[1, 100, 2, 3]]),
        )
        record_training(refs[1], loss_mask=given([0, 0]), entropy=given([1, 1]), reason="too long")
        record_training(refs[2], logprobs=given([0.0]), sampler_logprobs=given([-1000.0]))
        record_training(refs[3], fate=" Dropped", reason="flat")
    mean = (math.exp(0.5) - 1.5 + math.exp(-1)) / 2
    assert rows(work) == [
        ("trained", None, 3, pytest.approx(mean), 1, 2),
        ("masked", "too long", 0, None, None, None),
        (None, None, None, math.inf, 1000, None),
        ("dropped", "flat", 0, None, None, None),
        (None,) * 6,
    ]


def test_a_later_fate_takes_the_earlier_ones_reason_and_figures_with_it(work):
    configure(directory=work.traces)
    refs = new_refs(3)
    record_training(refs[0], fate="dropped", reason="no room")
    record_training(refs[0], fate="trained")
    record_training(refs[1], loss_mask=[1], entropy=[0.5])
    record_training(refs[1], fate="masked", reason="too unlikely")
    record_training(refs[2], fate="masked", reason="too long")
    record_training(refs[2], loss_mask=[0])
    assert rows(work, "fate, fate_reason, trained_tokens, entropy") == [
        ("trained", None, None, None),
        ("masked", "too unlikely", 0, None),
        ("masked", "too long", 0, None),
    ]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"loss_mask": [1, 1], "logprobs": [-1.0]}, "loss_mask has 2, logprobs has 1"),
        ({"logprobs": np.zeros((2, 3))}, "logprobs must have one number for each token of one rollout"),
        ({"fate": "skipped"}, "fate must be one of trained, masked, dropped"),
    ],
)
def test_what_does_not_fit_is_named_and_nothing_is_guessed(work, capsys, given, said):
    configure(directory=work.traces)
    record_training(*new_refs(1), **given)
    assert said in capsys.readouterr().err
    assert rows(work) == [(None,) * 6]


def test_a_batch_joins_a_rollouts_rows_and_names_the_filter_that_emptied_one(work):
    configure(directory=work.traces)
    one, two, three = new_refs(3)
    filters = {"by token": np.array([[1, 0], [1, 1], [0, 1], [1, 1], [1, 1]]), "whole": [1, 1, 0, 0, 1]}
    mask = np.array([[1, 1], [1, 0], [1, 1], [0, 0], [1, 1]])
    record_training_batch([one, one, two, three, None], loss_mask=mask, filters=filters, reasons=["empty"] * 5)
    assert rows(work, "fate, fate_reason, trained_tokens") == [
        ("trained", None, 2),
        ("masked", "whole", 0),
        ("masked", "empty", 0),
    ]


def test_only_the_worst_of_each_step_keep_their_tokens(work):
    configure(directory=work.traces, tokenizer=Letters())
    values = {"loss_mask": [0, 1, 0, 1, 0], "sampler_logprobs": [-1.0] * 5, "token_ids": list(b"hello")}
    trainers = [[0, -1, 0, -1 - number / 100, 0] for number in range(200)]
    record_training_batch(new_refs(200), logprobs=trainers, **{name: [it] * 200 for name, it in values.items()})
    for ref, logprobs in zip(new_refs(200, step=2), trainers, strict=True):  # each is the worst so far
        record_training(ref, logprobs=logprobs, **values)
    kept = stored_tokens(work)
    assert sorted(key for key in kept if key[0] == 1) == [(1, 197), (1, 198), (1, 199)]
    assert 3 < len(kept) < 40
    assert [(each.position, each.text, each.gap) for each in kept[1, 199]] == [
        (0, "e", 0),
        (1, "l", None),
        (2, "l", pytest.approx(-1.99)),
    ]


def test_with_no_sampler_logprobs_the_least_certain_keep_their_tokens(work):
    configure(directory=work.traces)
    record_training_batch(new_refs(5), loss_mask=[[1, 1]] * 5, entropy=[[0.1, each] for each in (3, 1, 5, 2, 4)])
    assert sorted(stored_tokens(work)) == [(1, 0), (1, 2), (1, 4)]


@pytest.mark.parametrize("settings", [{}, {"capture_content": False}, {"mask": lambda value: value}])
def test_tokens_and_reasons_do_not_get_round_the_privacy_settings(work, settings):
    configure(directory=work.traces, tokenizer=Letters(), **settings)
    text = f"Authorization: Bearer {KEY}" if not settings else "private"
    values = {"logprobs": [-2] * len(text), "sampler_logprobs": [-1] * len(text), "token_ids": list(text.encode())}
    record_training(*new_refs(1), **values, fate="trained", reason=text)
    assert {(each.token_id, each.text) for row in stored_tokens(work).values() for each in row} <= {(None, None)}
    ((reason, worst),) = rows(work, "fate_reason, mismatch_max")
    assert (text in str(reason), worst) == ("mask" in settings, 1)


def test_the_config_has_dotted_names_and_no_credentials(work, monkeypatch):
    @dataclasses.dataclass
    class Optimiser:
        rate: float = 1e-6
        betas: tuple = (0.9, 0.99)
        schedule: object = None

    argv = [
        "train.py",
        "--wandb-key",
        KEY,
        f"logger.wandb.key={KEY}",
        "--hub_token",
        "hf_" + KEY,
        "prompt_key=question",
    ]
    monkeypatch.setattr(sys, "argv", argv)
    secrets = SimpleNamespace(
        key=KEY, password="hunter2", url="https://me:hunter2@example.invalid/", prompt_key="question"
    )
    configure(directory=work.traces, config={"model": "tiny", "optim": Optimiser(), "on": True, "wandb": secrets})
    assert not work.traces.exists(), "a tracker that is opened next must still settle where the run goes"
    shutdown()
    config = {name: value for name, value, _ in work.sql("SELECT name, value, attempt FROM config")}
    assert config.items() >= {"optim.rate": "1e-06", "optim.betas": "[0.9,0.99]", "optim.schedule": None}.items()
    assert config.items() >= {"on": "true", "wandb.prompt_key": "question", "model": "tiny"}.items()
    assert (config["command"].endswith(" prompt_key=question"), "versions.python" in config) == (True, True)
    assert (KEY in str(config), "hunter2" in str(config)) == (False, False)
    with pytest.raises(TypeError, match="config must be a mapping"):
        configure(config="config.yaml")


def test_a_resumed_job_is_told_which_run_to_continue(work, capsys):
    for run_id, steps in (("first", (1, 2)), ("fresh", (1, 2)), ("resumed", (3, 4)), ("resumed", (5,))):
        configure(directory=work.traces, run_id=run_id)
        for step in steps:
            with training_step(step):
                pass
        shutdown()
    (told,) = [line for line in capsys.readouterr().err.splitlines() if "OTEL_ROLLOUT_RUN_ID" in line]
    assert ("begins at step 3" in told, told.endswith(" fresh")) == (True, True)
