"""SkyRL's trainer, gym generator and evaluation. The inference client and the GPU workers are scripted."""

import asyncio
import sys
import typing
from unittest import mock

import typing_extensions

# SkyRL is written for Python 3.12, where pydantic takes the standard TypedDict.
typing.TypedDict = typing_extensions.TypedDict

import datasets
import skyrl_gym
import stock
from skyrl.backends.skyrl_train.utils import ppo_utils
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.generators import SkyRLGymGenerator
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.tracking import Tracking
from skyrl.train.utils.trainer_utils import build_dataloader
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tools.core import ToolGroup, tool

tokenizer = stock.tokenizer()
SETTINGS = [each for each in sys.argv if "=" in each]


class Warehouse(ToolGroup):
    @tool
    def count(self, item):
        return stock.count(item)


class StockEnv(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.item, self.reward = extras["item"], 0.0
        self.init_tool_groups([Warehouse("warehouse")])

    def step(self, action):
        observations = []
        if asks := action.startswith("COUNT "):
            found = stock.count_or_error(action[6:], lambda item: self._execute_tool("warehouse", "count", [item]))
            observations = [{"role": "user", "content": found}]
        else:
            self.reward = stock.score(self.item, action)
        return {"observations": observations, "reward": self.reward, "done": not asks, "metadata": {}}

    def get_metrics(self):
        return {"right": float(self.reward == 1)}


class Engine(mock.AsyncMock):
    async def generate(self, batch, model=None):
        texts = list(map(tokenizer.decode, batch["prompt_token_ids"]))
        replies = [stock.reply(text) if "batched" not in sys.argv else answer_at_once(text) for text in texts]
        ids = list(map(stock.ids_of, replies))
        logprobs = [[-0.5] * len(each) for each in ids]
        return {
            "responses": replies,
            "response_ids": ids,
            "stop_reasons": ["stop"] * len(ids),
            "response_logprobs": logprobs,
        }


def answer_at_once(text):
    return stock.answer_from(stock.count_or_error(stock.item_to_ask_about(text)))


class Generator(SkyRLGymGenerator):
    async def generate(self, batch, *args, **kwargs):
        output, about = await super().generate(batch, *args, **kwargs), batch["batch_metadata"]
        for prompt, reward in zip(batch["prompts"], output["rewards"], strict=True):
            if about.training_phase == "eval":
                total = sum(reward) if isinstance(reward, list) else reward
                stock.note(about.global_step, prompt[0]["content"], total, validate=True)
        return output


class Trainer(RayPPOTrainer):
    def fwd_logprobs_values_reward(self, data):
        self.rewards, self.ref_model = data["rewards"].sum(-1), None
        return super().fwd_logprobs_values_reward(data)

    def _skip_policy_forward(self, data):
        return False

    def _execute_forward_pass(self, model, data, **options):
        return stock.trainers_logprobs(data["sequences"][:, -data.metadata["response_length"] :])

    def _execute_training_step(self, model, data):
        rows = zip(data["sequences"], self.rewards, data["advantages"], data["response_mask"], strict=True)
        for ids, reward, advantages, mask in rows:
            stock.note(self.global_step, tokenizer.decode(ids), reward, advantages[mask > 0].mean())
        logprobs, algorithm = data["action_log_probs"], self.cfg.trainer.algorithm
        given = (logprobs, logprobs, data["advantages"], algorithm, data["loss_mask"], data["rollout_logprobs"])
        return {"policy_loss": 0.25} | (ppo_utils.rollout_is_policy_loss(*given)[1] if SETTINGS else {})


def data_set(items):
    rows = [{"prompt": stock.chat(item), "env_class": "stock", "item": item} for item in items]
    datasets.Dataset.from_list(rows).to_parquet(path := f"{items[0]}.parquet")
    return PromptDataset(path, tokenizer, 200, num_workers=1)


if __name__ == "__main__":
    skyrl_gym.register("stock", entry_point=StockEnv)
    batched = "batched" in sys.argv
    config = SkyRLTrainConfig.from_cli_overrides(
        f"""
        trainer.epochs=1 trainer.eval_batch_size=2 trainer.train_batch_size=2 trainer.policy_mini_batch_size=2 trainer.ckpt_interval=-1
        trainer.eval_interval=2 trainer.eval_before_train=false trainer.dump_eval_results=false trainer.resume_mode=none
        trainer.placement.colocate_all=false trainer.enable_ray_gpu_monitor=false data.dataloader.num_workers=0
        generator.n_samples_per_prompt={stock.GROUP} generator.eval_n_samples_per_prompt={stock.GROUP}
        generator.batched={batched} generator.max_turns={1 if batched else 2}
        trainer.algorithm.{"zero_variance_filter=true" if batched else "dynamic_sampling.type=filter"}
        generator.inference_engine.enable_ray_prometheus_stats=false""".split()
        + SETTINGS
    )
    engine = Engine()
    generator = Generator(config.generator, config.environment.skyrl_gym, engine, tokenizer)
    tracker, evaluation = Tracking("shop", "first", "console"), data_set(stock.EVALUATION)
    items = ["washers", *stock.TRAIN[1:]] if batched else ["washers", *stock.TRAIN[:1], "washers", *stock.TRAIN[1:]]
    trainer = Trainer(config, tracker, tokenizer, data_set(items), engine, generator, eval_dataset=evaluation)
    trainer.dispatch = mock.Mock(save_weights_for_sampler=mock.AsyncMock(), get_timing_metrics=dict)
    trainer.dispatch.get_lcm_dp_size.return_value = 1
    trainer.train_dataloader = build_dataloader(config, trainer.train_dataset, is_train=False)  # not shuffled
    asyncio.run(trainer.train())
