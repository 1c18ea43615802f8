"""The options of a report, and their validation against a sweep."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tta_bench.collect.selection import SELECTION_RULES
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.metrics import METRICS
from tta_bench.records import RECORDED_METRICS
from tta_bench.storage.sweep_index import SweepIndex


@dataclass(frozen=True)
class ReportOptions:
    """The options of `tta-bench collect`. An item of a sequence may hold several names, separated by commas.

    Attributes:
        rules: Selection rules; by default those of the sweep's protocol.
        criterion: The metric that a rule optimizes, or `each` for the metric being reported.
        metrics: By default the recorded metrics.
        resample_count: Bootstrap resamples; 0 for no intervals.
        published: Compare with published scores under any protocol.
        show_images: Let figures show real images.
        algorithms: The labels of the rows to report; by default all.
        targets: The targets to report; by default all.
        baseline: The label of the row that the others are tested against; by default the source model.
        group_by: A metadata column, each of whose values is scored separately.
        average_over: `corruptions` or `severities`, to merge the columns of corrupted targets.
        report: `scores`, `cost`, `classes`, `ranks` or `recalibration`.
        with_tests: False skips the paired tests between rows.
    """

    rules: Sequence[str] = ()
    criterion: str = "auc"
    metrics: Sequence[str] = ()
    resample_count: int = 0
    published: bool = False
    show_images: bool = False
    algorithms: Sequence[str] = ()
    targets: Sequence[str] = ()
    baseline: str | None = None
    group_by: str | None = None
    average_over: str | None = None
    report: str = "scores"
    with_tests: bool = True

    def get_criterion(self, metric: str) -> str:
        """Return the metric that selects the settings whose `metric` is reported."""
        return metric if self.criterion == "each" else str(self.criterion)


def parse_names(kind: str, raw_values: Sequence[str], known_names: Collection[str]) -> list[str]:
    """Return the distinct names in `raw_values`, splitting at commas each value that is not itself a known name.

    Raises:
        InputError: A name is not in `known_names`.
    """
    names = []
    for raw_value in raw_values:
        names += [raw_value] if raw_value in known_names else [part.strip() for part in raw_value.split(",")]
    for name in names:
        if name not in known_names:
            raise InputError(format_unknown_name(kind, name, known_names))
    return list(dict.fromkeys(names))


def resolve_rules(raw_values: Sequence[str], index: SweepIndex) -> list[str]:
    """Return the requested selection rules, or those of the sweep's protocol."""
    names = parse_names("selection rule", raw_values, [*SELECTION_RULES, "all"])
    if "all" in names:
        return list(SELECTION_RULES)
    return names or (["oracle", "default"] if index.protocol == "paper" else ["default"])


def resolve_metrics(raw_values: Sequence[str], index: SweepIndex) -> list[str]:
    """Return the requested metrics, or the recorded ones. `all` stands for those that apply to the sweep's classes."""
    reasons = {
        name: metric.get_inapplicable_reason(len(index.classes), index.graded) for name, metric in METRICS.items()
    }
    names = parse_names("metric", raw_values, [*METRICS, "all"])
    if "all" in names:
        return [name for name, reason in reasons.items() if reason is None]
    for name in names:
        if reasons[name]:
            raise InputError(f"the sweep {index.name} has no {name}: {reasons[name]}")
    return names or list(RECORDED_METRICS)
