"""Critical-difference diagrams (Demšar, 2006)."""

import math
from collections.abc import Sequence

from tta_bench.collect.figures.base import COLORS, CaptionedFigure, create_panels, make_figure_name
from tta_bench.collect.report.ranks import Ranking


def find_indistinguishable_groups(mean_ranks: Sequence[float], critical_difference: float) -> list[tuple[int, int]]:
    """Return the first and last index of each maximal run of sorted `mean_ranks` within `critical_difference`."""
    groups: list[tuple[int, int]] = []
    for first, rank in enumerate(mean_ranks):
        last = max(index for index, other in enumerate(mean_ranks) if other - rank <= critical_difference)
        if last > first and (not groups or last > groups[-1][1]):
            groups.append((first, last))
    return groups


def plot_rank_diagram(ranking: Ranking) -> CaptionedFigure:
    """Plot mean ranks on an axis, with a bar over each group that Nemenyi's test does not separate."""
    mean_ranks, critical_difference = ranking.mean_ranks, ranking.critical_difference
    ranks, count = mean_ranks.tolist(), len(mean_ranks)
    groups = find_indistinguishable_groups(ranks, critical_difference)
    left_count, first_label_depth = math.ceil(count / 2), 1 + 0.5 * len(groups)
    figure, (axes,) = create_panels(1, 1, 8, 0.9 + 0.25 * (first_label_depth + left_count))
    for index, (label, rank) in enumerate(zip(mean_ranks.index, ranks, strict=True)):
        is_left = index < left_count
        depth = first_label_depth + (index if is_left else count - 1 - index)
        edge = 1 if is_left else count
        axes.plot([rank, rank, edge], [0, depth, depth], color="black", linewidth=0.8, clip_on=False)
        axes.annotate(
            f"{ranking.titles[label]} ({rank:.2f})",
            (edge, depth),
            (-4 if is_left else 4, 0),
            textcoords="offset points",
            ha="right" if is_left else "left",
            va="center",
        )
    for group_index, (first, last) in enumerate(groups):
        depth = 0.5 * (group_index + 1)
        axes.plot([ranks[first], ranks[last]], [depth, depth], color=COLORS[3], linewidth=3.5, clip_on=False)
    axes.set(xlim=(1, count), ylim=(first_label_depth + left_count, 0), xticks=range(1, count + 1), yticks=[])
    axes.set_title(f"{ranking.title}\ncritical difference {critical_difference:.2f}", fontsize=10)
    axes.xaxis.tick_top()
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.spines["top"].set_visible(True)
    table = ranking.tables[0]
    name = make_figure_name("ranks", table.backbone, table.stream, table.rule, ranking.metric)
    caption = f"{ranking.caption} A bar joins methods whose mean ranks are within the critical difference."
    return CaptionedFigure(name, caption, figure)


def plot_rank_diagrams(rankings: Sequence[Ranking]) -> list[CaptionedFigure]:
    return list(map(plot_rank_diagram, rankings))
