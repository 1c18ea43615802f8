"""Supervised training of the source model, and of the upper bound on a target."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tta_bench.core.arrays import FloatArray, IntArray, split_into_batches
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import derive_seed
from tta_bench.metrics import compute_metric
from tta_bench.models.classifier import Classifier, list_head_keys, move_to_device
from tta_bench.models.device import DeviceConfig
from tta_bench.models.frozen import FrozenBackbone
from tta_bench.models.fundus_augmentation import FundusAugmentation
from tta_bench.models.safetensors_io import add_key_prefix, load_tensors, read_metadata, save_tensors
from tta_bench.models.training_config import TrainingConfig
from tta_bench.models.transforms import apply_random_affine

logger = logging.getLogger(__name__)

_RESUME_FILE_KIND = "training state"
_OPTIMIZER_PREFIX = "adam."  # a stored name, which every optimizer uses

type ValidationHistory = list[tuple[int, float | None]]


@dataclass(frozen=True)
class LabeledImages:
    """Images and labels, by index.

    Attributes:
        load_images: Maps indices to normalized images, [batch, 3, size, size].
        labels: The class index of every image, shape [image_count].
        augmentation: Makes the training images, in place of a random affine transform of `load_images`.
    """

    load_images: Callable[[IntArray], Tensor]
    labels: IntArray
    augmentation: FundusAugmentation | None = None

    def load_augmented_images(self, indices: IntArray, generator: torch.Generator, config: TrainingConfig) -> Tensor:
        options = config.least_area, config.rotation, config.horizontal_flip
        if self.augmentation:
            return self.augmentation(indices, generator, *options)
        return apply_random_affine(self.load_images(indices), generator, *options)


def predict_probabilities(
    network: nn.Module, data: LabeledImages, indices: IntArray, device_config: DeviceConfig
) -> FloatArray:
    """Return the class probabilities of the images at `indices`, shape [len(indices), class_count]."""
    classifier = Classifier(network, device_config)
    backbone = FrozenBackbone(classifier)
    batches = split_into_batches(indices, get_inference_batch_size(device_config))
    features = torch.cat([backbone(data.load_images(batch)) for batch in batches])
    probabilities: FloatArray = classifier.head(features).softmax(dim=1).cpu().numpy()
    if not np.isfinite(probabilities).all():
        raise InputError("training diverged: the model's output is not finite; lower train.lr")
    return probabilities


def get_inference_batch_size(device_config: DeviceConfig) -> int:
    """Return the batch size of a frozen forward pass. On a CPU, the activations then fit in its cache."""
    return 256 if device_config.device.type == "cuda" else 16


class Trainer:
    """Trains a network in place. A step's randomness depends on the seed and the step's index alone.

    Args:
        network: Its parameters with `requires_grad=False` stay unchanged.
        data: The images and labels.
        config: The optimizer, schedule and augmentation.
        seed: Seeds the batches, the augmentation and dropout.
        device_config: The device and precision.
    """

    def __init__(
        self, network: nn.Module, data: LabeledImages, config: TrainingConfig, seed: int, device_config: DeviceConfig
    ) -> None:
        self.network = move_to_device(network, device_config)
        self.data, self.config, self.seed, self.device_config = data, config, seed, device_config
        _set_training_mode(self.network, config.freeze_backbone)
        self.optimizer = config.create_optimizer(self.network)

    def step(self, step_index: int, indices: IntArray, learning_rate: float) -> None:
        generator = torch.manual_seed(derive_seed("step", self.seed, step_index))  # dropout draws from it too
        images = self.data.load_augmented_images(indices, generator, self.config)
        labels = torch.from_numpy(self.data.labels[indices]).to(self.device_config.device)
        with self.device_config.autocast():
            logits = self.network(images)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1)
        self.optimizer.zero_grad()
        cross_entropy(logits.float(), labels).backward()
        self.optimizer.step()

    def fine_tune(self, indices: IntArray, epoch_count: int) -> None:
        """Train for shuffled epochs over `indices`, at a constant learning rate."""
        rng = np.random.default_rng(derive_seed("epochs", self.seed))
        batches = [*split_into_batches(rng.permutation(indices), self.config.batch_size) for _ in range(epoch_count)]
        for step_index, batch in enumerate(batches):
            if len(batch) > 1:  # BatchNorm cannot train on one image
                self.step(step_index, batch, self.config.lr)

    def fit(self, indices: IntArray, validation_indices: IntArray, resume_path: Path) -> ValidationHistory:
        """Train on `indices`, and leave the network at its best validation AUC.

        Args:
            indices: The training images.
            validation_indices: The validation images.
            resume_path: Written at each validation. If it exists, training continues from it with the same result.

        Returns:
            (step, AUC) at each validation.
        """
        config, labels = self.config, self.data.labels[indices]
        sampling_probabilities = 1 / np.bincount(labels)[labels] if config.balance else np.ones(len(indices))
        sampling_probabilities /= sampling_probabilities.sum()
        history, best_weights = self._load_progress(resume_path) if resume_path.exists() else ([], {})
        for step_index in range(history[-1][0] if history else 0, config.steps):
            rng = np.random.default_rng(derive_seed("batch", self.seed, step_index))
            batch = rng.choice(indices, config.batch_size, p=sampling_probabilities)
            self.step(step_index, batch, config.compute_learning_rate(step_index))
            step_count = step_index + 1
            if step_count % config.validate_every == 0 or step_count == config.steps:
                probabilities = predict_probabilities(self.network, self.data, validation_indices, self.device_config)
                auc = compute_metric("auc", probabilities, self.data.labels[validation_indices])
                if all((auc or 0) >= (earlier_auc or 0) for _, earlier_auc in history):
                    best_weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
                history.append((step_count, auc))
                logger.info("step %d of %d: validation AUC %s", step_count, config.steps, auc)
                if step_count < config.steps:
                    self._save_progress(resume_path, history, best_weights)
        self.network.load_state_dict(best_weights)
        return history

    def _save_progress(self, path: Path, history: ValidationHistory, best_weights: dict[str, Tensor]) -> None:
        tensors = add_key_prefix("network.", self.network.state_dict()) | add_key_prefix("best.", best_weights)
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= add_key_prefix(f"{_OPTIMIZER_PREFIX}{index}.", moments)
        save_tensors(path, _RESUME_FILE_KIND, tensors, {"history": history})

    def _load_progress(self, path: Path) -> tuple[ValidationHistory, dict[str, Tensor]]:
        history = [(step, auc) for step, auc in read_metadata(path, _RESUME_FILE_KIND)["history"]]
        self.network.load_state_dict(load_tensors(path, "network."))
        parameters = [*group["params"] for group in self.optimizer.param_groups]
        for name, saved in load_tensors(path, _OPTIMIZER_PREFIX).items():
            index, moment = name.split(".")
            parameter = parameters[int(index)]
            # The fused step needs each moment in the memory layout of its parameter.
            restored = saved.to(parameter.device) if moment == "step" else torch.empty_like(parameter).copy_(saved)
            self.optimizer.state[parameter][moment] = restored
        logger.info("resuming after step %d", history[-1][0])
        return history, load_tensors(path, "best.")


def _set_training_mode(network: nn.Module, freeze_backbone: bool) -> None:
    """Put `network` in training mode, except for its frozen layers, whose running statistics must not change."""
    head_keys = list_head_keys(network)
    encoder_parameters = [parameter for name, parameter in network.named_parameters() if name not in head_keys]
    if freeze_backbone:
        for parameter in encoder_parameters:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError(f"every parameter of {type(network).__name__} is frozen, so there is nothing to train")
    is_linear_probe = bool(encoder_parameters) and not any(parameter.requires_grad for parameter in encoder_parameters)
    network.train(not is_linear_probe)
    for layer in network.modules():
        trainable_flags = [parameter.requires_grad for parameter in layer.parameters()]
        if trainable_flags and not any(trainable_flags):
            layer.eval()
