"""Runs seeded simulated storms in full and with --quick, and compares their verdicts and lengths."""

import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench_command import run, summary

STORMS = 200
LEAST_AGREEMENT = 0.95
MOST_TIME = 1 / 3
POLICIES = [
    *(f"storm-{arm}" for arm in ["no-retry", "retry", "cancel", "budget", "admission"]),
    *("storm-coalesce", "storm-coalesce-cancel", "stacked", "one-owner"),
]
WORKLOAD = """
seed = {seed}
deadline = "120s"
drain = "840s"
sampling = {{ max_tokens = {answer}, ignore_eos = true }}
prompts.synthetic = {{ tokens = {prompt}, shared_tokens = {shared}, count = 50 }}
repeats = {{ cold = 0, warm = 1 }}
phase = [
    {{ name = "before", duration = "60s", load = "{calm}%" }},
    {{ name = "surge", duration = "{length}s", load = "{height}%" }},
    {{ name = "after", duration = "1080s", load = "{calm}%" }},
]
"""


@dataclass(frozen=True)
class Result:
    recovered: bool | None
    # From the first arrival until the last call has ended or was given up.
    length_s: float
    warns_of_drift: bool


def result(folder: Path) -> Result:
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    start, end = (one["at_us"] for one in events if one["event"].startswith("repeat_"))
    found = summary(folder)
    shutil.rmtree(folder)
    drifts = [one["message"] for one in found["warnings"] if one["code"] == "speed_drift"]
    print(*(f"seed {folder.name}: {words}\n" for words in drifts), sep="", end="")
    return Result(found["recovery"]["recovered"], (end - start) / 1e6, bool(drifts))


def storm(binary: Path, scratch: Path, seed: int) -> tuple[Result, Result]:
    dice, workload = random.Random(seed), scratch / f"{seed}.toml"
    server, policy = dice.choice(["vllm", "llamacpp", "ollama"]), dice.choice(POLICIES)
    prompt, answer = dice.choice([8000, 12000, 16000]), dice.choice([16, 64, 256])
    load = {"calm": dice.randint(45, 75), "height": dice.randint(150, 400)}
    sizes = {"prompt": prompt, "shared": prompt // 6, "answer": answer}
    workload.write_text(WORKLOAD.format(seed=seed, length=dice.randint(60, 160), **load, **sizes))
    # With its default of one slot, Ollama serves too few long answers for a verdict.
    profile = scratch / f"{seed}-server.toml"
    profile.write_text(f"kind = '{server}'\n" + ("slots = 4" if server == "ollama" else ""))
    results = []
    for flags in ([], ["--quick"]):
        out = scratch / str(seed)
        run(
            binary, "run", workload, "--simulate", profile, "--policy", policy, "--out", out, *flags
        )
        results.append(result(out))
    full, quick = results
    if full.recovered != quick.recovered:
        print(f"seed {seed}, {server}, {policy}: in full {full.recovered}, quick {quick.recovered}")
    return full, quick


def main() -> None:
    binary, scratch, first_seed = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    with ThreadPoolExecutor(2) as pool:
        seeds = range(first_seed, first_seed + STORMS)
        pairs = list(pool.map(lambda seed: storm(binary, scratch, seed), seeds))
    verdicts = [(full.recovered, quick.recovered) for full, quick in pairs]
    decided = [pair for pair in verdicts if pair[1] is not None]
    agreeing = sum(full == quick for full, quick in decided)
    time = sum(quick.length_s for _, quick in pairs) / sum(full.length_s for full, _ in pairs)
    print(f"In full, {sum(full is True for full, _ in verdicts)} of {STORMS} storms recovered,")
    print(f"and {sum(full is False for full, _ in verdicts)} collapsed.")
    print(f"The quick form decided {len(decided)}, and agreed in {agreeing}.")
    print(f"It said 'recovered' of {verdicts.count((False, True))} collapses,")
    print(f"and 'did not recover' of {verdicts.count((True, False))} recoveries.")
    print(f"It took {time:.2f} of the time.")
    alarms = sum(one.warns_of_drift for pair in pairs for one in pair)
    print(
        f"{alarms} of the {2 * STORMS} runs warned of speed_drift, which no simulated server has."
    )
    if agreeing < LEAST_AGREEMENT * len(decided) or time > MOST_TIME:
        sys.exit("the quick form missed its target")


if __name__ == "__main__":
    main()
