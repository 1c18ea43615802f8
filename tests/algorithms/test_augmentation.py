"""The authors' test-time augmentations, and DeYO's perturbations."""

import pytest
import torch
from helpers import make_image_batch

from tta_bench.algorithms import SourceModel
from tta_bench.algorithms.parts.augmentation import (
    apply_augmix,
    apply_cotta_transform,
    apply_roid_transform,
    augment_images,
)
from tta_bench.algorithms.parts.perturbations import occlude, shuffle_patches, shuffle_pixels

MEAN, STD = (0.5, 0.4, 0.3), (0.25, 0.2, 0.1)
SOURCE = SourceModel(torch.nn.Linear(1, 2), pytest.fail, pixel_mean=MEAN, pixel_std=STD)
every_transform = pytest.mark.parametrize("transform", [apply_cotta_transform, apply_roid_transform, apply_augmix])


@pytest.fixture(autouse=True)
def _seed_global_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def normalize_pixels(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def test_augment_images_applies_transform_to_unnormalized_pixels():
    pixels = torch.rand(2, 3, 8, 8)
    actual = augment_images(normalize_pixels(pixels), torch.square, SOURCE)
    torch.testing.assert_close(actual, normalize_pixels(pixels.square()), atol=1e-5, rtol=0)


def test_augment_images_does_not_clip_images_with_another_normalization():
    images = 255 * torch.rand(2, 3, 8, 8) - 100
    actual = augment_images(images, lambda pixels: pixels.clamp(0, 1), SOURCE)
    torch.testing.assert_close(actual, images, atol=1e-3, rtol=0)


@every_transform
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_transform_changes_images_and_keeps_their_shape(transform, channel_count):
    images = torch.randn(2, channel_count, 15, 22)
    augmented = augment_images(images, transform, SOURCE)
    assert augmented.shape == images.shape
    assert augmented.isfinite().all()
    assert (augmented - images).abs().mean() > 0.01


@pytest.mark.parametrize(("transform", "noise_std"), [(apply_cotta_transform, 0.005), (apply_roid_transform, 0)])
def test_transform_draws_once_for_the_batch_except_for_noise(transform, noise_std):
    first, second = transform((0.3 + 0.2 * torch.rand(1, 3, 32, 32)).repeat(2, 1, 1, 1))
    assert (first - second).std() / 2**0.5 == pytest.approx(noise_std, abs=5e-4)


@pytest.mark.parametrize("transform", [apply_cotta_transform, apply_roid_transform])
def test_transform_padding_leaves_no_black_border(transform):
    for _ in range(20):
        augmented = transform(torch.full((1, 3, 32, 32), 0.5))
        assert augmented.max() - augmented.min() < 0.05


@pytest.mark.parametrize(
    ("geometry", "rows", "columns"),
    [
        ((0.5, None, None), slice(25, 75), slice(7, 22)),
        ((0.2, 0.29, 0.8), slice(29, 49), slice(24, 30)),
        ((1, None, 0), slice(0, 100), slice(0, 30)),
    ],
)
def test_occlude_fills_requested_rectangle_with_channel_means(geometry, rows, columns):
    images = torch.randn(2, 3, 100, 30)
    expected = images.clone()
    expected[:, :, rows, columns] = images.mean(dim=(2, 3), keepdim=True)
    assert torch.equal(occlude(images, *geometry), expected)


def split_patches(image):
    return [tuple(patch.flatten().tolist()) for row in image.split(8, dim=1) for patch in row.split(8, dim=2)]


def test_shuffle_patches_permutes_each_image_independently():
    images, generator = make_image_batch(3), torch.Generator().manual_seed(0)
    permutations = [
        tuple(map(split_patches(original).index, split_patches(shuffled)))
        for original, shuffled in zip(images, shuffle_patches(images, generator), strict=True)
    ]
    assert all(sorted(permutation) == list(range(16)) for permutation in permutations)
    assert len(set(permutations)) == 3
    assert shuffle_patches(make_image_batch(2, size=30), generator).shape == (2, 3, 30, 30)


def test_shuffle_pixels_applies_one_permutation_to_all_images_and_channels():
    shuffled = shuffle_pixels(torch.arange(64.0).view(8, 8).expand(2, 3, 8, 8), torch.Generator().manual_seed(0))
    permutation = shuffled[0, 0].flatten().tolist()
    assert (shuffled == shuffled[0, 0]).all()
    assert sorted(permutation) == list(range(64)) != permutation
