"""The summary of a model's source images that a checkpoint stores, and distances from it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from tta_bench.core.arrays import ImageArray
from tta_bench.data.images.preprocess import Preprocessing

MIN_IMAGE_COUNT = 20
"""The fewest images of a source or a site that a statistic is computed from."""

_NEIGHBOR_COUNT = 5
_PROBE_COUNT, _PROBE_SIZE = 32, 256
_PROBE_FRACTION = 0.57
_SOURCE_QUANTILE, _SOURCE_MARGIN = 0.95, 1.1
_SITE_TOLERANCE, _SITE_MARGIN = 1.1, 1.25
_QUERY_BATCH_SIZE = 4096


@dataclass(frozen=True, eq=False)
class SourceReference:
    """The field names are stored. Raise `REFERENCE_VERSION` when their values change.

    Attributes:
        descriptors: Those of a sample of the source images, shape [reference_count, descriptor_size].
        probe_descriptors: Those of `draw_probes`, shape [probe_count, descriptor_size].
        class_counts: The number of source images of each class, shape [class_count].
        frame_share: The scalar share of the sample that `classify_frame` flags.
    """

    descriptors: Tensor
    probe_descriptors: Tensor
    class_counts: Tensor
    frame_share: Tensor

    def find_outliers(self, descriptors: Tensor) -> Tensor:
        """Return whether each of a site's images is unlike every source image, shape [image_count].

        A quantile of the source's own neighbor distances would flag much of another hospital. The limit is instead a
        fraction of the distance of the probes, which belong to no modality, and the quantile is only its lower bound.
        If most of the site is within or near that limit, it also allows for the site's own shift.
        """
        distances = self._compute_neighbor_distances(descriptors)
        source_distances = self._compute_neighbor_distances(self.descriptors, skipped_count=1)
        limit = torch.maximum(
            _PROBE_FRACTION * self._compute_neighbor_distances(self.probe_descriptors).median(),
            _SOURCE_MARGIN * source_distances.quantile(_SOURCE_QUANTILE),
        )
        near_distances = distances[distances < _SITE_TOLERANCE * limit]
        if len(distances) >= MIN_IMAGE_COUNT and 2 * len(near_distances) > len(distances):
            limit = torch.maximum(limit, _SITE_MARGIN * near_distances.median())
        return distances > limit

    def compute_site_distance(self, descriptors: Tensor) -> float:
        """Return the distance between the site's and the source's mean descriptors, in units of the source's spread.

        The sampling variance of both means is subtracted, so the value does not grow as a site gets smaller.
        """
        source, site = self.descriptors.double(), descriptors.double()
        source_variance = source.var(dim=0).sum()
        sampling_variance = source_variance / len(source) + site.var(dim=0).sum() / len(site)
        squared_distance = (source.mean(dim=0) - site.mean(dim=0)).square().sum() - sampling_variance
        return float((squared_distance.clamp(min=0) / source_variance.clamp(min=1e-12)).sqrt())

    def _compute_neighbor_distances(self, queries: Tensor, skipped_count: int = 0) -> Tensor:
        """Return the mean distance to the nearest `descriptors` after the first `skipped_count`, [query_count]."""
        nearest = [
            torch.cdist(batch.double(), self.descriptors.double()).topk(_NEIGHBOR_COUNT + skipped_count, largest=False)
            for batch in queries.split(_QUERY_BATCH_SIZE)
        ]
        return torch.cat([values[:, skipped_count:].mean(dim=1) for values, _ in nearest])


def draw_probes(preprocessing: Preprocessing) -> ImageArray:
    """Return preprocessed images of overlapping discs, a model of natural images, uint8 [count, size, size, 3]."""
    rng, probes = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "probe.bmp"
        for _ in range(_PROBE_COUNT):
            image, saturation = Image.new("RGB", (_PROBE_SIZE, _PROBE_SIZE), "gray"), rng.random()
            draw = ImageDraw.Draw(image)
            for radius in np.geomspace(_PROBE_SIZE / 2, _PROBE_SIZE / 64, rng.integers(20, 300)):
                center, color = rng.uniform(0, _PROBE_SIZE, 2), rng.uniform(0, 255, 3)
                color = color[0] + saturation * (color - color[0])
                draw.circle(center.tolist(), radius, fill=tuple(color.astype(int).tolist()))
            image.save(path)
            probes.append(preprocessing(str(path)))
    return np.stack(probes)
