"""DeYO's three perturbations, which destroy the shapes in images of shape [batch_size, channels, height, width]."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

_PATCHES_PER_SIDE = 4


def occlude(images: Tensor, size: float, top: float | None, left: float | None) -> Tensor:
    """Fill a rectangle of each image with that image's channel means.

    Args:
        images: The images, which are not modified.
        size: The rectangle's height and width, as a fraction of the image's.
        top: The offset of its first row, as a fraction of the height. None centers it vertically.
        left: The offset of its first column, as a fraction of the width. None centers it horizontally.
    """
    height, width = images.shape[2:]
    occluded = images.clone()
    channel_means = images.mean(dim=(2, 3), keepdim=True)
    occluded[:, :, _make_slice(height, size, top), _make_slice(width, size, left)] = channel_means
    return occluded


def _make_slice(side: int, size: float, offset: float | None) -> slice:
    if offset is None:
        offset = (1 - size) / 2
    # Round down, with a tolerance so that a fraction such as 0.29 of 100 pixels gives 29.
    start, length = (int(fraction * side + 1e-6) for fraction in (offset, size))
    return slice(start, start + length)


def shuffle_patches(images: Tensor, generator: torch.Generator) -> Tensor:
    """Permute a 4 by 4 grid of patches, independently for each image."""
    batch_size, channel_count, *size = images.shape
    side_count, patch_count = _PATCHES_PER_SIDE, _PATCHES_PER_SIDE**2
    height, width = (side // side_count for side in size)
    resized = _resize(images, [height * side_count, width * side_count]).permute(0, 2, 3, 1)
    patches = resized.reshape(batch_size, side_count, height, side_count, width * channel_count).transpose(2, 3)
    permutations = torch.rand(batch_size, patch_count, generator=generator).argsort(dim=1)
    indices = permutations + patch_count * torch.arange(batch_size)[:, None]
    shuffled = patches.flatten(0, 2).index_select(0, indices.flatten().to(images.device, non_blocking=True))
    joined = shuffled.view(batch_size, side_count, side_count, height, -1).transpose(2, 3).reshape(resized.shape)
    return _resize(joined.permute(0, 3, 1, 2), size)


def shuffle_pixels(images: Tensor, generator: torch.Generator) -> Tensor:
    """Apply one random permutation of the pixels to every image and channel."""
    permutation = torch.randperm(images.shape[2] * images.shape[3], generator=generator)
    indices = permutation.to(images.device, non_blocking=True)
    return images.flatten(2).gather(2, indices.expand(*images.shape[:2], -1)).view(images.shape)


def _resize(images: Tensor, size: list[int]) -> Tensor:
    return images if list(images.shape[2:]) == size else interpolate(images, size, mode="bilinear")
