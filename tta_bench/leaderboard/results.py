"""Loads a study's runs from an output directory, as changes from the source model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tta_bench.collect.results import SweepResults
from tta_bench.collect.scores import build_scores, compute_run_metric
from tta_bench.leaderboard.tasks import RANKING, Study, Task
from tta_bench.records import RECORDED_METRICS
from tta_bench.storage.sweep_index import UPPER_BOUND, AlgorithmGrid

SHIFT_COLUMNS = ["task", "source", "target"]


@dataclass(frozen=True, eq=False)
class BackboneResults:
    """One backbone's results in one study.

    Attributes:
        study: The study.
        backbone: The backbone's label.
        sweeps: Each sweep with its task, in the order of the tasks.
        metrics: The metrics of `runs`.
        runs: The rows of `build_scores` on the targets at the default settings, with `task`, `image_count`, and for
            each metric its value, `unadapted_<metric>` and `change_<metric>`.
    """

    study: Study
    backbone: str
    sweeps: list[tuple[Task, SweepResults]]
    metrics: list[str]
    runs: pd.DataFrame

    @property
    def algorithm_grids(self) -> dict[str, AlgorithmGrid]:
        """By label."""
        grids = (*results.algorithm_grids for _, results in self.sweeps)
        return {grid.label: grid for grid in grids if grid.algorithm != UPPER_BOUND}

    @property
    def streams(self) -> list[str]:
        return list(self.runs["stream"].unique())


def load_study(
    sweeps: Sequence[SweepResults],
    study: Study,
    tasks: Sequence[Task],
    metrics: Sequence[str],
    seeds: Sequence[int] = (),
) -> list[BackboneResults]:
    """Return the results of each backbone that has any.

    Args:
        sweeps: Every sweep of an output directory. Of the variants of one sweep, the latest is used.
        study: The study.
        tasks: The tasks to load.
        metrics: Keys of `METRICS`. One that is not recorded is computed from the stored predictions.
        seeds: The seeds to load; by default all.
    """
    by_time = sorted(sweeps, key=lambda results: results.index.planned_at)
    latest_sweeps = {re.sub(r" \(variant \d+\)$", "", results.index.name): results for results in by_time}
    sweeps_by_backbone: dict[str, list[tuple[Task, SweepResults]]] = {}
    for task in tasks:
        for name, results in sorted(latest_sweeps.items()):
            if name.startswith(study.get_sweep_prefix(task)) and results.index.dataset == task.dataset:
                for backbone in results.index.backbones:
                    sweeps_by_backbone.setdefault(backbone, []).append((task, results))
    loaded = []
    for backbone, task_sweeps in sweeps_by_backbone.items():
        runs = pd.concat([_load_runs(*pair, backbone, metrics, seeds) for pair in task_sweeps], ignore_index=True)
        runs = runs.drop_duplicates(["stream", "algorithm", *SHIFT_COLUMNS, "seed"])  # two sweeps can share a stream
        if not runs.empty:
            loaded.append(BackboneResults(study, backbone, task_sweeps, list(metrics), runs))
    protocol_text = RANKING.sweep_path.read_text(encoding="utf-8")
    return sorted(loaded, key=lambda results: protocol_text.find(results.backbone))


def _load_runs(
    task: Task, results: SweepResults, backbone: str, metrics: Sequence[str], seeds: Sequence[int]
) -> pd.DataFrame:
    scores = build_scores(results)
    is_used = (scores["role"] == "target") & scores["is_default"] & (scores["backbone"] == backbone)
    runs = scores[is_used & (scores["algorithm"] != UPPER_BOUND)]
    if seeds:
        runs = runs[runs["seed"].isin(seeds)]
    target_indices = {column.target: index for index, column in enumerate(results.columns)}
    runs = runs.sort_values("target", key=lambda targets: targets.map(target_indices), kind="stable")
    image_counts = [sum(results.records[key].class_counts) for key in runs["key"]]
    runs = runs.assign(task=task.name, image_count=image_counts).astype({"image_count": "int64"})
    for metric in metrics:
        if metric not in RECORDED_METRICS:
            runs[metric] = compute_run_metric(results, runs, metric)
            # The source model's predictions are the same in every algorithm's record, so one record is scored.
            cell_columns = ["stream", "source", "target", "seed"]
            first_runs = runs.dropna(subset=metric).drop_duplicates(cell_columns)
            runs[f"unadapted_{metric}"] = compute_run_metric(results, first_runs, metric, unadapted=True)
            runs[f"unadapted_{metric}"] = runs.groupby(cell_columns)[f"unadapted_{metric}"].transform("first")
        runs[f"change_{metric}"] = runs[metric] - runs[f"unadapted_{metric}"]
    return runs
