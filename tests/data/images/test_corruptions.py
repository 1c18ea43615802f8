import colorsys
import io

import numpy as np
import pytest
from helpers import make_image
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.data.images.corruptions import CORRUPTION_NAMES, corrupt_image
from tta_bench.data.images.preprocess import Preprocessing, make_circle_mask
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus

GRAY = np.full((224, 224, 3), 128, np.uint8)
NOISE = np.asarray(make_image(0, size=64))


def draw_pixels(seed, size=96):
    return np.asarray(draw_fundus(1, CAMERAS[0], size, np.random.default_rng(seed)))


def compute_residual(pixels, name, severity):
    return corrupt_image(pixels, name, severity) - pixels.astype(float)


@pytest.mark.parametrize("name", CORRUPTION_NAMES)
@pytest.mark.parametrize("size", [8, 33, 300])
def test_corruption_is_reproducible_and_keeps_shape(name, size):
    pixels = np.asarray(make_image(0, size=size))
    actual = corrupt_image(pixels, name, 5)
    assert (actual.shape, actual.dtype) == (pixels.shape, np.uint8)
    assert np.array_equal(actual, corrupt_image(pixels, name, 5))


# The published severities 1 and 2 of elastic_transform displace pixels further than 3 to 5, but more smoothly.
@pytest.mark.parametrize("name", CORRUPTION_NAMES)
def test_error_grows_with_severity(name):
    images = [draw_pixels(seed) for seed in range(8)]
    low, high = (
        np.mean([compute_residual(pixels, name, severity).std(axis=(0, 1)) for pixels in images])
        for severity in (3 if name == "elastic_transform" else 1, 5)
    )
    assert 0 < low < high


def test_images_receive_independent_noise():
    residuals = [compute_residual(pixels, "gaussian_noise", 1).ravel() for pixels in (GRAY, GRAY + 1)]
    assert abs(np.corrcoef(residuals)[0, 1]) < 0.02


def test_noise_has_published_strength():
    assert compute_residual(GRAY, "gaussian_noise", 2).std() == pytest.approx(0.12 * 255, rel=0.02)
    assert compute_residual(GRAY, "shot_noise", 1).std() == pytest.approx(255 * (128 / 255 / 60) ** 0.5, rel=0.02)
    assert np.isin(corrupt_image(GRAY, "impulse_noise", 4), [0, 255]).mean() == pytest.approx(0.17, rel=0.02)


@pytest.mark.parametrize("name", ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "elastic_transform"])
def test_geometric_corruption_keeps_uniform_image(name):
    assert np.array_equal(corrupt_image(GRAY, name, 5), GRAY)


@pytest.mark.parametrize(("size", "radius"), [(224, 10), (112, 5)])
def test_defocus_radius_scales_with_image_size(size, radius):
    step = np.zeros((size, size, 3), np.uint8)
    step[:, size // 2 :] = 255
    profile = corrupt_image(step, "defocus_blur", 5)[0, :, 0]
    assert np.count_nonzero((profile > 2) & (profile < 253)) == pytest.approx(2 * radius, abs=2)


def test_brightness_adds_to_hsv_value():
    colors = np.array([[[0, 0, 0], [100, 50, 20]], [[10, 240, 90], [255, 255, 255]]], np.uint8)
    hsv_colors = [colorsys.rgb_to_hsv(*color) for color in colors.reshape(-1, 3) / 255]
    expected = [colorsys.hsv_to_rgb(hue, saturation, min(value + 0.2, 1)) for hue, saturation, value in hsv_colors]
    assert corrupt_image(colors, "brightness", 2).reshape(-1, 3) == pytest.approx(255 * np.array(expected), abs=0.51)


def test_contrast_scales_each_channel_about_its_mean():
    actual = corrupt_image(NOISE, "contrast", 3)
    assert actual.mean(axis=(0, 1)) == pytest.approx(NOISE.mean(axis=(0, 1)), abs=0.1)
    assert actual.std(axis=(0, 1)) == pytest.approx(0.2 * NOISE.std(axis=(0, 1)), rel=0.01)


def test_pixelate_averages_blocks():
    expected = NOISE.reshape(16, 4, 16, 4, 3).mean(axis=(1, 3)).repeat(4, axis=0).repeat(4, axis=1)
    assert np.abs(corrupt_image(NOISE, "pixelate", 5) - expected).max() <= 1


def test_jpeg_compression_has_published_quality():
    buffer = io.BytesIO()
    Image.fromarray(NOISE).save(buffer, "JPEG", quality=15)
    assert np.array_equal(corrupt_image(NOISE, "jpeg_compression", 3), Image.open(buffer))


@pytest.mark.parametrize(
    ("pixels", "name", "severity", "cause"),
    [
        (NOISE, "gausian_noise", 1, "gaussian_noise"),
        (NOISE, "fog", 0, "severity is 0"),
        (NOISE[1:], "fog", 1, "pixels is"),
    ],
)
def test_invalid_argument_is_rejected(pixels, name, severity, cause):
    with pytest.raises(InputError, match=cause):
        corrupt_image(pixels, name, severity)


def test_with_corruption_applies_between_resize_and_mask(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    actual = Preprocessing(recipe="fundus", size=64).with_corruption("fog", 2)(str(tmp_path / "a.png"))
    assert np.array_equal(actual, corrupt_image(NOISE, "fog", 2) * make_circle_mask(64))


def test_with_corruption_extends_dump():
    preprocessing = Preprocessing(recipe="fundus", crop="disc")
    expected = preprocessing.model_dump() | {"corruption": "fog", "severity": 2, "corruption_version": 1}
    assert preprocessing.with_corruption("fog", 2).model_dump() == expected
