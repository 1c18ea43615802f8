"""How decoding, corruptions and near-duplicate detection scale with the size and the number of images."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import yaml
from PIL import Image

import tta_bench
from benchmarks.near_duplicates import make_signatures
from benchmarks.scaling import invoke_command, print_scaling_table
from tta_bench.data.images.corruptions import CORRUPTION_NAMES, corrupt_image
from tta_bench.data.images.near_duplicates import compute_signature, find_near_duplicate_pairs
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus

_FILE_CASES = {  # title: file name, recipe
    "JPEG, `plain`": ("color.jpg", "plain"),
    "JPEG, `fundus`": ("color.jpg", "fundus"),
    "JPEG, `fundus-dr`": ("color.jpg", "fundus-dr"),
    "PNG, `fundus`": ("color.png", "fundus"),
    "16-bit PNG, `plain`": ("gray.png", "plain"),
    "Color DICOM, `fundus`": ("color.dcm", "fundus"),
    "12-bit DICOM, `plain`": ("gray.dcm", "plain"),
    "12-bit DICOM with a window, `plain`": ("window.dcm", "plain"),
}
_SEVERITY = 3


def _draw_square(side_length: int) -> Image.Image:
    image = draw_fundus(1, CAMERAS[0], 224, np.random.default_rng(0))
    return image.resize((side_length, side_length), Image.Resampling.BICUBIC)


def _write_dicom(path: Path, samples: np.ndarray, bit_depth: int, **elements: float) -> None:
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(samples, "RGB" if samples.ndim == 3 else "MONOCHROME2", bit_depth)
    dataset.update(elements)
    dataset.save_as(path, enforce_file_format=True)


def _write_formats(directory: Path, side_length: int) -> Path:
    """Write one image as each file of `_FILE_CASES`, and return `directory`."""
    directory.mkdir()
    image = _draw_square(side_length)
    gray = np.asarray(image.convert("L"), np.uint16)
    image.save(directory / "color.jpg", quality=92)
    image.save(directory / "color.png", compress_level=1)
    Image.fromarray(gray << 8).save(directory / "gray.png", compress_level=1)
    _write_dicom(directory / "color.dcm", np.asarray(image), 8)
    _write_dicom(directory / "gray.dcm", gray << 4, 12)
    window = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 400, "WindowWidth": 2000}
    _write_dicom(directory / "window.dcm", gray << 4, 12, **window)
    return directory


def _write_sites(directory: Path, image_count: int) -> Path:
    """Write two sites of distinct 256-pixel JPEGs and their sweep file, and return its path."""
    rng, background = np.random.default_rng(image_count), np.asarray(_draw_square(256))
    for index in range(image_count):
        path = directory / "sites" / f"site {index % 2}" / str(index // 2 % 2) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        texture = Image.fromarray(rng.integers(128, 256, (32, 32), np.uint8)).resize((256, 256))
        Image.fromarray((background * np.asarray(texture, np.uint16)[..., None] >> 8).astype(np.uint8)).save(path)
    sweep_path = directory / "sweep.yaml"
    sweep_path.write_text(
        yaml.safe_dump({"dataset": {"folder": "sites", "source": "site 0"}, "algorithms": ["source"]})
    )
    return sweep_path


def _preprocess_file(name: str, recipe: str, directory: Path) -> None:
    tta_bench.preprocess_image(directory / name, recipe, 224)


def _check_without_cache(sweep_path: Path) -> None:
    invoke_command("check", sweep_path, "--data", sweep_path.parent, "--out", tempfile.mkdtemp(dir=sweep_path.parent))


def benchmark_images(temporary_directory: Path) -> None:
    print_scaling_table(
        {f"{size:,} × {size:,}": _write_formats(temporary_directory / str(size), size) for size in (950, 3000)},
        {title: partial(_preprocess_file, *case) for title, case in _FILE_CASES.items()},
    )
    print_scaling_table(
        {f"{size} × {size}": _draw_square(size) for size in (224, 708)},
        {
            **{
                f"`{name}`": lambda image, name=name: corrupt_image(np.asarray(image), name, _SEVERITY)
                for name in CORRUPTION_NAMES
            },
            "Near-duplicate signature": compute_signature,
        },
    )
    print_scaling_table(
        {f"{count:,} images": _write_sites(temporary_directory / f"{count}-images", count) for count in (100, 1000)},
        {"`check`, with near-duplicate detection": _check_without_cache},
    )
    signatures = make_signatures(10_000)
    print_scaling_table(
        {f"{count:,} signatures": signatures[:count] for count in (1000, 10_000)},
        {"The near-duplicate search alone, one camera": find_near_duplicate_pairs},
    )
