"""How each load generator is asked for the same load, and where it leaves its TTFT."""

import json
import math
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOKENS = 100
ANSWER_S = 1.09
WORDS = "rain wind cloud storm river stone field light north water green house road night hill"
CACHED_NAME = "bench/smol"


@dataclass(frozen=True)
class Order:
    url: str
    rate: int
    calls: int


@dataclass(frozen=True)
class Tool:
    name: str
    command: Callable[[Order], list[str]]
    # The file with its results, and p50 and p99 from that file.
    result: tuple[str, Callable[[Any], tuple[float, float]]] | None
    # Output tokens a second and the median gap between chunks, from the same file.
    speeds: Callable[[Any], tuple[float, float]] = lambda _: (math.nan, math.nan)


def prepare(folder: Path, tokenizer: Path) -> dict[str, str]:
    """Writes what the tools read into `folder`, and returns their environment."""
    dice = random.Random(1)
    prompts = [" ".join(dice.choices(WORDS.split(), k=128)) for _ in range(1000)]
    lines = (json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    (folder / "prompts.jsonl").write_text("".join(lines))
    body = {"messages": [{"role": "user", "content": prompts[0]}], "max_tokens": TOKENS}
    (folder / "post.lua").write_text(f"wrk.method = 'POST'\nwrk.body = '{json.dumps(body)}'\n")

    # Offline, AIPerf takes a tokenizer only as an entry of the hub's cache.
    entry = folder / "hub" / f"models--{CACHED_NAME.replace('/', '--')}"
    revision = "0" * 40
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(tokenizer, entry / "snapshots" / revision, ignore=weights)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(revision)
    quiet = ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"]
    return dict.fromkeys([*quiet, "GUIDELLM__MAX_WORKER_PROCESSES"], "1") | {
        "HF_HOME": str(folder),
        "HF_HUB_CACHE": str(folder / "hub"),
    }


def own_command(binary: Path, url: str, load: str) -> list[str]:
    # As vLLM, whose streams the server copies: any other kind is pinned by calls to the model.
    flags = f"--url {url} --kind vllm --prompts prompts.jsonl --cold 0 --warm 1 --out out"
    return [str(binary), "run", *flags.split(), *load.split()]


def tails(figures: Any) -> tuple[float, float]:
    return figures["p50"], figures["p99"]


def own_speeds(summary: Any) -> tuple[float, float]:
    return summary["warm"]["output_tokens_per_s"], summary["warm"]["itl_ms"]["p50"]


def tools(binary: Path, cache: Path) -> list[Tool]:
    tokenizer = cache / "safetensors"

    def stormgauge(order: Order) -> list[str]:
        load = f"--rate {order.rate} --arrivals even --calls {order.calls} --max-tokens {TOKENS}"
        return own_command(binary, order.url, load)

    def vllm_rs(order: Order) -> list[str]:
        flags = f"""bench serve --backend openai-chat --base-url {order.url}
            --endpoint /v1/chat/completions --model smol --dataset-name custom
            --dataset-path prompts.jsonl --custom-output-len {TOKENS} --skip-chat-template
            --num-prompts {order.calls} --request-rate {order.rate} --burstiness inf
            --percentile-metrics ttft,itl --metric-percentiles 50,99
            --save-result --result-dir out --result-filename result.json --tokenizer"""
        return [str(cache / "vllm-rs/vllm/vllm-rs"), *flags.split(), str(tokenizer)]

    def aiperf(order: Order) -> list[str]:
        # Without the two --no flags it would probe other ports.
        flags = f"""profile --url {order.url} --model smol --tokenizer {CACHED_NAME}
            --endpoint-type chat --streaming --isl 128 --osl {TOKENS} --request-rate {order.rate}
            --arrival-pattern constant --request-count {order.calls} --use-server-token-count
            --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir out"""
        return [str(cache / "aiperf/bin/aiperf"), *flags.split()]

    def guidellm(order: Order) -> list[str]:
        flags = f"""run --backend kind=openai_http,target={order.url},model=smol
            --data kind=synthetic_text,prompt_tokens=128,output_tokens={TOKENS}
            --profile kind=constant,rate={order.rate}
            --constraint kind=max_requests,count={order.calls}
            --output kind=json,path=out/result.json --tokenizer"""
        program = str(cache / "guidellm/bin/guidellm")
        return [program, *flags.split(), f"kind=hf_auto,model={tokenizer}"]

    def wrk(order: Order) -> list[str]:
        streams, seconds = round(order.rate * ANSWER_S), order.calls // order.rate
        command = f"wrk -t1 -c{streams} -d{seconds} -s post.lua {order.url}/v1/chat/completions"
        # The server reads the CPU time after wrk has gone, so a parent must stay to hold it.
        return ["sh", "-c", f"{command} && sleep 1"]

    def guidellm_ttft(found: Any) -> tuple[float, float]:
        ttft = found["benchmarks"][0]["metrics"]["time_to_first_token_ms"]
        return tails(ttft["successful"]["percentiles"])

    return [
        Tool(
            "stormgauge",
            stormgauge,
            ("summary.json", lambda r: tails(r["warm"]["ttft_ms"])),
            own_speeds,
        ),
        Tool(
            "vllm-rs",
            vllm_rs,
            ("result.json", lambda r: (r["p50_ttft_ms"], r["p99_ttft_ms"])),
            lambda r: (r["output_throughput"], r["p50_itl_ms"]),
        ),
        Tool("wrk", wrk, None),
        Tool(
            "AIPerf",
            aiperf,
            ("profile_export_aiperf.json", lambda r: tails(r["time_to_first_token"])),
        ),
        Tool("GuideLLM", guidellm, ("result.json", guidellm_ttft)),
    ]
