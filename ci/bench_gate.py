"""Counts how often, and how soon, a gate that runs until it is decided is right on llama.cpp."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench_command import table

LIMIT = "ttft.p95 < +20%"
PROMPTS = Path(__file__).parent.parent / "workloads/prompts/capitals.jsonl"
SERVER = ["llama-server", "-np", "1", "-c", "2048", "-t", "2"]
REGRESSION = ["-t", "1"]
RESULTS = {0: "pass", 1: "fail", 3: "inconclusive"}


@dataclass(frozen=True)
class Case:
    name: str
    flags: list[str]
    trials: int
    budget_s: int
    wanted: str


@dataclass(frozen=True)
class Trial:
    result: str
    seconds: float
    pairs: int
    change_pct: float


def write_workloads(folder: Path, url: str, flags: list[str]) -> None:
    # Short prompts with no chat template let two cores make a slice of 100 calls in a few seconds.
    text = PROMPTS.read_text().replace("What is the capital", "The capital").replace('?"', ' is"')
    (folder / "prompts.jsonl").write_text(text)
    (folder / "old.toml").write_text(f"""
        server = {{ url = "{url}", command = {json.dumps(SERVER)} }}
        prompts = {{ file = "prompts.jsonl", endpoint = "completions" }}
        sampling.max_tokens = 3
        phase = [{{ concurrency = 1, duration = "1m" }}]""")
    command = json.dumps(SERVER + flags)
    (folder / "new.toml").write_text(f'extend = "old.toml"\nserver.command = {command}')


def trial(binary: Path, folder: Path, case: Case, seed: int) -> Trial:
    out = f"{case.name}-{seed}"
    flags = f"old.toml new.toml --until-decided --budget {case.budget_s}s --seed {seed}".split()
    began = time.monotonic()
    ran = subprocess.run(
        [str(binary), "run", *flags, "--limit", LIMIT, "--out", out],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=case.budget_s + 60,
        check=False,
    )
    seconds = time.monotonic() - began
    gate = [str(binary), "gate", f"{out}/new", "--baseline", f"{out}/old", "--format", "json"]
    judged = subprocess.run(gate, cwd=folder, capture_output=True, timeout=60, check=False)
    if ran.returncode not in RESULTS or judged.returncode != ran.returncode:
        sys.exit(f"`run` exited {ran.returncode} and `gate` {judged.returncode}:\n{ran.stderr}")
    ruling = json.loads(judged.stdout)["limits"][0]
    change = (ruling["change"] or {"estimate": float("nan")})["estimate"]
    pairs = len(ruling["candidate"]["repeats"])
    found = Trial(RESULTS[ran.returncode], seconds, pairs, change * 100 - 100)
    print(case.name, found, *ruling["reasons"], file=sys.stderr, flush=True)
    return found


def main() -> None:
    binary, folder, cache = map(Path, sys.argv[1:4])
    url, trials = sys.argv[4], int(sys.argv[5])
    cases = [
        Case("F16", ["-m", str(cache / "gguf-f16/smol-f16.gguf")], 1, 120, "fail"),
        Case("regression", REGRESSION, trials, 300, "fail"),
        # This flag changes nothing, but it makes the sides two commands with restarts between them.
        Case("unchanged", ["--host", "127.0.0.1"], trials, 300, "pass"),
    ]
    rows, is_met = [], True
    for case in cases:
        write_workloads(folder, url, case.flags)
        found = [trial(binary, folder, case, seed) for seed in range(case.trials)]
        counts = {word: sum(one.result == word for one in found) for word in RESULTS.values()}
        wrong = counts["fail" if case.wanted == "pass" else "pass"]
        longest_s = max(one.seconds for one in found)
        is_met &= counts[case.wanted] >= 0.9 * case.trials and wrong == 0
        is_met &= longest_s <= case.budget_s + 2
        changes = [one.change_pct for one in found]
        rows.append(
            [
                case.name,
                f"{min(changes):+.0f}% to {max(changes):+.0f}%",
                *map(str, counts.values()),
                f"{min(one.pairs for one in found)} to {max(one.pairs for one in found)}",
                f"{median(one.seconds for one in found):.0f} s, {longest_s:.0f} s",
            ]
        )
    print(table(["Candidate", "Change", *RESULTS.values(), "Pairs", "Median, longest"], rows))
    if not is_met:
        sys.exit("the gate missed its target")


if __name__ == "__main__":
    main()
