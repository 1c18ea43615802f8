"""`tta_bench.load_experiment`: a sweep's source model and one of its streams, for use outside the sweep."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from tta_bench.algorithms import Adapter
from tta_bench.api import OnlineAdapter, adapt
from tta_bench.collect.predictions import filter_candidates, find_site_indices
from tta_bench.core.arrays import IntArray, split_into_batches
from tta_bench.core.errors import InputError
from tta_bench.data.streams import StreamSpec
from tta_bench.evaluation.batch_loader import sample_example_indices
from tta_bench.evaluation.source_loader import EXAMPLE_BATCH_SIZE
from tta_bench.experiments.image_batches import ImageBatches, StoredSite
from tta_bench.models.checkpoints import Checkpoint, CheckpointMetadata
from tta_bench.models.device import Precision
from tta_bench.records import Record, read_predictions, read_record
from tta_bench.storage.documents import CorruptFileError
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.staleness import find_stale_entries
from tta_bench.storage.sweep_index import UPPER_BOUND, IndexEntry, StreamSummary, SweepIndex, read_indexes
from tta_bench.sweep.completion import hash_trained_head

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Experiment:
    """A sweep's source model, and the stream that its algorithms adapted on.

    Attributes:
        classes: The class of each output.
        seed: The seed that the sweep gave its algorithms.
        precision: The precision that the sweep ran the backbone in.
        model: The source model, on the CPU and in evaluation mode.
        statistics: The checkpoint's source statistics.
        batches: Normalized images in order of arrival, each of shape [batch_size, 3, size, size].
        labels: The class index of every image of `batches`, shape [image_count].
        target_mask: Which images are the target's, shape [image_count]. A mixed or continual stream has others too.
        source_images: The source's validation images as the sweep gave them to algorithms, if they are known.
        source_labels: The class index of each of `source_images`.
        metadata: The checkpoint's preprocessing and normalization.
    """

    classes: list[str]
    seed: int
    precision: Precision
    model: nn.Module = field(repr=False)
    statistics: dict[str, Tensor] = field(repr=False)
    batches: Sequence[Tensor] = field(repr=False)
    labels: Tensor = field(repr=False)
    target_mask: Tensor = field(repr=False)
    source_images: Sequence[Tensor] | None = field(repr=False)
    source_labels: Tensor | None = field(repr=False)
    metadata: CheckpointMetadata = field(repr=False)

    def adapt(self, algorithm: str | type[Adapter], **settings: Any) -> OnlineAdapter:
        """Return `tta_bench.adapt(self.model, algorithm, **settings)` with every other argument as in the sweep."""
        arguments: dict[str, Any] = {
            "seed": self.seed,
            "precision": self.precision,
            "statistics": self.statistics,
            "source_images": self.source_images,
            "pixel_mean": self.metadata.mean,
            "pixel_std": self.metadata.std,
        }
        return adapt(self.model, algorithm, **(arguments | settings))


def load_experiment(
    output_directory: str | os.PathLike[str],
    *,
    target: str,
    seed: int,
    sweep: str | None = None,
    source: str | None = None,
    backbone: str | None = None,
    stream: str | None = None,
) -> Experiment:
    """Return a finished sweep's source model, and a target's batches in the order that the sweep used.

    The arguments are values of the columns of `load_scores`. `sweep`, `source`, `backbone` and `stream` are required
    only where the directory holds several.

    Raises:
        InputError: No experiment matches or several do, or no algorithm has finished on it.
    """
    output = OutputDirectory(Path(output_directory).expanduser())
    requested = {"sweep": sweep, "source": source, "backbone": backbone, "stream": stream}
    index, entries = _find_stream(output, requested | {"target": target, "seed": seed})
    try:
        records = [read_record(output.get_record_path(entry.key)) for entry in entries]
        checkpoint_path = _find_checkpoint(output, records[0])
        checkpoint = Checkpoint.load(checkpoint_path)
        summaries = {site.name: site for site in index.targets}
        sites = [StoredSite(output, summaries[entry.target], checkpoint.metadata.preprocessing) for entry in entries]
        orders = [
            find_site_indices(read_predictions(output.get_record_path(record.key), record), site.file)
            for record, site in zip(records, sites, strict=True)
        ]
    except CorruptFileError as error:
        raise InputError(f"{error}; run the sweep again") from None
    batches = _make_batches(orders, index.get_stream(entries[0].stream), entries[0].seed)
    locations = np.concatenate(batches).tolist()
    target_images = ImageBatches(sites, batches, checkpoint.metadata.create_normalizer(_CPU))
    source_images = _load_source_images(output, index, checkpoint_path.stem, checkpoint.metadata)
    return Experiment(
        classes=index.classes,
        seed=entries[0].seed,
        precision=cast(Precision, records[0].provenance.precision),
        model=checkpoint.build_model().eval(),
        statistics=checkpoint.statistics,
        batches=target_images,
        labels=target_images.get_labels(),
        target_mask=torch.tensor([entries[site].target == str(target) for site, _ in locations]),
        source_images=source_images,
        source_labels=source_images.get_labels() if source_images else None,
        metadata=checkpoint.metadata,
    )


def _find_stream(
    output_directory: OutputDirectory, requested: dict[str, object]
) -> tuple[SweepIndex, list[IndexEntry]]:
    """Return the target entries of one finished job on the requested stream, in the order of the job's domains."""
    indexes = read_indexes(output_directory)
    candidates = [
        (index, entry, {"sweep": index.name, "source": index.source_name, **dict(entry)})
        for index in indexes
        for entry in index.entries
        if entry.role == "target" and entry.method != UPPER_BOUND
    ]
    candidates = filter_candidates(candidates, requested)
    for name in requested:
        if len(values := list(dict.fromkeys(fields[name] for *_, fields in candidates))) > 1:
            raise InputError(f"several experiments match; give {name}= one of {values}")
    index = candidates[0][0]
    if any(other is not index for other, *_ in candidates):
        raise InputError(f"several sweeps are called {index.name!r}; give each a `name` of its own")
    stale_entries = find_stale_entries(index, indexes)
    for _, candidate, _ in candidates:
        job_entries = {entry.target: entry for entry in index.entries if entry.job == candidate.job}
        entries = [entry for entry in job_entries.values() if entry.role == "target"]
        keys = [entry.key for entry in entries]
        if all(key not in stale_entries and output_directory.get_record_path(key).exists() for key in keys):
            return index, entries
    reason = stale_entries.get(candidates[0][1].key, "run the sweep with `source` among its algorithms")
    raise InputError(f"no algorithm has a current record on the target {requested['target']}: {reason}")


def _find_checkpoint(output_directory: OutputDirectory, record: Record) -> Path:
    path = output_directory.get_checkpoint_path(record.provenance.checkpoint)
    if not path.exists() or hash_trained_head(path) != record.provenance.trained_hash:
        raise InputError(f"{path} is missing or was trained again; run the sweep again")
    return path


def _make_batches(orders: Sequence[IntArray], stream: StreamSummary, seed: int) -> list[IntArray]:
    """Return each batch as (site, image) pairs, shape [batch_size, 2], from each site's order of arrival."""
    site_locations = [np.column_stack([np.full(len(order), site), order]) for site, order in enumerate(orders)]
    if stream.name != "mixed":
        return [*split_into_batches(locations, stream.batch_size) for locations in site_locations]
    # Records keep the order within each site. How the sites interleave depends only on the seed and their sizes.
    locations = np.concatenate(site_locations)
    sites = locations[:, 0]
    (order,) = StreamSpec(name="mixed").make_batch_indices(np.zeros_like(sites), sites, seed, len(sites))
    interleaved = np.empty_like(locations)
    interleaved[np.argsort(sites[order], kind="stable")] = locations
    return split_into_batches(interleaved, stream.batch_size)


def _load_source_images(
    output_directory: OutputDirectory, index: SweepIndex, checkpoint_key: str, metadata: CheckpointMetadata
) -> ImageBatches | None:
    if not (path := output_directory.get_validation_indices_path(checkpoint_key)).exists():
        return None
    sites = [StoredSite(output_directory, summary, metadata.preprocessing) for summary in index.source]
    locations = np.array(
        [
            (site_index, image_index)
            for site_index, site in enumerate(sites)
            for image_index in range(len(site.file.paths))
        ]
    )
    validation_indices = np.load(path)
    examples = locations[validation_indices[sample_example_indices(len(validation_indices))]]
    return ImageBatches(sites, split_into_batches(examples, EXAMPLE_BATCH_SIZE), metadata.create_normalizer(_CPU))
