"""How each registered algorithm, and each interface that adapts, scale with the length of the stream.

The backbone is `tiny`, so that the times are those of the algorithms and interfaces, not of a large network.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import tta_bench
from benchmarks.scaling import invoke_command, print_scaling_table
from tta_bench.algorithms import algorithms
from tta_bench.experiments.replay import Experiment
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import read_site_file
from tta_bench.storage.sweep_index import read_indexes

_IMAGE_SIZE = 32
_REDUCED_SETTINGS = {"cotta": {"augmentations": 2}, "memo": {"augmentations": 2}}
"""With their default number of augmented copies, these two would take longer than all other algorithms together."""


@dataclass(frozen=True)
class Stream:
    """A finished sweep of one target, as each interface takes it."""

    output_path: Path
    image_directory: Path
    experiment: Experiment
    images: Tensor


def _create_stream(output_path: Path, image_count: int) -> Stream:
    sites = {"source": [100, 100], "target": [image_count // 2] * 2}
    sweep = {
        "dataset": {"name": "demo", "preprocess": "plain", "options": {"sites": sites, "size": _IMAGE_SIZE}},
        "backbones": ["tiny"],
        "algorithms": ["source"],
        "seeds": [0],
        "image_size": _IMAGE_SIZE,
        "train": {"steps": 100, "batch_size": 32, "lr": 3e-3},
    }
    tta_bench.run_sweep(sweep, output_directory=output_path, launcher="inline")
    output_directory = OutputDirectory(output_path)
    (target,) = read_indexes(output_directory)[0].targets
    image_directory = Path(read_site_file(output_directory, target.key).paths[0]).parent
    experiment = tta_bench.load_experiment(output_path, target="target", seed=0)
    return Stream(output_path, image_directory, experiment, torch.cat(list(experiment.batches)))


def _adapt_in_python(name: str, batch_size: int, stream: Stream) -> None:
    adapter = stream.experiment.adapt(name, **_REDUCED_SETTINGS.get(name, {}))
    for batch in stream.images.split(batch_size):
        adapter(batch)


def _adapt_with_command(name: str, batch_size: int, stream: Stream) -> None:
    checkpoint_path = next(stream.output_path.glob("checkpoints/*.safetensors"))
    invoke_command("adapt", checkpoint_path, stream.image_directory, "--algorithm", name, f"--batch-size={batch_size}")


def _replay_stream(stream: Stream) -> None:
    for _ in tta_bench.load_experiment(stream.output_path, target="target", seed=0).batches:
        pass


def _create_streams(directory: Path) -> dict[str, Stream]:
    return {f"{count} images": _create_stream(directory / str(count), count) for count in (64, 640)}


def benchmark_algorithms(temporary_directory: Path) -> None:
    rows = {}
    for name in sorted(algorithms):
        changes = "".join(f", `{key}={value}`" for key, value in _REDUCED_SETTINGS.get(name, {}).items())
        rows[f"`{name}`{changes}"] = partial(_adapt_in_python, name, 32)
    print_scaling_table(_create_streams(temporary_directory), rows)


def benchmark_interfaces(temporary_directory: Path) -> None:
    rows: dict[str, Callable[[Stream], None]] = {"`load_experiment`, with every batch read": _replay_stream}
    for title, function in {"`tta_bench.adapt`": _adapt_in_python, "`tta-bench adapt`": _adapt_with_command}.items():
        for name in ("steady", "tent"):
            rows |= {f"{title}, `{name}`, batch {size}": partial(function, name, size) for size in (1, 32)}
    print_scaling_table(_create_streams(temporary_directory), rows)
