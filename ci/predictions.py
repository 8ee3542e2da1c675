"""Predicts what a real server will do, and then measures it. docs/predictions.md has the method."""

import json
import math
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_command import run, summary, table

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
ARMS = [
    "no-retry",
    "retry",
    "retry",
    "cancel",
    "budget",
    "coalesce",
    "coalesce-cancel",
    "admission",
]
VERDICTS = {True: "recovers", False: "collapses", None: "undecided"}
TRIES = 3
MOST_P95_ERROR_PCT = 10
MOST_TIMELY_ERROR_POINTS = 10
LEAST_RIGHT_VERDICTS = 7
# A verdict needs 59 calls in the last quarter of the storm, and this many in a timeout give 67.
CALLS_IN_A_TIMEOUT = 50
STARTUP_S = 600
# The drills have a verdict only with 59 calls in the last quarters of three repeats together.
OUTAGE_CALLS_IN_A_TIMEOUT = 25


@dataclass(frozen=True)
class Rig:
    binary: Path
    prompts: Path
    out: Path
    url: str
    command: list[str]

    def workload(self, name: str, base: str, settings: str) -> Path:
        path = self.out / f"{name}.toml"
        is_ollama = any(word.endswith("ollama") for word in self.command)
        # Ollama cannot ignore the end token, with which the model answers a bare question at once.
        endpoint = "chat" if is_ollama else "completions"
        path.write_text(
            f"extend = '{WORKLOADS / base}.toml'\n"
            f"server.url = '{self.url}'\n"
            + ("server.model = 'smol:q8_0'\n" if is_ollama else "")
            + f"prompts = {{ file = '{self.prompts}', endpoint = '{endpoint}' }}\n"
            "sampling = { max_tokens = 16, ignore_eos = true }\n" + settings
        )
        return path

    def fit(self, name: str, settings: str) -> tuple[Path, float]:
        """Makes a calm run. Returns the server that was fitted to it, and the capacity."""
        calm, server, began = self.out / name, self.out / f"{name}-server.toml", time.monotonic()
        run(self.binary, "run", self.workload(name, "calm", settings), "--out", calm)
        capacity: float = summary(calm)["capacity"]["calls_per_s"]
        print(f"{name} took {time.monotonic() - began:.0f} s, at {capacity:.2f} calls/s.")
        print(run(self.binary, "fit", calm, "--out", server), flush=True)
        return server, capacity

    def predict(self, measured: Path, server: Path) -> Any:
        """Only the arrivals, the prompts and the policy are taken from the measured run."""
        predicted = self.out / "predicted" / measured.name
        run(self.binary, "run", "--like", measured, "--simulate", server, "--out", predicted)
        return summary(predicted)

    @contextmanager
    def serving(self) -> Iterator[None]:
        with (self.out / "server.log").open("w") as log:
            server = subprocess.Popen(self.command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + STARTUP_S
            while not self.answers():
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start: see {log.name}")
                time.sleep(1)
            yield
        finally:
            server.terminate()
            server.wait(60)

    def answers(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/v1/models", timeout=5).close()
        except OSError:
            return False
        return True


def timely_pct(stats: Any) -> float:
    return float(100 * stats["timely"] / stats["calls"])


def surge(capacity: float, lengths_s: list[int], height: float) -> str:
    """Writes a surge at rates that the calm run gave, so that the fit is all that a prediction has."""
    return "".join(
        f"[[phase]]\nname = '{name}'\nduration = '{length}s'\nrate = {share * capacity:.3f}\n"
        for name, length, share in zip(["before", "surge", "after"], lengths_s, [0.6, height, 0.6])
    )


def overload(rig: Rig) -> None:
    rows, errors = [], []
    for seed in range(1, TRIES + 1):
        server, capacity = rig.fit(f"calm-{seed}", f"seed = {seed}\n")
        settings = f"seed = {100 + seed}\ntime_scale = 1\ndeadline = '12s'\n"
        settings += surge(capacity, [5, 15, 15], 2.7)
        measured = rig.out / f"overload-{seed}"
        run(rig.binary, "run", rig.workload(measured.name, "storm", settings), "--out", measured)
        ours, real = rig.predict(measured, server)["warm"], summary(measured)["warm"]
        p95_s = [stats["e2e_all_ms"]["p95"] / 1e3 for stats in (ours, real)]
        timely = [timely_pct(ours), timely_pct(real)]
        errors.append([(p95_s[0] / p95_s[1] - 1) * 100, timely[0] - timely[1]])
        rows.append(
            [str(seed), *(f"{time_s:.1f} s" for time_s in p95_s), f"{errors[-1][0]:+.1f}%"]
            + [*(f"{share:.1f}%" for share in timely), f"{errors[-1][1]:+.1f}"]
        )
    head = ["Try", "p95, predicted", "Measured", "Off", "Timely, predicted", "Measured", "Off"]
    print(table(head, rows))
    of_p95, of_timely = (statistics.median(map(abs, column)) for column in zip(*errors))
    print(f"The median errors are {of_p95:.1f}% and {of_timely:.1f} points.")
    if of_p95 > MOST_P95_ERROR_PCT or of_timely > MOST_TIMELY_ERROR_POINTS:
        sys.exit("the predictions missed their target")


def storms(rig: Rig) -> tuple[Path, list[Path]]:
    """Returns the fitted server, and a workload for each arm."""
    # A server that stormgauge started is restarted after a collapse, and not waited for.
    command = f"server.command = {json.dumps(rig.command)}\n"
    server, capacity = rig.fit("calm", command)
    scale = math.ceil(CALLS_IN_A_TIMEOUT / capacity / 120 * 1000) / 1000
    settings = command + f"time_scale = {scale}\ndrain = '120s'\n"
    print(f"The time scale is {scale}.", flush=True)
    return server, [
        rig.workload(
            f"arm{number}",
            "storm",
            settings
            + f"policy = 'storm-{policy}'\n"
            + surge(capacity, [60, 107, 1080], 1.5 if number == 2 else 2.7),
        )
        for number, policy in enumerate(ARMS, 1)
    ]


def arms(rig: Rig) -> None:
    server, workloads = storms(rig)
    run(rig.binary, "run", *workloads, "--out", rig.out / "measured")
    rows = []
    for measured in sorted((rig.out / "measured").iterdir()):
        both = [rig.predict(measured, server), summary(measured)]
        verdicts = [VERDICTS[one["recovery"]["recovered"]] for one in both]
        shares = [f"{timely_pct(one['phases']['after']):.1f}%" for one in both]
        rows.append([measured.name, *verdicts, *shares])
    print(table(["Arm", "Predicted", "Measured", "Timely after, predicted", "Measured"], rows))
    right = sum(ours == real != VERDICTS[None] for _, ours, real, *_ in rows)
    print(f"{right} of {len(rows)} verdicts are right.")
    if right < LEAST_RIGHT_VERDICTS:
        sys.exit("the predictions missed their target")


def outage(rig: Rig) -> None:
    command = f"server.command = {json.dumps(rig.command)}\n"
    server, capacity = rig.fit("calm", command)
    scale = math.ceil(OUTAGE_CALLS_IN_A_TIMEOUT / capacity / 120 * 1000) / 1000
    print(f"The time scale is {scale}.", flush=True)

    def measure(kind: str, fault_s: int, steady_s: int, policy: str) -> Path:
        settings = (
            f"{command}policy = '{policy}'\ntime_scale = {scale}\ndrain = '120s'\n"
            f"repeats.warm = {TRIES}\n"
            f"phase = [{{ name = 'steady', duration = '{steady_s}s', rate = {0.6 * capacity:.3f} }}]\n"
            f"fault = [{{ kind = '{kind}', at = '60s', duration = '{fault_s}s' }}]\n"
        )
        measured = rig.out / f"{kind}-{policy}"
        run(rig.binary, "run", rig.workload(measured.name, "storm", settings), "--out", measured)
        print(f"{measured.name}: {summary(measured)['verdict']}", flush=True)
        return measured

    rows = []
    for policy in ["stacked", "one-owner"]:
        measured = measure("stall", 360, 1500, policy)
        both = [rig.predict(measured, server), summary(measured)]
        rows.append(
            [policy, *(VERDICTS[one["recovery"]["recovered"]] for one in both)]
            + [f"{timely_pct(one['warm']):.1f}%" for one in both]
            + [f"{one['warm']['amplification']:.2f}" for one in both]
        )
    head = ["Policy", "Predicted", "Measured", "Timely, predicted", "Measured"]
    print(table([*head, "Executions a call, predicted", "Measured"], rows))
    # The restart is not predicted, because a calm run with no cold repeat shows no load time.
    restart = summary(measure("restart", 60, 900, "stacked"))["recovery"]["recovered"]
    is_right = [row[1:3] for row in rows] == [[VERDICTS[False]] * 2, [VERDICTS[True]] * 2]
    if not is_right or restart is None:
        sys.exit("the outages missed their target")


def searches(rig: Rig) -> None:
    server, workloads = storms(rig)
    search = ["--simulate", server, "--confirm", "--out"]
    statuses = [
        subprocess.call([rig.binary, "find", name, workloads[2], *map(str, search), rig.out / name])
        for name in ["tipping-point", "policy"]
    ]
    sys.exit(max(statuses))


def main() -> None:
    what, binary, prompts, out, url, *command = sys.argv[1:]
    rig = Rig(Path(binary), Path(prompts), Path(out), url, command)
    if what == "overload":
        with rig.serving():
            overload(rig)
    else:
        {"arms": arms, "outage": outage, "searches": searches}[what](rig)


if __name__ == "__main__":
    main()
