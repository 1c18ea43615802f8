"""Lists the registries, and generates docs/algorithms.md from the algorithms' declarations."""

import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tta_bench.algorithms import Adapter, algorithms
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.trainable import Trains
from tta_bench.data.datasets import datasets
from tta_bench.models.backbones import backbones
from tta_bench.resources import list_shipped_sweeps

_OVERVIEW_COLUMNS = (
    "Method",
    "Trains",
    "Passes per image",
    "Needs BatchNorm",
    "Source data",
    "Predicts",
    "Checked against official code",
)
_UNDECLARED = "not declared"
_INTRODUCTION = """\
- **Passes per image** is the largest number of forward and backward passes through the backbone for one image, at the
  default settings. A sweep computes the frozen backbone's features once, for all the methods that use them.
- A method that **needs BatchNorm** is refused on a backbone without it. The others use whichever normalisation layers
  the backbone has.
- **Source data** means the source's validation images, or statistics of them that a sweep saves in the checkpoint.
- **Predicts** says whether a batch's output is computed before or after that batch changes what the method keeps for
  later batches. With several `steps`, "before" means before the last step.
- A method that is **checked against official code** reproduces outputs of the public implementation within 1e-4, on
  the cases in `tests/reference_vectors`. Those cases replace random augmentations with fixed ones.

Every method receives each image once, without its label and with dropout off, and starts afresh for each stream and
setting. If a method's filter selects no sample of a batch, there is no update. If a BatchNorm layer receives only one
value for each channel, it does not use that batch's statistics. A name that ends in `-clf` is the form that the
FunOTTA paper marks with †, which trains only the last layer. K is the number of classes.

The sections below give each method's settings, and how it departs from its paper or public code. `make docs` generates
this page from the code, and `tta-bench list settings` prints it."""


def format_registry_listing(kind: str) -> str:
    """Return the text that `tta-bench list` prints.

    Args:
        kind: "algorithms", "datasets", "backbones" or "sweeps" for names with a one-line description each, or
            "settings" for the algorithm reference in Markdown.
    """
    if kind == "settings":
        return "\n".join(_generate_algorithm_reference()).rstrip()
    if kind == "sweeps":
        paths = list_shipped_sweeps().values()
        descriptions = {path.stem: _get_first_line(path.read_text("utf-8")).removeprefix("# ") for path in paths}
    else:
        registry: Any = {"algorithms": algorithms, "datasets": datasets, "backbones": backbones}[kind]
        descriptions = {name: _get_first_line(_get_docstring(registry[name])) for name in registry}
    width = max(map(len, descriptions))
    lines = [f"{name:{width}}  {description}" for name, description in descriptions.items()]
    if kind == "backbones":
        lines.append("Any other timm model goes by its timm name.")
    return "\n".join(lines)


def get_backbone_passes(algorithm: type[Adapter]) -> tuple[int, int] | None:
    """Return the most forward and backward passes for one image at the default settings, or None if undeclared."""
    if not algorithm.needs_backbone:
        return len(algorithm.views), 0
    if algorithm.backbone_passes is None and algorithm.trains not in {None, Trains.NOTHING}:
        return 1, 1
    return algorithm.backbone_passes


def _generate_algorithm_reference() -> Iterator[str]:
    yield from ["# Algorithms", ""]
    yield from _generate_table(_OVERVIEW_COLUMNS, map(_make_overview_row, algorithms))
    yield from [_INTRODUCTION, ""]
    for name in algorithms:
        algorithm = algorithms[name]
        yield from [f"## `{name}`", "", _get_docstring(algorithm), ""]
        rows = [
            (
                f"`{key}`",
                _format_value(field.default),
                ", ".join(map(_format_value, algorithm.grid.get(key, ()))),
                field.description or "",
            )
            for key, field in algorithm.Settings.model_fields.items()
        ]
        if rows:
            yield from _generate_table(("Setting", "Default", "Grid", "Meaning"), rows)


def _make_overview_row(name: str) -> tuple[str, ...]:
    algorithm = algorithms[name]
    return (
        f"[`{name}`](#{name})",
        _describe_trained_parameters(algorithm),
        _describe_passes(algorithm),
        "yes" if algorithm.needs_batch_norm else "no",
        algorithm.source_data.value,
        _describe_prediction_order(algorithm),
        "yes" if algorithm.matches_official_code else "no",
    )


def _describe_trained_parameters(algorithm: type[Adapter]) -> str:
    if algorithm.trains is None:
        return _UNDECLARED
    if not algorithm.trained_extras:
        return str(algorithm.trains.value)
    if algorithm.trains is Trains.NOTHING:
        return algorithm.trained_extras
    return f"{algorithm.trains.value}, and {algorithm.trained_extras}"


def _describe_prediction_order(algorithm: type[Adapter]) -> str:
    if algorithm.prediction_order is None:
        return _UNDECLARED
    if algorithm.prediction_order is PredictionOrder.STATELESS and algorithm.trains not in {None, Trains.NOTHING}:
        return "after its update, which it then discards"
    return str(algorithm.prediction_order.value)


def _describe_passes(algorithm: type[Adapter]) -> str:
    if (passes := get_backbone_passes(algorithm)) is None:
        return _UNDECLARED
    forward_count, backward_count = passes
    return f"{forward_count} forward, {backward_count} backward" if backward_count else f"{forward_count} forward"


def _generate_table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |"
    yield "|" + "---|" * len(columns)
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""


def _get_docstring(entry: object) -> str:
    return inspect.cleandoc(entry.__doc__ or "")


def _get_first_line(text: str) -> str:
    return text.partition("\n")[0]


def _format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value).strip('"')
