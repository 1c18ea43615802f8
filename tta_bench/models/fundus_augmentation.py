"""The FunOTTA authors' training pipeline, in which the random crop precedes the circular mask and the illumination
correction. Every training image then has the bright rim that test images have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tta_bench.core.arrays import IntArray
from tta_bench.data.images.preprocess import Preprocessing, make_blur_matrix, make_circle_mask
from tta_bench.models.transforms import ImageNormalizer, apply_random_crop, apply_random_rotation


@dataclass
class FundusAugmentation:
    """Random crop and flip, mask, illumination correction, random rotation and normalization, on the model's device.

    Args:
        load_pixels: Maps image indices to the output of `preprocessing.without_mask()`, uint8 [batch, side, side, 3].
        preprocessing: The preprocessing of test images.
        normalizer: The normalization that the model's weights expect.
    """

    load_pixels: Callable[[IntArray], np.ndarray]
    preprocessing: Preprocessing
    normalizer: ImageNormalizer

    def __call__(
        self, indices: IntArray, generator: torch.Generator, least_area: float, degrees: float, flip: bool = True
    ) -> Tensor:
        """Return normalized training images, [batch, 3, size, size]. See `apply_random_affine` for the arguments."""
        mask, blur, mean, std = self._constants
        images = torch.from_numpy(self.load_pixels(indices)).to(self.normalizer.device).permute(0, 3, 1, 2).float()
        images = apply_random_crop(images, generator, least_area, self.preprocessing.size, flip).contiguous() * mask
        if self.preprocessing.recipe == "fundus-dr":
            images = (4 * (images - blur @ images @ blur.T) + 128).clamp(0, 255)
        images = apply_random_rotation(images, generator, degrees)
        return ((images - mean) / std).contiguous(memory_format=torch.channels_last)

    @cached_property
    def _constants(self) -> list[Tensor]:
        size, normalizer = self.preprocessing.size, self.normalizer
        statistics = 255 * np.reshape([normalizer.mean, normalizer.std], (2, 3, 1, 1))
        arrays = [make_circle_mask(size)[:, :, 0], make_blur_matrix(size), *statistics]
        return [torch.tensor(array, dtype=torch.float32, device=normalizer.device) for array in arrays]
