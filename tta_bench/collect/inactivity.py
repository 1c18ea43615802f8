"""Finds the runs in which an algorithm had no effect."""

import numpy as np
import pandas as pd

from tta_bench.collect.results import SweepResults
from tta_bench.records import RECORDED_METRICS
from tta_bench.storage.sweep_index import UPPER_BOUND

_CONTROLS = {"source", "views", "temperature", UPPER_BOUND}
"""Registered names that are not expected to adapt."""
_SCORE_TOLERANCE = 0.01
"""In points. Only a run whose recorded scores are this close to the source model's has its predictions read."""
_PROBABILITY_TOLERANCE = 1e-5


def find_inactive_runs(results: SweepResults, runs: pd.DataFrame) -> set[tuple[str, int]]:
    """Return (key, settings_index) of the runs that are flagged `has_no_update`, or equal the source model.

    Args:
        results: The sweep.
        runs: The rows of its `build_scores` to examine.
    """
    controls = [grid.label for grid in results.index.methods if grid.algorithm in _CONTROLS]
    runs = runs[~runs["algorithm"].isin(controls)].drop_duplicates(["key", "settings_index"])
    scores, unadapted = runs[list(RECORDED_METRICS)], runs[[f"unadapted_{name}" for name in RECORDED_METRICS]]
    has_source_scores = np.isclose(scores, unadapted, rtol=0, atol=_SCORE_TOLERANCE, equal_nan=True).all(axis=1)
    return {
        (key, settings_index)
        for key, settings_index, has_no_update, is_candidate in zip(
            runs["key"], runs["settings_index"], runs["has_no_update"], has_source_scores, strict=True
        )
        if has_no_update or (is_candidate and _has_source_predictions(results, key, settings_index))
    }


def _has_source_predictions(results: SweepResults, key: str, settings_index: int) -> bool:
    predictions = results.load_predictions(key, is_required=False)
    return predictions is not None and np.allclose(
        predictions.probabilities[settings_index], predictions.unadapted, rtol=0, atol=_PROBABILITY_TOLERANCE
    )
