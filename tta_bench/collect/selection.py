"""Selection rules: which of an algorithm's settings a table reports."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from tta_bench.storage.sweep_index import FORGETTING, Role

ROW_COLUMNS = ["backbone", "stream", "algorithm"]
CELL_COLUMNS = [*ROW_COLUMNS, "source", "target"]
_TIE_DECIMALS = 9
"""Totals that agree to this many decimals are tied, so that rounding errors never choose the settings."""


@dataclass(frozen=True)
class SelectionRule:
    """One value of `--selection`.

    Attributes:
        description: For captions, with a `{criterion}` field.
        role: The role of the runs whose scores the rule reads; None if it reads none.
        is_visible: Given rows that pair a cell (`source`, `target`, `site`) with a run (`run_source`, `run_target`,
            `run_site`), returns the mask of the runs that the rule may read when it selects for that cell.
    """

    description: str
    role: Role | None = None
    is_visible: Callable[[pd.DataFrame], pd.Series] | None = None


def _has_same_source(pairs: pd.DataFrame) -> pd.Series:
    # Another source's validation images can come from the scored site.
    return pairs["run_source"] == pairs["source"]


def _has_other_site(pairs: pd.DataFrame) -> pd.Series:
    # The scored site's labels also score its corruptions, and its runs from other sources.
    return pairs["run_site"] != pairs["site"]


def _has_same_target(pairs: pd.DataFrame) -> pd.Series:
    return _has_same_source(pairs) & ((pairs["run_target"] == pairs["target"]) | (pairs["target"] == FORGETTING))


SELECTION_RULES = {
    "default": SelectionRule("each method's declared default; no labels were used to choose"),
    "source-val": SelectionRule(
        "the best {criterion} on the source's validation images; no target labels were used to choose",
        "validation",
        _has_same_source,
    ),
    "leave-one-out": SelectionRule(
        "the best {criterion} on the other targets, by their labels; the scored target's results were not used",
        "target",
        _has_other_site,
    ),
    "oracle": SelectionRule(
        "the best {criterion} on the scored target itself, CHOSEN WITH ITS LABELS, so the figures are optimistic",
        "target",
        _has_same_target,
    ),
}


def select_settings(scores: pd.DataFrame, cells: pd.DataFrame, rule: SelectionRule) -> pd.DataFrame:
    """Select the settings of each cell.

    Settings with fewer defined scores lose to those with more, so a failure on a difficult target is no advantage.
    Then the highest mean wins. A tie goes to the default, then to the lowest index.

    Args:
        scores: Rows of `build_scores`, with a column `criterion` in which higher is better.
        cells: `CELL_COLUMNS`, `site`, `default_index` and `searched_count`.
        rule: Decides which runs each cell may read.

    Returns:
        `CELL_COLUMNS` and `settings_index`. A cell for which the rule has no defined score is omitted.
    """
    has_choice = (cells["searched_count"] > 1) & (rule.role is not None)
    defaults = cells.loc[~has_choice, CELL_COLUMNS].assign(settings_index=cells.loc[~has_choice, "default_index"])
    if rule.is_visible is None:
        return defaults
    runs = scores[(scores["role"] == rule.role) & scores["is_searched"]].dropna(subset="criterion")
    totals = (
        runs.groupby([*CELL_COLUMNS, "site", "settings_index", "is_default"], as_index=False)
        .agg(run_count=("criterion", "count"), total=("criterion", "sum"))
        .rename(columns={name: f"run_{name}" for name in ("source", "target", "site")})
    )
    pairs = cells[has_choice].merge(totals, on=ROW_COLUMNS)
    best = (
        pairs[rule.is_visible(pairs)]
        .groupby([*CELL_COLUMNS, "settings_index", "is_default"], as_index=False)[["run_count", "total"]]
        .sum()
        .round({"total": _TIE_DECIMALS})
        .sort_values(["run_count", "total", "is_default", "settings_index"], ascending=[False, False, False, True])
        .drop_duplicates(CELL_COLUMNS)
    )
    return pd.concat([defaults, best[[*CELL_COLUMNS, "settings_index"]]], ignore_index=True)
