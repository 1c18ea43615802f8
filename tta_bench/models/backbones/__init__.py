"""The registry of backbones. Any other name is looked up in timm or torchvision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

lazy import timm
lazy import torchvision
lazy from timm.models import PretrainedCfg
lazy from timm.models._input import _RESERVED_MODEL_ARG_KEYS

from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.plugins import hash_plugin_source
from tta_bench.core.registry import Registry
from tta_bench.models.hub import is_repository_name, resolve_weights_path

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from torch import nn

TORCHVISION_PREFIX = "torchvision/"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Network:
    """A classifier, and the normalization that its weights expect.

    Attributes:
        module: Maps images, [batch, 3, size, size], to the logits of a last linear layer, [batch, class_count].
            Source training leaves a parameter with `requires_grad=False` unchanged.
        weights_tag: The name of the weights, for the records.
        mean: The mean of each channel, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
    """

    module: nn.Module
    weights_tag: str = "random"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


BackboneBuilder = Callable[[int, int, bool], Network]
"""(classes, image_size, pretrained) -> Network"""

backbones: Registry[BackboneBuilder] = Registry("backbone", __name__)


def hash_backbone_source(name: str) -> str:
    """Return the hash of the plugin that registers `name`, or "" if no plugin does."""
    return hash_plugin_source(backbones[name]) if name in backbones else ""


def list_torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def get_timm_name(name: str) -> str | None:
    """Return the timm name that the backbone `name` stands for, or None if it is not a timm model."""
    if name in backbones:
        return getattr(backbones[name], "timm_name", None)
    return name if timm.is_model(name) else None


def get_timm_config(name: str) -> PretrainedCfg | None:
    timm_name = get_timm_name(name)
    return timm.models.get_pretrained_cfg(timm_name) if timm_name else None


def require_backbone(name: str) -> None:
    """Raise `InputError` unless `name` is a known backbone or has the form of a repository name."""
    if name in backbones or is_repository_name(name):
        return
    if name.startswith(TORCHVISION_PREFIX):
        known_names = [TORCHVISION_PREFIX + model for model in list_torchvision_names()]
        if name not in known_names:
            raise InputError(format_unknown_name("backbone", name, known_names))
        return
    if "/" in name:
        raise InputError(f"unknown backbone {name!r}; write 'hf-hub:{name}' or 'local-dir:{name}'")
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise InputError(format_unknown_name("backbone", name, [*backbones, *timm.list_models()]))
    if tag and name not in (tagged_names := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(format_unknown_name("weight tag", name, tagged_names))


def build_network(
    name: str, class_count: int, image_size: int, pretrained: bool, arguments: Mapping[str, Any] | None = None
) -> Network:
    """Build a backbone with a linear head.

    Args:
        name: A registered name, a timm name, or `torchvision/` and a torchvision name.
        class_count: The number of outputs.
        image_size: The side length of the input, in pixels.
        pretrained: Whether to load the weights that the name stands for.
        arguments: Keyword arguments of a timm architecture.
    """
    if arguments:
        if not (timm_name := get_timm_name(name)):
            raise InputError(f"the backbone {name!r} is not a timm model, so it takes no {', '.join(arguments)}")
        return build_timm_network(timm_name, class_count, image_size, pretrained, arguments)
    if name in backbones:
        return backbones[name](class_count, image_size, pretrained)
    require_backbone(name)
    if not name.startswith(TORCHVISION_PREFIX):
        return build_timm_network(name, class_count, image_size, pretrained)
    if pretrained:
        raise InputError(f"the backbone {name!r} has no pretrained weights here; use a timm name or a file")
    return Network(torchvision.models.get_model(name.removeprefix(TORCHVISION_PREFIX), num_classes=class_count))


def download_weights(name: str) -> None:
    """Put the pretrained weights of the backbone `name` in the cache, so that no job has to reach the hub."""
    if config := get_timm_config(name):
        resolve_weights_path(config)


def build_timm_network(
    name: str, class_count: int, image_size: int, pretrained: bool, arguments: Mapping[str, Any] | None = None
) -> Network:
    """Build a timm model from cached weights. The arguments are those of `build_network`."""
    if not timm.is_model(name):
        raise InputError(format_unknown_name("timm architecture", name, timm.list_models()))
    config = timm.models.get_pretrained_cfg(name)
    if pretrained and not (config and config.has_weights):
        raise InputError(f"timm has no weights for {name!r}; write {{name: {name}, pretrained: false}}")
    # `arguments` may come from a file, which must not choose other files or devices.
    options = {key: value for key, value in (arguments or {}).items() if key not in _RESERVED_MODEL_ARG_KEYS}
    options["num_classes"] = class_count
    if "img_size" in options or (config and config.fixed_input_size):
        options["img_size"] = image_size
    if config and pretrained and (weights_path := resolve_weights_path(config)):
        # On the hub, only a configuration with custom_load="hf" has a file that is not a state dict.
        options["pretrained_cfg_overlay"] = {"file": str(weights_path), "custom_load": str(config.custom_load) == "hf"}
    try:
        module: Any = timm.create_model(name, pretrained, **options)
    except (TypeError, AssertionError) as error:
        raise InputError(f"timm cannot build {name!r} at {image_size} pixels with {arguments or {}}: {error}") from None
    used_config = module.pretrained_cfg
    tag = f"{used_config['architecture']}.{used_config.get('tag', '')}" if pretrained else "random"
    return Network(module, tag, tuple(used_config["mean"]), tuple(used_config["std"]))
