"""The effect on a source model's scores of the two reductions that the reproduction's image copies have.

python -m benchmarks.copies CHECKPOINT SITE

SITE is a directory of <class>/<image> at the camera's resolution, which the model was not trained on. Each effect is
the difference in AUC from the originals, with a 95% paired bootstrap interval over images.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.precision import describe_effect, list_site_images, predict
from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.metrics import compute_metric
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.device import DeviceConfig, configure_process

_JPEG_QUALITY = 90
_REDUCTIONS = {
    "a shorter side of 256, with antialiasing": lambda image: ImageOps.cover(
        image, (256, 256), Image.Resampling.LANCZOS
    ),
    "224 x 224, without antialiasing": lambda image: image.transform(
        (224, 224), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR
    ),
}


def write_copies(directory: Path, image_index: int, path: str) -> list[str]:
    """Write one JPEG of `path` for each of `_REDUCTIONS`, and return their paths."""
    image = Image.open(path).convert("RGB")
    copy_paths = [str(directory / f"{image_index}-{index}.jpg") for index in range(len(_REDUCTIONS))]
    for reduce_image, copy_path in zip(_REDUCTIONS.values(), copy_paths, strict=True):
        reduce_image(image).save(copy_path, quality=_JPEG_QUALITY)
    return copy_paths


def describe_scores(probabilities: FloatArray, labels: IntArray) -> str:
    auc, f1 = (100 * compute_metric(name, probabilities, labels) for name in ("auc", "f1"))
    counts = np.bincount(probabilities[labels == 0].argmax(axis=1), minlength=probabilities.shape[1])
    return f"AUC {auc:.1f}, F1 {f1:.1f}; the first class is predicted as {'/'.join(map(str, counts))}"


def measure_copies(checkpoint: Checkpoint, site_directory: Path) -> None:
    paths, labels = list_site_images(checkpoint, site_directory)
    preprocessing, device_config = checkpoint.metadata.preprocessing, DeviceConfig.select_device()
    baseline = predict(checkpoint, paths, labels, preprocessing, device_config)
    print(f"{len(paths):,} originals: {describe_scores(baseline, labels)}", flush=True)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        copies = pool.map(partial(write_copies, Path(directory)), range(len(paths)), paths)
        for name, copy_paths in zip(_REDUCTIONS, zip(*copies, strict=True), strict=True):
            probabilities = predict(checkpoint, list(copy_paths), labels, preprocessing, device_config)
            print(f"{name}: {describe_scores(probabilities, labels)}")
            print(f"  effect: {describe_effect(probabilities, baseline, labels)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint_path", type=Path)
    parser.add_argument("site_directory", type=Path)
    options = parser.parse_args()
    configure_process()
    measure_copies(Checkpoint.load(options.checkpoint_path), options.site_directory)
