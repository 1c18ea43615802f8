"""A backbone small enough to train from random weights in seconds."""

from itertools import pairwise

lazy from torch import nn

from tta_bench.models.backbones import Network, backbones


@backbones.register("tiny")
def build_tiny_network(classes: int, image_size: int, pretrained: bool) -> Network:
    """Four convolutions with random weights, for the demo and for quick tests."""
    stages = [
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        )
        for in_channels, out_channels in pairwise((3, 16, 32, 64, 64))
    ]
    return Network(nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)))
