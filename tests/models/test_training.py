"""Source training."""

import copy
import math

import numpy as np
import pytest
import timm
import torch
from helpers import make_image_batch
from torch import nn

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import derive_seed
from tta_bench.models.backbones import build_network
from tta_bench.models.classifier import move_to_device
from tta_bench.models.device import DeviceConfig
from tta_bench.models.training import LabeledImages, Trainer
from tta_bench.models.training_config import TrainingConfig
from tta_bench.models.transforms import apply_random_affine

CPU = DeviceConfig(torch.device("cpu"))
IMAGES = make_image_batch(60)
LABELS = (IMAGES[:, 0].mean(dim=(1, 2)) > 0.8).long().numpy()
TRAINING_INDICES, VALIDATION_INDICES = np.arange(44), np.arange(44, 60)


def build_tiny_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Dropout(0.1), build_network("tiny", 2, 32, False).module)


def train_network(network, resume_path, interrupt_after=None, **options):
    """Return the validation history and the indices of each training batch."""
    batches = []

    def load_images(indices):
        if len(batches) == interrupt_after:
            raise KeyboardInterrupt
        batches.append(indices)
        return IMAGES[indices]

    config = TrainingConfig(**{"steps": 20, "batch_size": 12, "lr": 0.01, "validate_every": 6} | options)
    trainer = Trainer(network, LabeledImages(load_images, LABELS), config, 0, CPU)
    history = trainer.fit(TRAINING_INDICES, VALIDATION_INDICES, resume_path)
    return history, [indices for indices in batches if len(indices) == 12]


def test_training_learns_on_balanced_batches_and_keeps_best_step(tmp_path):
    network = build_tiny_network()
    history, batches = train_network(network, tmp_path / "progress")
    assert [step for step, _ in history] == [6, 12, 18, 20]
    assert max(auc for _, auc in history) > 0.9
    assert LABELS[TRAINING_INDICES].mean() < 0.3 < 0.42 < LABELS[np.concatenate(batches)].mean() < 0.58
    assert np.isin(np.concatenate(batches), TRAINING_INDICES).all()
    best_step = max(history, key=lambda pair: pair[::-1])[0]
    assert network[1][0][1].num_batches_tracked == best_step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "adamw", "warmup_steps": 8},
        {"optimizer": "sgd"},
        {"freeze_backbone": True},
    ],
)
def test_resumed_training_equals_uninterrupted_training(tmp_path, options):
    expected, actual = build_tiny_network(), build_tiny_network()
    expected_history, _ = train_network(expected, tmp_path / "a", **options)
    with pytest.raises(KeyboardInterrupt):
        train_network(build_tiny_network(), tmp_path / "b", interrupt_after=10, **options)
    actual_history, remaining_batches = train_network(actual, tmp_path / "b", **options)
    assert len(remaining_batches) == 14
    assert actual_history == expected_history
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def create_reference_adamw(network):
    matrices, vectors = ([p for p in network.parameters() if (p.ndim > 1) == flag] for flag in (True, False))
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], weight_decay=0.1, fused=True
    )


@pytest.mark.parametrize(
    ("optimizer_name", "create_optimizer"),
    [
        ("adam", lambda network: torch.optim.Adam(network.parameters(), weight_decay=0.1, fused=True)),
        ("adamw", create_reference_adamw),
        ("sgd", lambda network: torch.optim.SGD(network.parameters(), momentum=0.9, weight_decay=0.1)),
    ],
)
def test_training_equals_plain_pytorch_loop_bit_for_bit(tmp_path, optimizer_name, create_optimizer):
    actual, expected = build_tiny_network(), move_to_device(build_tiny_network(), CPU)
    _, batches = train_network(actual, tmp_path / "progress", steps=5, weight_decay=0.1, optimizer=optimizer_name)
    optimizer = create_optimizer(expected)
    for step, indices in enumerate(batches):
        images = apply_random_affine(IMAGES[indices], torch.manual_seed(derive_seed("step", 0, step)), 0.7, 180)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 + math.cos(math.pi * step / 5)) / 2
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(images), torch.from_numpy(LABELS[indices])).backward()
        optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def list_changed_keys(network, tmp_path, **options):
    initial = copy.deepcopy(network.state_dict())
    train_network(network, tmp_path / "progress", steps=3, **options)
    return [key for key, tensor in network.state_dict().items() if not torch.equal(tensor, initial[key])]


def test_freeze_backbone_changes_head_alone(tmp_path):
    assert list_changed_keys(build_tiny_network(), tmp_path, freeze_backbone=True) == ["1.6.weight", "1.6.bias"]


@pytest.mark.parametrize("frozen_stage_count", [2, 4])
def test_frozen_layers_keep_parameters_and_running_statistics(tmp_path, frozen_stage_count):
    network = build_tiny_network()
    network[1][:frozen_stage_count].requires_grad_(False)
    expected = [key for key in network.state_dict() if int(key.split(".")[1]) >= frozen_stage_count]
    assert list_changed_keys(network, tmp_path) == expected


def test_completely_frozen_network_is_refused(tmp_path):
    with pytest.raises(InputError, match="nothing to train"):
        train_network(build_tiny_network().requires_grad_(False), tmp_path / "progress")


def test_learning_rate_rises_linearly_and_then_follows_torch_cosine_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6), [0.5, 1, 1.5, 2]
    for _ in range(6):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    config = TrainingConfig(steps=10, warmup_steps=4, lr=2)
    assert [config.compute_learning_rate(index) for index in range(10)] == pytest.approx(expected)


def test_layer_decay_scales_learning_rate_by_depth():
    network = timm.create_model("test_vit", num_classes=2, img_size=32, depth=3)
    config = TrainingConfig(optimizer="adamw", layer_decay=0.5)
    trainer = Trainer(network, LabeledImages(IMAGES.__getitem__, LABELS), config, 0, CPU)
    trainer.step(0, np.arange(4), learning_rate=1)
    groups = {parameter: group for group in trainer.optimizer.param_groups for parameter in group["params"]}
    names = ["pos_embed", *(f"blocks.{index}.mlp.fc1.weight" for index in range(3)), "head.weight"]
    actual = [groups[network.get_parameter(name)] for name in names]
    assert [group["lr"] for group in actual] == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]
    assert [group["weight_decay"] for group in actual] == [0, 1e-4, 1e-4, 1e-4, 1e-4]


def test_layer_decay_is_refused_on_network_without_layer_groups(tmp_path):
    with pytest.raises(InputError, match=r"train\.layer_decay is 0\.5"):
        train_network(build_tiny_network(), tmp_path / "progress", layer_decay=0.5)


@pytest.mark.parametrize(("horizontal_flip", "expected_range"), [(True, range(9, 24)), (False, [0])])
def test_horizontal_flip_mirrors_half_of_images(horizontal_flip, expected_range):
    config = TrainingConfig(least_area=1, rotation=0, horizontal_flip=horizontal_flip)
    data = LabeledImages(IMAGES.__getitem__, LABELS)
    actual = data.load_augmented_images(np.arange(32), torch.Generator().manual_seed(0), config)
    is_same, is_mirrored = (
        (actual - other).abs().amax(dim=(1, 2, 3)) < 1e-4 for other in (IMAGES[:32], IMAGES[:32].flip(3))
    )
    assert (is_same ^ is_mirrored).all()
    assert int(is_mirrored.sum()) in expected_range


def test_key_inputs_omit_later_fields_at_their_defaults():
    expected = {"steps": 1000, "batch_size": 64, "lr": 1e-4, "weight_decay": 1e-4, "balance": True}
    expected |= {"validate_every": 100, "least_area": 0.7, "rotation": 180}
    assert TrainingConfig(optimizer="adam").get_key_inputs() == expected
    assert TrainingConfig(freeze_backbone=True).get_key_inputs() == expected | {"freeze_backbone": True}


def test_merge_applies_explicit_overrides_even_at_default_values():
    actual = TrainingConfig(lr=1, optimizer="sgd", freeze_backbone=True).merge(
        TrainingConfig(optimizer="adam", steps=7)
    )
    assert (actual.lr, actual.optimizer, actual.steps) == (1, "adam", 7)
    assert actual.describe() == "7 steps at batch 64 (frozen backbone)"
    with pytest.raises(InputError, match="warmup_steps is 8"):
        actual.merge(TrainingConfig(warmup_steps=8))
