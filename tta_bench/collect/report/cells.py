"""`--report scores` as records, for CSV and JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

from tta_bench.collect.report import captions
from tta_bench.collect.report.delong import compute_delong_comparisons
from tta_bench.collect.report.scores import count_images
from tta_bench.collect.score_table import ScoreTable


def get_table_fields(table: ScoreTable) -> dict[str, Any]:
    """Return the fields that identify a table."""
    index = table.results.index
    fields = {
        "sweep": index.name,
        "dataset": index.dataset,
        "synthetic": index.synthetic,
        "protocol": index.protocol,
        "source": table.results.source_name,
        "backbone": table.backbone,
        "stream": table.stream,
        "selection": table.rule,
        "criterion": table.options.criterion,
    }
    if table.subgroup:
        fields |= {"group_by": table.subgroup.column, "group": table.subgroup.value}
    return fields


def _iterate_cells(table: ScoreTable) -> Iterator[dict[str, Any]]:
    columns = list(dict.fromkeys(filter(None, [*table.columns, table.published_average_column])))
    image_counts = {column: count_images(table, column) for column in columns} if table.subgroup else {}
    for row, column, metric in product(table.rows, columns, table.metrics):
        grid, cell = row.algorithm_grid, row.cells[column, metric]
        low, high = cell.interval or (None, None)
        yield {
            "source": column.source,
            "algorithm": grid.label,
            "target": column.target,
            "metric": metric,
            "mean": cell.mean,
            "std": cell.std,
            "n": len(cell.values),
            "low": low,
            "high": high,
            "rank": cell.rank,
            "stars": cell.star_count,
            "collapsed": cell.collapsed,
            "published": cell.published,
            "difference": cell.published_difference,
            "settings_allowed": grid.searched,
            "setting": None if cell.settings_index is None else grid.settings[cell.settings_index],
            "no_effect": cell.inactive,
            **({"images": image_counts[column]} if table.subgroup else {}),
            "by_seed": cell.values,
        }


def list_cell_records(tables: Sequence[ScoreTable]) -> list[dict[str, Any]]:
    """Return a flat record for each cell."""
    records = [get_table_fields(table) | cell for table in tables for cell in _iterate_cells(table)]
    for record in records:
        del record["by_seed"]
    return records


def list_table_records(tables: Sequence[ScoreTable]) -> list[dict[str, Any]]:
    """Return a nested record for each table, with each seed's value and the tests."""
    return [
        {
            **get_table_fields(table),
            "caption": captions.format_caption(table),
            "cells": list(_iterate_cells(table)),
            "best_against_second": list(map(asdict, table.best_against_second)),
            "against_source": list(map(asdict, table.against_baseline)),
            "delong": list(map(asdict, compute_delong_comparisons(table) or ())),
            "notes": [*captions.list_excluded_runs(table), *captions.list_footnotes(table)],
        }
        for table in tables
    ]
