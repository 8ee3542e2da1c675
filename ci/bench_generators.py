"""Sets stormgauge beside its peers, and prints medians, ratios and whether each target is met."""

import argparse
import math
import os
import resource
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from statistics import median

from bench_rig import Rig
from bench_tools import TOKENS, Order, Tool, own_command, prepare, tools

OURS, FASTEST, BASELINE = "stormgauge", "vllm-rs", "baseline"
# Loads are in tokens a second. On one core the Python tools cannot keep up with much over LIGHT.
LIGHT, MEDIUM, HEAVY = 2_000, 20_000, 60_000
LADDER = [LIGHT, 10_000, MEDIUM, 30_000, 40_000, HEAVY, 80_000, 100_000, 130_000, 160_000]
TOLERATED_ERROR_MS = 5


@dataclass(frozen=True)
class Figures:
    cpu_us: float
    error_p50_ms: float
    error_p99_ms: float
    jitter_ms: float
    peak_mb: float
    first_request_s: float
    tokens_per_s: float
    gap_p50_ms: float
    # The time that the calls took to arrive, divided by the time that they should have taken.
    stretch: float

    @property
    def is_exact(self) -> bool:
        return self.error_p99_ms < TOLERATED_ERROR_MS and self.stretch < 1.05


Medians = dict[tuple[int, str], Figures]


def measure(rig: Rig, tool: Tool, load: int, seconds: int) -> Figures:
    rate = load // TOKENS
    with rig.serving(100, 10) as server:
        ran = rig.run(tool.command(Order(server.url, rate, rate * seconds)), server)
        # wrk leaves in mid-stream, and the server's account ends when it has noticed that.
        time.sleep(0.2)
        truth = server.truth()
    cpu_us = truth["client_cpu_s"] / truth["tokens"] * 1e6
    if cpu_us <= 0:
        raise SystemExit(f"the CPU time of {tool.name} could not be read")
    if tool.result is None:
        unknown = Figures(*[math.nan] * len(fields(Figures)))
        return replace(unknown, cpu_us=cpu_us, peak_mb=ran.peak_mb)
    if truth["requests"] < 0.95 * rate * seconds:
        raise SystemExit(f"{tool.name} sent only {truth['requests']} of {rate * seconds} calls")
    name, read = tool.result
    p50, p99 = read(rig.result(name))
    return Figures(
        cpu_us,
        abs(p50 - truth["ttft_p50_ms"]),
        abs(p99 - truth["ttft_p99_ms"]),
        truth["arrival_jitter_p99_ms"],
        ran.peak_mb,
        ran.first_request_s,
        *tool.speeds(rig.result(name)),
        truth["arrival_span_s"] * rate / (truth["requests"] - 1),
    )


def climb(rig: Rig, chosen: list[Tool], loads: list[int], rounds: int) -> Medians:
    """At each load the tools take turns. One that is inexact at two loads in a row goes no higher."""
    medians: Medians = {}
    misses: dict[str, int] = defaultdict(int)
    for load in loads:
        is_published = load in (LIGHT, MEDIUM, HEAVY)
        named = {LIGHT: [OURS, FASTEST, "AIPerf", "GuideLLM"]}.get(load, [OURS, FASTEST, "wrk"])
        if not is_published:
            named = [name for name in (OURS, FASTEST) if misses[name] < 2]
        named.append(BASELINE)
        runs: dict[str, list[Figures]] = defaultdict(list)
        for turn in range(rounds):
            for tool in (one for one in chosen[:: (-1) ** turn] if one.name in named):
                runs[tool.name].append(measure(rig, tool, load, 8 if is_published else 4))
                print(row(load, tool.name, runs[tool.name][-1]), file=sys.stderr)
        for name, all_rounds in runs.items():
            medians[load, name] = Figures(*map(median, zip(*map(astuple, all_rounds), strict=True)))
            misses[name] = 0 if medians[load, name].is_exact else misses[name] + 1
    return medians


def shown(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def row(load: int, name: str, figures: Figures) -> str:
    return f"| {load:,} | {name} | {' | '.join(map(shown, astuple(figures)[:-3]))} |"


def verdict(figure: str, ours: str, target: str, is_met: bool) -> None:
    print(f"| {figure} | {ours} | {target} | {'met' if is_met else 'MISSED'} |", flush=True)


def judge(medians: Medians) -> None:
    def against(figure: str, load: int, field: str, most: float, floor_ms: float = 0) -> None:
        if (load, OURS) in medians and (load, FASTEST) in medians:
            ours, theirs = (getattr(medians[load, name], field) for name in (OURS, FASTEST))
            target = f"at most {most} x" + (f", or under {floor_ms} ms" if floor_ms else "")
            is_met = ours <= most * theirs or ours < floor_ms
            verdict(f"{figure} at {load:,}", f"{ours / theirs:.2f} x", target, is_met)

    def agrees(figure: str, load: int, field: str) -> None:
        if (load, OURS) in medians and (load, FASTEST) in medians:
            ours, theirs = (getattr(medians[load, name], field) for name in (OURS, FASTEST))
            both = f"{ours / theirs - 1:+.2%}: {ours:,.2f} against {theirs:,.2f}"
            verdict(f"{figure} at {load:,}", both, "within 2%", abs(ours / theirs - 1) <= 0.02)

    for load in (LIGHT, MEDIUM, HEAVY):
        agrees("Tokens a second", load, "tokens_per_s")
        agrees("Median gap in ms", load, "gap_p50_ms")
    for load in (MEDIUM, HEAVY):
        against("CPU per token", load, "cpu_us", 0.8)
        against("p99 TTFT error", load, "error_p99_ms", 0.5, 1)
        against("p99 arrival jitter", load, "jitter_ms", 0.5, 1)
    against("Peak memory", HEAVY, "peak_mb", 0.5)
    against("Command to first request", MEDIUM, "first_request_s", 0.5)
    ours, theirs = (
        max((load for (load, own), at in medians.items() if own == name and at.is_exact), default=0)
        for name in (OURS, FASTEST)
    )
    figure = f"Highest load with p99 TTFT error under {TOLERATED_ERROR_MS} ms"
    verdict(figure, f"{ours:,} against {theirs:,}", "at least 1.5 x", ours >= 1.5 * theirs > 0)


def judge_against_baseline(medians: Medians) -> None:
    """Rounds differ by several percent, and an error under a millisecond is noise."""
    for load in (load for load, name in medians if name == BASELINE):
        ours, theirs = medians[load, OURS], medians[load, BASELINE]
        ratio = ours.cpu_us / theirs.cpu_us
        verdict(f"CPU per token at {load:,}", f"{ratio:.2f} x", "at most 1.05 x", ratio <= 1.05)
        errors = f"{ours.error_p99_ms:.2f} ms against {theirs.error_p99_ms:.2f}"
        is_met = ours.error_p99_ms <= max(theirs.error_p99_ms, 1)
        verdict(f"p99 TTFT error at {load:,}", errors, "no more, or under 1 ms", is_met)


def burst(rig: Rig, binary: Path) -> None:
    calls = 10_000
    with rig.serving(5000, 10) as server:
        load = f"--burst {calls} --max-tokens {TOKENS}"
        ran, truth = rig.run(own_command(binary, server.url, load), server), server.truth()
    warm = rig.result("summary.json")["warm"]
    ours = (
        f"{warm['completed']:,} completed, {truth['most_open']:,} open, {ran.peak_mb:.0f} MB; spread "
        f"{warm['send_lag_ms']['max']:.0f} ms, by the server {truth['arrival_span_s'] * 1e3:.0f} ms"
    )
    is_met = warm["completed"] == truth["most_open"] == calls and ran.peak_mb < 500
    verdict(f"{calls:,} calls in one burst", ours, "none lost, under 500 MB", is_met)


def scale(rig: Rig, binary: Path, rounds: int) -> None:
    def peak_mb(calls: int) -> float:
        with rig.serving(0, 0) as server:
            load = f"--concurrency 64 --calls {calls} --max-tokens 2"
            ran = rig.run(own_command(binary, server.url, load))
        if rig.result("summary.json")["warm"]["completed"] != calls:
            raise SystemExit(f"not all of {calls} calls completed")
        (rig.folder / "out").rename(rig.folder / str(calls))
        return ran.peak_mb

    def report_s(calls: int) -> float:
        seconds = rig.run([str(binary), "report", str(calls)]).seconds
        print(f"report on {calls:,} calls: {seconds:.2f} s", file=sys.stderr)
        return seconds

    sizes = (100_000, 1_000_000)
    small_mb, large_mb = map(peak_mb, sizes)
    turns = [[report_s(calls) for calls in sizes] for _ in range(rounds)]
    small_s, large_s = map(median, zip(*turns, strict=True))
    memory = f"{large_mb / small_mb:.2f} x: {large_mb:.0f} MB against {small_mb:.0f}"
    verdict(
        "Memory, a million calls against 100,000",
        memory,
        "at most 1.5 x",
        large_mb <= 1.5 * small_mb,
    )
    times = f"{large_s / small_s:.1f} x: {large_s:.1f} s against {small_s:.1f}"
    verdict("`report` on the same two", times, "linear: at most 12 x", large_s <= 12 * small_s)


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/bench", description=__doc__)
    parser.add_argument("--stormgauge", type=Path, required=True)
    parser.add_argument("--server", type=Path, required=True, help="one with the same /truth")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, help="another build, in place of the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--loads", type=int, nargs="*", default=LADDER, help="in tokens a second")
    parser.add_argument("--skip", nargs="+", default=[], help="tools, `burst` or `scale`")
    asked = parser.parse_args()
    os.sched_setaffinity(0, {0})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    binary = asked.stormgauge.resolve()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rig = Rig(asked.server, folder, prepare(folder, asked.cache / "safetensors"))
        chosen = [tool for tool in tools(binary, asked.cache) if tool.name not in asked.skip]
        if asked.baseline:
            other = tools(asked.baseline.resolve(), asked.cache)[0]
            older = Tool(BASELINE, other.command, other.result)
            chosen = [tools(binary, asked.cache)[0], older]
        medians = climb(rig, chosen, asked.loads, asked.rounds)
        print("| Tokens/s | Tool | CPU per token, µs | TTFT error p50, ms | p99, ms ", end="")
        print("| Arrival jitter p99, ms | Memory, MB | First request, s |\n" + "|---" * 8 + "|")
        for (load, name), figures in sorted(medians.items(), key=lambda entry: entry[0][0]):
            print(row(load, name, figures))
        rival = BASELINE if asked.baseline else FASTEST
        print(f"\n| Figure | {OURS} against {rival} | Target | |\n" + "|---" * 4 + "|")
        (judge_against_baseline if asked.baseline else judge)(medians)
        if "burst" not in asked.skip:
            burst(rig, binary)
        if "scale" not in asked.skip:
            scale(rig, binary, asked.rounds)


if __name__ == "__main__":
    main()
