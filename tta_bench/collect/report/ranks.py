"""`--report ranks`: mean ranks over the sites of all sweeps, with Friedman's and Nemenyi's tests."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tta_bench.collect.aggregation import RANK_DECIMALS
from tta_bench.collect.report import captions
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.significance import compute_critical_difference, compute_friedman_test
from tta_bench.collect.table_layout import (
    FormattedCell,
    Report,
    Section,
    TableLayout,
    format_number_cell,
    format_p_value,
)
from tta_bench.core.errors import InputError
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import UPPER_BOUND


@dataclass(frozen=True)
class Ranking:
    """The ranks of the algorithms that have a score on every site, for one metric.

    Attributes:
        tables: The pooled tables, which share a protocol, backbone, stream and selection rule.
        ranks: Indexed by (dataset, site), with a column for each label. 1 is the best, and ties share their mean rank.
        titles: Display titles by label, of the ranked algorithms and of those left out.
    """

    tables: Sequence[ScoreTable]
    metric: str
    ranks: pd.DataFrame
    titles: dict[str, str]

    @property
    def mean_ranks(self) -> pd.Series:
        return self.ranks.mean().sort_values(kind="stable")

    @property
    def friedman_test(self) -> tuple[float, float] | None:
        return compute_friedman_test(self.ranks.to_numpy())

    @property
    def critical_difference(self) -> float:
        return compute_critical_difference(*self.ranks.shape)

    @property
    def title(self) -> str:
        first = self.tables[0]
        return f"Ranks by {METRICS[self.metric].title}: {first.backbone}, {first.stream} stream, selection {first.rule}"

    @property
    def caption(self) -> str:
        site_count = len(self.ranks)
        sentences = [
            captions.SYNTHETIC_DATA_NOTICE if any(table.results.index.synthetic for table in self.tables) else "",
            f"Mean rank over {site_count} target sites, by the mean over seeds; 1 is the best.",
            f"Sweeps: {', '.join(dict.fromkeys(table.results.index.name for table in self.tables))}.",
            f"Protocol {self.tables[0].results.index.protocol}.",
            captions.describe_selection(self.tables[0]),
        ]
        if test := self.friedman_test:
            sentences.append(f"Friedman's test: chi-squared {test[0]:.2f}, p {format_p_value(test[1])}.")
        else:
            sentences.append("Friedman's test requires at least three methods and two sites, and scores that differ.")
        sentences.append(f"Nemenyi's critical difference at the 5% level: {self.critical_difference:.2f}.")
        if omitted := [title for label, title in self.titles.items() if label not in self.ranks]:
            sentences.append(f"Left out, for lack of a score on every site: {', '.join(omitted)}.")
        return " ".join(filter(None, sentences))


def rank_algorithms(means: pd.DataFrame, sign: int) -> pd.DataFrame:
    """Rank the algorithms on each site. Those without a score on every (source, target) pair are left out.

    Args:
        means: Indexed by (dataset, site, source, target), with a column for each algorithm. A site's rows are averaged.
        sign: -1 if a lower score is better, and otherwise 1.
    """
    by_site = means.dropna(how="all").dropna(axis="columns").groupby(level=["dataset", "site"], sort=False).mean()
    return (sign * by_site).round(RANK_DECIMALS).rank(axis="columns", ascending=False)


def _collect_means(tables: Sequence[ScoreTable], metric: str) -> pd.DataFrame:
    means: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for table in tables:
        for row in (row for row in table.rows if row.algorithm_grid.algorithm != UPPER_BOUND):
            label = row.algorithm_grid.label
            for column in table.results.columns:
                if (mean := row.cells[column, metric].mean) is None:
                    continue
                key = table.results.index.dataset, column.site, column.source, column.target
                if means[key].setdefault(label, mean) != mean:
                    raise InputError(
                        f"--report ranks: {table.results.index.name} and another sweep have different scores for "
                        f"{label} on {column.title}; choose between them with --sweep"
                    )
    index = pd.MultiIndex.from_tuples(list(means), names=["dataset", "site", "source", "target"])
    return pd.DataFrame(list(means.values()), index=index)


def compute_rankings(tables: Sequence[ScoreTable]) -> list[Ranking]:
    """Pool the tables by protocol, backbone, stream and selection rule, and rank each pool by each metric."""
    pools = defaultdict(list)
    for table in tables:
        for metric in table.metrics:
            pools[table.results.index.protocol, table.backbone, table.stream, table.rule, metric].append(table)
    rankings = []
    for (*_, metric), pool in pools.items():
        grids = [row.algorithm_grid for table in pool for row in table.rows]
        titles = {grid.label: grid.title for grid in grids if grid.algorithm != UPPER_BOUND}
        ranks = rank_algorithms(_collect_means(pool, metric), METRICS[metric].sign)
        if ranks.shape[1] > 1:
            rankings.append(Ranking(pool, metric, ranks, titles))
    if not rankings:
        raise InputError(
            "--report ranks requires two methods that have a score on every target; narrow it with --sweep or --target"
        )
    return rankings


def build_rank_report(rankings: Sequence[Ranking]) -> Report:
    """Return a table for each ranking: algorithms by their mean rank on each dataset and overall."""
    layouts, records = [], []
    for ranking in rankings:
        first, by_dataset = ranking.tables[0], ranking.ranks.groupby(level="dataset", sort=False).mean()
        statistic, p_value = ranking.friedman_test or (None, None)
        fields = {
            "protocol": first.results.index.protocol,
            "backbone": first.backbone,
            "stream": first.stream,
            "selection": first.rule,
            "metric": ranking.metric,
            "sites": len(ranking.ranks),
            "friedman_statistic": statistic,
            "friedman_p": p_value,
            "critical_difference": ranking.critical_difference,
        }
        rows = []
        for label, mean_rank in ranking.mean_ranks.items():
            cells = (format_number_cell(rank, 2) for rank in (*by_dataset[str(label)], mean_rank))
            rows.append([FormattedCell(ranking.titles[str(label)]), *cells])
            records.append({"algorithm": label, "mean_rank": mean_rank} | fields)
        header = [("", ["Method"]), ("Mean rank", [*by_dataset.index, "All sites"])]
        notes = list(dict.fromkeys(*captions.list_excluded_runs(table) for table in ranking.tables))
        layouts.append(TableLayout(ranking.title, ranking.caption, header, [Section("", rows)], notes, first.rule))
    return Report(layouts, records)
