"""The tables of docs/steady.md, from an output directory of `tta-bench leaderboard`.

python -m benchmarks.steady OUT [--validation]

`--validation` also runs `steady` on each source's own validation images, which needs the checkpoints.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

import tta_bench
from tta_bench.collect.results import load_results
from tta_bench.leaderboard.results import BackboneResults, load_study
from tta_bench.leaderboard.tasks import STEADY_DEVELOPMENT_TASKS, STUDIES, TASKS
from tta_bench.metrics import compute_metric
from tta_bench.storage.output_directory import OutputDirectory

METRIC_TITLES = {"auc": "AUC", "pairwise-auc": "Pairwise AUC", "f1": "F1"}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), "", sep="\n")


def print_changes(results: BackboneResults) -> None:
    """Print the mean and the worst change of each group of tasks, for `steady`, its variants and `norm`."""
    labels = [label for label, grid in results.algorithm_grids.items() if grid.algorithm in {"steady", "norm"}]
    runs = results.runs[results.runs["algorithm"].isin(labels)]
    columns = [f"change_{metric}" for metric in METRIC_TITLES]
    shifts = runs.groupby(["algorithm", "stream", "task", "target"], sort=False)[columns].mean().reset_index()
    is_development = shifts["task"].isin(STEADY_DEVELOPMENT_TASKS)
    groups: dict[str, pd.DataFrame] = {
        "Development": shifts[is_development],
        "Held out": shifts[~is_development],
        "All": shifts,
    }
    rows = [
        [name, str(len(changes)), *map(str, key)]
        + [f"{changes[column].mean():+.1f} ({changes[column].min():+.1f})" for column in columns]
        for name, group in groups.items()
        for key, changes in group.groupby(["algorithm", "stream"], sort=False)
    ]
    print(f"{results.study.name}, {results.backbone}: the change from the source model, as mean (worst)\n")
    print_table(["Tasks", "Shifts", "Method", "Stream", *METRIC_TITLES.values()], rows)


def print_validation_changes(output_directory: Path, results: BackboneResults) -> None:
    rows = []
    for task, sweep in results.sweeps:
        run = results.runs[results.runs["task"] == task.name].iloc[0]
        experiment = tta_bench.load_experiment(
            output_directory, target=run["target"], seed=int(run["seed"]), sweep=sweep.index.name
        )
        labels = experiment.source_labels.numpy()
        source_auc, steady_auc = (
            100 * compute_metric("auc", torch.cat([*map(adapter, experiment.source_images)]).numpy(), labels)
            for adapter in map(experiment.adapt, ("source", "steady"))
        )
        rows.append([task.title, str(len(labels)), f"{source_auc:.1f}", f"{steady_auc - source_auc:+.1f}"])
    print_table(["Source's validation images", "Images", "Source model's AUC", "Change"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    sweeps = load_results(OutputDirectory(arguments.output_directory))
    tasks = [task for task in TASKS.values() if task.is_medical]
    for study in STUDIES.values():
        for results in load_study(sweeps, study, tasks, list(METRIC_TITLES)):
            print_changes(results)
            if arguments.validation and study.name == "ranking":
                print_validation_changes(arguments.output_directory, results)


if __name__ == "__main__":
    main()
