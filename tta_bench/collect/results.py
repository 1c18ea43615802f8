"""Loads a sweep's current records, and reports the missing, corrupt and stale ones."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.garbage_collection import pause_collection
from tta_bench.records import Predictions, Record, read_predictions, read_record
from tta_bench.storage.documents import CorruptFileError
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.staleness import find_stale_entries
from tta_bench.storage.sweep_index import AlgorithmGrid, Role, SiteSummary, SweepIndex, read_indexes

_SCHEME_SOURCE_NAMES = {"leave-one-domain-out": "all other sites", "all-pairs": "each other site"}


class Entry(NamedTuple):
    """A planned record, the job that writes it, and its position in the tables.

    `algorithm` is the row's label. `site` is `target`, or for a corrupted target the site whose images it corrupts.
    """

    key: str
    job: str
    backbone: str
    stream: str
    algorithm: str
    source: str
    target: str
    site: str
    role: Role
    seed: int


class Column(NamedTuple):
    """A column of a table, identified by `source` and `target`. `site` is empty for an average or for forgetting."""

    source: str
    target: str
    title: str
    site: str = ""


class SweepResults:
    """The current records of one sweep.

    Args:
        output_directory: The directory that holds the records.
        indexes: The sweep's indexes, one for each source.
        all_indexes: Every index in the directory. A later one can show that a record is stale.
        seed: Read only the records of this seed. `entries` still has every seed.

    Attributes:
        index: The first index, with the algorithms, backbones, streams and seeds of all.
        records: The current records, by key.
        exclusion_reasons: Why a planned record is not used, by key.
        algorithm_grids: The rows to report.
        columns: The (source, target) pairs to report.
        metric_cache: The scores that have been computed from predictions, which all views share.
    """

    def __init__(
        self,
        output_directory: OutputDirectory,
        *indexes: SweepIndex,
        all_indexes: Sequence[SweepIndex] = (),
        seed: int | None = None,
    ) -> None:
        self.output_directory = output_directory
        self.indexes = sorted(indexes, key=lambda index: index.source_name)
        self.index = _combine_indexes(self.indexes)
        self.source_name = _SCHEME_SOURCE_NAMES.get(self.index.scheme, self.index.source_name)
        self.sites = {site.name: site for index in self.indexes for site in (*index.source, *index.targets)}
        self.target_sites = {site.name: site for index in self.indexes for site in index.targets}
        self.algorithm_grids = list(self.index.methods)
        self.all_columns = [self._make_column(index, site) for index in self.indexes for site in index.targets]
        if self.index.scheme == "leave-one-domain-out":
            self.all_columns.sort(key=lambda column: column.site)
        self.columns = list(self.all_columns)
        self.entries: list[Entry] = []
        self.records: dict[str, Record] = {}
        self.exclusion_reasons: dict[str, str] = {}
        self.metric_cache: dict[Hashable, float] = {}
        self._entries_by_row: dict[tuple[str, str, str, Role], list[Entry]] = defaultdict(list)
        self._read_predictions = lru_cache(maxsize=16)(self._read_predictions_uncached)
        with pause_collection():  # records have many small containers, and no reference cycle
            for index in self.indexes:
                self._load_index(index, find_stale_entries(index, all_indexes), seed)
        self._exclude_retrained_models()
        self.targets_by_key = {entry.key: entry.target for entry in self.entries}

    def _make_column(self, index: SweepIndex, site: SiteSummary) -> Column:
        title = f"{index.source_name} → {site.name}" if index.scheme == "all-pairs" else site.name
        return Column(index.source_name, site.name, title, site.base_site or site.name)

    def _load_index(self, index: SweepIndex, stale_reasons: dict[str, str], seed: int | None) -> None:
        base_sites = {site.name: site.base_site for site in index.targets}
        source = index.source_name
        for stored in index.entries:
            site = base_sites.get(stored.target) or stored.target
            row = stored.backbone, stored.stream, stored.method
            entry = Entry(stored.key, stored.job, *row, source, stored.target, site, stored.role, stored.seed)
            self.entries.append(entry)
            self._entries_by_row[*row, entry.role].append(entry)
            if entry.key in stale_reasons:
                self.exclusion_reasons[entry.key] = stale_reasons[entry.key]
            elif entry.key not in self.records and (seed is None or str(seed) == str(entry.seed)):
                self._load_record(entry.key, entry.job)

    def _load_record(self, key: str, job_key: str) -> None:
        try:
            self.records[key] = read_record(self.output_directory.get_record_path(key))
        except FileNotFoundError:
            has_failed = self.output_directory.get_failure_path(job_key).exists()
            self.exclusion_reasons[key] = "failed; see `tta-bench status`" if has_failed else "not run"
        except CorruptFileError as error:
            self.exclusion_reasons[key] = str(error)

    def _exclude_retrained_models(self) -> None:
        """Exclude the records of each checkpoint key that has records from more than one training."""
        trainings = {(record.provenance.checkpoint, record.provenance.trained_hash) for record in self.records.values()}
        training_counts = Counter(checkpoint for checkpoint, _ in trainings)
        for key, record in list(self.records.items()):
            if training_counts[record.provenance.checkpoint] > 1:
                del self.records[key]
                self.exclusion_reasons[key] = "stale: its source model was trained again; run this sweep again"

    def get_entries(self, backbone: str, stream: str, algorithm: str, role: Role = "target") -> list[Entry]:
        """Return the planned records of the row labeled `algorithm`, whether or not they exist."""
        return self._entries_by_row.get((backbone, stream, algorithm, role), [])

    def get_algorithm_grid(self, label: str) -> AlgorithmGrid | None:
        """Return the row with this label, whether or not it is reported."""
        return next((grid for grid in self.index.methods if grid.label == label), None)

    def get_class_counts(self, stream: str) -> dict[str, list[int]]:
        """Return the scored images in each class, for each reported target that has a record on `stream`."""
        counts = {
            entry.target: self.records[entry.key].class_counts
            for entry in self.entries
            if entry.stream == stream and entry.role == "target" and entry.key in self.records
        }
        return {column.target: counts[column.target] for column in self.columns if column.target in counts}

    def _read_predictions_uncached(self, key: str) -> Predictions:
        return read_predictions(self.output_directory.get_record_path(key), self.records[key])

    def load_predictions(self, key: str, is_required: bool = True) -> Predictions | None:
        """Return a record's predictions, or None if the record is not current or their file is corrupt.

        A corrupt file is added to `exclusion_reasons` if `is_required` is true.
        """
        if key not in self.records:
            return None
        try:
            return self._read_predictions(key)
        except CorruptFileError as error:
            if is_required:
                self.exclusion_reasons[key] = str(error)
            return None

    def create_view(self, labels: Sequence[str], targets: Sequence[str]) -> SweepResults:
        """Return a view that reports only these rows and targets, in this order. An empty sequence keeps them all.

        The name of a site also selects its corruptions. Selection rules still see every record.
        """
        view = copy.copy(self)
        if labels:
            view.algorithm_grids = [grid for label in labels if (grid := self.get_algorithm_grid(label))]
        if targets:
            matches = (column for name in targets for column in self.columns if name in {column.target, column.site})
            view.columns = list(dict.fromkeys(matches))
        return view


def _combine_indexes(indexes: Sequence[SweepIndex]) -> SweepIndex:
    grids = {grid.label: grid for index in indexes for grid in index.methods}
    unions = {
        name: list(dict.fromkeys(*getattr(index, name) for index in indexes))
        for name in ("backbones", "streams", "seeds", "absent")
    }
    return indexes[0].model_copy(update={"methods": list(grids.values()), **unions})


def load_results(
    output_directory: OutputDirectory, names: Sequence[str] = (), seed: int | None = None
) -> list[SweepResults]:
    """Load the sweeps with these names, or every sweep in the directory. `seed` is that of `SweepResults`."""
    indexes = read_indexes(output_directory)
    known_names = [index.name for index in indexes]
    for name in names:
        if name not in known_names:
            raise InputError(format_unknown_name("sweep", name, known_names))
    sweeps = []
    for name in dict.fromkeys(names or known_names):
        named_indexes = sorted((index for index in indexes if index.name == name), key=_get_sweep_identity)
        for _, group in groupby(named_indexes, _get_sweep_identity):
            sweeps.append(SweepResults(output_directory, *group, all_indexes=indexes, seed=seed))
    return sweeps


def _get_sweep_identity(index: SweepIndex) -> tuple[str, ...]:
    """Return the fields that are equal for the indexes of one table."""
    return index.dataset, index.scheme, index.source_name if index.scheme == "fixed" else "", index.protocol
