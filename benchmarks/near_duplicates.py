"""The cost and the matches of the near-duplicate search.

python -m benchmarks.near_duplicates scale                     125,000 synthetic signatures against 35,000
python -m benchmarks.near_duplicates sites SITE [SITE ...]     a SITE is a directory of <class>/<image>
"""

import argparse
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from tta_bench.data.images.decode import decode_image
from tta_bench.data.images.near_duplicates import SignatureArray, compute_signature, find_near_duplicate_pairs
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus

IMAGE_COUNT, OTHER_IMAGE_COUNT, COPY_COUNT = 125_000, 35_000, 500
_BACKGROUND_COUNT, _SIDE_LENGTH = 1000, 64
_MIN_DECODED_SIDE_LENGTH = 2 * 224


def make_signatures(count: int) -> SignatureArray:
    """Return the signatures of distinct images from one camera, so that many thumbnails are similar."""
    rng = np.random.default_rng(0)
    backgrounds = [
        np.asarray(draw_fundus(0.5, CAMERAS[0], _SIDE_LENGTH, rng).convert("L")) for _ in range(_BACKGROUND_COUNT)
    ]
    signatures = []
    for index in range(count):
        # Noise that is stronger than the vessels makes each image distinct and leaves its thumbnail nearly unchanged.
        background = backgrounds[index % _BACKGROUND_COUNT]
        pixels = (background + rng.integers(-50, 51, background.shape) * (background > 0)).clip(0, 255)
        signatures.append(compute_signature(Image.fromarray(pixels.astype(np.uint8))))
    return np.stack(signatures)


def measure_scale() -> None:
    signatures = make_signatures(IMAGE_COUNT + OTHER_IMAGE_COUNT - COPY_COUNT)
    first_set, second_set = signatures[:IMAGE_COUNT], signatures[IMAGE_COUNT - COPY_COUNT :]
    for title, arguments in {
        f"{IMAGE_COUNT:,} against {OTHER_IMAGE_COUNT:,}, sharing {COPY_COUNT}": (first_set, second_set),
        f"Within {IMAGE_COUNT:,}": (first_set,),
    }.items():
        start_time = time.process_time()
        pair_count = len(find_near_duplicate_pairs(*arguments))
        print(f"{title}: {pair_count} pairs in {time.process_time() - start_time:.1f} CPU seconds", flush=True)
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:,.0f} MiB")


def measure_sites(site_directories: list[Path]) -> None:
    paths = [path for directory in site_directories for path in sorted(directory.glob("*/*"))]
    signatures, decoding_seconds, signature_seconds = [], 0.0, 0.0
    for path in paths:
        start_time = time.process_time()
        image, _ = decode_image(str(path), _MIN_DECODED_SIDE_LENGTH)
        decoded_time = time.process_time()
        signatures.append(compute_signature(image))
        decoding_seconds += decoded_time - start_time
        signature_seconds += time.process_time() - decoded_time
    start_time = time.process_time()
    pairs = find_near_duplicate_pairs(np.stack(signatures))
    print(
        f"{len(paths):,} images, in CPU seconds: decoding {decoding_seconds:.2f}, signatures {signature_seconds:.2f}, "
        f"search {time.process_time() - start_time:.2f}"
    )
    site_names = [path.parent.parent.name for path in paths]
    for (site_name, other_site_name), count in Counter((site_names[i], site_names[j]) for i, j in pairs).items():
        print(f"{site_name} and {other_site_name}: {count} pairs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scale")
    commands.add_parser("sites").add_argument("site_directories", nargs="+", type=Path)
    options = parser.parse_args()
    with threadpool_limits(1):
        if options.command == "scale":
            measure_scale()
        else:
            measure_sites(options.site_directories)
