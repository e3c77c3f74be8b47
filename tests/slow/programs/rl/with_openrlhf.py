"""OpenRLHF's PPOTrainer and rollout actor in Ray. vLLM and the policy's GPU workers are scripted."""

import argparse
import json
import os
import sys
from pathlib import Path

import ray
import stock

PARTS = Path(__file__).with_name("openrlhf_parts")
# OpenRLHF imports these, and calls them only on a GPU.
UNUSED = "deepspeed deepspeed/runtime/zero/partition_parameters flash_attn flash_attn/bert_padding flash_attn/utils/distributed"
ON = "algo.dynamic_filtering_enable data.apply_chat_template train.num_episodes train.max_epochs rollout.micro_batch_size logger.logging_steps algo.advantage.gamma ds.ring_attn_size ds.tensor_parallel_size eval.temperature"
OFF = "train.seed train.dynamic_batch_enable train.colocate_all train.colocate_actor_ref data.dataloader_num_workers data.disable_fast_tokenizer algo.kl.init_coef algo.kl.use_loss ds.enable_sleep vllm.enable_sleep ckpt.load_enable"
UNSET = "data.prompt_probs data.input_template algo.kl.target logger.wandb.key logger.tensorboard_dir"
SETTINGS = {
    **dict.fromkeys(ON.split(), 1),
    **dict.fromkeys(OFF.split(), 0),
    **dict.fromkeys(UNSET.split()),
    "data.prompt_dataset": "train.jsonl",
    "data.prompt_split": "train",
    "data.input_key": "question",
    "data.label_key": "item",
    "data.max_samples": 100,
    "eval.dataset": "eval.jsonl",
    "eval.split": "train",
    "eval.steps": 2,
    "eval.n_samples_per_prompt": stock.GROUP,
    "rollout.batch_size": 2,
    "rollout.n_samples_per_prompt": stock.GROUP,
    "train.batch_size": 2 * stock.GROUP,
    "algo.advantage.estimator": "group_norm",
    "algo.advantage.is_correction_level": "seq",
    "algo.advantage.is_correction_mode": "mask",
    "algo.advantage.is_correction_gating": "ratio",
    "algo.advantage.is_correction_threshold": [stock.LOWEST_RATIO, 5],
    "actor.policy_loss_type": "ppo",
    "algo.dynamic_filtering_range": [-0.5, 0.9],
    "actor.model_name_or_path": stock.MODEL,
    "reward.api_key": "0123456789abcdef0123456789abcdef01234567",
    "reward.clip_range": [-5, 5],
    "critic.freezing_steps": -1,
    "ckpt.save_steps": -1,
    "ckpt.path": "",
    "ckpt.best_metric_key": "none",
    "ds.param_dtype": "bf16",
}


class Policy:
    step = 0

    def async_run_method(self, method_name, **kwargs):
        return [ray.put({"policy_loss": 0.25, "is_filter_ratio": sum(self.filtered) / len(self.filtered)})]

    def async_run_method_batch(self, method_name, experience=(), sequences=(), **kwargs):
        from openrlhf.models import PolicyLoss

        loss = PolicyLoss(**{name.split(".")[-1]: it for name, it in SETTINGS.items() if "is_correction" in name})
        self.step, self.filtered = self.step + bool(experience), []
        for each in experience:
            stock.note(self.step, each.prompts[0], each.rewards.item(), each.advantages[each.action_mask > 0].mean())
            given = (each.action_log_probs, each.action_log_probs, each.advantages, each.action_mask)
            self.filtered.append(loss(*given, each.rollout_log_probs)[-1].item())
        return [ray.put([stock.trainers_logprobs(ids[:, 1:]) for ids in sequences])]


def write_files():
    for package in UNUSED.split():
        (folder := Path("unused", package)).mkdir(parents=True, exist_ok=True)
        source = "def __getattr__(name):\n    return globals()[name] if name in globals() else _missing(name)\n"
        missing = "def _missing(name):\n    if name.startswith('__'):\n        raise AttributeError(name)\n    return object\n"
        (folder / "__init__.py").write_text(source + missing)
    # transformers asks which distribution flash_attn comes from.
    (about := Path("unused/unused-0.dist-info")).mkdir(exist_ok=True)
    (about / "METADATA").write_text("Name: unused\nVersion: 0\n")
    (about / "top_level.txt").write_text("flash_attn\n")
    for name, items in (("train", stock.WITH_FLAT_GROUP), ("eval", stock.EVALUATION)):
        rows = (json.dumps({"question": stock.question(item), "item": item}) for item in items)
        Path(f"{name}.jsonl").write_text("\n".join(rows))


def train():
    import torch
    from openrlhf.trainer.ppo_trainer import PPOTrainer
    from openrlhf.trainer.ray.vllm_engine import RolloutRayActor
    from openrlhf.utils.config import hierarchize
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    class SeededStrategy(DeepspeedStrategy):
        def setup_dataloader(self, *args, **kwargs):
            torch.manual_seed(0)  # OpenRLHF shuffles the prompts in its trainer's process, which it does not seed
            return super().setup_dataloader(*args, **kwargs)

    strategy, model = SeededStrategy(args=hierarchize(argparse.Namespace(**SETTINGS))), stock.model_folder()
    engine = RolloutRayActor.remote(model=model, agent_func_path=str(PARTS / "agent.py"), num_gpus=0)
    trainer = PPOTrainer.remote(model, strategy, Policy(), None, None, None, [engine], max_len=200)
    ray.get(trainer.fit.remote())


if __name__ == "__main__":
    write_files()
    sys.path += (folders := [str(PARTS), os.path.abspath("unused")])
    os.environ["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *folders])
    with ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20):
        train()
