"""The little of vLLM that OpenRLHF's rollout actor calls, with scripted replies."""

import sys
import types
import uuid

from vllm.v1.engine.async_llm import AsyncLLM

__version__ = "0.19.0"
AsyncLLMEngine = AsyncLLM
SamplingParams = AsyncEngineArgs = types.SimpleNamespace
sys.modules["vllm.inputs"] = inputs = types.ModuleType("vllm.inputs")
sys.modules["vllm.utils"] = utils = types.ModuleType("vllm.utils")
inputs.TokensPrompt, utils.random_uuid = dict, lambda: uuid.uuid4().hex
