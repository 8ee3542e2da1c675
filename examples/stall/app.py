"""An application that makes many calls with the openai package, and leaves its retries as they are.

usage: OPENAI_BASE_URL=http://127.0.0.1:8200/v1 python3 app.py
For every five seconds, it prints how many of the calls that began in them were answered in time.
"""

import asyncio
import random
import time

from openai import APIError, AsyncOpenAI

CALLS_PER_S = 12
SECONDS = 40
TIMEOUT_S = 3
ROW_S = 5


async def is_answered_in_time(client: AsyncOpenAI, number: int, start_s: float) -> bool:
    await asyncio.sleep(start_s)
    began = time.monotonic()
    question = f"Ticket {number}: my invoice shows the wrong address. How do I correct it?"
    try:
        await client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": question}], max_tokens=20
        )
    except APIError:
        return False
    return time.monotonic() - began <= TIMEOUT_S


async def main() -> None:
    chance = random.Random(1)
    starts = [chance.uniform(0, SECONDS) for _ in range(CALLS_PER_S * SECONDS)]
    async with AsyncOpenAI(api_key="not-needed", timeout=TIMEOUT_S) as client:
        calls = (is_answered_in_time(client, *call) for call in enumerate(starts))
        results = await asyncio.gather(*calls)
    for row in range(0, SECONDS, ROW_S):
        own = [timely for start, timely in zip(starts, results) if row <= start < row + ROW_S]
        print(f"{row:2} to {row + ROW_S:2} s: {sum(own):2} of {len(own):2} calls in time")


asyncio.run(main())
