"""The interface through which a publication adds its scores, notes and figures to a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pandas as pd

from tta_bench.collect.results import SweepResults
from tta_bench.storage.sweep_index import AlgorithmGrid
lazy from tta_bench.collect.figures.base import CaptionedFigure


@dataclass(frozen=True)
class PublishedScores:
    """A publication's scores for one sweep and stream.

    Attributes:
        scores: The columns `backbone` and `algorithm` (the sweep's labels), `target`, `metric` and `published`.
        comparable_targets: The targets whose images are close enough to the publication's to enter an average.
        caption: Names the published tables, and says how their scores were obtained.
    """

    scores: pd.DataFrame
    comparable_targets: Sequence[str]
    caption: str


class Reference(Protocol):
    """A publication whose experiments a sweep may repeat."""

    scope: str
    """The experiments that it has scores for, for the error when `--published` matches none."""
    featured_algorithm: str
    """The registered name that figures of a single algorithm show, if it is reported."""

    def find_scores(self, results: SweepResults, stream: str) -> PublishedScores | None:
        """Return its scores for this sweep and stream, or None if it has none."""

    def describe_data(self, results: SweepResults) -> str:
        """Return a caption sentence on how the sweep's data differ from its own, or an empty string."""

    def list_footnotes(self, algorithm_grids: Sequence[AlgorithmGrid]) -> list[str]:
        """Return the footnotes that these rows need."""

    def plot_figures(self, results: SweepResults) -> list[CaptionedFigure]:
        """Return those of its figures that the sweep has the runs for."""
