"""PACS under leave-one-domain-out, beside the ERM row that DomainBed publishes."""

from tta_bench.collect.table_layout import FormattedCell, Report, Section, format_number_cell
from tta_bench.leaderboard import ranking
from tta_bench.leaderboard.results import BackboneResults
from tta_bench.leaderboard.tables import create_layout

DOMAINBED_ERM = {"art_painting": 84.7, "cartoon": 80.8, "photo": 97.2, "sketch": 79.3}
"""Accuracy with selection on the training domains, from domainbed/results/2020_10_06_7df6f06/results.tex."""
_DESCRIPTION = (
    "Accuracy in percent on each domain, with source models that were trained on the other domains, averaged over "
    "seeds. PACS is not medical, and is in no other table. The source model corresponds to DomainBed's ERM, but that "
    "row is a ResNet-50 at 224 pixels with frozen BatchNorm statistics, colour augmentation and 5,000 steps, is the "
    "best of 20 random settings by validation accuracy, and is scored on 80% of each domain. Here one setting is "
    "trained, classes are drawn equally often, and the step is chosen by validation AUC."
)


def build_outside_check_report(results: BackboneResults, stream: str) -> Report:
    """Return algorithms by held-out domains, best average first. An algorithm that lacks a run has no average."""
    runs = ranking.select_runs(results, stream)
    accuracies = ranking.average_seeds(runs, "accuracy").droplevel(["task", "source"], axis="columns")
    accuracies = accuracies.loc[ranking.rank_algorithms(accuracies).index]
    domains = list(accuracies.columns)
    accuracies.loc["DomainBed's ERM"] = [DOMAINBED_ERM.get(domain, float("nan")) for domain in domains]
    accuracies["average"] = accuracies.mean(axis="columns", skipna=False)
    *labels, published_label = accuracies.index
    titles = {label: grid.title for label, grid in results.algorithm_grids.items()}
    rows, records = [], []
    for label in (published_label, *labels):
        rows.append([FormattedCell(titles.get(label, label)), *map(format_number_cell, accuracies.loc[label])])
        backbone = results.backbone if label in titles else "resnet50"
        records.append({"backbone": backbone, "stream": stream, "algorithm": label} | accuracies.loc[label].to_dict())
    sections = [Section("published", rows[:1]), Section(results.backbone, rows[1:])]
    title = f"Outside check on PACS: {results.backbone}, {stream} stream"
    return Report(
        [create_layout(results, title, _DESCRIPTION, [("", ["Method", *domains, "Average"])], sections)], records
    )
