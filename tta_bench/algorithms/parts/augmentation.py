"""The test-time augmentations that the algorithms' authors define, built from torchvision's transforms.

They draw from torch's global CPU generator, which `Adapter` seeds and saves, so the draws are equal on every device.
"""

from collections.abc import Callable

import torch
from torch import Tensor
lazy from torchvision.transforms import v2

from tta_bench.algorithms.parts.source_model import SourceModel

type PixelTransform = Callable[[Tensor], Tensor]
"""Maps pixels in [0, 1], shape [..., channels, height, width], to pixels of the same shape."""


def augment_images(images: Tensor, transform: PixelTransform, source: SourceModel) -> Tensor:
    """Undo the normalization of `images`, apply `transform`, and normalize again.

    If the images were normalized with other constants than `source` declares, their pixels can leave [0, 1]. That
    range is then widened to contain them, so that the transform does not clip the image.

    Args:
        images: Normalized images, shape [batch_size, channels, height, width].
        transform: The augmentation. It gets each channel as a grayscale image unless there are three.
        source: Supplies the normalization constants.
    """
    is_rgb = images.shape[1] == 3
    constants = [source.pixel_mean, source.pixel_std] if is_rgb else [(0.0,), (1.0,)]
    mean, std = torch.tensor(constants).to(images.device, non_blocking=True)[:, :, None, None]
    pixels = images * std + mean
    low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
    pixels = (pixels - low) / (high - low)
    augmented = transform(pixels) if is_rgb else transform(pixels.unsqueeze(2)).squeeze(2)
    normalized: Tensor = (augmented * (high - low) + low - mean) / std
    return normalized


def apply_cotta_transform(pixels: Tensor) -> Tensor:
    """The augmentation of CoTTA, RoTTA and RMT. One random draw applies to the whole batch, except for the noise."""
    warped = _warp(_jitter_colors(pixels), padding_mode="edge")
    cropped = _crop_and_flip(v2.GaussianBlur(5, sigma=(0.001, 0.5))(warped), pixels)
    noise = torch.randn(pixels.shape).to(pixels.device, non_blocking=True)
    return (cropped + 0.005 * noise).clamp(0, 1)


def apply_roid_transform(pixels: Tensor) -> Tensor:
    """The augmentation of ROID and CMF: CoTTA's with reflection padding, and without blur or noise."""
    return _crop_and_flip(_warp(_jitter_colors(pixels), padding_mode="reflect"), pixels).clamp(0, 1)


def apply_augmix(pixels: Tensor) -> Tensor:
    """The augmentation of MEMO: AugMix without the operations that overlap with ImageNet-C's corruptions."""
    augmented: Tensor = v2.AugMix(all_ops=False)(pixels)
    return augmented


def _jitter_colors(pixels: Tensor) -> Tensor:
    transforms = [
        v2.ColorJitter(brightness=(0.6, 1.4)),
        v2.ColorJitter(contrast=(0.7, 1.3)),
        v2.ColorJitter(saturation=(0.5, 1.5)),
        v2.ColorJitter(hue=0.06),
        _jitter_gamma,
    ]
    jittered: Tensor = v2.RandomOrder(transforms)(pixels)
    return jittered


def _jitter_gamma(pixels: Tensor) -> Tensor:
    adjusted: Tensor = v2.functional.adjust_gamma(pixels, gamma=float(torch.empty(()).uniform_(0.7, 1.3)))
    return adjusted


def _warp(pixels: Tensor, padding_mode: str) -> Tensor:
    """Pad by half of each side, then apply a random affine map."""
    height, width = pixels.shape[-2:]
    pad = v2.Pad([width // 2, height // 2], padding_mode=padding_mode)
    affine = v2.RandomAffine(15, (1 / 16, 1 / 16), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR)
    warped: Tensor = affine(pad(pixels))
    return warped


def _crop_and_flip(padded: Tensor, original: Tensor) -> Tensor:
    cropped: Tensor = v2.RandomHorizontalFlip()(v2.CenterCrop(original.shape[-2:])(padded))
    return cropped
