"""Loading and inspection of small datasets, for the tests of tta_bench.data."""

from helpers import make_image

from tta_bench.data.config import DatasetConfig
from tta_bench.data.datasets import Request
from tta_bench.data.inspection import inspect_dataset
from tta_bench.data.loading import load_dataset

MANIFEST_HEADER = ["path", "label", "site", "patient"]


def load_test_dataset(data_directory, *, protocol="default", has_imported_checkpoint=False, **config):
    """Load a dataset whose source is `Home`, unless it is a registered one."""
    defaults = {} if "name" in config else {"source": "Home"}
    request = Request(data_directory, data_directory / ".cache", protocol)
    return load_dataset(DatasetConfig(**defaults | config), request, None, False, has_imported_checkpoint)


def inspect_test_dataset(data_directory, *, full_decode=False, checkpoints=(), **config):
    return inspect_dataset(
        DatasetConfig(**config),
        data_directory,
        "default",
        image_size=32,
        full_decode=full_decode,
        thread_count=1,
        checkpoints=checkpoints,
    )


def get_sites(loaded_dataset):
    return {site.name: site for site in (*loaded_dataset.source, *loaded_dataset.targets)}


def load_content_keys(data_directory, **config):
    """Return the classes and each site's key, which covers its images, labels and patients."""
    loaded_dataset = load_test_dataset(data_directory, **config)
    return loaded_dataset.classes, {name: site.key for name, site in get_sites(loaded_dataset).items()}


def format_table(rows, separator=",", line_ending="\n"):
    return "".join(
        separator.join(f'"{cell}"' if separator in cell else cell for cell in row) + line_ending for row in rows
    )


def write_manifest(data_directory, rows, header=MANIFEST_HEADER, name="manifest.csv"):
    """Write a manifest, and return its name."""
    (data_directory / name).write_text(format_table([header, *rows]), encoding="utf-8")
    return name


def make_patient_rows(data_directory):
    """Write two images for each of 12 patients, 8 at Home and 4 at A, and return the rows of their manifest."""
    rows = []
    for index in range(24):
        make_image(2 * index).save(data_directory / f"{index}.png")
        rows.append([f"{index}.png", str(index // 2 % 2), "Home" if index < 16 else "A", f"P{index // 2}"])
    return rows
