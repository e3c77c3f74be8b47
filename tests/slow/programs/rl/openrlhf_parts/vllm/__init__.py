"""The little of vLLM that OpenRLHF's rollout actor calls, with scripted replies."""

import sys
import types
import uuid

import stock

__version__ = "0.19.0"
SamplingParams = AsyncEngineArgs = types.SimpleNamespace
sys.modules["vllm.inputs"] = inputs = types.ModuleType("vllm.inputs")
sys.modules["vllm.utils"] = utils = types.ModuleType("vllm.utils")
inputs.TokensPrompt, utils.random_uuid = dict, lambda: uuid.uuid4().hex


class AsyncLLMEngine:
    output_processor = types.SimpleNamespace(get_num_unfinished_requests=int)

    @staticmethod
    def from_engine_args(arguments):
        return AsyncLLMEngine()

    async def is_sleeping(self):
        return False

    async def generate(self, prompt, *args, **kwargs):
        text = stock.reply(stock.tokenizer().decode(prompt["prompt_token_ids"]))
        output = types.SimpleNamespace(text=text, token_ids=stock.ids_of(text), finish_reason="stop")
        yield types.SimpleNamespace(outputs=[output])
