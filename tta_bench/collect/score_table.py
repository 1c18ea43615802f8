"""One table's numbers: algorithms by targets, for one backbone, stream and selection rule."""

from collections import defaultdict
from dataclasses import dataclass, field

import pandas as pd

from tta_bench.collect.bootstrap import compute_confidence_interval
from tta_bench.collect.options import ReportOptions
from tta_bench.collect.predictions import Subgroup
from tta_bench.collect.reference import PublishedScores, Reference
from tta_bench.collect.results import Column, SweepResults
from tta_bench.collect.significance import Comparison
from tta_bench.core.arrays import FloatArray
from tta_bench.storage.sweep_index import AlgorithmGrid


@dataclass
class ScoreCell:
    """One algorithm's score in one column, in percent.

    Attributes:
        values: The score by seed.
        record_keys: The record by seed, in a target's column.
        settings_index: The selected settings; None in an average, or where the rule has no score to select by.
        collapsed: Whether a seed assigned nearly every image one class.
        inactive: Whether a seed made no update, or gave the predictions of the algorithm's no-update form.
        rank: 1 for the best in its column, 2 for the second best, and otherwise None.
        star_count: For the best average, the significance of its lead over the second best.
    """

    values: dict[int, float] = field(default_factory=dict)
    record_keys: dict[int, str] = field(default_factory=dict)
    mean: float | None = None
    std: float | None = None
    settings_index: int | None = None
    collapsed: bool = False
    inactive: bool = False
    bootstrap_samples: FloatArray | None = None
    rank: int | None = None
    star_count: int = 0
    published: float | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        return compute_confidence_interval(self.bootstrap_samples)

    @property
    def published_difference(self) -> float | None:
        return None if self.mean is None or self.published is None else self.mean - self.published


@dataclass
class ScoreRow:
    """One algorithm's cells, by (column, metric). A cell without runs is empty."""

    algorithm_grid: AlgorithmGrid
    cells: dict[tuple[Column, str], ScoreCell] = field(default_factory=lambda: defaultdict(ScoreCell))


@dataclass(eq=False)
class ScoreTable:
    """The cells and tests of one backbone, stream and selection rule.

    Attributes:
        runs: The selected rows of `build_scores` on the targets, with the columns `metric` and `value`.
        rows: The reported rows.
        baseline: The row that the others are tested against. It need not be reported.
        columns: The reported columns: targets or their groups, `average_column`, then forgetting.
        published_average_column: The average that is compared with the published one; None if there is none.
        subgroup: The images that are scored, if not all.
    """

    results: SweepResults
    options: ReportOptions
    backbone: str
    stream: str
    rule: str
    metrics: list[str]
    runs: pd.DataFrame
    rows: list[ScoreRow]
    baseline: ScoreRow | None
    columns: list[Column]
    average_column: Column
    published_average_column: Column | None = None
    published_scores: PublishedScores | None = None
    reference: Reference | None = None
    subgroup: Subgroup | None = None
    best_against_second: list[Comparison] = field(default_factory=list)
    against_baseline: list[Comparison] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.backbone}, {self.subgroup.title}" if self.subgroup else self.backbone

    @property
    def baseline_title(self) -> str:
        if self.baseline is None or self.options.baseline is None:
            return "the source model"
        return self.baseline.algorithm_grid.title

    @property
    def target_columns(self) -> list[Column]:
        """The columns before the average."""
        return self.columns[: self.columns.index(self.average_column)]

    @property
    def computed_rows(self) -> list[ScoreRow]:
        """The reported rows, and the baseline if it is not among them."""
        if self.baseline is None or any(row is self.baseline for row in self.rows):
            return self.rows
        return [*self.rows, self.baseline]
