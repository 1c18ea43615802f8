"""Training augmentation under `augment: before-preprocessing`."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models import transforms
from tta_bench.models.fundus_augmentation import FundusAugmentation
from tta_bench.models.transforms import ImageNormalizer

SIZE, IMAGE_COUNT = 80, 6
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


def make_smooth_images(side_length):
    noise = gaussian_filter(
        np.random.default_rng(0).normal(size=(IMAGE_COUNT, side_length, side_length, 3)), (0, 6, 6, 0)
    )
    return (120 + 20 * noise / noise.std()).round().astype(np.uint8)


def augment_images(pixels, recipe, least_area, degrees, flip=True):
    """Return the augmented images on a scale of 0 to 255, [image_count, size, size, 3]."""
    normalizer = ImageNormalizer(MEAN, STD, torch.device("cpu"))
    augmentation = FundusAugmentation(pixels.__getitem__, Preprocessing(recipe=recipe, size=SIZE), normalizer)
    images = augmentation(np.arange(len(pixels)), torch.Generator().manual_seed(0), least_area, degrees, flip)
    return 255 * (images.permute(0, 2, 3, 1).numpy() * STD + MEAN)


def transform_plane(plane, extent, center, degrees, recipe):
    """Crop, flip, mask, correct the illumination and rotate one channel with Pillow and SciPy."""
    start, end = ((center + sign * np.abs(extent) + 1) * len(plane) / 2 for sign in (-1, 1))
    image = Image.fromarray(plane.astype(np.float32))
    plane = np.asarray(image.transform((SIZE, SIZE), Image.Transform.EXTENT, (*start, *end), Image.Resampling.BILINEAR))
    if extent[0] < 0:
        plane = plane[:, ::-1]
    plane = plane * (np.hypot(*(np.indices((SIZE, SIZE)) - (SIZE - 1) / 2)) <= SIZE / 2)
    if recipe == "fundus-dr":
        plane = (4 * plane - 4 * gaussian_filter(plane, 10 * SIZE / 224, mode="mirror") + 128).clip(0, 255)
    return np.asarray(Image.fromarray(plane).rotate(degrees, Image.Resampling.NEAREST))


@pytest.mark.parametrize("recipe", ["fundus", "fundus-dr"])
def test_augmentation_equals_pillow_and_scipy_pipeline(recipe):
    pixels, generator = make_smooth_images(96), torch.Generator().manual_seed(0)
    extents, centers = transforms._sample_crops(IMAGE_COUNT, generator, 0.7, flip=True)
    angles = transforms.sample_uniform(IMAGE_COUNT, -180, 180, generator)
    assert 0 < (extents[:, 0] < 0).sum() < IMAGE_COUNT
    expected = [
        np.stack([transform_plane(image[..., channel], *parameters, recipe) for channel in range(3)], axis=2)
        for image, *parameters in zip(pixels, extents.numpy(), centers.numpy(), angles.tolist(), strict=True)
    ]
    errors = np.abs(augment_images(pixels, recipe, 0.7, 180) - expected)
    assert (errors > 0.01).mean() < 0.002  # nearest-neighbor ties may round differently


@pytest.mark.parametrize("recipe", ["fundus", "fundus-dr"])
def test_augmentation_without_randomness_equals_test_preprocessing(tmp_path, recipe):
    pixels = make_smooth_images(SIZE)[:1]
    Image.fromarray(pixels[0]).save(tmp_path / "image.png")
    expected = Preprocessing(recipe=recipe, size=SIZE)(str(tmp_path / "image.png"))
    np.testing.assert_allclose(augment_images(pixels, recipe, 1, 0, flip=False)[0], expected, atol=0.51)


def test_every_cropped_image_has_bright_rim():
    images = augment_images(make_smooth_images(96), "fundus-dr", 0.7, 180)
    radii = np.hypot(*(np.indices((SIZE, SIZE)) - (SIZE - 1) / 2))
    rim, center = (images[:, mask].mean(axis=(1, 2)) for mask in ((radii > 38) & (radii < 39), radii < 25))
    assert (rim > center + 64).all()
