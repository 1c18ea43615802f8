"""Means over seeds and shifts, their intervals, and ranks. A shift is one source with one of its targets."""

import numpy as np
import pandas as pd
from scipy import stats

from tta_bench.collect.aggregation import RANK_DECIMALS
from tta_bench.leaderboard.results import SHIFT_COLUMNS, BackboneResults


def select_runs(results: BackboneResults, stream: str) -> pd.DataFrame:
    """Return the runs on `stream`, without the targets that have one class and therefore no AUC."""
    return results.runs[results.runs["stream"] == stream].dropna(subset="unadapted_auc")


def average_groups(values: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """Return the mean of the rows that share the index `levels`, or NaN where one of those rows is NaN."""
    is_incomplete = values.isna().groupby(level=levels, sort=False).any()
    return values.groupby(level=levels, sort=False).mean().mask(is_incomplete)


def average_seeds(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the mean of `column` over seeds, with a row for each algorithm and a column for each shift.

    A mean is NaN unless it has every seed that any algorithm has on that shift, so that all rows of a column compare
    the same source models and streams.
    """
    shifts = pd.MultiIndex.from_frame(runs[SHIFT_COLUMNS].drop_duplicates())
    values = runs.pivot(index=[*SHIFT_COLUMNS, "seed"], columns="algorithm", values=column)
    return average_groups(values, SHIFT_COLUMNS).reindex(shifts).T


def average_source_scores(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Return the source model's mean score over seeds, by shift."""
    by_seed = runs.groupby([*SHIFT_COLUMNS, "seed"], sort=False)[f"unadapted_{metric}"].first()
    return by_seed.groupby(level=SHIFT_COLUMNS, sort=False).mean()


def summarize_shifts(changes: pd.DataFrame) -> pd.DataFrame:
    """Return `shift_count`, `mean`, `low`, `high` and `worst` for each row of `average_seeds`, over the shifts it has.

    `low` and `high` bound the 95% Student's t interval of the mean, and are NaN for fewer than two shifts.
    """
    counts, means = changes.count(axis="columns"), changes.mean(axis="columns")
    margins = stats.t.ppf(0.975, counts - 1) * changes.std(axis="columns") / np.sqrt(counts)
    columns = {"mean": means, "low": means - margins, "high": means + margins, "worst": changes.min(axis="columns")}
    return pd.DataFrame({"shift_count": counts, **columns})


def rank_algorithms(changes: pd.DataFrame) -> pd.Series:
    """Return the rank of each `average_seeds` row by its mean, in order. A row that lacks a shift is NaN and last."""
    means = changes.mean(axis="columns", skipna=False).round(RANK_DECIMALS)
    return means.rank(method="min", ascending=False).sort_values(kind="stable")
