"""A sweep's backbone: its options, and the resolved specification from which jobs build or import a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator
lazy import torch
lazy from torch import nn

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_file
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models.backbones import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Network,
    build_network,
    download_weights,
    get_timm_config,
    hash_backbone_source,
    require_backbone,
)
from tta_bench.models.checkpoint_import import (
    ImportOptions,
    import_checkpoint,
    infer_pooling,
    require_known_normalization,
)
from tta_bench.models.hub import is_repository_name, resolve_repository, resolve_weights_path
from tta_bench.models.training_config import TrainingConfig
lazy from tta_bench.models.checkpoints import (
    Checkpoint,
    CheckpointMetadata,
    hash_weights,
    is_native_checkpoint,
    load_checkpoint_metadata,
)
lazy from tta_bench.models.classifier import Classifier
lazy from tta_bench.models.device import DeviceConfig
lazy from tta_bench.models.encoder_weights import load_encoder_weights
lazy from tta_bench.models.weight_files import read_weight_file

logger = logging.getLogger(__name__)


class BackboneOptions(ImportOptions):
    """An entry of a sweep file's `backbones`."""

    shorthand = "name"

    name: str
    pretrained: bool | str = Field(True, union_mode="left_to_right", description="Or a file of encoder weights.")
    checkpoint: str | None = Field(None, description="A trained classifier, which replaces source training.")
    train: TrainingConfig = Field(TrainingConfig(), description="Overrides the sweep's `train`.")

    @model_validator(mode="after")
    def _check_combination(self) -> BackboneOptions:
        has_encoder_file = isinstance(self.pretrained, str)
        if self.checkpoint and has_encoder_file:
            raise ValueError("give `checkpoint` or a file as `pretrained`, not both")
        if self.sigmoid and not self.checkpoint:
            raise ValueError("`sigmoid` applies only to a `checkpoint`")
        if self.weights_key and not (self.checkpoint or has_encoder_file):
            raise ValueError("`weights_key` applies only to a `checkpoint` or a file as `pretrained`")
        return self


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone whose files have been located and hashed. Nothing in it needs the hub any more.

    Attributes:
        name: A registered, timm or torchvision name.
        pretrained: Whether training starts from pretrained weights.
        options: The options, with the normalization of a repository filled in.
        arguments: Keyword arguments of a timm architecture.
        plugin_hash: The hash of the plugin that defines the backbone, or "".
        frozen_parameter_names: The parameters that the plugin freezes.
        weights_path: The file of weights, or None for random weights and for those that `name` stands for.
        weights_hash: The hash of that file, or "".
        is_imported: Whether the file is a whole classifier, which is not trained.
        label_names: The classes that a repository lists for its head.
    """

    name: str
    pretrained: bool
    options: BackboneOptions
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    plugin_hash: str = ""
    frozen_parameter_names: tuple[str, ...] = ()
    weights_path: Path | None = None
    weights_hash: str = ""
    is_imported: bool = False
    label_names: tuple[str, ...] = ()

    @property
    def is_native(self) -> bool:
        return self.is_imported and self.weights_path is not None and is_native_checkpoint(self.weights_path)

    @property
    def extra_key_inputs(self) -> tuple[object, ...]:
        """What affects the model besides its name, `pretrained`, the plugin and an imported file. Usually empty."""
        inputs = {
            "arguments": self.arguments,
            "frozen": self.frozen_parameter_names,
            "encoder": "" if self.is_imported else self.weights_hash,
            **self.options.model_dump(include={"sigmoid", "weights_key"}),
        }
        normalization = self.options.mean, self.options.std
        if self.options.mean and normalization != self._get_default_normalization():
            inputs["normalization"] = normalization
        inputs = {key: value for key, value in inputs.items() if value}
        return (inputs,) if inputs else ()

    def download_weights(self) -> None:
        """Put the weights that `name` stands for in the cache, if the model needs them."""
        if self.pretrained and self.weights_path is None:
            download_weights(self.name)

    def create_initial_model(
        self, classes: Sequence[str], preprocessing: Preprocessing
    ) -> tuple[nn.Module, CheckpointMetadata]:
        """Return the network that source training starts from, and its metadata. The head uses torch's global RNG."""
        network, arguments = self._build_pretrained_network(len(classes), preprocessing.size)
        encoder = Classifier(network.module, DeviceConfig(torch.device("cpu"))).backbone
        return network.module, self._create_metadata(network, arguments, classes, preprocessing, hash_weights(encoder))

    def import_checkpoint(self, classes: Sequence[str], preprocessing: Preprocessing) -> Checkpoint:
        """Return the classifier of an imported backbone, whose outputs are `classes` in order."""
        if self.options.checkpoint:
            path = self._verify_weights_path()
            output_classes = () if self.is_native else classes  # a native checkpoint names its own
            checkpoint = import_checkpoint(path, self.name, output_classes, preprocessing, self.options, self.arguments)
            if sorted(checkpoint.metadata.classes) != sorted(classes):
                raise InputError(
                    f"{path} was trained with the classes {checkpoint.metadata.classes}, not {list(classes)}"
                )
            return checkpoint.reorder_classes(classes)
        if set(self.label_names) == set(classes) and list(self.label_names) != list(classes):
            raise InputError(
                f"the backbone {self.options.name} has its outputs in the order {list(self.label_names)}, not "
                f"{list(classes)}; list them in that order under dataset.classes"
            )
        network, arguments = self._build_pretrained_network(len(classes), preprocessing.size)
        metadata = self._create_metadata(network, arguments, classes, preprocessing, self.weights_hash)
        return Checkpoint(metadata, network.module.state_dict())

    def _build_pretrained_network(self, class_count: int, image_size: int) -> tuple[Network, dict[str, Any]]:
        if self.weights_path is None:
            return build_network(self.name, class_count, image_size, self.pretrained, self.arguments), self.arguments
        weight_file = read_weight_file(self._verify_weights_path(), self.options.weights_key)
        arguments = infer_pooling(weight_file, self.name) | self.arguments
        network = build_network(self.name, class_count, image_size, False, arguments)
        report = load_encoder_weights(network.module, weight_file, keep_head=self.is_imported)
        logger.info("%s into %s: %s", self.weights_path, self.name, report)
        tag = self.weights_path.name if isinstance(self.options.pretrained, str) else self.options.name
        return replace(network, weights_tag=tag), arguments

    def _create_metadata(
        self,
        network: Network,
        arguments: dict[str, Any],
        classes: Sequence[str],
        preprocessing: Preprocessing,
        weights_hash: str,
    ) -> CheckpointMetadata:
        return CheckpointMetadata(
            backbone=self.name,
            arguments=arguments,
            classes=list(classes),
            preprocessing=preprocessing,
            mean=self.options.mean or network.mean,
            std=self.options.std or network.std,
            weights_tag=network.weights_tag,
            weights_hash=weights_hash,
        )

    def _verify_weights_path(self) -> Path:
        assert self.weights_path
        if hash_file(self.weights_path) != self.weights_hash:
            raise InputError(f"{self.weights_path} has changed since the sweep was planned; run the sweep again")
        return self.weights_path

    def _get_default_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        if self.weights_path and self.is_native:
            metadata = load_checkpoint_metadata(self.weights_path)
            return metadata.mean, metadata.std
        if config := get_timm_config(self.name):
            return tuple(config.mean), tuple(config.std)
        return None if self.plugin_hash else (IMAGENET_MEAN, IMAGENET_STD)


def resolve_backbone(
    options: BackboneOptions,
    data_directory: Path,
    seed: int,
    class_count: int,
    image_size: int,
    keep_head: bool = False,
) -> BackboneSpec:
    """Locate and hash the files of a backbone, downloading those of an `hf-hub:` name if they are not cached.

    Args:
        options: The entry of the sweep file.
        data_directory: The directory that relative paths are under.
        seed: The value of `{seed}` in a path.
        class_count: The number of classes.
        image_size: The side length of the input, in pixels.
        keep_head: Whether the pretrained model is used as it is, with its own head.
    """
    require_backbone(options.name)
    name, arguments, label_names = options.name, options.architecture_arguments, ()
    weights_path = resolve_weights_file(options, data_directory, seed)
    if is_repository_name(name):
        repository = resolve_repository(name, data_directory, weights_path is None and bool(options.pretrained))
        name, arguments = repository.architecture, repository.arguments | arguments
        weights_path = weights_path or repository.weights_path
        label_names = tuple(repository.config.get("label_names") or ())
        options = options.with_default_normalization(repository.config)
    elif isinstance(options.pretrained, str) and weights_path and options.mean is None:
        require_known_normalization(name, weights_path)
    if keep_head and weights_path is None:
        config = get_timm_config(name) if options.pretrained else None
        if not (config and (weights_path := resolve_weights_path(config))):
            raise InputError(f"train.steps is 0, but the backbone {options.name} has no file of pretrained weights")
    spec = BackboneSpec(
        name=name,
        pretrained=bool(options.pretrained),
        options=options,
        arguments=arguments,
        plugin_hash=hash_backbone_source(name),
        weights_path=weights_path,
        weights_hash=hash_file(weights_path) if weights_path else "",
        is_imported=keep_head or bool(options.checkpoint),
        label_names=label_names,
    )
    if spec.plugin_hash and not spec.is_imported:
        return replace(spec, frozen_parameter_names=_list_frozen_parameters(spec, class_count, image_size))
    return spec


def resolve_weights_file(options: BackboneOptions, data_directory: Path, seed: int) -> Path | None:
    """Return the file that `checkpoint` or `pretrained` names for `seed`, or None if neither names one."""
    key, value = ("checkpoint", options.checkpoint) if options.checkpoint else ("pretrained", options.pretrained)
    if not isinstance(value, str):
        return None
    path = (data_directory / Path(value.replace("{seed}", str(seed))).expanduser()).absolute()
    if not path.is_file():
        raise InputError(f"backbones: {key} is {value!r}, but there is no file {path}")
    return path


def _list_frozen_parameters(spec: BackboneSpec, class_count: int, image_size: int) -> tuple[str, ...]:
    try:
        with torch.random.fork_rng(devices=[]):
            module = build_network(spec.name, class_count, image_size, spec.pretrained and not spec.weights_path).module
    except Exception as error:  # a plugin can raise anything
        raise InputError(f"the backbone {spec.name} cannot be built: {type(error).__name__}: {error}") from None
    return tuple(name for name, parameter in module.named_parameters() if not parameter.requires_grad)
