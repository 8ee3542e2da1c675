"""Makes one call for each scenario with the real openai package, and prints how each ended.

usage: openai_sdk.py URL IDLE_TIMEOUT SCENARIO...
"""

import sys

import openai

url, timeout, *scenarios = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=float(timeout))
for scenario in scenarios:
    stream = not scenario.startswith("whole")
    try:
        answer = client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": scenario}], stream=stream
        )
        if stream:
            list(answer)
        print("completed")
    except Exception:  # noqa: BLE001 - the transport's own errors come through a stream unwrapped
        print("failed")
