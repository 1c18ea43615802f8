"""Timers, and the rows of the table that the benchmarks print."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch


def measure_median_seconds(function: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    """Return the median wall time of `repeats` calls of `function`, after one untimed call if `warm_up` is set."""
    durations = []
    for _ in range(repeats + 1 if warm_up else repeats):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[-repeats:])


def build_command(*arguments: str | Path) -> list[str]:
    return [sys.executable, "-m", "tta_bench", *map(str, arguments)]


def measure_command_seconds(*arguments: str | Path, repeats: int = 1) -> float:
    """Return the median wall time of `tta-bench` with `arguments`, including the interpreter's start-up."""
    return measure_median_seconds(
        lambda: subprocess.run(build_command(*arguments), check=True, capture_output=True), repeats, warm_up=False
    )


def print_result_row(description: str, value: float, unit: str, baseline_value: float | None = None) -> None:
    """Print one table row. If `unit` ends in `/s`, a higher value is faster; otherwise a lower one is."""
    baseline_cells = "| |"
    if baseline_value is not None:
        speedup = value / baseline_value if unit.endswith("/s") else baseline_value / value
        baseline_cells = f"{baseline_value:,.4g} {unit} | {speedup:.1f}× |"
    print(f"| {description} | {value:,.4g} {unit} | {baseline_cells}", flush=True)
