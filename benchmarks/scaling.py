"""Tables of CPU time and peak memory on a small input and on inputs that are ten times as large."""

import ctypes
import gc
import io
import re
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tta_bench.cli import app

_MIN_TOTAL_SECONDS, _MAX_CALL_COUNT = 0.2, 7
_GLIBC = ctypes.CDLL(None)


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int


def invoke_command(*arguments: str | Path) -> None:
    """Run `tta-bench` in this process, so that start-up time does not hide the growth, and discard its output."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        exit_status = app([*map(str, arguments)], standalone_mode=False)
    if exit_status:
        raise RuntimeError(f"tta-bench {arguments} exited with status {exit_status}: {messages.getvalue()}")


def _read_memory_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_call(function: Callable[[], object]) -> Measurement:
    """Return the median CPU time of `function`, and how far its first call raises the resident memory."""
    gc.collect()
    _GLIBC.malloc_trim(0)  # otherwise the call reuses freed memory that is still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes, peak_bytes, durations = _read_memory_bytes("VmRSS"), 0, []
    while sum(durations) < _MIN_TOTAL_SECONDS and len(durations) < _MAX_CALL_COUNT:
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
        peak_bytes = peak_bytes or _read_memory_bytes("VmHWM")
    return Measurement(statistics.median(durations), max(peak_bytes - initial_bytes, 0))


def _format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{1 if seconds < 0.01 else 0}f}"


def print_scaling_table[Input](inputs: Mapping[str, Input], rows: Mapping[str, Callable[[Input], object]]) -> None:
    """Print a Markdown table of each function's time and peak memory on each input.

    Args:
        inputs: The inputs by column title. The first is the small one, which each ratio refers to.
        rows: The functions by row title. Each is first called once on the small input, untimed.
    """
    (small_title, small_input), *large_inputs = inputs.items()
    titles = ["Work", f"{small_title}, ms", "MB", *[*(f"{title}, ms", "Ratio", "MB") for title, _ in large_inputs]]
    print(f"\n| {' | '.join(titles)} |\n|---{'|--:' * (len(titles) - 1)}|")
    for title, function in rows.items():
        function(small_input)
        small = measure_call(partial(function, small_input))
        cells = [title, _format_milliseconds(small.seconds), f"{small.peak_bytes / 1e6:,.0f}"]
        for _, large_input in large_inputs:
            large = measure_call(partial(function, large_input))
            ratio = large.seconds / small.seconds
            cells += [_format_milliseconds(large.seconds), f"{ratio:.1f}", f"{large.peak_bytes / 1e6:,.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
