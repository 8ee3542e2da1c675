"""Runs stormgauge for a benchmark, and reads what it wrote."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

PATIENCE_S = 4 * 3600


def run(binary: Path, *arguments: object) -> str:
    """Returns what the command printed, and ends the benchmark if the command failed."""
    command = [str(binary), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def summary(folder: Path) -> Any:
    return json.loads((folder / "summary.json").read_text())


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) + "\n"
