"""Sets `serve` on the wall clock beside the same simulated server in virtual time."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench_command import run, summary, table
from bench_tools import TOKENS, Order, prepare, tools

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
KINDS = ["vllm", "llamacpp", "ollama"]
# This server finishes about 40 calls a second, or 96 in the scaled timeout.
SERVER = "slots = 16\nstep = '10ms'\n"
# The repeats are `run`'s default three. With one, the simulation's own p95 of a collapse moves by
# 16% if the server's speed changes by 0.1%.
COMMON = f"""extend = '{WORKLOADS}/storm.toml'
time_scale = 0.02
drain = '120s'
repeats = {{ cold = 0, warm = 3 }}
prompts = {{ builtin = true }}
sampling = {{ max_tokens = 32, ignore_eos = true }}
"""
SURGE = """phase = [
  { name = 'before', duration = '60s', rate = 24 },
  { name = 'surge', duration = '107s', rate = 120 },
  { name = 'after', duration = '1080s', rate = 24 },
]"""
OUTAGE = """phase = [{ name = 'steady', duration = '900s', rate = 24 }]
fault = [{ kind = 'down', at = '60s', duration = '60s' }]"""
CASES = [
    ("surge", SURGE, "stacked"),
    ("surge", SURGE, "one-owner"),
    ("outage", OUTAGE, "stacked"),
]
VERDICTS = {True: "recovers", False: "collapses", None: "undecided"}
MOST_P95_ERROR_PCT = 5
STARTUP_S = 30
PEER_CALLS = 200


@contextmanager
def serving(binary: Path, server: Path) -> Iterator[str]:
    """Yields the URL of a new `serve`, which has no backlog from an earlier load."""
    log = server.with_suffix(".log")
    with log.open("w") as output:
        command = [binary, "serve", "--simulate", server, "--listen", "0", "--drain", "0s"]
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + STARTUP_S
        while not (url := re.search(r"Listening on (http://[\d.:]+\d)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"serve did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield url[1]
    finally:
        process.terminate()
        process.wait(STARTUP_S)


def both_ways(binary: Path, folder: Path, kind: str) -> tuple[list[list[str]], bool]:
    """Returns a row for each case on this kind of server, and whether all met the target."""
    rows, agrees = [], True
    server, workload = folder / f"{kind}.toml", folder / f"{kind}-workload.toml"
    server.write_text(f"kind = '{kind}'\n{SERVER}")
    for trigger, settings, policy in CASES:
        workload.write_text(COMMON + settings)
        load = ["run", workload, "--policy", policy, "--out"]
        wire, virtual = (folder / f"{kind}-{trigger}-{policy}-{way}" for way in "ab")
        with serving(binary, server) as url:
            run(binary, *load, wire, "--url", url)
        run(binary, *load, virtual, "--simulate", server)
        both = [summary(wire), summary(virtual)]
        verdicts = [VERDICTS[one["recovery"]["recovered"]] for one in both]
        agrees &= verdicts[0] == verdicts[1] != VERDICTS[None]
        rows.append([kind, trigger, policy, *verdicts])
        for figure in ["ttft_ms", "e2e_ms"]:
            over_http, simulated = (one["warm"][figure]["p95"] for one in both)
            error_pct = (over_http / simulated - 1) * 100
            agrees &= abs(error_pct) <= MOST_P95_ERROR_PCT
            rows[-1].append(f"{over_http:,.1f} / {simulated:,.1f} ms ({error_pct:+.1f}%)")
    return rows, agrees


def all_kinds(binary: Path, folder: Path) -> bool:
    # These loads leave a core nearly idle, so the kinds can share the time.
    with ThreadPoolExecutor(len(KINDS)) as pool:
        results = list(pool.map(partial(both_ways, binary, folder), KINDS))
    head = ["Kind", "Trigger", "Policy", "Over HTTP", "Simulated", "TTFT p95", "End to end p95"]
    print(table(head, [row for rows, _ in results for row in rows]))
    return all(agrees for _, agrees in results)


def peer(binary: Path, folder: Path, cache: Path) -> bool:
    environment = {**os.environ, **prepare(folder, cache / "safetensors")}
    [tool] = (one for one in tools(binary, cache) if one.name == "vllm-rs")
    with serving(binary, folder / "vllm.toml") as url:
        command = tool.command(Order(url, rate=10, calls=PEER_CALLS))
        subprocess.run(command, cwd=folder, env=environment, check=True, timeout=300)
    result = json.loads((folder / "out" / "result.json").read_text())
    counts = (result["completed"], result["total_output_tokens"])
    print(f"vllm-rs completed {counts[0]} of {PEER_CALLS} calls, with {counts[1]} output tokens.")
    return counts == (PEER_CALLS, PEER_CALLS * TOKENS)


def main() -> None:
    binary, folder, cache = map(Path, sys.argv[1:])
    if not all([all_kinds(binary, folder), peer(binary, folder, cache)]):
        sys.exit("serve missed its target")


if __name__ == "__main__":
    main()
