import json

from otel_rollout._base import fates
from tests.slow.conftest import FRAMEWORKS, PROGRAMS

PYTHON = FRAMEWORKS / "python"


def test_torch_compiles_traced_code_once_whether_tracing_is_on_or_off(work):
    graphs = json.loads(work.call(PYTHON, PROGRAMS / "compiled.py").stdout)
    assert graphs.pop("timed", 0) <= 2
    assert graphs.pop("broken", 0) == graphs.pop("broken bare", 0)
    assert graphs == dict.fromkeys(("op", "inner", "generator", "module", "blocks", "under"), 1) | {"many": 10}
    spans = work.sql("SELECT name, count(*) FROM spans WHERE name != 'p' GROUP BY 1 ORDER BY 1")
    assert spans == [("rollout_trace", 1), ("under", 4)]


def test_a_fingerprint_is_the_same_in_every_process(work):
    work.script("@rollout_trace_op\ndef in_module(row, a=1, b=2, c=3): return {'b': 2}", "preparation.py")
    (work.path / "main.py").write_text((PROGRAMS / "fingerprints.py").read_text())
    off = work.call(PYTHON, "main.py", PYTHONHASHSEED=1)
    on = work.call(PYTHON, "main.py", PYTHONHASHSEED=2, OTEL_ROLLOUT_DIR=work.traces)
    assert on.stdout == off.stdout
    assert len({fingerprint for _, fingerprint in json.loads(on.stdout)}) == 4


def test_verls_batches_join_with_an_untraced_workers_and_with_cached_ones(work):
    result = work.call(PYTHON, PROGRAMS / "verl_batches.py", OTEL_ROLLOUT_DIR=work.traces)
    # It has no trainer until its last step. verl's own log handler shows the message.
    assert result.stderr.count("this job imported verl, but no steps have been recorded") == 1
    assert work.sql("SELECT reward, fate, fate_reason FROM rollouts WHERE step = 3 ORDER BY 1") == [
        *((2, "trained", None), (3, "trained", None)),
        *[(5, "dropped", fates.EQUAL_REWARDS)] * 2,
        *((8, "dropped", fates.SURPLUS), (9, "dropped", fates.SURPLUS)),
    ]
    assert work.sql("SELECT step, rollout_n, reward, advantage FROM rollouts WHERE step < 3 ORDER BY ALL") == [
        (1, 2, 2, 0.5),
        (1, 3, 3, 1.5),
        (2, 2, 2, 0.5),
        (2, 3, 3, 1.5),
    ]
