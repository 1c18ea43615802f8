"""Resolution of a dataset's classes from its labels and the `classes` and `grades` keys."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tta_bench.core.errors import InputError
from tta_bench.data.class_order import infer_severity_order, is_healthy_class, sort_class_names
from tta_bench.data.config import DatasetConfig
from tta_bench.data.datasets import Dataset
from tta_bench.data.labels import find_multi_labels, find_probable_typos, get_class_key, normalize_label, parse_number
from tta_bench.data.sites import Sample


@dataclass(frozen=True)
class ResolvedClasses:
    """A dataset's classes.

    Attributes:
        names: The order of labels and scores: by severity where that is known, with the positive class last.
        output_order: The order of an imported checkpoint's outputs, or [] if no order was listed.
        graded: Whether `names` is known to be in order of severity.
    """

    names: list[str]
    output_order: list[str]
    graded: bool


def resolve_classes(
    config: DatasetConfig, dataset: Dataset, samples: Mapping[str, Sequence[Sample]], has_imported_checkpoint: bool
) -> ResolvedClasses:
    """Determine the classes and their order, and check every site's labels against them.

    Args:
        config: The `dataset` key.
        dataset: The result of `config.open_dataset`.
        samples: The images of the source sites and the targets, by site name.
        has_imported_checkpoint: Whether `config.classes` gives the output order of another program's checkpoint, and
            therefore says nothing about severity.
    """
    source_samples = [sample for name in dataset.source for sample in samples[name]]
    source_classes = sort_class_names(sample.label for sample in source_samples)
    listed_classes = list(dataset.classes) or [normalize_label(name) for name in config.grades]
    if len(source_classes) < 2:
        raise InputError(f"the source has only the class {source_classes[0]!r}; training requires at least two")
    if not listed_classes:
        _check_source_labels(source_samples)
    _check_labels_are_classes(samples, source_classes, listed_classes or source_classes)
    output_order = list(dataset.classes if config.classes else dataset.output_classes or dataset.classes)
    if config.grades:
        return ResolvedClasses(_order_by_grades(listed_classes, config.grades), output_order, graded=True)
    if not listed_classes:
        return _order_unlisted_classes(source_classes)
    if not config.classes:
        is_graded = _are_numbers(listed_classes) if dataset.graded is None else dataset.graded
        return ResolvedClasses(listed_classes, output_order, is_graded)
    severity_order = infer_severity_order(listed_classes)
    if has_imported_checkpoint:
        return ResolvedClasses(severity_order or listed_classes, output_order, graded=severity_order is not None)
    # The list is the order of severity, unless the names contradict that.
    is_contradicted = severity_order not in (None, listed_classes) or (
        not is_healthy_class(listed_classes[0]) and any(map(is_healthy_class, listed_classes))
    )
    return ResolvedClasses(listed_classes, output_order, graded=len(listed_classes) == 2 or not is_contradicted)


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(parse_number(name) is not None for name in classes)


def _order_unlisted_classes(classes: list[str]) -> ResolvedClasses:
    severity_order = infer_severity_order(classes)
    if len(classes) > 2:
        return ResolvedClasses(classes, [], graded=severity_order == classes)
    if severity_order is None:
        raise InputError(
            f"the positive class of {classes[0]!r} and {classes[1]!r} is not certain; list both under dataset.classes, "
            "with the positive class second"
        )
    return ResolvedClasses(severity_order, [], graded=True)


def _order_by_grades(classes: Sequence[str], grades: Sequence[str]) -> list[str]:
    ranks = {get_class_key(name): rank for rank, name in enumerate(grades)}
    if ranks.keys() != set(map(get_class_key, classes)):
        raise InputError(
            f"dataset.grades is [{', '.join(grades)}]; expected an order of dataset.classes, [{', '.join(classes)}]"
        )
    return sorted(classes, key=lambda name: ranks[get_class_key(name)])


def _check_source_labels(source_samples: Sequence[Sample]) -> None:
    """Reject labels that are probably not classes. The source defines the classes, so each would become one."""
    label_counts = Counter(sample.label for sample in source_samples)
    key_counts: Counter[str] = Counter()
    for label, count in label_counts.items():
        key_counts[get_class_key(label)] += count
    reasons = {typo: f"looks like a typo of {name!r}" for typo, name in find_probable_typos(key_counts).items()}
    numeric_keys = {key for key in key_counts if parse_number(key) is not None}
    if len(numeric_keys) > 1:
        reasons |= dict.fromkeys(key_counts.keys() - numeric_keys, "is not a number, unlike the other classes")
    for label in find_multi_labels(label_counts):
        reasons[get_class_key(label)] = "is multi-label, but each image must have exactly one class"
    for sample in source_samples if reasons else ():
        if reason := reasons.get(get_class_key(sample.label)):
            advice = "correct it, or list all classes under dataset.classes"
            raise InputError(f"the source's label {sample.label!r} {reason} (see {sample.path}); {advice}")


def _check_labels_are_classes(
    samples: Mapping[str, Sequence[Sample]], source_classes: Sequence[str], classes: Sequence[str]
) -> None:
    source_keys, class_keys = set(map(get_class_key, source_classes)), set(map(get_class_key, classes))
    for name, site_samples in samples.items():
        for label, path in {sample.label: sample.path for sample in site_samples}.items():
            key = get_class_key(label)
            if key not in source_keys or key not in class_keys:
                owner = "dataset.classes" if key in source_keys else "the source"
                kind = "multi-label class" if label in find_multi_labels([label, *classes]) else "class"
                raise InputError(f"the site {name!r} has the {kind} {label!r}, which {owner} lacks (see {path})")
