"""Output directories whose records have random predictions, for timing the collector without running a sweep."""

from pathlib import Path

import numpy as np

from tta_bench.records import Predictions, Provenance, Record, RunResult, write_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import SiteFile, read_site_file, write_site_file
from tta_bench.sweep.config import parse_sweep
from tta_bench.sweep.plan import build_plan

_ALGORITHMS = "source tent-clf pl-clf shot-clf t3a tast unidg deyo-clf tnn eata-clf sar-clf funotta".split()  # noqa: SIM905
_PROVENANCE = Provenance(
    versions={},
    algorithm_version="1",
    checkpoint="",
    trained_hash="",
    weights_tag="",
    weights_hash="",
    device="none",
    precision="float32",
    threads=1,
)
_COSTS = {
    "forward_passes": 1,
    "backward_passes": 0,
    "trained_parameters": 1e3,
    "peak_memory_bytes": 1e6,
    "standalone_seconds": 1,
}


def write_synthetic_sweep(directory: Path, target_count: int, seed_count: int, image_count: int) -> int:
    """Write a finished two-class sweep of the FunOTTA paper's grids, and return its number of runs.

    The targets are `site 1` and so on. Each has `image_count` images and the metadata column `sex`.
    """
    sites = {f"site {index}": [3, 3] for index in range(target_count + 1)}
    content = {
        "dataset": {"name": "demo", "options": {"sites": sites, "size": 32}},
        "backbones": ["tiny"],
        "algorithms": _ALGORITHMS,
        "seeds": list(range(seed_count)),
        "source_val": False,
    }
    output_directory = OutputDirectory(directory)
    plan = build_plan(parse_sweep(content, [], "the sweep", "synthetic", directory), directory, output_directory)
    plan.save()
    (index,), rng = plan.indexes, np.random.default_rng(0)
    file_hashes = np.array([rng.bytes(12).hex() for _ in range(image_count)], np.bytes_)
    labels = rng.integers(2, size=image_count)
    for site in index.targets:
        paths = np.resize(read_site_file(output_directory, site.key).paths, image_count)
        site_file = SiteFile(file_hashes, labels, paths, {"sex": rng.choice(["F", "M"], image_count)})
        write_site_file(output_directory, site.key, site_file)

    grids, run_count = {grid.label: grid for grid in index.methods}, 0
    for entry in index.entries:
        grid, order = grids[entry.method], rng.permutation(image_count)
        scores = rng.random((len(grid.settings) + 1, image_count), np.float32)
        unadapted, *probabilities = np.stack([1 - scores, scores], axis=-1)
        folds = np.zeros(image_count, np.int8)
        predictions = Predictions(
            np.array(probabilities), unadapted, labels[order], file_hashes[order], order, folds, order
        )
        runs = [
            RunResult(
                settings=settings,
                metrics={"auc": rng.random(), "f1": rng.random()},
                diagnostics={"largest_class_share": 0.5},
                seconds=1,
                costs=_COSTS,
            )
            for settings in grid.settings
        ]
        record = Record(
            **entry.model_dump(include={"key", "backbone", "seed", "target", "stream"}),
            **index.model_dump(include={"dataset", "protocol", "synthetic", "classes"}),
            source=[index.source_name],
            algorithm=grid.algorithm,
            class_counts=np.bincount(labels).tolist(),
            unadapted={"auc": 0.5, "f1": 0.5},
            runs=runs,
            provenance=_PROVENANCE,
        )
        write_record(output_directory.get_record_path(entry.key), record, predictions)
        run_count += len(runs)
    return run_count
