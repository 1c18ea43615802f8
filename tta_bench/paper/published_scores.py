"""The FunOTTA paper's scores, matched to a sweep's rows by algorithm and settings."""

from functools import cache

import pandas as pd

from tta_bench.collect.reference import PublishedScores
from tta_bench.collect.results import SweepResults
from tta_bench.paper.published_counts import MIN_COMPARABLE_SHARE, get_published_counts, list_comparable_targets
from tta_bench.resources import PACKAGE_DATA_DIRECTORY
from tta_bench.storage.sweep_index import UPPER_BOUND, AlgorithmGrid

PAPER_BACKBONES = {
    "resnet18": "resnet18",
    "resnet18.tv_in1k": "resnet18",
    "resnet50": "resnet50",
    "resnet50.tv_in1k": "resnet50",
}
"""The backbone in published.csv, by registered name."""
_MAIN_TABLES = {"dr": 3, "glaucoma": 4, "dr-ls": 7}
_ABLATION_TABLES = {"dr": 5, "glaucoma": 6}
_MAIN_ROWS = {
    "source": "Source",
    "tent-clf": "TENT",
    "pl-clf": "PL",
    "shot-clf": "SHOT",
    "t3a": "T3A",
    "tast": "TAST",
    "unidg": "UniDG",
    "deyo-clf": "DeYO",
    "tnn": "TNN",
    "eata-clf": "EATA",
    "sar-clf": "SAR",
    "funotta": "FunOTTA",
    UPPER_BOUND: "Upper bound",
}
_ABLATION_ROWS = {
    "FunOTTA without CCL and DAL": {"contrastive_weight": 0, "alignment_weight": 0},
    "FunOTTA without DAL": {"alignment_weight": 0},
    "FunOTTA without CCL": {"contrastive_weight": 0},
}


@cache
def _load_published_scores() -> pd.DataFrame:
    scores = pd.read_csv(PACKAGE_DATA_DIRECTORY / "published.csv")
    return scores.rename(columns={"backbone": "paper_backbone", "algorithm": "paper_row", "mean": "published"})


def _find_paper_row(grid: AlgorithmGrid) -> str | None:
    """Return the row of published.csv that has this algorithm and these fixed settings."""
    if not grid.changed or grid.algorithm == UPPER_BOUND:
        return _MAIN_ROWS.get(grid.algorithm)
    if grid.algorithm == "funotta":
        return next((name for name, settings in _ABLATION_ROWS.items() if settings == grid.changed), None)
    return None


def _match_rows(results: SweepResults) -> pd.DataFrame:
    """Return `algorithm` (a label of the sweep), and the `paper_row` and `table` that it corresponds to."""
    dataset = results.index.dataset
    paper_rows = {grid.label: row for grid in results.index.methods if (row := _find_paper_row(grid))}
    ablation_table_rows = set(_ABLATION_ROWS)
    # Both kinds of table have a row for the full method. It is compared with the table of the sweep's other rows.
    other_rows = set(paper_rows.values()) - {_MAIN_ROWS[name] for name in ("source", "funotta", UPPER_BOUND)}
    if other_rows and other_rows <= ablation_table_rows and dataset in _ABLATION_TABLES:
        ablation_table_rows.add(_MAIN_ROWS["funotta"])
    matches = [
        (label, row, table)
        for label, row in paper_rows.items()
        if (table := (_ABLATION_TABLES if row in ablation_table_rows else _MAIN_TABLES).get(dataset))
    ]
    return pd.DataFrame(matches, columns=["algorithm", "paper_row", "table"]).astype({"table": int})


def _match_backbones(results: SweepResults) -> pd.DataFrame:
    """Return `backbone` (a label of the sweep) and `paper_backbone`, by the registered name in its records."""
    names = {
        entry.backbone: results.records[entry.key].backbone for entry in results.entries if entry.key in results.records
    }
    matches = [(label, PAPER_BACKBONES[name]) for label, name in names.items() if name in PAPER_BACKBONES]
    return pd.DataFrame(matches, columns=["backbone", "paper_backbone"], dtype="str")


def find_published_scores(results: SweepResults, stream: str) -> PublishedScores | None:
    """Return the paper's scores for a sweep of one of its datasets and sources, on its shuffled stream."""
    if not get_published_counts(results) or stream != "shuffled":
        return None
    scores = _load_published_scores().merge(_match_rows(results)).merge(_match_backbones(results))
    if scores.empty:
        return None
    table_numbers = list(map(str, sorted(scores["table"].unique())))
    tables = f"Table{'s' if len(table_numbers) > 1 else ''} {' and '.join(table_numbers)}"
    comparable_targets = list_comparable_targets(results)
    criterion = f"at least {MIN_COMPARABLE_SHARE:.0%} of the published count in every class, and no more"
    if comparable_targets:
        averages = f"Both averages are over the comparable targets ({criterion}): {', '.join(comparable_targets)}."
    else:
        averages = f"There is no average, because no target is comparable ({criterion})."
    caption = (
        f"Ours / the FunOTTA paper's {tables} (difference), in percent. The paper's scores are quoted, and were chosen "
        f"with target labels. {averages}"
    )
    return PublishedScores(scores, comparable_targets, caption)
