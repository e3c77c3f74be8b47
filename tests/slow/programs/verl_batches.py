"""verl's manager, worker and DataProto on real Ray, with one worker untraced and with cached batches mixed in.

The last step filters its groups in the way of DAPO's recipe, which is in no package.
"""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import ray
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.experimental.agent_loop import agent_loop as loops
from verl.trainer.ppo.ray_trainer import compute_advantage, extract_reward
from verl.utils.debug import marked_timer


class Worker(loops.AgentLoopWorker):
    """Without a model. A rollout's reward is its row's `score`."""

    def __init__(self):
        import hydra

        class Loop:
            async def run(self, sampling_params, **row):
                assert not [key for key in row if "otel" in key]
                ids = {"prompt_ids": [1], "response_ids": [2], "response_mask": [1]}
                return loops.AgentLoopOutput(**ids, reward_score=row["score"], metrics=loops.AgentLoopMetrics())

        hydra.utils.instantiate = lambda **_: Loop()
        loops._agent_loop_registry["loop"] = {}
        sampling = {"temperature": 1, "top_p": 1, "top_k": 1, "calculate_log_probs": False}
        agent = SimpleNamespace(default_agent_loop="loop")
        self.rollout_config = SimpleNamespace(**sampling, prompt_length=1, response_length=1, agent=agent)
        self.config = OmegaConf.create({"data": {}})
        self.llm_client = self.tokenizer = self.processor = self.hf_model_type = self.dataset_cls = None
        self.tools = self.reward_loop_worker_handles = None

    async def _agent_loop_postprocess(self, output, validate, **row):
        output.extra_fields["raw_prompt"] = row["raw_prompt"]
        await self._compute_score([output], kwargs=row)
        one, two = torch.ones(1, 1, dtype=torch.long), torch.ones(1, 2, dtype=torch.long)
        short = dict.fromkeys(("prompt_ids", "response_ids", "response_mask"), one)
        long = dict.fromkeys(("input_ids", "position_ids", "attention_mask"), two)
        rest = {name: getattr(output, name) for name in ("reward_score", "metrics", "extra_fields")}
        return loops._InternalAgentLoopOutput(**short, **long, **rest)

    def is_traced(self):
        return "otel_rollout.integrations.verl" in sys.modules


def generate(step, name="", scores=(0, 1, 2, 3)):
    prompts = np.empty(4, dtype=object)
    prompts[:] = [[{"role": "user", "content": "question"}]] * 4
    columns = {"raw_prompt": prompts, "uid": np.array([f"group {step}{name}"] * 4, dtype=object)}
    columns["score"] = np.array(scores, dtype=float)
    batch = DataProto.from_dict({"dummy": torch.zeros(4)}, columns, {"global_steps": step})
    output = manager.generate_sequences(batch)
    assert b"otel" not in pickle.dumps((batch, output))
    output.meta_info = {}
    return output


def train(batch):
    batch = batch[np.arange(len(batch))[::-1].copy()]
    batch.batch["token_level_scores"] = batch.batch["token_level_rewards"] = batch.batch["rm_scores"]
    compute_advantage(batch, "grpo", norm_adv_by_std_in_grpo=False)


class Dapo:
    global_steps = 3
    config = OmegaConf.create({"algorithm": {"filter_groups": {"enable": True, "metric": "seq_reward"}}})

    def fit(self):
        batches = [generate(3, "flat", [5] * 4), generate(3, "kept"), generate(3, "surplus", [6, 7, 8, 9])]
        for name, batch in enumerate(batches):
            batch.non_tensor_batch["uid"] = np.array([name] * 4, dtype=object)
            with marked_timer("step", {}):
                extract_reward(batch)
        train(batches[1])


ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
off = {"env_vars": {"OTEL_SDK_DISABLED": "true"}}
manager = object.__new__(loops.AgentLoopManager)
manager.agent_loop_workers = [ray.remote(Worker).options(runtime_env=off).remote(), ray.remote(Worker).remote()]
first = generate(1)
assert ray.get([worker.is_traced.remote() for worker in manager.agent_loop_workers]) == [False, True]
cached = pickle.loads(pickle.dumps(first))
train(first)
for old in (first, cached):
    old.batch["rm_scores"] *= 100
train(DataProto.concat([cached, generate(2), first]))
Dapo().fit()
ray.shutdown()
