"""The effect of reduced JPEG decoding, and of bfloat16, on a source model's AUC.

python -m benchmarks.precision CHECKPOINT SITE [SITE ...] [--crop disc|threshold]

A SITE is a directory of <class>/<image> that the model was not trained on. Each effect is the difference from full
decoding in float32, with a 95% paired bootstrap interval over images.
"""

import argparse
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from scipy.stats import bootstrap

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.core.errors import InputError
from tta_bench.data.images.cache import decode_images
from tta_bench.data.images.preprocess import Crop, Preprocessing
from tta_bench.data.readers.image_folder import discover_directory_sites
from tta_bench.metrics import compute_metric
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.device import DeviceConfig, configure_process
from tta_bench.models.training import LabeledImages, predict_probabilities

_RESAMPLE_COUNT = 1000


def predict(
    checkpoint: Checkpoint,
    paths: list[str],
    labels: IntArray,
    preprocessing: Preprocessing,
    device_config: DeviceConfig,
) -> FloatArray:
    images = list(decode_images(paths, preprocessing, torch.get_num_threads()))
    for image in images:
        if isinstance(image, InputError):
            raise image
    pixels, normalize = np.stack(images), checkpoint.metadata.create_normalizer(device_config.device)
    data = LabeledImages(lambda indices: normalize(pixels[indices]), labels)
    return predict_probabilities(checkpoint.build_model(), data, np.arange(len(labels)), device_config)


def describe_effect(probabilities: FloatArray, baseline_probabilities: FloatArray, labels: IntArray) -> str:
    def compute_difference(indices: IntArray) -> float:
        auc, baseline_auc = (
            compute_metric("auc", values[indices], labels[indices])
            for values in (probabilities, baseline_probabilities)
        )
        return 100 * (auc - baseline_auc)

    indices = np.arange(len(labels))
    low, high = bootstrap(
        (indices,), compute_difference, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=0
    ).confidence_interval
    changed_fraction = np.mean(probabilities.argmax(axis=1) != baseline_probabilities.argmax(axis=1))
    return f"{compute_difference(indices):+.2f} ({low:+.2f} to {high:+.2f}); {changed_fraction:.1%} of classes change"


def list_site_images(checkpoint: Checkpoint, site_directory: Path) -> tuple[list[str], IntArray]:
    """Return the path and the checkpoint's class index of each image in a directory of <class>/<image>."""
    samples = discover_directory_sites(site_directory.parent)[site_directory.name].read()
    labels = np.array([checkpoint.metadata.classes.index(sample.label) for sample in samples])
    return [sample.path for sample in samples], labels


def measure_site(checkpoint: Checkpoint, site_directory: Path, crop: Crop | None) -> None:
    paths, labels = list_site_images(checkpoint, site_directory)
    preprocessing = checkpoint.metadata.preprocessing
    full = preprocessing.model_copy(update={"full_decode": True, "crop": crop or preprocessing.crop})
    float32 = DeviceConfig.select_device("float32")
    baseline = predict(checkpoint, paths, labels, full, float32)
    baseline_auc = 100 * compute_metric("auc", baseline, labels)
    print(
        f"{site_directory.name}: {len(paths):,} images at {full.size} pixels, {full.crop} crop, AUC {baseline_auc:.2f}"
    )
    reduced = predict(checkpoint, paths, labels, full.model_copy(update={"full_decode": False}), float32)
    print(f"  reduced decoding: {describe_effect(reduced, baseline, labels)}", flush=True)
    default = DeviceConfig.select_device()
    if default.precision != float32.precision:
        rounded = predict(checkpoint, paths, labels, full, default)
        print(f"  {default.precision}: {describe_effect(rounded, baseline, labels)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint_path", type=Path)
    parser.add_argument("site_directories", nargs="+", type=Path)
    parser.add_argument("--crop", choices=get_args(Crop), help="the default is the checkpoint's")
    options = parser.parse_args()
    configure_process()
    for directory in options.site_directories:
        measure_site(Checkpoint.load(options.checkpoint_path), directory, options.crop)
