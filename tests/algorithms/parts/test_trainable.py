"""Selection of trained parameters, and intermediate features, across backbone families."""

import pytest
import timm
import torch
import torchvision
from algorithm_helpers import make_source_model
from helpers import make_image_batch
from timm.layers import RmsNorm, RmsNorm2d, SimpleNorm
from torch import nn

import tta_bench
from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains, select_backbone_parameters
from tta_bench.core.errors import InputError


def list_selected_names(network, trains):
    selected = set(select_backbone_parameters(network, trains))
    return [name for name, parameter in network.named_parameters() if parameter in selected]


@pytest.mark.parametrize(
    ("name", "last_trained_prefix", "first_frozen_prefix"),
    [
        ("resnet18", "layer3.", "layer4."),
        ("vit_tiny_patch16_224", "blocks.8.", "blocks.9."),
        ("convnext_atto", "stages.2.", "stages.3."),
        ("regnety_002", "s3.", "s4."),
        ("levit_128s", "stages.1.", "stages.2."),
        ("efficientvit_m0", "stages.1.", "stages.2."),
        ("efficientvit_b0", "stages.2.", "stages.3."),
        ("repvit_m0_9", "stages.2.", "stages.3."),
        ("pit_ti_224", "transformers.1.", "transformers.2."),
        ("torchvision/regnet_y_400mf", "trunk_output.block3.", "trunk_output.block4."),
    ],
)
def test_early_norms_end_before_the_last_stage(name, last_trained_prefix, first_frozen_prefix):
    if name.startswith("torchvision/"):
        network = torchvision.models.get_model(name.removeprefix("torchvision/"))
    else:
        with torch.device("meta"):
            network = timm.create_model(name)
    early_names, all_names = (
        list_selected_names(network, Trains.EARLY_NORMS),
        list_selected_names(network, Trains.NORMS),
    )
    assert early_names == all_names[: len(early_names)]
    assert early_names[-1].startswith(last_trained_prefix)
    assert all_names[len(early_names)].startswith(first_frozen_prefix)


@pytest.mark.parametrize("name", ["sar", "deyo"])
def test_sar_and_deyo_train_early_norms(name):
    source = make_source_model(timm.create_model("resnet10t", num_classes=3))
    trained_names = algorithms[name](source, algorithms[name].Settings()).model.trainable_parameters
    assert {key.split(".")[2] for key in trained_names} == {"conv1", "bn1", "layer1", "layer2", "layer3"}


@pytest.mark.parametrize(
    "layer",
    [nn.RMSNorm(4), RmsNorm(4), RmsNorm2d(4), SimpleNorm(4), nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4)],
    ids=lambda layer: type(layer).__name__,
)
def test_normalization_layer_is_selected(layer):
    expected = [f"1.{name}" for name, _ in layer.named_parameters()]
    assert list_selected_names(nn.Sequential(nn.Conv2d(3, 4, 1), layer), Trains.NORMS) == expected


def test_backbone_without_normalization_parameters_is_refused():
    network = nn.Sequential(nn.Conv2d(3, 4, 32), nn.Flatten(), nn.Linear(4, 2))
    with pytest.raises(InputError, match="has none"):
        tta_bench.adapt(network, "tent")


def test_repvit_gives_its_own_output_and_adapts():
    torch.manual_seed(0)
    network, images = timm.create_model("repvit_m0_9", num_classes=3, depth=(1, 1, 1, 1)).eval(), make_image_batch(4)
    torch.testing.assert_close(tta_bench.adapt(network, "source")(images), network(images).softmax(dim=1).detach())
    adapter = tta_bench.adapt(network, "sar", lr=0.1, entropy_limit=2, recovery_limit=0)
    assert not torch.equal(adapter(images), adapter(images))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 4, "embed_dim": 24}),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
    ],
)
def test_default_intermediates_equal_timm_stages(name, arguments):
    network, images = timm.create_model(name, num_classes=3, **arguments).eval(), make_image_batch(2)
    source = make_source_model(network)
    logits, outputs = AdaptableModel(source, Trains.NOTHING).forward_intermediates(source.make_batch(images))
    if name.startswith("vit"):
        pairs = network.forward_intermediates(images, output_fmt="NLC", return_prefix_tokens=True)[1]
        expected = [torch.cat([prefix_tokens, patch_tokens], dim=1) for patch_tokens, prefix_tokens in pairs]
    else:
        expected = network.forward_intermediates(images)[1]
    torch.testing.assert_close(list(outputs.values()), expected)
    torch.testing.assert_close(logits, network(images))


def test_named_intermediates_carry_gradients_and_unknown_name_is_refused(model):
    source = make_source_model(model)
    adaptable_model, batch = AdaptableModel(source, Trains.NORMS), source.make_batch(make_image_batch(2))
    _, outputs = adaptable_model.forward_intermediates(batch, ["0.1"])
    torch.testing.assert_close(outputs["0.1"], model[0][:2](batch.images))
    assert outputs["0.1"].requires_grad
    with pytest.raises(InputError, match="layer9"):
        adaptable_model.forward_intermediates(batch, ["layer9"])
