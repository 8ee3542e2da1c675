"""Makes one call with a real client, for `stormgauge learn` and for the tests of `serve`.

usage: call.py CLIENT [--stream] [--timeout SECONDS]
The base URL is in OPENAI_BASE_URL, ANTHROPIC_BASE_URL or OLLAMA_HOST. The answer is printed.
"""

import argparse
import os

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def read_openai(reply, stream):
    if not stream:
        return reply.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)


def openai(stream, **settings):
    from openai import OpenAI

    chat = OpenAI(**settings).chat.completions
    return read_openai(chat.create(model="m", messages=MESSAGES, stream=stream), stream)


def openai_responses(stream, **settings):
    from openai import OpenAI

    responses = OpenAI(**settings).responses
    if not stream:
        return responses.create(model="m", input=QUESTION).output_text
    with responses.stream(model="m", input=QUESTION) as events:
        return events.get_final_response().output_text


def tenacity(stream, **settings):
    from tenacity import retry, stop_after_attempt, wait_random_exponential

    recipe = retry(wait=wait_random_exponential(min=1, max=60), stop=stop_after_attempt(6))
    return recipe(openai)(stream, max_retries=0, **settings)


def anthropic(stream, **settings):
    from anthropic import Anthropic

    messages, request = Anthropic(**settings).messages, {"model": "m", "max_tokens": 8}
    if not stream:
        return messages.create(messages=MESSAGES, **request).content[0].text
    with messages.stream(messages=MESSAGES, **request) as events:
        return events.get_final_text()


def ollama(stream, **settings):
    from ollama import Client

    reply = Client(**settings).chat(model="m", messages=MESSAGES, stream=stream)
    return "".join(chunk.message.content for chunk in (reply if stream else [reply]))


def langchain(stream, **settings):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", **settings)
    chunks = model.stream(QUESTION) if stream else [model.invoke(QUESTION)]
    return "".join(chunk.content for chunk in chunks)


def llamaindex(stream, **settings):
    from llama_index.core.llms import ChatMessage
    from llama_index.llms.openai import OpenAI

    model, chat = OpenAI(model="gpt-4o", **settings), [ChatMessage(content=QUESTION)]
    return (list(model.stream_chat(chat))[-1] if stream else model.chat(chat)).message.content


def import_litellm():
    # Otherwise LiteLLM downloads its list of prices.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    return litellm


def litellm(stream, **settings):
    completion = import_litellm().completion
    reply = completion(model="openai/m", messages=MESSAGES, stream=stream, **settings)
    return read_openai(reply, stream)


def litellm_router(stream, **settings):
    """LiteLLM's proxy passes every call to such a router."""
    import asyncio

    deployment = {"model_name": "m", "litellm_params": {"model": "openai/m", **settings}}
    router = import_litellm().Router(model_list=[deployment])

    async def call():
        reply = await router.acompletion(model="m", messages=MESSAGES, stream=stream)
        return read_openai([chunk async for chunk in reply] if stream else reply, stream)

    return asyncio.run(call())


parser = argparse.ArgumentParser()
parser.add_argument("client")
parser.add_argument("--stream", action="store_true")
parser.add_argument("--timeout", type=float, default=argparse.SUPPRESS)
arguments = vars(parser.parse_args())
print(globals()[arguments.pop("client")](**arguments))
