"""What a table was run with, how that differs from the full protocol, and which runs it lacks."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tta_bench.collect.report.captions import join_limited
from tta_bench.collect.results import SweepResults
from tta_bench.collect.table_layout import format_settings
from tta_bench.core.file_io import read_text
from tta_bench.core.yaml_loader import parse_yaml
from tta_bench.data.datasets import Dataset, Request, datasets
from tta_bench.data.labels import parse_number
from tta_bench.leaderboard.results import BackboneResults
from tta_bench.leaderboard.tasks import RANKING, TASKS, Task

_MAX_SWEEP_FILE_MB = 1
_UNSET_VALUES = {
    "protocol": "default",
    "precision": "auto",
    "dataset.fit": "stretch",
    "dataset.crop": "disc",
    "train.least_area": 0.7,
    "train.rotation": 180,
}
"""The defaults of the keys that the protocol's file does not set. The schema, which defines them, imports torch."""


def describe_protocol(results: BackboneResults) -> str:
    """Return the sentences on the settings, the source models and every difference from the full protocol."""
    setups = _join_by_task(
        results, ((task, f"{sweep.index.training}, {sweep.index.image_size} pixels") for task, sweep in results.sweeps)
    )
    reductions = list(_list_reductions(results))
    return f"Methods run at their default settings. Source training: {setups}. " + (
        f"Differences from the full protocol: {'. '.join(reductions)}." if reductions else "This is the full protocol."
    )


def list_missing_runs(results: BackboneResults) -> Iterator[str]:
    """Yield a note for each reason why planned runs have no score."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for _, sweep in results.sweeps:
        for entry in sweep.entries:
            if (reason := sweep.exclusion_reasons.get(entry.key)) and entry.role == "target":
                # The reason of a record that was read names its file of predictions.
                is_read = entry.key in sweep.records
                counts["predictions missing or damaged" if is_read else reason][entry.algorithm] += 1
    for label in results.runs.loc[results.runs["failed"], "algorithm"]:
        counts["output not finite"][label] += 1
    for reason, algorithm_counts in counts.items():
        items = [f"{label} {count}" for label, count in algorithm_counts.items()]
        yield f"Runs without a score ({reason}): {join_limited(items)}."


def _list_reductions(results: BackboneResults) -> Iterator[str]:
    protocol = _read_sweep_file(results.study.sweep_path)
    task_names = set(results.runs["task"])
    is_medical = results.sweeps[0][0].is_medical
    if absent := [
        task.name for task in TASKS.values() if task.is_medical == is_medical and task.name not in task_names
    ]:
        yield f"Tasks left out: {', '.join(absent)}"
    if _find_backbone(_read_sweep_file(RANKING.sweep_path), results.backbone) is None:
        yield f"The backbone {results.backbone} is not one of the protocol's"
    sweeps = [(task, sweep) for task, sweep in results.sweeps if task.name in task_names]
    differences = [(task, text) for task, sweep in sweeps for text in _list_differences(results, task, sweep, protocol)]
    if differences:
        yield f"Settings: {_join_by_task(results, differences)}"
    streams = [*sweep.index.stream_summaries.values() for _, sweep in sweeps]
    for key, planned_values in {
        "streams": {stream.name for stream in streams},
        "batch_sizes": {str(stream.batch_size) for stream in streams},
    }.items():
        if absent := [value for value in protocol.get(key, ()) if value not in planned_values]:
            yield f"Left out of {key}: {', '.join(absent)}"
    yield from _list_data_reductions(results, sweeps)
    grids = results.algorithm_grids.values()
    expected_names = protocol["algorithms"]
    if results.study is RANKING:
        expected_names = sorted({*sweep.index.algorithm_versions for _, sweep in sweeps})
    planned_names = {grid.algorithm for grid in grids}
    if absent := [name for name in expected_names if name not in planned_names]:
        yield f"Methods left out, or not applicable to this backbone: {join_limited(absent)}"
    yield from (f"{grid.title} has {format_settings(grid.changed)}" for grid in grids if grid.changed)


def _list_differences(
    results: BackboneResults, task: Task, sweep: SweepResults, protocol: Mapping[str, Any]
) -> Iterator[str]:
    """Yield each setting of `sweep` that is not the protocol's, as in "image_size 112, not 224"."""
    task_runs = results.runs[(results.runs["task"] == task.name)].dropna(subset="unadapted_auc")
    seed_counts = task_runs.groupby(["stream", "target"])["seed"].nunique()
    if len(seed_counts) and set(seed_counts) != {len(protocol["seeds"])}:
        counts = " to ".join(map(str, dict.fromkeys([seed_counts.min(), seed_counts.max()])))
        yield f"{counts} seed(s), not {len(protocol['seeds'])}"
    dataset = _open_dataset(task)
    expected = _UNSET_VALUES | {"dataset.preprocess": dataset.preprocess}
    expected |= {f"train.{key}": value for key, value in dataset.training.items()}
    expected |= _flatten_settings(protocol, _find_backbone(_read_sweep_file(RANKING.sweep_path), results.backbone))
    # A plan that was combined with earlier ones has their source models, so its last file describes them all.
    resolved = _read_sweep_file(sweep.output_directory.sweeps_directory / sweep.index.sweep_files[-1])
    actual = _flatten_settings(resolved, _find_backbone(resolved, results.backbone))
    for key, value in expected.items():
        if _normalize_value(actual.get(key, value)) != _normalize_value(value):
            yield f"{key} {actual[key]}, not {value}"


def _list_data_reductions(results: BackboneResults, sweeps: Iterable[tuple[Task, SweepResults]]) -> Iterator[str]:
    scored_targets = set(
        zip(results.runs["task"], results.runs["target"].where(results.runs["unadapted_auc"].notna()), strict=True)
    )
    sources: dict[str, None] = {}
    absent_targets: dict[str, None] = {}
    sizes: dict[str, None] = {}
    for task, sweep in sweeps:
        dataset = _open_dataset(task)
        if task.is_medical and sweep.source_name != " + ".join(dataset.source):
            sources[f"The source of {task.name} is {sweep.source_name}"] = None
        for name in dataset.sites:
            if name not in dataset.source and (task.name, name) not in scored_targets:
                absent_targets[name] = None
        for index in sweep.indexes:
            for role, sites in (("source ", index.source), ("", index.targets)):
                for site in sites:
                    reader = dataset.sites.get(site.name)
                    full_count = max(site.whole_size, sum(reader.published_counts) if reader else 0)
                    if (image_count := sum(site.class_counts)) < full_count:
                        sizes[f"{role}{site.name} {image_count} of {full_count}"] = None
    yield from sources
    if absent_targets:
        yield f"Targets left out: {', '.join(absent_targets)}"
    if sizes:
        yield f"Images used: {', '.join(sizes)}"


def _join_by_task(results: BackboneResults, task_texts: Iterable[tuple[Task, str]]) -> str:
    """Join the distinct texts, each followed by its tasks unless it holds for all."""
    task_names: dict[str, dict[str, None]] = defaultdict(dict)
    for task, text in task_texts:
        task_names[text][task.name] = None
    all_names = set(results.runs["task"])
    return "; ".join(
        text if names.keys() >= all_names else f"{text} ({', '.join(names)})" for text, names in task_names.items()
    )


@cache
def _open_dataset(task: Task) -> Dataset:
    """Return the task's sites and published counts. The data directory is empty, so no file is read."""
    return datasets[task.dataset](Request(Path(os.devnull), Path(os.devnull)))


def _read_sweep_file(path: Path) -> dict[str, Any]:
    """Return a sweep file's keys without validating them, because the schema imports torch."""
    content = parse_yaml(read_text(path, _MAX_SWEEP_FILE_MB), path)
    assert isinstance(content, dict)
    return content


def _find_backbone(sweep: Mapping[str, Any], label: str) -> Mapping[str, Any] | None:
    entries = ({"name": entry} if isinstance(entry, str) else entry for entry in sweep["backbones"])
    return next((entry for entry in entries if (entry.get("label") or entry["name"]) == label), None)


def _flatten_settings(sweep: Mapping[str, Any], backbone: Mapping[str, Any] | None) -> dict[str, Any]:
    training = sweep["train"] | (backbone or {}).get("train", {})
    values = {key: sweep[key] for key in ("image_size", "protocol", "precision") if key in sweep}
    values |= {
        f"dataset.{key}": value for key, value in sweep["dataset"].items() if key in {"preprocess", "fit", "crop"}
    }
    return values | {f"train.{key}": value for key, value in training.items()}


def _normalize_value(value: object) -> object:
    number = parse_number(str(value))
    return str(value).lower() if number is None else float(number)
