import asyncio

import requests


async def post(url, payload, max_retries=60, headers=None):
    return (await asyncio.to_thread(requests.post, url, json=payload)).json()
