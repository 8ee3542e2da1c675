"""Sets a checkup's tipping point beside that of a long search on the true server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench_command import table
from bench_serve import serving

# Each is named after the calls of 8 tokens that it finishes in a second.
SERVERS = {
    "0.1": "kind = 'llamacpp'\nslots = 2\nstep = '1s'\nprefill_tokens_per_s = 10",
    "1": "kind = 'llamacpp'\nslots = 4\nstep = '200ms'\nprefill_tokens_per_s = 100",
    "30": "kind = 'vllm'\nslots = 16\nstep = '40ms'\nprefill_tokens_per_s = 5000",
    "1000": "kind = 'ollama'\nslots = 64\nstep = '6ms'\ndecode_tokens_per_s = 1e5\n"
    "prefill_tokens_per_s = 4e5",
}
BUDGET_S = 600
CALIBRATION_CALLS = 5000
MOST_ERROR_PCT = 15


def check_up(binary: Path, folder: Path, name: str) -> None:
    server = folder / f"{name}.toml"
    server.write_text(SERVERS[name])
    with serving(binary, server) as url:
        flags = ["--client", "stacked", "--max-tokens", "8", "--out", str(folder / name)]
        # The exit code is left to the table, which shows the standing.
        command = [str(binary), "checkup", url, *flags]
        subprocess.run(command, capture_output=True, check=False, timeout=BUDGET_S * 2)


def judge(binary: Path, folder: Path, name: str) -> tuple[list[str], bool]:
    """Returns a row of the table, and whether the checkup met its targets."""
    found = json.loads((folder / name / "checkup.json").read_text())
    if not found["complete"]:
        sys.exit(f"at {name} calls a second: {found['verdict']}")
    out, workload = folder / f"{name}-search", folder / name / "long.toml"
    # Heights are multiples of the capacity, which the usual 20 s would leave to a few dozen calls.
    calibration_s = max(20, round(CALIBRATION_CALLS / float(name)))
    workload.write_text(f"extend = 'workload.toml'\ncalibration = '{calibration_s}s'\n")
    truth = [workload, "--simulate", folder / f"{name}.toml", "--out", out]
    command = [binary, "find", "tipping-point", *truth]
    subprocess.run(list(map(str, command)), capture_output=True, check=True, timeout=1800)
    search, point = json.loads((out / "found.json").read_text()), found["tipping_point"]
    # The workload holds the trigger that the cure was sought for.
    if "outage" in search:
        ours, limit, unit = point["outage_s"], point["outage_search"], "s of stall"
        true = search["outage"]["length_s"]["half_recover"] / search["time_scale"]
    else:
        ours, limit, unit = point["height"], point["height_search"], "x capacity"
        true = search["tipping_point"]["height"]["half_recover"]
    error_pct, (low, high) = (ours / true - 1) * 100, limit["range"]
    is_right = abs(error_pct) <= MOST_ERROR_PCT or low <= true <= (high or true)
    row = [
        f"{found['capacity_per_s']:.3g}",
        f"{found['elapsed_s']:.0f} s",
        f"{ours:.3g} {unit}",
        f"{low:.3g} to {high:.3g}" if high else f"{low:.3g} or more",
        f"{true:.3g}",
        f"{error_pct:+.1f}%",
        found["standing"],
    ]
    return row, is_right and found["elapsed_s"] <= BUDGET_S


def main() -> None:
    binary, folder = map(Path, sys.argv[1:])
    # The slow servers leave the machine idle, so all four can share the time.
    with ThreadPoolExecutor(len(SERVERS)) as pool:
        list(pool.map(partial(check_up, binary, folder), SERVERS))
    results = [judge(binary, folder, name) for name in SERVERS]
    head = ["Calls/s", "Took", "Tipping point", "Its range", "Long search", "Error", "Standing"]
    print(table(head, [row for row, _ in results]))
    if not all(is_met for _, is_met in results):
        sys.exit("checkup missed its target")


if __name__ == "__main__":
    main()
