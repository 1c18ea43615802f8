"""python -m benchmarks [NAME ...] prints Markdown tables. Run it on an otherwise idle Linux machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name

lazy import torch

from tta_bench.core.errors import format_unknown_name
lazy from tta_bench.models.device import DeviceConfig

BENCHMARKS = {
    "decoding": "benchmarks.kernels:benchmark_decoding",
    "backbones": "benchmarks.kernels:benchmark_backbones",
    "heads": "benchmarks.kernels:benchmark_feature_algorithms",
    "commands": "benchmarks.commands:benchmark_commands",
    "sharing": "benchmarks.commands:benchmark_core_contention",
    "memory": "benchmarks.commands:benchmark_large_target",
}
"""These print rows with `print_result_row`."""
SCALING_BENCHMARKS = {
    "reports": "benchmarks.reports:benchmark_reports",
    "images": "benchmarks.images:benchmark_images",
    "interfaces": "benchmarks.adapting:benchmark_interfaces",
    "algorithms": "benchmarks.adapting:benchmark_algorithms",
}
"""These print tables with `print_scaling_table`, on one CPU thread."""
_ALL_BENCHMARKS = BENCHMARKS | SCALING_BENCHMARKS


def run_benchmark(name: str) -> None:
    if name in SCALING_BENCHMARKS:  # before NumPy and torch are imported
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        print(f"## {name}: CPU time on one thread, and peak additional memory")
    else:
        device = DeviceConfig.select_device()
        print(
            f"## {name}: {device.name}, {device.precision}, {torch.get_num_threads()} cores, torch {torch.__version__}"
        )
        print("\n| Work | tta_bench | Plain PyTorch | Speed-up |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        resolve_name(_ALL_BENCHMARKS[name])(Path(temporary_directory))
    print()


def main(*names: str) -> None:
    for name in names:
        if name not in _ALL_BENCHMARKS:
            sys.exit(format_unknown_name("benchmark", name, _ALL_BENCHMARKS))
    if len(names) == 1:
        run_benchmark(*names)
        return
    for name in names or _ALL_BENCHMARKS:  # benchmarks change process-wide settings, such as the allocator's
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
