"""Means, averages over targets and ranks, as pure functions of selected scores.

A frame of *values* has a row for each seed of each cell, with `CELL_COLUMNS`, `metric`, `seed` and `value`.
"""

import math

import numpy as np
import pandas as pd
lazy from scipy.special import gammaln

from tta_bench.collect.selection import CELL_COLUMNS, ROW_COLUMNS
from tta_bench.core.arrays import FloatArray
from tta_bench.metrics import METRICS

TABLE_COLUMNS = ["backbone", "stream"]
RANK_DECIMALS = 6


def exclude_undefined_targets(members: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    """Drop the targets on which a metric is undefined for every run, as the AUC is with one class.

    A target whose runs are all missing or failed is kept, so that it makes the average missing.

    Args:
        members: `TABLE_COLUMNS`, `metric`, `source` and `target`, and any other columns.
        values: The values of the runs that were scored, NaN where the metric is undefined.
    """
    keys = [*TABLE_COLUMNS, "metric", "source", "target"]
    defined_counts = values.groupby(keys)["value"].count().rename("defined_count")
    return members[members.join(defined_counts, on=keys)["defined_count"] != 0]


def compute_averages(values: pd.DataFrame, members: pd.DataFrame) -> pd.DataFrame:
    """Average over targets, for each seed that has a value on all of them.

    Args:
        values: The values on the targets.
        members: `TABLE_COLUMNS`, `metric`, `source`, `target`, and the `average_source` and `average_target` of an
            average that this target belongs to.

    Returns:
        The averages as values, whose `source` and `target` are those of the average.
    """
    average_keys = ["average_source", "average_target"]
    member_counts = members.groupby([*TABLE_COLUMNS, "metric", *average_keys])["target"].transform("size")
    averages = (
        values.dropna(subset="value")
        .merge(members.assign(member_count=member_counts), on=[*TABLE_COLUMNS, "metric", "source", "target"])
        .groupby([*ROW_COLUMNS, "metric", *average_keys, "seed", "member_count"], as_index=False, sort=False)
        .agg(value=("value", "mean"), value_count=("value", "size"))
    )
    return (
        averages[averages["value_count"] == averages["member_count"]]
        .drop(columns=["value_count", "member_count"])
        .rename(columns={"average_source": "source", "average_target": "target"})
    )


def summarize_seeds(values: pd.DataFrame) -> pd.DataFrame:
    """Return `CELL_COLUMNS`, `metric`, and the `mean` and sample `std` over seeds of each cell that has a value."""
    groups = values.dropna(subset="value").groupby([*CELL_COLUMNS, "metric"], as_index=False, sort=False)
    return groups.agg(mean=("value", "mean"), std=("value", "std"))


def rank_cells(summary: pd.DataFrame) -> pd.Series:
    """Return each cell's dense rank in its column, 1 for the best, or NaN where the column has only one cell.

    Args:
        summary: The rows of `summarize_seeds` to rank.
    """
    signs = summary["metric"].map({name: metric.sign for name, metric in METRICS.items()}).astype(float)
    oriented = summary.assign(mean=(summary["mean"] * signs).round(RANK_DECIMALS))
    groups = oriented.groupby([*TABLE_COLUMNS, "source", "target", "metric"])["mean"]
    return groups.rank(method="dense", ascending=False).where(groups.transform("size") > 1)


def compute_expected_maximum(scores: FloatArray) -> FloatArray:
    """Return the expected maximum of k scores sampled without replacement, for k from 1 to len(scores).

    The i-th smallest of n scores is the maximum of a sample with probability C(i - 1, k - 1) / C(n, k).
    """
    count, sorted_scores = len(scores), np.sort(scores)
    expected = np.empty(count)
    for size in range(1, count + 1):
        ranks = np.arange(size, count + 1)
        log_counts = gammaln(ranks) - gammaln(size) - gammaln(ranks - size + 1)
        expected[size - 1] = np.exp(log_counts - math.log(math.comb(count, size))) @ sorted_scores[size - 1 :]
    return expected
