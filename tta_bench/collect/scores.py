"""The DataFrame of scores, with one row for each run: one set of settings in one record."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tta_bench.collect.options import resolve_metrics
from tta_bench.collect.predictions import Subgroup, load_subgroup_predictions
from tta_bench.collect.results import Entry, SweepResults, load_results
from tta_bench.metrics import compute_metric
from tta_bench.metrics.classification import is_collapsed
from tta_bench.records import RECORDED_METRICS, RunResult
from tta_bench.storage.output_directory import OutputDirectory

logger = logging.getLogger(__name__)

COST_COLUMNS = ("forward_passes", "backward_passes", "trained_parameters", "peak_memory_bytes", "standalone_seconds")
_ENTRY_DTYPES = dict.fromkeys(Entry._fields, "str") | {"seed": "int64"}
_RUN_DTYPES = {
    "settings_index": "int64",
    **dict.fromkeys(["is_default", "is_searched", "failed", "collapsed", "has_no_update"], "bool"),
    **dict.fromkeys([*RECORDED_METRICS, *(f"unadapted_{metric}" for metric in RECORDED_METRICS)], "float64"),
    **dict.fromkeys(["seconds", *COST_COLUMNS], "float64"),
}


def _convert_to_percent(fraction: float | None) -> float:
    return math.nan if fraction is None else 100 * fraction


def _has_no_update(run: RunResult) -> bool:
    update_count = run.diagnostics.get("updates", run.diagnostics.get("selected"))
    return update_count == 0 or run.diagnostics.get("equals_no_update_form") == 1


def build_scores(results: SweepResults) -> pd.DataFrame:
    """Return a row for each run of each current record.

    The columns are the fields of `Entry`, `settings_index`, the recorded metrics in percent, the source model's as
    `unadapted_<metric>`, the costs, and the flags `is_default`, `is_searched`, `failed`, `collapsed` and
    `has_no_update`. A metric is NaN where it is undefined or the run failed.
    """
    grids = {grid.label: grid for grid in results.index.methods}
    rows = []
    for entry in results.entries:
        if (record := results.records.get(entry.key)) is None:
            continue
        grid = grids[entry.algorithm]
        largest_true_share = max(record.class_counts) / sum(record.class_counts)
        unadapted = [_convert_to_percent(record.unadapted[metric]) for metric in RECORDED_METRICS]
        for settings_index, run in enumerate(record.runs):
            flags = (
                settings_index == grid.default,
                settings_index < grid.searched,
                run.error is not None,
                is_collapsed(run.diagnostics.get("largest_class_share", 0), largest_true_share),
                _has_no_update(run),
            )
            metrics = [_convert_to_percent(None if run.error else run.metrics[name]) for name in RECORDED_METRICS]
            costs = [run.costs.get(name, math.nan) for name in COST_COLUMNS]
            rows.append((*entry, settings_index, *flags, *metrics, *unadapted, run.seconds, *costs))
    dtypes = _ENTRY_DTYPES | _RUN_DTYPES
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def compute_run_metric(
    results: SweepResults, runs: pd.DataFrame, metric: str, subgroup: Subgroup | None = None, unadapted: bool = False
) -> pd.Series:
    """Return `compute_run_values` of one metric, a key of `METRICS`, for each row of `runs`."""
    return compute_run_values(results, runs.assign(metric=metric), subgroup, unadapted)


def compute_run_values(
    results: SweepResults, runs: pd.DataFrame, subgroup: Subgroup | None = None, unadapted: bool = False
) -> pd.Series:
    """Return each row's metric in percent, from the stored predictions unless it was recorded.

    Args:
        results: The sweep that `runs` belong to.
        runs: Rows of `build_scores`, with a column `metric`.
        subgroup: Restricts the score to these images.
        unadapted: Score the source model on the same images instead.
    """
    values, is_recorded = np.full(len(runs), math.nan), np.zeros(len(runs), bool)
    for metric in RECORDED_METRICS if subgroup is None else ():
        mask = (runs["metric"] == metric).to_numpy()
        values[mask] = runs[f"unadapted_{metric}" if unadapted else metric].to_numpy()[mask]
        is_recorded |= mask
    pending = runs.loc[~is_recorded, ["key", "settings_index", "metric"]].assign(position=np.flatnonzero(~is_recorded))
    # In order of key, each predictions file is read once for all settings and metrics.
    for key, settings_index, metric, position in pending.sort_values("key", kind="stable").itertuples(index=False):
        cache_key = key, None if unadapted else settings_index, metric, subgroup
        if cache_key not in results.metric_cache:
            results.metric_cache[cache_key] = _score_predictions(results, *cache_key)
        values[position] = results.metric_cache[cache_key]
    return pd.Series(values, index=runs.index)


def _score_predictions(
    results: SweepResults, key: str, settings_index: int | None, metric: str, subgroup: Subgroup | None
) -> float:
    """Return a metric in percent, of the source model if `settings_index` is None."""
    if (predictions := load_subgroup_predictions(results, key, subgroup)) is None:
        return math.nan
    probabilities = predictions.unadapted if settings_index is None else predictions.probabilities[settings_index]
    return _convert_to_percent(compute_metric(metric, probabilities, predictions.labels, predictions.folds))


def load_scores(
    output_directory: str | os.PathLike[str],
    *,
    sweep: str | None = None,
    metrics: str | Sequence[str] = (),
    include_source_validation: bool = False,
) -> pd.DataFrame:
    """Return the scores of every current run in an output directory, one row for each.

    Missing, corrupt and stale records have no rows, and are counted in a logged warning.

    Args:
        output_directory: A sweep's `--out`.
        sweep: Only the sweep of this name.
        metrics: Metrics to compute from the stored predictions, in addition to `auc` and `f1`.
        include_source_validation: Include the runs on the source's validation images, whose `role` is not `target`.

    Returns:
        The columns that docs/python.md lists. Metrics are in percent. Each setting has a column of its name, or
        `settings_<name>` if another column has that name.
    """
    sweeps = load_results(OutputDirectory(Path(output_directory).expanduser()), [] if sweep is None else [sweep])
    requested_metrics = [metrics] if isinstance(metrics, str) else metrics
    frames, settings = [], []
    for results in sweeps:
        index, scores = results.index, build_scores(results)
        if not include_source_validation:
            scores = scores[scores["role"] == "target"]
        for metric in resolve_metrics(requested_metrics, index):
            scores[metric] = compute_run_metric(results, scores, metric)
        for reason, record_count in Counter(results.exclusion_reasons.values()).items():
            logger.warning("the sweep %s lacks the scores of %d record(s): %s", index.name, record_count, reason)
        names = {"sweep": index.name, "dataset": index.dataset, "protocol": index.protocol}
        scores["registered_name"] = scores["algorithm"].map({grid.label: grid.algorithm for grid in index.methods})
        frames.append(scores.assign(**names)[[*names, *scores.columns.drop(["key", "job"]), "key"]])
        run_ids = zip(scores["key"], scores["settings_index"], strict=True)
        settings += [results.records[key].runs[settings_index].settings for key, settings_index in run_ids]
    scores = pd.concat(frames, ignore_index=True)
    settings_frame = pd.DataFrame(settings).rename(columns={name: f"settings_{name}" for name in scores.columns})
    return scores.join(settings_frame)
