"""The baselines: each job as a tutorial would do it, in float32 with default settings."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn
from torchvision import transforms


def preprocess_image(path: str, size: int = 224) -> Image.Image:
    pixels = np.asarray(Image.open(path).convert("RGB"))
    foreground_mask = pixels.mean(axis=2) > 7
    resized = np.asarray(
        Image.fromarray(pixels[np.ix_(foreground_mask.any(axis=1), foreground_mask.any(axis=0))]).resize((size, size))
    )
    offsets = np.arange(size) - size / 2
    masked = resized * (offsets[:, None] ** 2 + offsets**2 <= size**2 / 4)[:, :, None].astype(float)
    return Image.fromarray((4 * masked - 4 * gaussian_filter(masked, (10, 10, 0)) + 128).clip(0, 255).astype(np.uint8))


def make_training_step(network: nn.Module, paths: Sequence[str]) -> Callable[[], None]:
    """Return a training step that decodes and augments every image on each call."""
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, (0.7, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.RandomRotation(180),
            transforms.ToTensor(),
        ]
    )
    optimizer, device = torch.optim.Adam(network.train().parameters(), 1e-4), next(network.parameters()).device

    def step() -> None:
        logits = network(torch.stack([augment(preprocess_image(path)) for path in paths]).to(device))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, torch.arange(len(paths), device=device) % 5).backward()
        optimizer.step()

    return step


def make_inference_step(network: nn.Module) -> Callable[[Tensor], Tensor]:
    network = copy.deepcopy(network).eval()
    return torch.no_grad()(lambda images: network(images).softmax(dim=1))


def make_tent_step(network: nn.Module) -> Callable[[Tensor], Tensor]:
    network = copy.deepcopy(network).train().requires_grad_(False)
    batch_norms = [layer.requires_grad_() for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    optimizer = torch.optim.Adam([parameter for layer in batch_norms for parameter in layer.parameters()], 1e-3)

    def step(images: Tensor) -> Tensor:
        probabilities = network(images).softmax(dim=1)
        optimizer.zero_grad()
        torch.special.entr(probabilities).sum(dim=1).mean().backward()
        optimizer.step()
        return probabilities.detach()

    return step
