"""Kill a sweep's launcher and workers at seeded random times, and check that no record is lost.

python -m benchmarks.kills SWEEP DATA OUT [KILLS]     (Linux only)
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tta_bench.records import read_record, read_verified_prediction_bytes


def read_process_file(pid: int | str, name: str) -> str:
    """Return the content of /proc/`pid`/`name`, or "" if the process has exited."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text()
    return ""


def list_worker_pids(launcher: subprocess.Popen[str]) -> list[int]:
    child_pids = read_process_file(launcher.pid, f"task/{launcher.pid}/children").split()
    return [int(pid) for pid in child_pids if "spawn_main" in read_process_file(pid, "cmdline")]


def _build_sweep_command(sweep: Path | str, data_directory: Path, output_directory: Path) -> list[str]:
    arguments = sweep, "--data", data_directory, "--out", output_directory
    return [sys.executable, "-m", "tta_bench.sweep", *map(str, arguments)]


def _count_log_bytes(output_directory: Path) -> int:
    return sum(path.stat().st_size for path in (output_directory / "jobs").glob("*.log"))


def run_kill_test(
    sweep: Path | str,
    data_directory: Path,
    output_directory: Path,
    kill_count: int,
    seed: int,
    max_delay_seconds: float = 0.05,
) -> Counter[str]:
    """Run a sweep to completion while killing its processes, and return the counts of kills and records.

    Each kill occurs up to `max_delay_seconds` after a job has written to its log.
    """
    rng, counts, record_contents, launcher = random.Random(seed), Counter[str](), {}, None
    command = _build_sweep_command(sweep, data_directory, output_directory)
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": Path(__file__).parent.parent}
    while counts.total() < kill_count:
        log_byte_count = _count_log_bytes(output_directory)
        if launcher is None or launcher.poll() is not None:
            if launcher and launcher.returncode == 0:
                raise AssertionError(f"the sweep finished after {counts.total()} kills; use a longer one")
            launcher = subprocess.Popen(command, text=True, **options)
        while _count_log_bytes(output_directory) == log_byte_count and launcher.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, max_delay_seconds))
        if rng.random() < 0.5 and (worker_pids := list_worker_pids(launcher)):
            os.kill(rng.choice(worker_pids), signal.SIGKILL)
            counts["worker"] += 1
        elif launcher.poll() is None:
            launcher.kill()
            launcher.wait()
            counts["launcher"] += 1
        _check_records(output_directory, record_contents)
    if launcher:
        launcher.wait()
    subprocess.run(command, check=True, **options)
    _check_records(output_directory, record_contents)
    counts["records"] = len(record_contents)
    return counts


def _check_records(output_directory: Path, record_contents: dict[Path, bytes]) -> None:
    """Assert that every record is valid, and that none in `record_contents` was deleted or modified."""
    for path in (output_directory / "records").glob("*.json"):
        read_verified_prediction_bytes(path, read_record(path))
        record_contents.setdefault(path, path.read_bytes())
    assert all(path.read_bytes() == content for path, content in record_contents.items())


def main(sweep: str, data_path: str, output_path: str, kill_count: str = "50") -> None:
    data_directory, output_directory = Path(data_path).absolute(), Path(output_path).absolute()
    reference_directory, killed_directory = output_directory / "reference", output_directory / "killed"
    subprocess.run(_build_sweep_command(sweep, data_directory, reference_directory), check=True, capture_output=True)
    print(dict(run_kill_test(sweep, data_directory, killed_directory, int(kill_count), seed=0, max_delay_seconds=0.5)))
    command = [sys.executable, "-m", "tta_bench.collect", "--format", "json", "--selection", "all"]
    expected, actual = (subprocess.check_output([*command, path]) for path in (reference_directory, killed_directory))
    assert actual == expected, "the tables differ"
    print("The tables equal those of an uninterrupted run.")


if __name__ == "__main__":
    main(*sys.argv[1:])
