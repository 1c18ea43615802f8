"""The vectorized image steps against their direct definitions."""

import numpy as np
import pydicom
import pytest

from tta_bench.data.images.corruptions import _resolve_sequential_copies
from tta_bench.data.images.decode import decode_image


@pytest.mark.parametrize("radius", [1, 4, 30])
def test_resolve_sequential_copies_equals_copying_one_by_one(radius):
    rng, length = np.random.default_rng(radius), 500
    targets = np.sort(rng.choice(np.arange(radius, length - radius), 400, replace=False))[::-1]
    neighbors = targets + rng.integers(-radius, radius + 1, len(targets))
    expected = list(range(length))
    for target, neighbor in zip(targets, neighbors, strict=True):
        expected[target] = expected[neighbor]
    assert _resolve_sequential_copies(targets, neighbors, length).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_dicom_lookup_table_covers_every_sample_value(tmp_path, dtype):
    limits = np.iinfo(dtype)
    samples = np.arange(limits.min, limits.max + 1).astype(dtype).reshape(16, -1)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(samples, "MONOCHROME2", limits.bits)
    dataset.update({"RescaleSlope": -1, "RescaleIntercept": 0})
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    expected = np.linspace(255, 0, samples.size).round().reshape(samples.shape)
    actual = np.asarray(decode_image(str(tmp_path / "a.dcm"))[0])[..., 0]
    assert np.array_equal(actual, expected)
