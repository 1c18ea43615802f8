"""What the FunOTTA paper adds to a report."""

from collections.abc import Sequence

from tta_bench.collect.reference import PublishedScores, Reference
from tta_bench.collect.results import SweepResults
from tta_bench.paper.published_counts import describe_count_differences
from tta_bench.paper.published_scores import find_published_scores
from tta_bench.storage.sweep_index import AlgorithmGrid
lazy from tta_bench.collect.figures import CaptionedFigure
lazy from tta_bench.paper.ablation_figures import plot_ensemble_size, plot_filter_comparison, plot_grid_gains


class FunOTTAPaper(Reference):
    """The paper's published scores, class counts, notation and ablation figures."""

    scope = (
        "the paper has scores only for its own methods with resnet18 and resnet50, on the shuffled stream of the "
        "datasets dr, glaucoma and dr-ls from their own sources, and not for subgroups"
    )
    featured_algorithm = "funotta"

    def find_scores(self, results: SweepResults, stream: str) -> PublishedScores | None:
        return find_published_scores(results, stream)

    def describe_data(self, results: SweepResults) -> str:
        return describe_count_differences(results)

    def list_footnotes(self, algorithm_grids: Sequence[AlgorithmGrid]) -> list[str]:
        notes = []
        if any(grid.algorithm == "tnn" for grid in algorithm_grids):
            notes.append("TNN is a reconstruction: no working public code is known.")
        # A classifier-only form has a dagger in its display name, which a label from the sweep file replaces.
        if any(grid.algorithm.endswith("-clf") and grid.label == grid.algorithm for grid in algorithm_grids):
            notes.append("† Only the classifier is trained.")
        return notes

    def plot_figures(self, results: SweepResults) -> list[CaptionedFigure]:
        figures = plot_grid_gains(results), plot_ensemble_size(results), plot_filter_comparison(results)
        return [figure for figure in figures if figure]


FUNOTTA_PAPER = FunOTTAPaper()
