"""One step: 256 concurrent rollouts of 8 spans. A root, the agent's run, three turns, two tool calls and a reward."""

import array
import asyncio
import os
import random
from pathlib import Path

ROLLOUTS, SPANS_PER_ROLLOUT = 256, 8
SPANS_PER_STEP = ROLLOUTS * SPANS_PER_ROLLOUT
# The prompt's length in each turn, and how many tokens each turn generates.
SHAPES = {"full": ((1000, 2500, 4000), 256), "tiny": ((2, 4, 6), 1)}


def build(op, rollout, payload, reward=lambda value: None, tokenizer=None):
    """`op(kind)` gives a decorator and `rollout(sample, step, n)` a context manager. Returns `run_step`."""
    lengths, generated = SHAPES[payload]
    total = lengths[-1] + generated
    tokens = array.array("I", Path(os.environ["BENCH_TOKENS"]).read_bytes())
    rng = random.Random(0)
    # No two rollouts of a step share a token, not even a prompt: the hard case for compression.
    sequences = [tokens[i * total : (i + 1) * total].tolist() for i in range(ROLLOUTS)]
    logprobs = [array.array("f", (-rng.expovariate(1) for _ in range(3 * generated))).tolist() for _ in sequences]
    assert len(sequences[-1]) == total

    class Agent:
        def __init__(self, number):
            self.ids, self.logprobs, self.tokenizer = sequences[number], logprobs[number], tokenizer

        @op("llm")
        async def generate(self, prompt_ids, turn):
            await asyncio.sleep(0)
            ids = self.ids[len(prompt_ids) : len(prompt_ids) + generated]
            return {"token_ids": ids, "log_probs": self.logprobs[turn * generated : (turn + 1) * generated]}

        @op("tool")
        async def search(self, query):
            await asyncio.sleep(0)
            return {"text": "found"}

        @op("reward")
        async def score(self, answer):
            return 1.0

        @op("op")
        async def run(self, question):
            for turn, length in enumerate(lengths):
                await self.generate(self.ids[:length], turn)
                if turn < 2:
                    await self.search("a query")
            return {"prompt_ids": self.ids[: lengths[0]], "response_ids": self.ids[lengths[0] :]}

    async def one(number, step):
        with rollout(number // 8, step, number % 8):
            agent = Agent(number)
            await agent.run("a question")
            reward(await agent.score("an answer"))

    async def run_step(step, rollouts=ROLLOUTS):
        await asyncio.gather(*(one(number, step) for number in range(rollouts)))

    run_step.spans, run_step.warm_up_spans = SPANS_PER_STEP, 8 * SPANS_PER_ROLLOUT
    return run_step
