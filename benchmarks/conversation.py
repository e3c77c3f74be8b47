"""One rollout of 300 turns, each of which adds 1 kB: two messages, or 250 token ids. Every call has all the history."""

import array
import os
import pydoc_data.topics
import time
from pathlib import Path

TURNS = 300
SHAPES = ("messages", "ids")


def build(op, rollout, shape, reward=None, tokenizer=None):
    """Like `workload.build`. `run_step.turn_times` has this thread's CPU time for each turn of the last rollout."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore").decode()
    halves = [text[at * 500 : (at + 1) * 500] for at in range(2 * TURNS)]
    tokens = array.array("I", Path(os.environ["BENCH_TOKENS"]).read_bytes())[: 250 * TURNS].tolist()

    class Agent:
        @op("llm")
        async def chat(self, messages):
            return halves[len(messages)]

        @op("llm")
        async def generate(self, prompt_ids):
            return {"token_ids": tokens[len(prompt_ids) : len(prompt_ids) + 125]}

    agent = Agent()
    agent.tokenizer = tokenizer

    async def run_step(step, rollouts=1):
        history, run_step.turn_times = [], []
        with rollout(0, step, 0):
            for _ in range(TURNS):
                began = time.thread_time()
                if shape == "messages":
                    history.append({"role": "user", "content": halves[len(history)]})
                    history.append({"role": "assistant", "content": await agent.chat(history)})
                else:
                    history += tokens[len(history) : len(history) + 125]
                    history += (await agent.generate(history))["token_ids"]
                run_step.turn_times.append(time.thread_time() - began)

    run_step.spans = run_step.warm_up_spans = TURNS + 1
    return run_step
