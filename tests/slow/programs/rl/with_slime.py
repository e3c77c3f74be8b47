"""A custom generate function and reward on the stand-in for slime. With `group_rm`, rewards come after each group."""

import asyncio
import itertools
import sys
from types import SimpleNamespace

import stock
from scripted_server import serve
from slime.ray.rollout import RolloutManager
from slime.rollout.sglang_streaming_rollout import generate_streaming
from slime.utils.http_utils import post
from slime.utils.types import Sample

tokenizer, counter = stock.tokenizer(), itertools.count()


def answer(request):
    ids = stock.ids_of(text := stock.reply(tokenizer.decode(request["input_ids"])))
    about = {"output_token_logprobs": [[-0.5, each, None] for each in ids], "finish_reason": {"type": "stop"}}
    about["routed_experts"] = "AAAA" * 50_000
    return {
        "text": text,
        "meta_info": about | {"prompt_tokens": len(request["input_ids"]), "completion_tokens": len(ids)},
    }


async def generate(args, sample, sampling_params):
    """The second turn is streamed."""
    request = {"input_ids": tokenizer.encode(sample.prompt), "sampling_params": sampling_params}
    call = (await post(args.url, request))["text"]
    found = await asyncio.to_thread(stock.count_or_error, call[6:])
    sample.tokens = tokenizer.encode(
        f"{sample.prompt}{call}<|im_end|>\n<|im_start|>user\n{found}<|im_end|>\n<|im_start|>assistant\n"
    )
    return await generate_streaming(args, sample, sampling_params)


async def reward(args, sample):
    score = stock.score(sample.label, sample.response)
    return {"score": score, "right": float(score == 1)}


def has_variance(args, group):
    return SimpleNamespace(keep=len({sample.reward["score"] for sample in group}) > 1, reason="zero_std_1.0")


def group_of(item):
    prompt = tokenizer.apply_chat_template(stock.chat(item), add_generation_prompt=True, tokenize=False)
    numbers = itertools.islice(counter, stock.GROUP)
    return [Sample(prompt, item, number // stock.GROUP, number, metadata={"tools": stock.TOOLS}) for number in numbers]


if __name__ == "__main__":
    args = SimpleNamespace(tokenizer=tokenizer, custom_generate=generate, custom_rm=reward, reward_key="score")
    args.url, args.n_samples_per_prompt, args.group_rm = (
        f"http://{serve(answer)}/generate",
        stock.GROUP,
        "group_rm" in sys.argv,
    )
    args.dynamic_filter, args.hf_checkpoint, batches = (
        has_variance,
        stock.MODEL,
        (stock.WITH_FLAT_GROUP[:3], stock.TRAIN[2:]),
    )
    manager = RolloutManager(args, lambda step: list(map(group_of, batches[step])))
    for step in (0, 1):
        for sample, raw, advantage in zip(*manager.generate(step), strict=True):
            stock.note(step, sample.prompt, raw, advantage)
    if not args.group_rm:  # slime does not evaluate with it
        args.eval_dataset = SimpleNamespace(name="spares", samples=group_of(*stock.EVALUATION))
        for sample in manager.eval(1)["spares"]:
            stock.note(1, sample.prompt, sample.reward["score"], validate=True)
