"""Benchmarks of whole commands, from process start to exit."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from benchmarks.kernels import write_synthetic_images
from benchmarks.kills import list_worker_pids, read_process_file
from benchmarks.measure import build_command, measure_command_seconds, print_result_row
from benchmarks.synthetic_records import write_synthetic_sweep


def _print_command_seconds(description: str, *arguments: str | Path, repeats: int = 1) -> None:
    print_result_row(description, measure_command_seconds(*arguments, repeats=repeats), "s")


def benchmark_commands(temporary_directory: Path) -> None:
    """Time each command on the demo, and `collect` on a sweep of the paper's size."""
    output_path = temporary_directory / "demo"
    _print_command_seconds("`--help`", "--help", repeats=5)
    _print_command_seconds("`sweep demo`", "sweep", "demo", "--out", output_path)
    _print_command_seconds("`sweep demo`, finished", "sweep", "demo", "--out", output_path, repeats=3)
    _print_command_seconds("`sweep demo --dry-run`", "sweep", "demo", "--out", output_path, "--dry-run", repeats=3)
    _print_command_seconds("`check demo`", "check", "demo", "--out", temporary_directory / "check")
    _print_command_seconds(
        "`check demo`, with cached hashes", "check", "demo", "--out", temporary_directory / "check", repeats=3
    )
    _print_command_seconds("`status`", "status", output_path)
    for options in ([], ["--format", "html"], ["--metric", "all"], ["--bootstrap", "1000"]):
        _print_command_seconds(f"`{' '.join(['collect', *options])}`, the demo", "collect", output_path, *options)
    checkpoint_path = next((output_path / "checkpoints").glob("*.safetensors"))
    for image_count in (10, 500):
        image_directory = temporary_directory / f"images-{image_count}"
        write_synthetic_images(image_directory, 128, image_count)
        description = f"`adapt`, the demo's model, {image_count} images"
        _print_command_seconds(description, "adapt", checkpoint_path, image_directory)
    benchmark_large_collect(temporary_directory / "large")


def benchmark_large_collect(output_path: Path) -> None:
    """Time `collect` on 24 targets and 5 seeds, whose records have random scores."""
    run_count = write_synthetic_sweep(output_path, target_count=24, seed_count=5, image_count=20)
    for options in ([], ["--selection", "all"]):
        description = f"`{' '.join(['collect', *options])}`, {run_count:,} runs with random scores"
        _print_command_seconds(description, "collect", output_path, *options, repeats=3)


def benchmark_core_contention(temporary_directory: Path) -> None:
    """Time source training alone, and while another process keeps one core busy."""
    arguments = "sweep", "demo", "--set", "algorithms=[source]", "--set", "seeds=[0]", "--set", "train.steps=1500"
    arguments += "--set", "resources={}", "--no-html"  # a thread for each core
    _print_command_seconds("A sweep that trains for 1,500 steps", *arguments, "--out", temporary_directory / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            _print_command_seconds("The same, with a busy process", *arguments, "--out", temporary_directory / "busy")
        finally:
            busy_process.kill()


def benchmark_large_target(temporary_directory: Path, target_image_count: int = 125_000) -> None:
    """Measure a sweep's time and peak memory on a large target.

    The images are 32 pixels wide to save time. Image size affects the memory of one batch, not of the whole target.
    """
    rng = np.random.default_rng(0)
    for site, image_count in {"source": 200, "target": target_image_count}.items():
        for label in range(5):
            class_directory = temporary_directory / "sites" / site / str(label)
            class_directory.mkdir(parents=True)
            for index in range(image_count // 5):
                pixels = rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(class_directory / f"{index}.bmp")
    sweep = {
        "dataset": {"folder": "sites", "source": "source"},
        "backbones": [{"name": "resnet18", "pretrained": False}],
        "algorithms": ["source", "t3a", "tent-clf", {"name": "tast", "grid": {}}, {"name": "funotta", "grid": {}}],
        "seeds": [0],
        "image_size": 32,
        "train": {"steps": 20, "batch_size": 16},
    }
    sweep_path = temporary_directory / "large.yaml"
    sweep_path.write_text(yaml.safe_dump(sweep))
    arguments = "sweep", sweep_path, "--data", temporary_directory, "--out", temporary_directory / "out", "--no-html"
    start_time, peak_bytes = time.perf_counter(), 0
    launcher = subprocess.Popen(build_command(*arguments, "--quiet"), stdout=subprocess.DEVNULL, text=True)
    while launcher.poll() is None:
        peak_bytes = max(peak_bytes, sum(map(_read_anonymous_bytes, [launcher.pid, *list_worker_pids(launcher)])))
        time.sleep(0.1)
    assert launcher.returncode == 0
    print_result_row(f"A target of {target_image_count:,} images: the sweep", time.perf_counter() - start_time, "s")
    print_result_row("The same: peak memory of all its processes, excluding mapped files", peak_bytes / 1e9, "GB")
    _print_command_seconds("The same, finished", *arguments)


def _read_anonymous_bytes(pid: int) -> int:
    """Return the resident memory of a process that no file backs, or 0 if it has exited."""
    lines = read_process_file(pid, "status").splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))
