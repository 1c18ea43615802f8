"""Serves cached images and features to algorithms as batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tta_bench.algorithms import Batch, SourceModel
from tta_bench.core.arrays import FloatArray, IntArray, split_into_batches
from tta_bench.data.images.cache import CachedSites, ConcatenatedMemmap
from tta_bench.data.sites import Site
from tta_bench.models.transforms import ImageNormalizer

MAX_EXAMPLE_COUNT = 2000
_HEAD_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class CachedDomain:
    """Some images of cached sites, and their frozen features.

    Attributes:
        sites: The sites that hold the images.
        image_paths: Each site's image cache.
        site_indices: The index of each of the domain's images in the concatenation of `sites`, shape [image_count].
        feature_paths: The feature cache of each view, shape [image_count, feature_count].
    """

    sites: Sequence[Site]
    image_paths: Sequence[Path]
    site_indices: IntArray
    feature_paths: Mapping[str, Path]


class BatchLoader:
    """The images of several domains, with indices that continue from one domain to the next.

    The labels stay in the loader: a `Batch` has none.

    Args:
        domains: The domains, each with feature caches for the same views.
        source: The model that computes the features of any other view.
        normalizer: Converts cached pixels to the model's input.
    """

    def __init__(self, domains: Sequence[CachedDomain], source: SourceModel, normalizer: ImageNormalizer) -> None:
        self.domains, self.source, self._normalizer = domains, source, normalizer
        self._features = {
            view: ConcatenatedMemmap([domain.feature_paths[view] for domain in domains])
            for view in domains[0].feature_paths
        }
        self._sites = CachedSites([*domain.sites for domain in domains], [*domain.image_paths for domain in domains])
        offsets = np.cumsum([0, *(sum(map(len, domain.sites)) for domain in domains)])
        self.domain_indices = np.repeat(np.arange(len(domains)), [len(domain.site_indices) for domain in domains])
        self.site_indices = np.concatenate([domain.site_indices for domain in domains])
        self._cache_indices = offsets[self.domain_indices] + self.site_indices
        self.labels = self._sites.labels[self._cache_indices]
        self.file_hashes = self._sites.file_hashes[self._cache_indices]
        self.pixel_hashes = self._sites.pixel_hashes[self._cache_indices]

    def load_images(self, indices: IntArray) -> Tensor:
        """Return normalized images, shape [len(indices), 3, size, size]."""
        return self._normalizer(self._sites.pixels[self._cache_indices[indices]])

    def make_batch(self, indices: IntArray) -> Batch:
        """Return a batch that reads its images and features on first use."""

        def load_features(batch: Batch, view: str) -> Tensor:
            if view not in self._features:
                return self.source.compute_view_features(batch, view)
            return torch.from_numpy(self._features[view][indices]).to(self.source.device)

        return Batch(lambda: self.load_images(indices), load_features)

    def predict_unadapted(self, indices: IntArray) -> FloatArray:
        """Return the source model's probabilities, shape [len(indices), class_count]."""
        batches = map(self.make_batch, split_into_batches(indices, _HEAD_BATCH_SIZE))
        logits = torch.cat([self.source.head(batch.features) for batch in batches])
        probabilities: FloatArray = logits.softmax(dim=1).cpu().numpy()
        return probabilities


def sample_example_indices(image_count: int) -> IntArray:
    """Return the fixed random sample of a source's validation images that algorithms get as examples."""
    return np.random.default_rng(0).permutation(image_count)[:MAX_EXAMPLE_COUNT]
