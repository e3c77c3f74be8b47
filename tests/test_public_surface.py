"""Programs are written against these. Add to them with care, and take nothing away."""

import importlib
import inspect

import click
import pytest

import otel_rollout
from otel_rollout._base.settings import VARIABLES
from otel_rollout.cli import main

NAMES = {
    "otel_rollout": "RolloutTraceConfig annotate configure continue_rollout flush phase record_training rollout_trace_attr rollout_trace_op set_reward shutdown training_step",
    "otel_rollout.analysis": "Run RunError Span Trace open_run",
    "otel_rollout.integrations": "ByObject Hook Integration LossValues RecordedRollout Steps TrainerIntegration after around before fates guarded prompt_hash record_config record_rollout record_training_batch scored_parts settle small_fields to_host watch_method",
    "otel_rollout.pipeline": "ActionState BaseAction Event EventHandler Pipeline PipelineError Trainer with_event",
    "otel_rollout.testing": "Capture CapturedSpan capture_spans",
    "otel_rollout.trackers": "BaseTracker DummyTracker MlflowTracker OtelTracker SequentialTracker Timer TimerDevice WandbTracker initialize_trackers",
    "otel_rollout_exporters.mlflow": "MlflowSpanExporter",
    "otel_rollout_exporters.weave": "WeaveSpanExporter",
}
PARAMETERS = {
    "annotate": "ref reward parts values",
    "configure": "project_name experiment_name exporters tokenizer tracer_provider directory run_id token2text "
    "capture_content mask_keys mask max_payload_bytes export_ratio exit_timeout_s keep_keys config",
    "continue_rollout": "ref",
    "flush": "timeout_s",
    "record_training": "ref loss_mask logprobs sampler_logprobs entropy token_ids fate reason",
    "rollout_trace_attr": "sample_index step rollout_n name validate trace group_id attributes policy_version",
    "rollout_trace_op": "func name kind ignore",
    "set_reward": "reward parts",
}
READER = "--dir --run --json"
ENDPOINT = "--base-url --model --api-key-env --concurrency --max-characters --max-tokens"
FLAGS = {
    "run": "--exporter --dir --run",
    "demo": "--exporter --dir --steps",
    "doctor": "--json --send",
    "export": f"{READER} --to --where --close-open",
    "runs": "--dir --json",
    "config": READER,
    "remove": "--dir --yes -y",
    "summary": f"{READER} --step --by",
    "status": f"{READER} --watch",
    "show": f"{READER} --step --sample --rollout --trial --validation --worst --best --slowest --full --message --calls",
    "group": f"{READER} --sample --step --validation",
    "findings": f"{READER} --check --until-step --fail-on",
    "grep": f"{READER} --role --source --step -F --fixed-strings -i --ignore-case --limit --where",
    "ask": f"{READER} {ENDPOINT} --sample --where --retry --yes -y --review",
    "watch": f"--dir --run --webhook --command --severity {ENDPOINT} --ask --budget --per-step --where",
    "mcp": "--dir --run",
    "prompts": "--dir --run --json --csv --part",
    "label": READER,
    "compare": "--dir --json --by --validation --from-step --to-step",
    "dataset": f"{READER} --format --where --margin --keep-suspect -o --output --force",
    "import": f"{READER} --validation --training --weights --eval-steps --column",
    "sql": f"{READER} --csv",
    "view": "--dir --run --host --port --no-open --tokenizer",
    "report": f"{READER} -o --output --force --step",
}
ROLLOUT_VARIABLES = (
    "DIR RUN_ID PROJECT EXPERIMENT TOKEN2TEXT CAPTURE_CONTENT MASK_KEYS KEEP_KEYS MAX_PAYLOAD EXPORT_RATIO EXIT_TIMEOUT MAX_DISK "
    "MIN_FREE_DISK GLOBAL_PROVIDER ALERTS ALERT_WEBHOOK ALERT_COMMAND DEBUG"
)


@pytest.mark.parametrize("name", NAMES)
def test_names(name):
    module = importlib.import_module(name)
    assert module.__all__ == NAMES[name].split()
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    assert list(inspect.signature(getattr(otel_rollout, name)).parameters) == PARAMETERS[name].split()


def test_commands_and_flags():
    commands = {name: main.get_command(None, name) for name in main.list_commands(None)}
    found = {
        name: {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}
        for name, command in commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_variables():
    assert [name[13:] for name in VARIABLES.values() if name.startswith("OTEL_ROLLOUT_")] == ROLLOUT_VARIABLES.split()
