"""Frozen forward passes, written to a feature cache. `FEATURES_VERSION` in `core/versions.py` covers their output."""

import time
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tta_bench.core.arrays import IntArray, split_into_batches
from tta_bench.core.file_io import open_atomic, write_atomic
from tta_bench.data.images.cache import ConcatenatedMemmap
from tta_bench.evaluation.memory_usage import count_state_bytes, measure_activation_bytes
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig
from tta_bench.models.frozen import FrozenBackbone
from tta_bench.models.training import get_inference_batch_size
from tta_bench.models.transforms import VIEWS

_WARMUP_IMAGE_COUNT = 2


class FeatureCost(BaseModel):
    """The cost of the frozen backbone, which an algorithm that reads cached features would pay if it ran alone."""

    seconds_per_image: float
    model_bytes: int
    activation_bytes_per_image: float


def write_features(
    path: Path,
    checkpoint: Checkpoint,
    pixels: ConcatenatedMemmap,
    indices: IntArray,
    view: str,
    device_config: DeviceConfig,
) -> None:
    """Write the frozen backbone's features of some images, and their `FeatureCost`.

    Args:
        path: The `.npy` file to write, float32 [len(indices), feature_count].
        checkpoint: The source model.
        pixels: Cached images, uint8 [image_count, size, size, 3].
        indices: The images to read from `pixels`.
        view: A key of `VIEWS`, applied to the normalized images.
        device_config: The device and precision of the backbone.
    """
    classifier = Classifier(checkpoint.build_model(), device_config)
    backbone = FrozenBackbone(classifier)
    normalizer = checkpoint.metadata.create_normalizer(device_config.device)
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(indices), classifier.head.in_features)}
    first_images = VIEWS[view](normalizer(pixels[indices[:_WARMUP_IMAGE_COUNT]]))
    activation_bytes = measure_activation_bytes(lambda: backbone(first_images))  # also the warm-up
    with open_atomic(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        start_time = time.perf_counter()
        for batch_indices in split_into_batches(indices, get_inference_batch_size(device_config)):
            file.write(backbone(VIEWS[view](normalizer(pixels[batch_indices]))).cpu().numpy().tobytes())
        cost = FeatureCost(
            seconds_per_image=(time.perf_counter() - start_time) / len(indices),
            model_bytes=count_state_bytes(classifier),
            activation_bytes_per_image=activation_bytes / len(first_images),
        )
        write_atomic(_get_cost_path(path), cost.model_dump_json())


def read_feature_cost(path: Path) -> FeatureCost | None:
    """Return what computing the feature cache `path` cost, or None for a cache that does not record it."""
    cost_path = _get_cost_path(path)
    return FeatureCost.model_validate_json(cost_path.read_bytes()) if cost_path.exists() else None


def _get_cost_path(path: Path) -> Path:
    return path.with_suffix(".cost.json")
