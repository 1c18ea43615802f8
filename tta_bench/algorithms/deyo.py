import math
from collections.abc import Hashable
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tta_bench.algorithms import Batch, GradientAdapter, algorithms
from tta_bench.algorithms.parts.gradient import ClassifierOnly, LearningRate, create_sgd
from tta_bench.algorithms.parts.losses import compute_masked_mean, compute_softmax_entropy
from tta_bench.algorithms.parts.perturbations import occlude, shuffle_patches, shuffle_pixels
from tta_bench.algorithms.parts.trainable import Trains
from tta_bench.core.errors import InputError

_DEFAULT_OCCLUSION_SIZE = 0.5


@algorithms.register("deyo")
class Deyo(GradientAdapter):
    """Minimise the entropy of confident samples whose prediction depends on shapes (Lee et al., 2024).

    With several steps, each batch is perturbed only once. The authors' code draws a new perturbation at each step. The
    occlusion's size and position are fractions of the image's side, and apply to `perturbation: occlusion`.
    """

    class Settings(GradientAdapter.Settings):
        lr: LearningRate = 2.5e-4
        entropy_limit: float = Field(0.5, ge=0, description="Highest entropy selected (E₁), in units of ln K.")
        entropy_offset: float = Field(0.4, description="Entropy whose weight is one (E₀), in units of ln K.")
        least_drop: float = Field(0.2, description="Minimum decrease in confidence on the perturbed image (δ).")
        perturbation: Literal["occlusion", "patch", "pixel"] = Field("patch", description="How shapes are destroyed.")
        # These three are omitted from stored settings at their defaults, because job keys hash the stored settings.
        occlusion_size: float = Field(
            _DEFAULT_OCCLUSION_SIZE,
            gt=0,
            le=1,
            exclude_if=lambda size: size == _DEFAULT_OCCLUSION_SIZE,
            description="Side of the occluded square.",
        )
        occlusion_top: float | None = Field(
            None, ge=0, exclude_if=lambda top: top is None, description="Its offset from the top. Null centres it."
        )
        occlusion_left: float | None = Field(
            None, ge=0, exclude_if=lambda left: left is None, description="Its offset from the left. Null centres it."
        )

        @model_validator(mode="after")
        def _check_occlusion_bounds(self) -> Self:
            for name, offset in {"occlusion_top": self.occlusion_top, "occlusion_left": self.occlusion_left}.items():
                if offset is not None and offset + self.occlusion_size > 1 + 1e-9:
                    raise InputError(
                        f"{name} is {offset} and occlusion_size is {self.occlusion_size}; their sum must be at most 1"
                    )
            return self

    display_name = "DeYO"
    grid = {
        "lr": [2.5e-5, 2.5e-4, 2.5e-3],
        "steps": [1, 3],
        "least_drop": [0.2, 0.3],
        "perturbation": ["occlusion", "patch", "pixel"],
    }
    trains = Trains.EARLY_NORMS
    batch_statistics = True
    backbone_passes = (2, 1)
    matches_official_code = True
    create_optimizer = staticmethod(create_sgd)
    state_keys = {"perturbation_generator": "random"}

    def start(self) -> None:
        super().start()
        self.perturbation_generator = self.share(self.perturbation_key, lambda: self.generator("perturbation"))
        self.counts["selected"] = 0

    @property
    def perturbation_key(self) -> Hashable:
        """Settings with equal keys share their perturbed images."""
        settings = self.settings
        return settings.perturbation, settings.occlusion_size, settings.occlusion_top, settings.occlusion_left

    def perturb_images(self, images: Tensor) -> Tensor:
        settings = self.settings
        if settings.perturbation == "occlusion":
            return occlude(images, settings.occlusion_size, settings.occlusion_top, settings.occlusion_left)
        shuffle = shuffle_patches if settings.perturbation == "patch" else shuffle_pixels
        return shuffle(images, self.perturbation_generator)

    def compute_perturbed_logits(self, batch: Batch, perturbed_images: Tensor, selection_mask: Tensor) -> Tensor:
        """Return the logits of `perturbed_images`, shape [batch_size, class_count]. Only selected rows are valid."""
        indices = selection_mask.nonzero().squeeze(1)
        logits: Tensor = self.model(self.source.make_batch(perturbed_images[indices]))
        return logits.new_zeros(len(perturbed_images), logits.shape[1]).index_copy_(0, indices, logits)

    def update(self, batch: Batch, logits: Tensor) -> None:
        settings, max_entropy = self.settings, math.log(self.source.class_count)
        # Perturb before any early return, so that the random draws do not depend on the selection.
        perturbed_images = batch.once(self.perturbation_key, lambda: self.perturb_images(batch.images))
        entropies = compute_softmax_entropy(logits)
        is_reliable = entropies < settings.entropy_limit * max_entropy
        if not is_reliable.any():
            return
        with torch.no_grad():
            confidences, labels = logits.softmax(dim=-1).max(dim=-1, keepdim=True)
            perturbed_logits = self.compute_perturbed_logits(batch, perturbed_images, is_reliable)
            confidence_drops = (confidences - perturbed_logits.softmax(dim=-1).gather(-1, labels)).squeeze(-1)
            weights = (settings.entropy_offset * max_entropy - entropies).exp() + confidence_drops.exp()
        selection_mask = is_reliable & (confidence_drops > settings.least_drop)
        if self.select(selection_mask):
            self.step_optimizer(compute_masked_mean(weights * entropies, selection_mask))


@algorithms.register("deyo-clf")
class DeyoClassifier(ClassifierOnly, Deyo):
    """DeYO on the classifier alone. The backbone stays frozen; the FunOTTA release updates its running statistics."""

    display_name = "DeYO†"
    grid = {**Deyo.grid, "lr": [1e-4, 2.5e-4]}
    needs_backbone = True
    backbone_passes = (2, 0)
    matches_official_code = True
    stackable_settings = ("lr", "steps", "weight_decay", "entropy_offset", "least_drop")

    def compute_perturbed_logits(self, batch: Batch, perturbed_images: Tensor, selection_mask: Tensor) -> Tensor:
        # All settings share the features, so each image passes through the backbone only if one of them selects it.
        features = batch.once_per_image(
            (self.perturbation_key, "features"),
            selection_mask,
            lambda missing_indices: self.source.frozen(perturbed_images[missing_indices]),
        )
        logits: Tensor = self.model.head(features)
        return logits
