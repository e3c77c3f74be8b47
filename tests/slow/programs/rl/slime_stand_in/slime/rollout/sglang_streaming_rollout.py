import asyncio

import requests


async def generate_streaming(args, sample, sampling_params):
    """As in slime, it has a client of its own, and leaves what it got on the sample."""
    reply = (await asyncio.to_thread(requests.post, args.url, json={"input_ids": sample.tokens})).json()
    ids = [each[1] for each in reply["meta_info"]["output_token_logprobs"]]
    sample.tokens, sample.response_length = sample.tokens + ids, sample.response_length + len(ids)
    sample.response, sample.status = reply["text"], sample.Status.COMPLETED
    return sample
