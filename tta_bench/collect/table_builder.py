"""Builds score tables from the DataFrame of scores, by selection, aggregation and tests."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from tta_bench.collect import aggregation
from tta_bench.collect.bootstrap import Bootstrap
from tta_bench.collect.columns import plan_columns
from tta_bench.collect.comparisons import add_comparisons
from tta_bench.collect.inactivity import find_inactive_runs
from tta_bench.collect.options import ReportOptions, resolve_metrics, resolve_rules
from tta_bench.collect.predictions import Subgroup, list_subgroups, load_subgroup_predictions
from tta_bench.collect.reference import Reference
from tta_bench.collect.results import Column, SweepResults
from tta_bench.collect.score_table import ScoreCell, ScoreRow, ScoreTable
from tta_bench.collect.scores import build_scores, compute_run_metric, compute_run_values
from tta_bench.collect.selection import CELL_COLUMNS, SELECTION_RULES, select_settings
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import FORGETTING, UPPER_BOUND, AlgorithmGrid

type _Cells = dict[tuple[str, ...], ScoreCell]
"""By `CELL_COLUMNS` and metric."""
_CELL_KEY = [*CELL_COLUMNS, "metric"]


def build_table_groups(
    results: SweepResults, options: ReportOptions, reference: Reference | None = None
) -> list[list[ScoreTable]]:
    """Return, for each stream and selection rule, the tables of all backbones and subgroups."""
    builder = _TableBuilder(results, options, reference)
    rules = resolve_rules(options.rules, results.index)
    tables = [*builder.build_tables(rule) for rule in rules]
    groups = [
        [table for table in tables if (table.stream, table.rule) == key]
        for key in product(results.index.streams, rules)
    ]
    return [group for group in groups if group]


def _iterate_rows(frame: pd.DataFrame, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(frame[column].tolist() for column in columns), strict=True)


class _TableBuilder:
    """Selects and aggregates all of a sweep's tables at once, because each pandas call has a fixed cost."""

    def __init__(self, results: SweepResults, options: ReportOptions, reference: Reference | None) -> None:
        index = results.index
        self.results, self.options, self.reference = results, options, reference
        self.metrics = resolve_metrics(options.metrics, index)
        self.scores = build_scores(results)
        self.bootstrap = Bootstrap(options.resample_count) if options.resample_count else None
        self.subgroups = list_subgroups(results, options.group_by) if options.group_by else [None]
        if options.baseline is None:
            self.baseline = next((grid for grid in index.methods if grid.algorithm == "source"), None)
        else:
            self.baseline = results.get_algorithm_grid(options.baseline)
        self.published_scores = {}
        if reference and (options.published or index.protocol == "paper") and not options.group_by:
            self.published_scores = {stream: reference.find_scores(results, stream) for stream in index.streams}
        self.column_plans = {
            stream: plan_columns(results, stream, options.average_over, self.published_scores.get(stream))
            for stream in index.streams
        }

    def _list_grids(self, backbone: str, stream: str) -> list[AlgorithmGrid]:
        """Return the reported rows that are planned in this table, then the baseline if it is not among them."""
        grids = {grid.label: grid for grid in (*self.results.algorithm_grids, self.baseline) if grid}
        return [grid for label, grid in grids.items() if self.results.get_entries(backbone, stream, label)]

    def _list_forgetting_columns(self, stream: str) -> list[Column]:
        return [] if self.options.group_by else self.column_plans[stream].forgetting  # the source has no subgroups

    def _select_settings(self, rule_name: str) -> pd.DataFrame:
        """Return `CELL_COLUMNS`, `metric` and `settings_index`."""
        index, rule = self.results.index, SELECTION_RULES[rule_name]
        cells = pd.DataFrame(
            [
                (backbone, stream, grid.label, column.source, column.target, column.site, grid.default, grid.searched)
                for backbone, stream in product(index.backbones, index.streams)
                for grid in self._list_grids(backbone, stream)
                for column in (*self.results.columns, *self._list_forgetting_columns(stream))
            ],
            columns=[*CELL_COLUMNS, "site", "default_index", "searched_count"],
        ).astype(dict.fromkeys([*CELL_COLUMNS, "site"], "str") | {"default_index": "int64"})
        is_searched = self.scores["algorithm"].isin(cells.loc[cells["searched_count"] > 1, "algorithm"].unique())
        candidates = self.scores[is_searched & (self.scores["role"] == rule.role)]
        by_criterion = {}
        for criterion in set(map(self.options.get_criterion, self.metrics)):
            values = METRICS[criterion].sign * compute_run_metric(self.results, candidates, criterion)
            by_criterion[criterion] = select_settings(candidates.assign(criterion=values), cells, rule)
        by_metric = [by_criterion[self.options.get_criterion(metric)].assign(metric=metric) for metric in self.metrics]
        return pd.concat(by_metric, ignore_index=True)

    def _score_runs(self, runs: pd.DataFrame, subgroup: Subgroup | None) -> pd.DataFrame:
        """Add the column `value`, and drop the runs whose predictions could not be read."""
        values = compute_run_values(self.results, runs, subgroup)
        is_retention = runs["role"] == "retention"
        unadapted = compute_run_values(self.results, runs[is_retention], unadapted=True)
        values[is_retention] = unadapted - values[is_retention]
        return runs.assign(value=values)[values.notna() | ~runs["key"].isin(self.results.exclusion_reasons)]

    def _average_targets(self, values: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the values of the averages, and their members as `compute_averages` takes them."""
        members = pd.DataFrame(
            [
                (backbone, stream, metric, member.source, member.target, average.source, average.target)
                for backbone, metric in product(self.results.index.backbones, self.metrics)
                for stream, plan in self.column_plans.items()
                for average, columns in plan.members.items()
                for member in columns
            ],
            columns=["backbone", "stream", "metric", "source", "target", "average_source", "average_target"],
        )
        members = aggregation.exclude_undefined_targets(members, values)
        return aggregation.compute_averages(values, members), members

    def build_tables(self, rule: str) -> Iterator[ScoreTable]:
        selection = self._select_settings(rule)
        scores = self.scores[(self.scores["role"] != "validation") & ~self.scores["failed"]]
        scores = scores.assign(target=scores["target"].where(scores["role"] == "target", FORGETTING))
        selected_runs = scores.merge(selection, on=[*CELL_COLUMNS, "settings_index"]).sort_values("seed", kind="stable")
        is_target = selected_runs["role"] == "target"
        inactive_runs = find_inactive_runs(self.results, selected_runs[is_target])
        for subgroup in self.subgroups:
            runs = self._score_runs(selected_runs, subgroup)
            averages, members = self._average_targets(runs)
            cells = self._build_cells(selection, runs, averages, inactive_runs)
            for backbone, stream in product(self.results.index.backbones, self.results.index.streams):
                is_in_table = (runs["backbone"] == backbone) & (runs["stream"] == stream) & (runs["role"] == "target")
                table = self._create_table(backbone, stream, rule, runs[is_in_table], subgroup, cells)
                if table.rows:
                    table_members = members[(members["backbone"] == backbone) & (members["stream"] == stream)]
                    self._complete_table(table, table_members)
                    yield table

    def _build_cells(
        self, selection: pd.DataFrame, runs: pd.DataFrame, averages: pd.DataFrame, inactive_runs: set[tuple[str, int]]
    ) -> _Cells:
        cells: _Cells = {
            tuple(key): ScoreCell(settings_index=settings_index)
            for settings_index, *key in _iterate_rows(selection, ["settings_index", *_CELL_KEY])
        }
        values = pd.concat([runs[averages.columns], averages], ignore_index=True).dropna(subset="value")
        for seed, value, *key in _iterate_rows(values, ["seed", "value", *_CELL_KEY]):
            cells.setdefault(tuple(key), ScoreCell()).values[seed] = value
        target_runs = runs[runs["role"] == "target"].dropna(subset="value")
        for seed, record_key, collapsed, *key in _iterate_rows(target_runs, ["seed", "key", "collapsed", *_CELL_KEY]):
            cell = cells[tuple(key)]
            cell.record_keys[seed] = record_key
            cell.collapsed |= collapsed
            cell.inactive |= (record_key, cell.settings_index) in inactive_runs

        summary = aggregation.summarize_seeds(values)
        ranked_labels = [grid.label for grid in self.results.algorithm_grids if grid.algorithm != UPPER_BOUND]
        is_ranked = summary["algorithm"].isin(ranked_labels) & (summary["target"] != FORGETTING)
        summary["rank"] = aggregation.rank_cells(summary[is_ranked])
        for mean, std, rank, *key in _iterate_rows(summary, ["mean", "std", "rank", *_CELL_KEY]):
            cell = cells[tuple(key)]
            cell.mean, cell.std = mean, None if math.isnan(std) else std
            cell.rank = int(rank) if rank <= 2 else None
        return cells

    def _create_table(
        self, backbone: str, stream: str, rule: str, runs: pd.DataFrame, subgroup: Subgroup | None, cells: _Cells
    ) -> ScoreTable:
        plan, forgetting = self.column_plans[stream], self._list_forgetting_columns(stream)
        rows = {grid.label: ScoreRow(grid) for grid in self._list_grids(backbone, stream)}
        for label, column, metric in product(rows, (*self.results.columns, *plan.members, *forgetting), self.metrics):
            if cell := cells.get((backbone, stream, label, column.source, column.target, metric)):
                rows[label].cells[column, metric] = cell
        return ScoreTable(
            results=self.results,
            options=self.options,
            backbone=backbone,
            stream=stream,
            rule=rule,
            metrics=self.metrics,
            runs=runs,
            rows=[rows[grid.label] for grid in self.results.algorithm_grids if grid.label in rows],
            baseline=rows.get(self.baseline.label) if self.baseline else None,
            columns=[*plan.targets, plan.average, *forgetting],
            average_column=plan.average,
            published_average_column=plan.published_average,
            published_scores=self.published_scores.get(stream),
            reference=self.reference,
            subgroup=subgroup,
        )

    def _complete_table(self, table: ScoreTable, members: pd.DataFrame) -> None:
        """Add what the averages take from their members' cells, and the tests."""
        if self.bootstrap:
            _add_bootstrap_samples(table, self.bootstrap)
        _add_published_scores(table)
        averaged = set(_iterate_rows(members, ["metric", "source", "target"]))
        for (average, columns), metric in product(self.column_plans[table.stream].members.items(), self.metrics):
            defined_columns = [column for column in columns if (metric, column.source, column.target) in averaged]
            for row in table.computed_rows:
                cell = row.cells[average, metric]
                member_cells = [row.cells[column, metric] for column in defined_columns]
                cell.bootstrap_samples = _average_bootstrap_samples(cell, member_cells)
                if average in self.column_plans[table.stream].targets:  # the members' own marks are not displayed
                    cell.collapsed = any(member.collapsed for member in member_cells)
                    cell.inactive = any(member.inactive for member in member_cells)
                published = [member.published for member in member_cells if member.published is not None]
                if average == table.published_average_column and published and len(published) == len(member_cells):
                    cell.published = fmean(published)
        if self.options.with_tests:
            add_comparisons(table)


def _add_bootstrap_samples(table: ScoreTable, bootstrap: Bootstrap) -> None:
    for row, column, metric in product(table.computed_rows, table.results.columns, table.metrics):
        cell = row.cells[column, metric]
        loaded = [load_subgroup_predictions(table.results, key, table.subgroup) for key in cell.record_keys.values()]
        if cell.settings_index is not None and loaded and all(loaded):
            seeds = list(filter(None, loaded))
            cell.bootstrap_samples = bootstrap.compute_samples(column.site, seeds, cell.settings_index, metric)


def _average_bootstrap_samples(average: ScoreCell, members: Sequence[ScoreCell]) -> np.ndarray | None:
    """Return the mean of the members' samples, if every member has exactly the seeds of the average."""
    samples = [
        member.bootstrap_samples
        for member in members
        if member.bootstrap_samples is not None and member.values.keys() == average.values.keys()
    ]
    return np.mean(samples, axis=0) if samples and len(samples) == len(members) else None


def _add_published_scores(table: ScoreTable) -> None:
    if table.published_scores is None:
        return
    published = table.published_scores.scores.set_index(["backbone", "algorithm", "target", "metric"])["published"]
    scores = published.to_dict()
    for row, column, metric in product(table.rows, table.results.columns, table.metrics):
        row.cells[column, metric].published = scores.get(
            (table.backbone, row.algorithm_grid.label, column.target, metric)
        )
