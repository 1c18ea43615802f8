"""The paper's Tables 3, 4 and 7 at full size, on synthetic images and random weights, without the upper bound.

python -m benchmarks.full_size OUT [KEY=VALUE ...]     such as 'seeds=[0]'
"""

import logging
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tta_bench.cli.console import log_to_console
from tta_bench.data.datasets import Request, datasets
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.orchestrator import run_plans
from tta_bench.sweep.plan import build_plan

type ClassCounts = dict[str, list[int]]
"""The number of images in each class, by site."""

_IMAGE_SIZE = 224
_DR_LS_CLASS_COUNTS = [168, 395, 168, 286, 357]
_RANDOM_BACKBONES = "backbones=[{name: resnet18, pretrained: false}, {name: resnet50, pretrained: false}]"


def _get_published_counts(dataset_name: str, output_directory: OutputDirectory) -> ClassCounts:
    """Return the class counts of the paper's Table 2, with the source first."""
    dataset = datasets[dataset_name](Request(output_directory.root, output_directory.cache_directory))
    class_counts = {name: list(reader.published_counts) for name, reader in dataset.sites.items()}
    source_counts = [sum(column) for column in zip(*map(class_counts.pop, dataset.source), strict=True)]
    if dataset_name == "dr":
        class_counts["DR-LS"] = _DR_LS_CLASS_COUNTS
    return {"source": source_counts, **class_counts}


def _generate_class(output_directory: OutputDirectory, class_counts: ClassCounts, site: str, label: int) -> None:
    """Generate the images of one class of one site."""
    site_counts = [count if index == label else 0 for index, count in enumerate(class_counts[site])]
    options = {"sites": class_counts | {site: site_counts}, "size": _IMAGE_SIZE}
    request = Request(output_directory.root, output_directory.generated_data_directory, options=options)
    datasets["demo"](request).sites[site].read()


def main(output_path: str, *overrides: str) -> None:
    output_directory = OutputDirectory(Path(output_path).absolute())
    tables = {
        "table-3": (_get_published_counts("dr", output_directory), "fundus-dr"),
        "table-4": (_get_published_counts("glaucoma", output_directory), "fundus"),
    }
    with ProcessPoolExecutor() as pool:  # image generation is not timed
        futures = [
            pool.submit(_generate_class, output_directory, class_counts, site, label)
            for class_counts, _ in tables.values()
            for site, site_counts in class_counts.items()
            for label in range(len(site_counts))
        ]
        for future in futures:
            future.result()
    for description in ("The sweeps", "Again, finished"):
        start_time, plans = time.perf_counter(), []
        for name, (class_counts, recipe) in tables.items():
            options = f"{{size: {_IMAGE_SIZE}, sites: {class_counts}}}"
            dataset = f"dataset={{name: demo, preprocess: {recipe}, options: {options}}}"
            sweep = read_sweep(name, [dataset, _RANDOM_BACKBONES, "upper_bound=false", *overrides])
            plans.append(build_plan(sweep, output_directory.root, output_directory))
        with log_to_console(logging.INFO):
            assert run_plans(plans)
        print(f"{description}: {time.perf_counter() - start_time:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
