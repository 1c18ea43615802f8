"""A sweep's index: the records that belong in its tables, under the names that the tables use.

Records are stored by content and shared between sweeps. The index is how the collector distinguishes a missing record
from one that was never planned, and a current record from a stale one.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_json
from tta_bench.storage.documents import CorruptFileError, read_document
from tta_bench.storage.output_directory import OutputDirectory

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
"""Keys become file names, so the pattern prevents path traversal from another user's output directory."""
Role = Literal["target", "validation", "retention"]
Scheme = Literal["fixed", "leave-one-domain-out", "all-pairs"]
UPPER_BOUND = "upper-bound"
AVERAGE, FORGETTING = "average", "forgetting"
DEFAULT_BATCH_SIZE = 32
_CELL_FIELDS = ("backbone", "stream", "method", "target", "seed")


class IndexEntry(BaseModel):
    """One record, with the key of the job that writes it and its position in the tables."""

    key: Key
    job: Key
    backbone: str
    stream: str
    method: str
    target: str
    role: Role
    seed: int
    retained: bool = Field(False, exclude_if=lambda retained: not retained)
    """Whether an earlier, wider plan of the sweep had it, and the latest does not."""


class AlgorithmGrid(BaseModel):
    """One row of the tables: an algorithm and the settings that it runs."""

    label: str
    """Unique in the sweep: the algorithm's name unless the sweep file gives another."""
    title: str
    algorithm: str
    version: str
    settings: list[dict[str, Any]]
    default: int
    """The index of the default in `settings`."""
    fitted_on_validation: bool = False
    searched: int
    """The number of leading `settings` that selection chooses from. A default outside the search follows them."""
    changed: dict[str, Any] = {}
    """The values in which the sweep file's default differs from the declared one."""
    no_update_form: str | None = None
    """The registered algorithm that this one equals if it updates nothing."""
    search: Literal["grid", "list", "random"] = "grid"
    trial_indices: list[int] = []
    """For a random search, each trial's index in `settings`, in the order of sampling."""


class SiteSummary(BaseModel):
    """A site as a plan found it."""

    name: str
    key: Key
    content: Key
    """The key of the whole site, before subsampling."""
    class_counts: list[int]
    whole_size: int
    patients_known: bool
    base_site: str = ""
    """For a corrupted target, the name of the site whose images it corrupts."""
    corruption: str = ""
    severity: int = 0
    is_generated: bool = False
    """Whether preprocessing applies `corruption`. Otherwise the files are already corrupted."""
    locations: list[str] = []
    """Hashes of its resolved location. Two summaries of one site share at least one."""
    labels_hash: str = ""
    """A hash of the whole site's images and class names, which does not depend on the order of the classes."""
    sampled_hashes: list[str] = []
    """Its smallest file hashes: a fixed random sample of its images."""
    image_cache: Key | None = None
    """The key of the job that decodes it."""
    read_at: float | None = None
    """When its files were read, if that was before the index's `planned_at`."""


class BackboneSummary(BaseModel):
    """How a backbone's source models are made."""

    recipe: Key
    """A hash of all that determines them, except the seed."""
    training: str
    """A phrase for captions."""


class StreamSummary(BaseModel):
    """The order and the batch size that a stream's title stands for."""

    name: str
    batch_size: int


class ImportedModel(BaseModel):
    """The input that a model from another program is given."""

    preprocess: str
    mean: list[float]
    std: list[float]


class JobSummary(BaseModel):
    """What `status` and `clean` need to know of a job."""

    key: Key
    stage: str
    title: str
    output: str
    """The path of its output, relative to the output directory."""
    needs: list[Key]
    statistics_versions: dict[str, str] = Field({}, exclude_if=lambda versions: not versions)
    """For a `summarise` job, the source statistics that it adds to its checkpoint."""


class SweepIndex(BaseModel):
    """The plan of one sweep for one source. A scheme other than `fixed` has an index for each of its sources."""

    name: str
    planned_at: float
    dataset: str
    origin: str
    """A hash of the `dataset` keys that locate and label the data."""
    setup: str = ""
    """A hash of the source's images and labels, the precision and the overlap policy, which all its tables share."""
    protocol: str
    scheme: Scheme = "fixed"
    synthetic: bool
    graded: bool
    classes: list[str]
    """In the order of the model's outputs. If `graded` is true, that is from least to most severe."""
    source: list[SiteSummary]
    targets: list[SiteSummary]
    absent: list[str]
    backbones: list[str]
    backbone_summaries: dict[str, BackboneSummary] = {}
    streams: list[str]
    stream_summaries: dict[str, StreamSummary] = {}
    seeds: list[int]
    methods: list[AlgorithmGrid]
    image_size: int
    crop: str | None = None
    training: str
    one_model: list[str]
    """The backbones whose seeds all share one imported checkpoint."""
    imported_models: dict[str, ImportedModel] = {}
    """By backbone label."""
    overlap_dropped: bool
    versions: dict[str, int] = {}
    """From `core/versions.py`. A missing name is at version 1."""
    algorithm_versions: dict[str, str] = {}
    """Of every algorithm that was registered at `planned_at`."""
    sweep_files: list[str] = []
    """The resolved sweep files of the runs that it combines, as names in the same directory."""
    entries: list[IndexEntry]
    jobs: list[JobSummary]

    @property
    def source_name(self) -> str:
        return " + ".join(site.name for site in self.source)

    @property
    def key(self) -> str:
        """The name of its file. A plan with another dataset, source, protocol or scheme is another sweep."""
        optional_inputs = [] if self.scheme == "fixed" else [self.scheme]
        return hash_json(self.name, self.dataset, self.protocol, self.source_name, *optional_inputs)

    def get_stream(self, title: str) -> StreamSummary:
        """Return what an item of `streams` stands for. The first release stored only the title."""
        if title in self.stream_summaries:
            return self.stream_summaries[title]
        order, _, batch_size = title.partition(", batch ")
        return StreamSummary(name=order.split()[0], batch_size=int(batch_size or DEFAULT_BATCH_SIZE))

    def has_coupled_targets(self, stream_title: str) -> bool:
        """Return whether a target's results on a stream depend on the other targets."""
        return self.overlap_dropped or self.get_stream(stream_title).name in {"mixed", "continual"}

    def select_entries(self, entries: list[IndexEntry]) -> Self:
        """Return a copy with only `entries`, and only the rows, columns and tables that they belong to."""
        used_values = {name: {getattr(entry, name) for entry in entries} for name in _CELL_FIELDS}
        backbones = {
            label: value for label, value in self.backbone_summaries.items() if label in used_values["backbone"]
        }
        return self.model_copy(
            update={
                "entries": entries,
                "targets": [site for site in self.targets if site.name in used_values["target"]],
                "backbones": [label for label in self.backbones if label in used_values["backbone"]],
                "backbone_summaries": backbones,
                "training": describe_training(backbones) if backbones else self.training,
                "streams": [title for title in self.streams if title in used_values["stream"]],
                "seeds": [seed for seed in self.seeds if seed in used_values["seed"]],
                "methods": [grid for grid in self.methods if grid.label in used_values["method"]],
            }
        )


def describe_training(backbones: Mapping[str, BackboneSummary]) -> str:
    """Return the backbones' training phrases as one, naming the backbones if they differ."""
    if len(phrases := {backbone.training for backbone in backbones.values()}) == 1:
        return phrases.pop()
    return "; ".join(f"{label}: {backbone.training}" for label, backbone in backbones.items())


def list_index_paths(output_directory: OutputDirectory) -> list[Path]:
    return sorted(output_directory.sweeps_directory.glob("[!.]*.json"))


def read_indexes(output_directory: OutputDirectory) -> list[SweepIndex]:
    """Return every index in an output directory, sorted by name, dataset, source and protocol.

    A retained entry is included only once its record exists, so that abandoned work is not reported as missing.

    Raises:
        InputError: There is none, or one is corrupt.
    """
    if not (paths := list_index_paths(output_directory)):
        raise InputError(f"{output_directory.root} holds no sweep; give the directory that a sweep's --out named")
    indexes = []
    for path in paths:
        try:
            index = read_document(path, SweepIndex)
        except CorruptFileError as error:
            raise InputError(f"{error}; run its sweep again, which repeats no finished work") from None
        entries = [
            entry
            for entry in index.entries
            if not entry.retained or output_directory.get_record_path(entry.key).exists()
        ]
        indexes.append(index if len(entries) == len(index.entries) else index.select_entries(entries))
    return sorted(indexes, key=lambda index: (index.name, index.dataset, index.source_name, index.protocol))
