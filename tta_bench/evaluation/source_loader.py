"""Loads a checkpoint as a `SourceModel`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tta_bench.algorithms import Batch, SourceModel
from tta_bench.core.arrays import split_into_batches
from tta_bench.evaluation.batch_loader import BatchLoader, CachedDomain, sample_example_indices
from tta_bench.models.checkpoints import Checkpoint, load_checkpoint_metadata, load_head, load_statistics
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig

EXAMPLE_BATCH_SIZE = 64


class SourceLoader:
    """A checkpoint's source model, and the batch loaders that serve it.

    Args:
        checkpoint_path: One of the suite's checkpoints.
        device_config: The device and precision of the model.
        load_validation_domain: Returns the source's validation images, which are the model's examples. It is called
            only if an algorithm reads them.
    """

    def __init__(
        self, checkpoint_path: Path, device_config: DeviceConfig, load_validation_domain: Callable[[], CachedDomain]
    ) -> None:
        device = device_config.device
        self._load_validation_domain = load_validation_domain
        self.metadata = load_checkpoint_metadata(checkpoint_path)
        self.normalizer = self.metadata.create_normalizer(device)
        self.source = SourceModel(
            load_head(checkpoint_path).to(device),
            lambda: Classifier(Checkpoint.load(checkpoint_path).build_model(), device_config),
            {name: tensor.to(device) for name, tensor in load_statistics(checkpoint_path).items()},
            self._iterate_examples,
            pixel_mean=self.metadata.mean,
            pixel_std=self.metadata.std,
        )

    def create_batch_loader(self, domains: Sequence[CachedDomain]) -> BatchLoader:
        """Return a loader for domains whose features come from this checkpoint."""
        return BatchLoader(domains, self.source, self.normalizer)

    def load_example_labels(self) -> Tensor:
        """Return the labels of `source.examples()`, shape [example_count]."""
        loader = self._validation_loader
        return torch.from_numpy(loader.labels[sample_example_indices(len(loader.labels))]).to(self.source.device)

    @cached_property
    def _validation_loader(self) -> BatchLoader:
        return self.create_batch_loader([self._load_validation_domain()])

    def _iterate_examples(self) -> Iterator[Batch]:
        loader = self._validation_loader
        return map(
            loader.make_batch, split_into_batches(sample_example_indices(len(loader.labels)), EXAMPLE_BATCH_SIZE)
        )
