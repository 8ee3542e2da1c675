"""Judges `fit` by public measurements of vLLM on GPUs. docs/predictions.md has the method."""

import csv
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench_command import run, summary, table

COLUMNS = "input_tokens,output_tokens,sent_s,first_token_s,end_s\n"
FITTED_REQUESTS = 100
MOST_ERROR_PCT = 3
# A saturated stage with more errors than this share does not show the server's capacity.
MOST_ERRORED = 0.05
MOST_OPEN = 512

Row = dict[str, str]


def rows_of(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def judge_overloads(binary: Path, truth: Path, scratch: Path, earlier: Path | None) -> bool:
    """Returns whether every fit that was told the server's settings is within the target."""
    lines, is_met = [], True
    for requests in sorted(truth.glob("llmservingsim/*/requests.csv")):
        name, rows = requests.parent.name, rows_of(requests)
        kept = ["input_tokens", "output_tokens", "queued_s", "first_token_s", "last_token_s"]
        plain = scratch / f"{name}.csv"
        plain.write_text(COLUMNS + "".join(",".join(row[k] for k in kept) + "\n" for row in rows))
        run(binary, "import", plain, "--kind", "vllm", "--out", scratch / name)
        fit: list[object] = ["fit", scratch / name, "--out", scratch / f"{name}.toml"]

        meta = json.loads((requests.parent / "meta.json").read_text())
        told = {
            "--slots": meta["engine_kwargs"]["max_num_seqs"],
            "--batch-tokens": meta["engine_kwargs"]["max_num_batched_tokens"],
            "--kv-tokens": meta.get("kv_cache", {}).get("num_kv_tokens"),
        }
        flags = [f"{flag}={value}" for flag, value in told.items() if value]
        for label, given in [("what vLLM reports", flags), ("nothing", [])]:
            found = json.loads(
                run(binary, *fit, *given, f"--first={FITTED_REQUESTS}", "--format=json")
            )
            errors = {miss["figure"]: miss["median_error_pct"] for miss in found["errors"]}
            is_met &= not given or max(errors["ttft"], errors["e2e"]) < MOST_ERROR_PCT
            sizes = [f"{found['server'][key]:,}" for key in ["slots", "kv_tokens", "batch_tokens"]]
            lines.append([name, label, f"{errors['ttft']:.1f}%", f"{errors['e2e']:.1f}%", *sizes])
        for each in filter(None, [binary, earlier]):
            began = time.monotonic()
            run(each, *fit)
            print(f"{each} fits all of {name} in {time.monotonic() - began:.1f} s", flush=True)
    head = ["Run", "`fit` is told", "TTFT", "End to end", "Slots", "KV cache", "Batch"]
    print(table(head, lines), flush=True)
    return is_met


def closed_loop(stage: Row, workers: int, calls: int) -> str:
    """The source has only each stage's means, so this makes up requests that have those means."""
    dice, lines = random.Random(1), []
    mean_in, mean_out = float(stage["mean_input"]), float(stage["mean_output"])
    ttft_s, gap_s = float(stage["ttft_mean_ms"]) / 1e3, float(stage["itl_mean_ms"]) / 1e3
    free_at = [(ttft_s + gap_s * mean_out) * worker / workers for worker in range(workers)]
    for _ in range(calls):
        prompt, answer = (round(mean * dice.uniform(0.5, 1.5)) for mean in (mean_in, mean_out))
        sent = min(free_at)
        end = sent + ttft_s + gap_s * (answer - 1)
        free_at[free_at.index(sent)] = end + 1e-4
        lines.append(f"{prompt},{answer},{sent},{sent + ttft_s},{end},1\n")
    # The means do not hold for the first round, which meets an empty server. `fit` learns nothing from
    # the requests beside a failed one, so one failure spans that round.
    if workers > 1:
        lines.append(f"1,1,0,,{ttft_s + gap_s * mean_out},0\n")
    return COLUMNS.replace("\n", ",success\n") + "".join(lines)


def predict(binary: Path, server: Path, stage: Row) -> list[float]:
    """Returns the errors, in percent, of a stage's mean TTFT, gap between tokens and total time."""
    dice, rate = random.Random(2), float(stage["offered_rps"])
    out = server.with_name(f"{server.stem}-{rate}")
    means = [float(stage["mean_input"]), float(stage["mean_output"])]
    calls = min(round(rate * float(stage["duration_s"])), 3000)
    trace = out.with_name(f"{out.name}.csv")
    lengths = ([round(mean * dice.uniform(0.5, 1.5)) for mean in means] for _ in range(calls))
    lines = (f"{call / rate:.6f},{a},{b}\n" for call, (a, b) in enumerate(lengths))
    trace.write_text("time_s,input_tokens,output_tokens\n" + "".join(lines))
    once = ["--cold=0", "--warm=1", f"--out={out}"]
    run(binary, "run", "--trace", trace, "--simulate", server, *once)
    warm = summary(out)["warm"]
    pairs = [("ttft_ms", "ttft_mean_ms"), ("tpot_ms", "itl_mean_ms"), ("e2e_ms", "e2e_mean_ms")]
    return [abs(warm[ours]["mean"] / float(stage[real]) - 1) * 100 for ours, real in pairs]


def judge_sweeps(binary: Path, truth: Path, scratch: Path) -> None:
    shapes: dict[str, list[Row]] = {}
    for row in rows_of(truth / "inferno-sweeps/stages.csv"):
        shapes.setdefault(f"{row['input_target']}-{row['output_target']}", []).append(row)
    errors, left_out = [], []
    for shape, stages in shapes.items():
        by_kind = {stage["strategy"]: stage for stage in stages}
        light, full = by_kind["synchronous"], by_kind["throughput"]
        has_errors = int(full["errored"]) > MOST_ERRORED * int(full["completed"])
        if has_errors or float(full["ttft_mean_ms"]) < 0:
            left_out.append(shape)
            continue
        open_calls = float(full["completed_rps"]) * float(full["e2e_mean_ms"]) / 1e3
        workers = min(round(open_calls), MOST_OPEN)
        files = [scratch / f"{shape}-light.csv", scratch / f"{shape}-full.csv"]
        files[0].write_text(closed_loop(light, 1, 60))
        files[1].write_text(closed_loop(full, workers, workers * 4))
        server = scratch / f"{shape}.toml"
        run(binary, "import", *files, "--kind", "vllm", "--out", scratch / shape)
        # Nor do they hold for the last round, which leaves the server half empty.
        run(binary, "fit", scratch / shape, f"--first={60 + workers * 2}", "--out", server)
        others = [stage for stage in stages if stage["strategy"] == "constant"]
        with ThreadPoolExecutor(2) as pool:
            own = list(pool.map(predict, [binary] * len(others), [server] * len(others), others))
        print(shape, *(f"{statistics.median(column):.1f}%" for column in zip(*own)), flush=True)
        errors += own
    lines = [
        [name, f"{statistics.median(all_):.1f}%", f"{statistics.quantiles(all_, n=10)[-1]:.1f}%"]
        for name, all_ in zip(["TTFT", "Time per token", "End to end"], zip(*errors))
    ]
    print(table(["Mean of a stage", "Median error", "p90 error"], lines))
    print(
        f"{len(errors)} stages. Left out for errors or a negative time: {', '.join(left_out) or 'none'}"
    )


def main() -> None:
    binary, truth, scratch, *earlier = map(Path, sys.argv[1:])
    is_met = judge_overloads(binary, truth, scratch, earlier[0] if earlier else None)
    judge_sweeps(binary, truth, scratch)
    if not is_met:
        sys.exit(f"a median error is {MOST_ERROR_PCT}% or more")


if __name__ == "__main__":
    main()
