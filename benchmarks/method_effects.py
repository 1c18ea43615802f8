"""How far each algorithm, at its default settings, moves a source model's predictions on one site.

python -m benchmarks.method_effects CHECKPOINT SOURCE_SITE TARGET_SITE [--images 128] [--algorithms NAME ...]

A site is a directory of <class>/<image>. The source site supplies the source statistics. Each algorithm is compared
with the source model and with its no-update form, on the same random images in batches of 32.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import tta_bench
from tta_bench.algorithms import algorithms
from tta_bench.data.images.cache import decode_images
from tta_bench.models.checkpoints import Checkpoint

BATCH_SIZE = 32


def load_random_images(checkpoint: Checkpoint, site_directory: Path, image_count: int) -> tuple[list[Tensor], Tensor]:
    """Return batches of normalized images, and their class indices."""
    metadata, paths = checkpoint.metadata, sorted(site_directory.glob("*/*"))
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:image_count]]
    pixels = np.stack(list(decode_images(list(map(str, paths)), metadata.preprocessing, thread_count=1)))
    images = metadata.create_normalizer(torch.device("cpu"))(pixels)
    return list(images.split(BATCH_SIZE)), torch.tensor([metadata.classes.index(path.parent.name) for path in paths])


def format_change(probabilities: Tensor, baseline: Tensor) -> str:
    changed_share = (probabilities.argmax(dim=1) != baseline.argmax(dim=1)).float().mean()
    return f"{(probabilities - baseline).abs().max():.4f} | {changed_share:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "source_site", "target_site"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--algorithms", nargs="+", default=list(algorithms))
    arguments = parser.parse_args()
    checkpoint = Checkpoint.load(arguments.checkpoint)
    model = checkpoint.build_model()
    source_images, source_labels = load_random_images(checkpoint, arguments.source_site, arguments.images)
    batches, _ = load_random_images(checkpoint, arguments.target_site, arguments.images)

    def predict(name: str) -> Tensor:
        adapter = tta_bench.adapt(model, name, source_images=source_images, source_labels=source_labels)
        return torch.cat([adapter(batch) for batch in batches])

    baselines = {name: predict(name) for name in ("source", "norm")}
    print(
        "| Algorithm | Largest change | Classes changed | No-update form | Largest change | Classes changed | CPU s |"
    )
    print("|---" * 7 + "|")
    for name in arguments.algorithms:
        start_time = time.process_time()
        probabilities, no_update_form = predict(name), algorithms[name].no_update_form or "source"
        changes = [format_change(probabilities, baselines[baseline]) for baseline in ("source", no_update_form)]
        seconds = time.process_time() - start_time
        print(f"| {name} | {changes[0]} | {no_update_form} | {changes[1]} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
