"""Normalization, augmentation and deterministic views of image batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from tta_bench.models.names import PLAIN_VIEW as PLAIN_VIEW

_MAX_ASPECT_RATIO = 4 / 3


def sample_uniform(count: int, low: float, high: float, generator: torch.Generator) -> Tensor:
    return torch.empty(count).uniform_(low, high, generator=generator)


def apply_random_affine(
    images: Tensor, generator: torch.Generator, least_area: float, degrees: float, flip: bool = True
) -> Tensor:
    """Crop, flip and rotate each image at random.

    Args:
        images: Shape [batch, channels, height, width], which the result has too.
        generator: A CPU generator.
        least_area: The smallest fraction of the area that a crop keeps.
        degrees: The largest rotation in either direction.
        flip: Whether to flip horizontally, with probability one half.
    """
    extent, center = _sample_crops(len(images), generator, least_area, flip)
    return _resample(images, extent, center, sample_uniform(len(images), -degrees, degrees, generator))


def apply_random_crop(
    images: Tensor, generator: torch.Generator, least_area: float, size: int, flip: bool = True
) -> Tensor:
    """Crop and flip as `apply_random_affine` does, and resize to [batch, channels, size, size]."""
    extent, center = _sample_crops(len(images), generator, least_area, flip)
    return _resample(images, extent, center, torch.zeros(len(images)), size=(size, size))


def apply_random_rotation(images: Tensor, generator: torch.Generator, degrees: float) -> Tensor:
    """Rotate by up to ±`degrees` as torchvision's RandomRotation does: nearest pixels, and zeros in the corners."""
    count = len(images)
    angles = sample_uniform(count, -degrees, degrees, generator)
    return _resample(images, torch.ones(count, 2), torch.zeros(count, 2), angles, mode="nearest", padding_mode="zeros")


def _sample_crops(count: int, generator: torch.Generator, least_area: float, flip: bool) -> tuple[Tensor, Tensor]:
    """Return each crop's extent and center in [-1, 1] coordinates, both [count, 2]. A negative width is a flip."""
    area = sample_uniform(count, least_area, 1, generator)
    log_aspect = sample_uniform(count, -1, 1, generator) * (-area.log()).clamp(max=math.log(_MAX_ASPECT_RATIO))
    extent = torch.stack([area * log_aspect.exp(), area / log_aspect.exp()], dim=1).sqrt()
    center = (1 - extent) * sample_uniform(2 * count, -1, 1, generator).view(count, 2)
    is_flipped = sample_uniform(count, 0, 1, generator) < 0.5  # drawn in any case, so that `flip` changes no other draw
    if flip:
        extent[:, 0] *= torch.where(is_flipped, -1, 1)
    return extent, center


def rotate_and_crop(images: Tensor, degrees: float, side: float) -> Tensor:
    """Rotate by `degrees`, and crop to the center, where `side` is the kept fraction of the side length."""
    return _resample(images, torch.full((1, 2), side), torch.zeros(1, 2), torch.tensor([float(degrees)]))


def _resample(
    images: Tensor,
    extent: Tensor,
    center: Tensor,
    degrees: Tensor,
    size: tuple[int, int] | None = None,
    mode: str = "bilinear",
    padding_mode: str = "border",
) -> Tensor:
    """Apply affine transforms. `extent`, `center` and `degrees` have one row for each image, or one for all."""
    angle = degrees.deg2rad()
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    transform = torch.cat([extent[:, :, None] * rotation, center[:, :, None]], dim=2).to(images.device)
    shape = [len(transform), images.shape[1], *(size or images.shape[2:])]
    grid = affine_grid(transform, shape, align_corners=False).expand(len(images), -1, -1, -1)
    # Border padding repeats the background: black, or gray after the illumination correction.
    warped = grid_sample(images, grid, mode, padding_mode, align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class ImageNormalizer:
    """Converts pixels to a model's input on `device`. `mean` and `std` are on a scale of 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: torch.device

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """uint8 [batch, height, width, 3] to float32 [batch, 3, height, width], channels last in memory."""
        batch, height, width, _ = pixels.shape
        # Whole rows at a time: broadcasting over an axis of three does not vectorize.
        mean, std = torch.tensor([self.mean, self.std]).mul(255).repeat(1, width).to(self.device)
        rows = torch.from_numpy(pixels).to(self.device).reshape(batch, height, width * 3).float()
        return rows.sub_(mean).div_(std).view(batch, height, width, 3).permute(0, 3, 1, 2)


VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    PLAIN_VIEW: lambda images: images,
    "mirrored": lambda images: images.flip(3),
    "upside-down": lambda images: images.flip(2),
    "transposed": lambda images: images.transpose(2, 3),
    "cropped": lambda images: rotate_and_crop(images, degrees=0, side=0.85),
    "mirrored-cropped": lambda images: rotate_and_crop(images.flip(3), degrees=0, side=0.92),
    "turned": lambda images: rotate_and_crop(images, degrees=45, side=0.92),
    "zoomed": lambda images: rotate_and_crop(images, degrees=160, side=0.85),
}
