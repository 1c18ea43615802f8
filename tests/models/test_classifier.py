"""Splitting a classifier into a backbone and a head, and building backbones by name."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import make_image_batch
from torch import nn

import tta_bench
from tta_bench.core.errors import InputError
from tta_bench.models.backbones import build_network, require_backbone
from tta_bench.models.device import DeviceConfig
from tta_bench.models.transforms import ImageNormalizer

NETWORKS = {
    "timm resnet": lambda: timm.create_model("resnet18", num_classes=3),
    "timm resnet with a deep stem": lambda: timm.create_model("resnet10t", num_classes=3),
    "timm byobnet": lambda: timm.create_model("test_byobnet", num_classes=3),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "timm convolutional head": lambda: timm.create_model("dla46_c", num_classes=3),
    "timm distilled": lambda: timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, img_size=64, depth=1),
    "timm two heads in one module": lambda: timm.create_model("repvit_m0_9", num_classes=3),
    "torchvision resnet": lambda: torchvision.models.resnet18(num_classes=3),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_split_classifier_gives_outputs_of_whole_network(kind):
    torch.manual_seed(0)
    network, batch = NETWORKS[kind](), make_image_batch(4, size=64)
    with torch.no_grad():
        network(batch)  # so that the BatchNorm statistics are not the identity
        expected = network.eval()(batch).softmax(dim=1)
    torch.testing.assert_close(tta_bench.adapt(network, "source")(batch), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(tta_bench.adapt(network, "pl")(batch), expected, atol=1e-5, rtol=0)
    assert tta_bench.adapt(network, "tent")(batch[:1]).shape == (1, 3)


def test_model_whose_output_is_not_its_last_linear_layer_is_refused(model):
    for network in (nn.Sequential(model, nn.Softmax(dim=1)), torchvision.models.squeezenet1_1(num_classes=3)):
        with pytest.raises(InputError, match="not the logits"):
            tta_bench.adapt(network, "t3a")(make_image_batch(2))


def test_short_names_pin_weight_tags(monkeypatch):
    requested, create_model = [], timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, *_, **__: requested.append(name) or create_model("test_resnet")
    )
    monkeypatch.setattr("tta_bench.models.backbones.resolve_weights_path", lambda config: None)
    for name in ("resnet18", "resnet50", "densenet121", "efficientnet_b0"):
        build_network(name, 2, 224, pretrained=True)
    assert requested == ["resnet18.tv_in1k", "resnet50.tv_in1k", "densenet121.tv_in1k", "efficientnet_b0.ra_in1k"]


def test_network_has_normalization_of_its_weights():
    network = build_network("test_vit", 2, 32, pretrained=False)
    assert network.mean == network.std == (0.5, 0.5, 0.5)


def test_normalizer_equals_broadcast_formula():
    pixels = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
    expected = (torch.from_numpy(pixels) / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor([1, 2, 4])
    actual = ImageNormalizer((0.1, 0.2, 0.3), (1, 2, 4), torch.device("cpu"))(pixels)
    torch.testing.assert_close(actual, expected.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet19", "did you mean 'resnet1"),
        ("resnet18.tv_in1", "did you mean 'resnet18.tv_in1k"),
        ("timm/resnet18.a1_in1k", "write 'hf-hub:timm/resnet18.a1_in1k'"),
    ],
)
def test_unknown_backbone_is_refused_with_suggestion(name, expected):
    with pytest.raises(InputError, match=expected):
        require_backbone(name)


def test_mps_device_is_replaced_by_cpu():
    assert DeviceConfig.select_device("float32", "mps").device == torch.device("cpu")
