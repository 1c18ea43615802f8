"""Stored predictions, joined with the path and metadata of each image."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tta_bench.collect.results import Entry, SweepResults, load_results
from tta_bench.core.arrays import IntArray
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.records import Predictions
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import SiteFile, read_site_file

MAX_SUBGROUP_COUNT = 50


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The images that have `value` in the metadata column `column`. `site_files` is by target name."""

    column: str
    value: str
    site_files: Mapping[str, SiteFile]

    @property
    def title(self) -> str:
        return f"{self.column} = {self.value or '(empty)'}"


def find_site_indices(predictions: Predictions, site_file: SiteFile) -> IntArray:
    """Return each predicted image's index in `site_file`, shape [image_count]."""
    if predictions.site_indices is not None:
        return predictions.site_indices
    # An old record is joined on file hash and label. Identical files are matched in order of occurrence.
    predicted, stored = (
        pd.DataFrame({"file_hash": file_hashes.tolist(), "label": labels})
        for file_hashes, labels in ((predictions.images, predictions.labels), (site_file.file_hashes, site_file.labels))
    )
    for frame in (predicted, stored):
        frame["occurrence"] = frame.groupby(["file_hash", "label"]).cumcount()
    return predicted.merge(stored.reset_index(), how="left")["index"].to_numpy(dtype=int)


def has_metadata_column(results: SweepResults, column: str) -> bool:
    """Return whether any of the reported targets has the metadata column `column`."""
    site_keys = {results.target_sites[table_column.target].key for table_column in results.columns}
    site_files = (read_site_file(results.output_directory, key) for key in site_keys)
    return any(site_file is not None and column in site_file.metadata for site_file in site_files)


def list_subgroups(results: SweepResults, column: str) -> list[Subgroup]:
    """Return a subgroup for each value that a metadata column has on the reported targets."""
    site_files = {}
    for target in dict.fromkeys(table_column.target for table_column in results.columns):
        site_key = results.target_sites[target].key
        if (site_file := read_site_file(results.output_directory, site_key)) is None:
            raise InputError(f"--group-by {column}: {results.output_directory.get_site_path(site_key)} is missing")
        site_files[target] = site_file
    known_columns = dict.fromkeys(name for site_file in site_files.values() for name in site_file.metadata)
    if column not in known_columns:
        raise InputError(
            f"--group-by, sweep {results.index.name}: {format_unknown_name('metadata column', column, known_columns)} "
            "(to add a column, list it under dataset.columns.metadata and run the sweep again)"
        )
    values = {str(value) for site_file in site_files.values() for value in _get_metadata(site_file, column)}
    if len(values) > MAX_SUBGROUP_COUNT:
        raise InputError(
            f"--group-by {column}: the column has {len(values)} distinct values, and the limit is "
            f"{MAX_SUBGROUP_COUNT}; add a column of ranges to the manifest"
        )
    ordered_values = pd.Series(sorted(values)).sort_values(
        key=lambda texts: pd.to_numeric(texts, errors="coerce"), kind="stable"
    )
    return [Subgroup(column, value, site_files) for value in ordered_values]


def _get_metadata(site_file: SiteFile, column: str) -> np.ndarray:
    return site_file.metadata.get(column, np.full(len(site_file.labels), ""))


def load_subgroup_predictions(results: SweepResults, key: str, subgroup: Subgroup | None) -> Predictions | None:
    """Return a record's predictions for the images in `subgroup`, or None if there are none."""
    predictions = results.load_predictions(key)
    if predictions is None or subgroup is None:
        return predictions
    site_file = subgroup.site_files[results.targets_by_key[key]]
    site_indices = find_site_indices(predictions, site_file)
    mask = _get_metadata(site_file, subgroup.column)[site_indices] == subgroup.value
    if not mask.any():
        return None
    return Predictions(
        probabilities=predictions.probabilities[:, mask],
        unadapted=predictions.unadapted[mask],
        labels=predictions.labels[mask],
        images=predictions.images[mask],
        groups=predictions.groups[mask],
        folds=predictions.folds[mask],
        site_indices=site_indices[mask],
    )


def filter_candidates[Parent, Item](
    candidates: list[tuple[Parent, Item, dict[str, Any]]], requested: Mapping[str, object]
) -> list[tuple[Parent, Item, dict[str, Any]]]:
    """Return the (sweep, entry, fields) candidates whose fields equal `requested` as text. None matches everything.

    Raises:
        InputError: No candidate matches. The message names the first field that excludes them all.
    """
    for name, value in requested.items():
        known_values = dict.fromkeys(str(fields[name]) for *_, fields in candidates)
        if value is not None:
            candidates = [candidate for candidate in candidates if str(candidate[2][name]) == str(value)]
        if not candidates:
            raise InputError(format_unknown_name(name, str(value), known_values))
    return candidates


def find_entry(sweeps: Sequence[SweepResults], **requested: Any) -> tuple[SweepResults, Entry]:
    """Return the one planned target record that has the requested values of `sweep` and of the fields of `Entry`.

    A value of None matches everything. Several sweeps that share one record are not ambiguous.

    Raises:
        InputError: No record matches, or several do.
    """
    candidates = [
        (results, entry, {"sweep": results.index.name, **entry._asdict()})
        for results in sweeps
        for entry in results.entries
        if entry.role == "target"
    ]
    candidates = filter_candidates(candidates, requested)
    if len({entry.key for _, entry, _ in candidates}) > 1:
        choices = {name: list(dict.fromkeys(fields[name] for *_, fields in candidates)) for name in requested}
        descriptions = [f"{name}= one of {values}" for name, values in choices.items() if len(values) > 1]
        raise InputError(f"several records match; pass {' and '.join(descriptions) or 'a directory with one protocol'}")
    return candidates[0][:2]


def load_predictions(
    output_directory: str | os.PathLike[str],
    *,
    algorithm: str,
    target: str,
    seed: int,
    settings_index: int | None = None,
    sweep: str | None = None,
    source: str | None = None,
    backbone: str | None = None,
    stream: str | None = None,
) -> pd.DataFrame:
    """Return one run's predictions, with a row for each image in order of arrival.

    The arguments are values of the columns of `load_scores`. `sweep`, `source`, `backbone` and `stream` are required
    only where the directory holds several. Without `settings_index`, the run is that of the default settings.

    Returns:
        The columns `path`, `label` (the class name), `probability_<class>` and the manifest's metadata. A metadata
        column is text, and is named `metadata_<name>` if another column has its name. Without the directory `sites/`,
        `path` is empty and there is no metadata.

    Raises:
        InputError: No run or several runs match, or the run is missing, stale, corrupt or failed.
    """
    results, entry = find_entry(
        load_results(OutputDirectory(Path(output_directory).expanduser()), seed=seed),
        sweep=sweep,
        algorithm=algorithm,
        target=target,
        source=source,
        backbone=backbone,
        stream=stream,
        seed=seed,
    )
    description = f"{algorithm} on {target}, seed {seed}"
    if (predictions := results.load_predictions(entry.key)) is None:
        raise InputError(f"{description} has no current record ({results.exclusion_reasons[entry.key]})")
    runs = results.records[entry.key].runs
    if settings_index is None:
        settings_index = next(grid.default for grid in results.index.methods if grid.label == entry.algorithm)
    if settings_index not in range(len(runs)):
        raise InputError(f"settings_index is {settings_index!r}; {algorithm} has the indices 0 to {len(runs) - 1}")
    if error := runs[settings_index].error:
        raise InputError(f"{description} failed with settings_index {settings_index}: {error}")

    classes = results.index.classes
    columns: dict[str, Any] = {"path": None, "label": np.array(classes)[predictions.labels]}
    for name, probabilities in zip(classes, predictions.probabilities[settings_index].T, strict=True):
        columns[f"probability_{name}"] = probabilities
    if site_file := read_site_file(results.output_directory, results.target_sites[entry.target].key):
        site_indices = find_site_indices(predictions, site_file)
        columns["path"] = site_file.paths[site_indices]
        for name, values in site_file.metadata.items():
            columns[f"metadata_{name}" if name in columns else name] = values[site_indices]
    return pd.DataFrame(columns)
