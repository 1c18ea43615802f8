"""Flags the images of a site that a checkpoint's model should not be trusted on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tta_bench.core.arrays import ImageArray, IntArray, split_into_batches
from tta_bench.core.progress import track_progress
from tta_bench.data.images.cache import ConcatenatedMemmap
from tta_bench.evaluation.screening.descriptors import compute_descriptors
from tta_bench.evaluation.screening.frames import Flag, classify_frame
from tta_bench.evaluation.screening.reference import MIN_IMAGE_COUNT, SourceReference, draw_probes
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig

_MAX_REFERENCE_COUNT = 500
_BATCH_SIZE = 32
_MAX_SOURCE_FRAME_SHARE = 0.02

type PixelArray = ImageArray | ConcatenatedMemmap


class Measurements(NamedTuple):
    """Each image's result of `classify_frame`, and its descriptor. Without a reference, `descriptors` is None."""

    frame_flags: Sequence[Flag]
    descriptors: Tensor | None


class ScreeningResult(NamedTuple):
    """Each image's flag, and the distance of the unflagged images from the source, or None if it is unavailable."""

    flags: Sequence[Flag]
    site_distance: float | None


class ImageScreener:
    """Compares images with a checkpoint's source. It runs in float32, whatever precision a sweep uses."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._metadata = checkpoint.metadata
        self.classifier = Classifier(checkpoint.build_model(), DeviceConfig(device))
        self.normalizer = checkpoint.metadata.create_normalizer(device)
        self.reference = SourceReference(**checkpoint.reference) if checkpoint.reference else None

    def measure(self, pixels: PixelArray, indices: IntArray) -> Measurements:
        """Measure `pixels[indices]`, which are preprocessed images, uint8 [image_count, size, size, 3]."""
        batches = split_into_batches(indices, _BATCH_SIZE)
        descriptors = self._describe(pixels, track_progress(batches, "screen")) if self.reference else None
        return Measurements(self._classify_frames(pixels, batches), descriptors)

    def screen(self, measurements: Measurements) -> ScreeningResult:
        """Flag the measured images, which are those of one site."""
        flags, descriptors = measurements
        if self.reference is None or descriptors is None:
            return ScreeningResult(flags, None)
        if self.reference.frame_share > _MAX_SOURCE_FRAME_SHARE:  # such images are normal for this model
            flags = [Flag.NONE] * len(flags)
        is_outlier = self.reference.find_outliers(descriptors).tolist()
        flags = [
            flag or (Flag.UNLIKE_SOURCE if is_unlike else Flag.NONE)
            for flag, is_unlike in zip(flags, is_outlier, strict=True)
        ]
        usable = descriptors[[index for index, flag in enumerate(flags) if not flag]]
        distance = self.reference.compute_site_distance(usable) if len(usable) >= MIN_IMAGE_COUNT else None
        return ScreeningResult(flags, distance)

    def compute_reference(self, pixels: PixelArray, labels: IntArray) -> dict[str, Tensor]:
        """Return the value of `Checkpoint.reference`, which is empty for fewer than `MIN_IMAGE_COUNT` images.

        Args:
            pixels: The preprocessed source images, uint8 [image_count, size, size, 3].
            labels: Their class indices, shape [image_count].
        """
        if len(labels) < MIN_IMAGE_COUNT:
            return {}
        indices = np.random.default_rng(0).permutation(len(labels))[:_MAX_REFERENCE_COUNT]
        batches, probes = split_into_batches(indices, _BATCH_SIZE), draw_probes(self._metadata.preprocessing)
        reference = SourceReference(
            descriptors=self._describe(pixels, batches),
            probe_descriptors=self._describe(probes, [np.arange(len(probes))]),
            class_counts=torch.from_numpy(np.bincount(labels, minlength=len(self._metadata.classes))),
            frame_share=torch.tensor(sum(map(bool, self._classify_frames(pixels, batches))) / len(indices)),
        )
        return vars(reference)

    def _describe(self, pixels: PixelArray, batches: Iterable[IntArray]) -> Tensor:
        return compute_descriptors(self.classifier, (self.normalizer(pixels[batch]) for batch in batches))

    def _classify_frames(self, pixels: PixelArray, batches: Iterable[IntArray]) -> list[Flag]:
        return [classify_frame(image, self._metadata.preprocessing) for batch in batches for image in pixels[batch]]
