"""AReaL's rollout engine, workflow executor and OpenAI-style client, with a scripted SGLang server.

Its trainer needs GPUs, so the loop is written here. With `async`, step 0 also asks for step 1's rollouts.
With `controller` it does so through the single controller, whose one worker is in this process.
"""

import asyncio
import copy
import sys
from types import SimpleNamespace
from unittest import mock

import stock
from areal import workflow_context
from areal.api import AsyncRewardWrapper, RolloutWorkflow
from areal.api.cli_args import InferenceEngineConfig
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.experimental.openai import ArealOpenAI
from areal.infra.controller import rollout_controller
from areal.utils import stats_tracker
from scripted_server import serve

tokenizer = stock.tokenizer()


def generate(request):
    ids = stock.ids_of(stock.reply(tokenizer.decode(request["input_ids"])))
    return {
        "meta_info": {"output_token_logprobs": [[-0.5, each, None] for each in ids], "finish_reason": {"type": "stop"}}
    }


class Workflow(RolloutWorkflow):
    def __init__(self):
        self.score = AsyncRewardWrapper(stock.score, max_workers=1)

    async def arun_episode(self, engine, data):
        client = ArealOpenAI(engine=engine, tokenizer=tokenizer, api_key="unused")

        async def ask(messages):
            options = {"max_completion_tokens": 50, "tools": stock.TOOLS, "tool_choice": "none"}
            completion = await client.chat.completions.create(messages=messages, **options)
            return completion.choices[0].message

        call = await ask(data["messages"])
        found = {"role": "user", "content": await asyncio.to_thread(stock.count_or_error, call.content[6:])}
        answer = await ask([*data["messages"], call.model_dump(exclude_none=True), found])
        reward = await self.score(data["item"], answer.content)
        stats_tracker.get(workflow_context.stat_scope()).scalar(reward=reward, right=float(reward == 1))
        client.set_last_reward(reward)
        client.apply_reward_discount(turn_discount=0.9)
        return client.export_interactions(style="individual")


def varies(group):
    return len(set(group["rewards"].tolist())) > 2  # a first turn has the last one's reward, discounted


class Scheduler(mock.Mock):
    def get_workers(self, role):
        return [SimpleNamespace(id="0")]

    async def create_engine(self, config, **options):
        self.engine = RemoteSGLangEngine(config)

    async def async_call_engine(self, worker_id, method, engine_name, http_timeout=None, **arguments):
        return copy.deepcopy(await asyncio.to_thread(getattr(self.engine, method), **arguments))


def start_controller(config, address):
    rollout_controller.gethostip = lambda: "127.0.0.1"
    controller = rollout_controller.RolloutController(RemoteSGLangEngine, config, Scheduler())
    host, port = address.split(":")
    controller.initialize("rollout", server_infos=[SimpleNamespace(host=host, port=port)])
    return controller


def submit(items, **options):
    for item in items:
        engine.submit({"messages": stock.chat(item), "item": item}, workflow, group_size=stock.GROUP, **options)


def collect(step, groups, validate=False):
    for group in filter(None, engine.wait(groups)):
        for ids, reward in zip(group["input_ids"], group["rewards"], strict=True):
            if (text := tokenizer.decode(ids)).count("<|im_start|>assistant") == 2:  # each turn has a row
                stock.note(step, text, reward, validate=validate)


if __name__ == "__main__":
    config = InferenceEngineConfig(
        backend="sglang:d1", consumer_batch_size=2, max_concurrent_rollouts=4, max_head_offpolicyness=2
    )
    if "controller" in sys.argv:
        engine, workflow = start_controller(config, serve(generate)), "__main__.Workflow"
    else:
        engine, workflow = RemoteSGLangEngine(config), Workflow()
        engine.initialize(addr=serve(generate))
    asked_for = [stock.TRAIN, []] if sys.argv[1:] else [stock.WITH_FLAT_GROUP[:3], stock.TRAIN[2:]]
    for global_step, items in enumerate(asked_for):
        with stats_tracker.record_timing("rollout"):
            submit(items, should_accept_fn="__main__.varies")
            collect(global_step, 2 + ("washers" in items))
        with stats_tracker.record_timing("update_weights"):
            engine.set_version(global_step + 1)
        stats_tracker.export_all()
    submit(stock.EVALUATION, is_eval=True)
    collect(engine.get_version(), 1, validate=True)
    getattr(engine, "scheduler", SimpleNamespace(engine=engine)).engine.destroy()
