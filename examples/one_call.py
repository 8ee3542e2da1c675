"""Makes one call as an application might: a retry loop of its own, around the SDK's.

usage: stormgauge learn --out app.toml -- python3 examples/one_call.py
"""

import sys
import time

from openai import APIError, OpenAI

ATTEMPTS = 3
PAUSE_S = 2

client = OpenAI(timeout=2)
for attempt in range(ATTEMPTS):
    time.sleep(PAUSE_S if attempt else 0)
    try:
        chunks = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "Where is my invoice?"}], stream=True
        )
        print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        break
    except APIError as error:
        print(error, file=sys.stderr)
else:
    sys.exit("no attempt was answered")
