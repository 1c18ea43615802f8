"""Imports a classifier that another program trained. A file with more than one reading is refused."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator
lazy import timm
lazy import torch
lazy from timm.models._registry import is_model_in_modules
lazy from torch import nn

from tta_bench.core.config import StrictModel
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_file
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models.backbones import (
    IMAGENET_MEAN,
    TORCHVISION_PREFIX,
    backbones,
    build_network,
    list_torchvision_names,
)
lazy from tta_bench.models.checkpoints import Checkpoint, CheckpointMetadata, is_native_checkpoint
lazy from tta_bench.models.classifier import list_head_keys
lazy from tta_bench.models.state_dict_matching import MismatchError, match_classifier
lazy from tta_bench.models.weight_files import StateDict, WeightFile, read_weight_file, require_finite_tensors

logger = logging.getLogger(__name__)

INFERRED_ARCHITECTURES = {
    "resnet18": (),
    "resnet50": ("resnetaa50", "resnetblur50"),
    "resnet34": (),
    "resnet101": (),
    "densenet121": (),
    "efficientnet_b0": ("efficientnet_blur_b0", "tf_efficientnet_b0"),
}
"""The architectures that are tried if none is named, each with the others that have the same keys and shapes."""

type _ChannelMean = Annotated[float, Field(ge=0, le=1)]
type _ChannelStd = Annotated[PositiveFloat, Field(le=1)]


class ImportOptions(StrictModel):
    """What a file of weights does not say about its model."""

    mean: tuple[_ChannelMean, _ChannelMean, _ChannelMean] | None = Field(
        None, description="Of R, G and B, from 0 to 1."
    )
    std: tuple[_ChannelStd, _ChannelStd, _ChannelStd] | None = None
    sigmoid: bool = Field(False, description="The one output is the logit of the second of two classes.")
    weights_key: str | None = Field(None, description="The key of the model, in a file that holds several.")
    global_pool: str | None = Field(None, description="timm's pooling, such as token or avg.")

    @model_validator(mode="after")
    def _require_mean_with_std(self) -> ImportOptions:
        if (self.mean is None) != (self.std is None):
            raise ValueError("mean and std must be given together")
        return self

    def with_default_normalization(self, timm_config: Mapping[str, Any]) -> Self:
        """Return a copy that takes `mean` and `std` from a repository's configuration, unless they are given."""
        if self.mean or not {"mean", "std"} <= timm_config.keys():
            return self
        return self.model_copy(update={key: tuple(timm_config[key]) for key in ("mean", "std")})

    @property
    def architecture_arguments(self) -> dict[str, Any]:
        return {"global_pool": self.global_pool} if self.global_pool else {}


def import_checkpoint(
    path: Path,
    backbone: str | None,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    options: ImportOptions | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Load a classifier's weights as a checkpoint.

    Args:
        path: A native checkpoint, which must agree with the other arguments, or another program's file.
        backbone: The architecture, or None to infer it.
        classes: The class names in the order of the outputs, or empty to number them.
        preprocessing: The preprocessing that the model was trained with.
        options: The normalization, and how to read the file.
        arguments: Keyword arguments of a timm architecture.

    Raises:
        InputError: The file does not fit, or it has several readings and the arguments do not choose one.
    """
    options = options or ImportOptions()
    if is_native_checkpoint(path):
        return _load_native_checkpoint(path, backbone, classes, preprocessing, options)
    weight_file = read_weight_file(path, options.weights_key)
    backbone = _select_backbone(weight_file, backbone, preprocessing.size)
    errors = []
    for name in _list_implementations(backbone):
        all_arguments = {**(arguments or {}), **infer_pooling(weight_file, name), **options.architecture_arguments}
        network = build_network(name, len(classes) or 2, preprocessing.size, False, all_arguments)
        try:
            tensors = match_classifier(network.module, weight_file)
            break
        except MismatchError as error:
            errors.append(error)
    else:
        closest = min(errors, key=lambda error: error.problem_count)
        raise InputError(f"{path} does not fit {backbone} at {preprocessing.size} pixels: {closest}")
    require_finite_tensors(path, tensors)
    tensors, class_count = _convert_head(tensors, list_head_keys(network.module), path, classes, options.sigmoid)
    if not classes:
        network = build_network(name, class_count, preprocessing.size, False, all_arguments)
    _load_and_verify(network.module, tensors, path)
    if options.mean is None:
        require_known_normalization(name, path)
    metadata = CheckpointMetadata(
        backbone=name,
        arguments=all_arguments,
        classes=list(classes or map(str, range(class_count))),
        preprocessing=preprocessing,
        mean=options.mean or network.mean,
        std=options.std or network.std,
        weights_tag="imported",
        weights_hash=hash_file(path),
    )
    return Checkpoint(metadata, network.module.state_dict())


def infer_pooling(weight_file: WeightFile, name: str) -> dict[str, Any]:
    """Return the arguments of a ViT that MAE's script fine-tuned, which has `fc_norm` after average pooling."""
    has_fc_norm = any(key.endswith("fc_norm.weight") for keys in weight_file.state_dicts.values() for key in keys)
    if not (has_fc_norm and name not in backbones and is_model_in_modules(name, ["vision_transformer", "deit"])):
        return {}
    with torch.device("meta"):
        has_fc_norm_by_default = "fc_norm.weight" in timm.create_model(name).state_dict()
    return {} if has_fc_norm_by_default else {"global_pool": "avg"}


def require_known_normalization(name: str, path: Path) -> None:
    """Refuse an untagged architecture whose default normalization is unusual and not shared by all of its weights."""
    if name in backbones or "." in name or not timm.is_model(name):
        return
    means = [timm.get_pretrained_cfg_value(tagged_name, "mean") for tagged_name in timm.list_pretrained(f"{name}.*")]
    default_mean = timm.get_pretrained_cfg_value(name, "mean")
    if default_mean != IMAGENET_MEAN and len(set(means)) > 1:
        raise InputError(
            f"{path} does not say how its inputs were normalized, and the weights of {name} use the means "
            f"{' and '.join(map(str, dict.fromkeys(means)))}; give `mean` and `std`, or add to the backbone's name the "
            "tag of the weights that training started from"
        )


def _load_native_checkpoint(
    path: Path, backbone: str | None, classes: Sequence[str], preprocessing: Preprocessing, options: ImportOptions
) -> Checkpoint:
    checkpoint = Checkpoint.load(path)
    metadata = checkpoint.metadata
    metadata.preprocessing = metadata.preprocessing.model_copy(update={"full_decode": preprocessing.full_decode})
    requested = {"backbone": backbone, "classes": list(classes), "preprocessing": preprocessing}
    for key, value in (requested | {"mean": options.mean, "std": options.std}).items():
        if value and getattr(metadata, key) != value:
            raise InputError(f"{path} was trained with the {key} {getattr(metadata, key)}, not {value}")
    if options.global_pool not in {None, metadata.arguments.get("global_pool")}:
        raise InputError(f"{path} was not trained with the global_pool {options.global_pool}")
    for key in ("sigmoid", "weights_key"):
        if getattr(options, key):
            raise InputError(f"{path} is a tta_bench checkpoint, to which the option {key} does not apply")
    return checkpoint


def _select_backbone(weight_file: WeightFile, backbone: str | None, image_size: int) -> str:
    stored_name = weight_file.architecture
    if not (stored_name and timm.is_model(stored_name)):
        return backbone or _infer_architecture(weight_file, image_size)
    if backbone and timm.is_model(backbone) and backbone.partition(".")[0] != stored_name.partition(".")[0]:
        raise InputError(f"{weight_file.path} names its architecture as {stored_name}, not {backbone}")
    return backbone or stored_name


def _infer_architecture(weight_file: WeightFile, image_size: int) -> str:
    for architecture, alternatives in INFERRED_ARCHITECTURES.items():
        names = [name for name in _list_implementations(architecture) if _has_same_keys(name, weight_file, image_size)]
        if not names:
            continue
        if any(name.endswith("maxpool.1") for name in weight_file.module_names):  # a blur layer, which has no tensors
            alternatives = alternatives or (architecture.replace("resnet", "resnetblur"),)
        # torchvision's own key names, and DomainBed's, which builds on torchvision, belong to one architecture.
        is_domainbed = any("featurizer.network." in key for keys in weight_file.state_dicts.values() for key in keys)
        if alternatives and architecture in names and not is_domainbed:
            raise InputError(
                f"{weight_file.path} has the tensors of {', '.join([architecture, *alternatives])}, which give "
                "different outputs; name its architecture with --backbone"
            )
        logger.info("Reading %s as %s", weight_file.path, names[0])
        return names[0]
    raise InputError(f"{weight_file.path} is none of {', '.join(INFERRED_ARCHITECTURES)}; give --backbone")


def _has_same_keys(name: str, weight_file: WeightFile, image_size: int) -> bool:
    with torch.device("meta"):
        module = build_network(name, 2, image_size, False).module
    try:
        match_classifier(module, weight_file)
    except MismatchError as error:
        return error.is_in_head
    return True


def _list_implementations(name: str) -> Iterator[str]:
    """timm and torchvision share some architecture names, with the same function and sometimes other keys."""
    in_torchvision = name in list_torchvision_names()
    if name in backbones or timm.is_model(name) or not in_torchvision:
        yield name
    if in_torchvision:
        yield TORCHVISION_PREFIX + name


def _convert_head(
    tensors: StateDict, head_keys: Sequence[str], path: Path, classes: Sequence[str], sigmoid: bool
) -> tuple[StateDict, int]:
    """Return the tensors with one output for each class, and the class count."""
    output_count = len(tensors[head_keys[0]])
    if sigmoid and output_count != 1:
        raise InputError(f"{path} has {output_count} outputs; the option sigmoid needs exactly 1")
    if output_count == 1 and not sigmoid:
        raise InputError(
            f"{path} has 1 output, which may be a regression or the logit of a sigmoid; for a sigmoid, give --sigmoid, "
            "or `sigmoid: true` in a sweep file, and list the negative class first"
        )
    if sigmoid:  # softmax(-z / 2, z / 2) = (1 - sigmoid(z), sigmoid(z))
        tensors = tensors | {key: torch.cat([-tensors[key], tensors[key]]).float() / 2 for key in head_keys}
    class_count = len(tensors[head_keys[0]])
    if classes and len(classes) != class_count:
        raise InputError(f"{path} has outputs for {class_count} classes, not for the {len(classes)} in {list(classes)}")
    return tensors, class_count


def _load_and_verify(module: nn.Module, tensors: StateDict, path: Path) -> None:
    """Load `tensors`, and compare the result with them: tied parameters or a loading hook could change a value."""
    module.load_state_dict(tensors, strict=False)
    actual = module.state_dict()
    for key, tensor in tensors.items():
        if not torch.equal(actual[key], tensor.to(actual[key].dtype)):
            raise InputError(f"{path}: the network does not keep the file's value of {key}")
