"""Descriptors of any backbone, and distances from a source reference."""

import pytest
import timm
import torch
import torchvision
from helpers import make_image_batch
from torch import nn

from tta_bench.evaluation.screening.descriptors import compute_descriptors
from tta_bench.evaluation.screening.reference import SourceReference
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig

SWIN_ARGUMENTS = {"img_size": 32, "depths": (1, 1, 1, 1), "embed_dim": 12}
NETWORKS = {
    "resnet": (lambda: timm.create_model("resnet10t", channels=(8, 16, 24, 32)), 16 + 24),
    "vit": (lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=4, embed_dim=24), 24 + 24),
    "swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224", **SWIN_ARGUMENTS), 24 + 48),
    "torchvision": (torchvision.models.mobilenet_v3_small, 48 + 96),
    "linear": (lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2)), 12),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_descriptor_has_middle_stage_channels_and_is_independent_of_batch(name):
    build, expected_size = NETWORKS[name]
    classifier, images = Classifier(build(), DeviceConfig(torch.device("cpu"))), make_image_batch(4)
    descriptors = compute_descriptors(classifier, [images])
    assert descriptors.shape == (4, expected_size)
    torch.testing.assert_close(compute_descriptors(classifier, images.split(1)), descriptors, atol=1e-4, rtol=0)


def make_reference(descriptors, probe_position=100.0):
    probes = torch.full((3, descriptors.shape[1]), probe_position)
    return SourceReference(descriptors, probes, torch.tensor([len(descriptors)]), torch.tensor(0.0))


@pytest.mark.parametrize(("shift", "image_count"), [(0, 20), (0, 500), (0.5, 20), (0.5, 500)])
def test_site_distance_is_shift_in_units_of_spread_at_any_size(shift, image_count):
    generator = torch.Generator().manual_seed(0)
    source, site = (3 * torch.randn(count, 400, generator=generator) for count in (200, image_count))
    assert make_reference(source).compute_site_distance(site + 3 * shift) == pytest.approx(shift, abs=0.1)


@pytest.mark.parametrize(
    ("positions", "expected_count"),
    [
        pytest.param([10] * 19 + [60], 1, id="a near site keeps the limit of the probes"),
        pytest.param([50] * 18 + [60, 70], 1, id="a shifted site raises it"),
        pytest.param([55] * 8 + [65] * 12, 12, id="a majority of outliers does not"),
        pytest.param([50, 50, 60], 1, id="nor do a few images"),
    ],
)
def test_outlier_limit_follows_only_a_site_within_it(positions, expected_count):
    outliers = make_reference(torch.zeros(20, 1)).find_outliers(torch.tensor(positions)[:, None])
    assert outliers.tolist() == [index >= len(positions) - expected_count for index in range(len(positions))]


def test_diverse_source_raises_outlier_limit():
    source = 100 * torch.eye(30)
    assert not make_reference(source[:20], probe_position=1).find_outliers(source[20:]).any()
