"""The native checkpoint format: a source model with everything that is needed to use it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, JsonValue
from torch import Tensor, nn

from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes, hash_json
from tta_bench.core.versions import REFERENCE_VERSION
from tta_bench.data.images.near_duplicates import SIGNATURE_VERSION, SignatureArray
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models.backbones import build_network
from tta_bench.models.classifier import Classifier, list_head_keys, make_frozen_linear
from tta_bench.models.device import DeviceConfig
from tta_bench.models.safetensors_io import (
    add_key_prefix,
    is_safetensors_file,
    load_tensors,
    read_metadata,
    read_optional_metadata,
    save_tensors,
)
from tta_bench.models.transforms import ImageNormalizer

KIND = "checkpoint"
_REFERENCE_PREFIX = f"reference-{REFERENCE_VERSION}."


class CheckpointMetadata(BaseModel):
    """The JSON description of a checkpoint. The field names are stored.

    Attributes:
        backbone: A registered, timm or torchvision name.
        arguments: Keyword arguments of the timm architecture, such as `global_pool`.
        classes: The class names, in the order of the outputs.
        preprocessing: The steps from a file to pixels.
        mean: The mean of each channel that inputs are normalized with, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        weights_tag: The name of the weights that training started from.
        weights_hash: The hash of those weights.
        validation: (step, AUC) at each validation.
        summaries: The version of each algorithm whose source statistics the checkpoint holds, and of its reference.
    """

    backbone: str
    arguments: dict[str, JsonValue] = {}
    classes: list[str]
    preprocessing: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    weights_tag: str
    weights_hash: str
    validation: list[tuple[int, float | None]] = []
    summaries: dict[str, str] = {}

    def create_normalizer(self, device: torch.device) -> ImageNormalizer:
        return ImageNormalizer(self.mean, self.std, device)


@dataclass(frozen=True, eq=False)
class SourceImages:
    """The identity of the images that a model was trained and validated on.

    Attributes:
        file_hashes: The hash of each file, shape [image_count].
        pixel_hashes: The hash of each image's preprocessed pixels, shape [image_count].
        signatures: Near-duplicate signatures, shape [image_count, SIGNATURE_BYTES]. None if the stored ones have
            another `SIGNATURE_VERSION`.
        is_validation: Whether each image was in the validation split, shape [image_count].
    """

    file_hashes: NDArray[np.bytes_]
    pixel_hashes: NDArray[np.bytes_]
    signatures: SignatureArray | None
    is_validation: NDArray[np.bool_]


@dataclass(frozen=True)
class Checkpoint:
    """A source model.

    Attributes:
        metadata: The architecture, classes and input format.
        state_dict: The weights of the whole network.
        statistics: The source statistics that algorithms computed.
        source_images: The images that the model was trained on, or None if they are unknown.
        reference: The fields of the `SourceReference` that a site is compared with, or empty if there is none.
    """

    metadata: CheckpointMetadata
    state_dict: dict[str, Tensor]
    statistics: dict[str, Tensor] = field(default_factory=dict)
    source_images: SourceImages | None = None
    reference: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        metadata = load_checkpoint_metadata(path)
        state_dict, reference = load_tensors(path, "network."), load_tensors(path, _REFERENCE_PREFIX)
        return cls(metadata, state_dict, load_statistics(path), load_source_images(path), reference)

    def save(self, path: Path) -> None:
        head = Classifier(self.build_model(), DeviceConfig(torch.device("cpu"))).head
        tensors = add_key_prefix("network.", self.state_dict) | add_key_prefix("head.", head.state_dict())
        tensors |= add_key_prefix("statistics.", self.statistics) | add_key_prefix(_REFERENCE_PREFIX, self.reference)
        if self.source_images:
            tensors |= add_key_prefix("images.", _encode_source_images(self.source_images))
        save_tensors(path, KIND, tensors, self.metadata.model_dump(mode="json"))

    def reorder_classes(self, classes: Sequence[str]) -> Checkpoint:
        """Return a copy whose outputs are in the order of `classes`, a permutation of the checkpoint's classes.

        The copy has no source statistics or reference, which depend on the order.
        """
        if list(classes) == self.metadata.classes:
            return self
        order = [self.metadata.classes.index(name) for name in classes]
        head = {key: self.state_dict[key][order] for key in list_head_keys(self.build_model())}
        metadata = self.metadata.model_copy(update={"classes": list(classes), "summaries": {}})
        return Checkpoint(metadata, self.state_dict | head, {}, self.source_images)

    def build_model(self) -> nn.Module:
        """Return the network with these weights, on the CPU."""
        metadata = self.metadata
        module = build_network(
            metadata.backbone, len(metadata.classes), metadata.preprocessing.size, False, metadata.arguments
        ).module
        try:
            module.load_state_dict(self.state_dict)
        except RuntimeError as error:
            raise InputError(f"the weights do not fit the backbone {metadata.backbone!r}: {str(error)[:600]}") from None
        return module


def is_native_checkpoint(path: Path) -> bool:
    return is_safetensors_file(path) and read_optional_metadata(path) is not None


def load_checkpoint_metadata(path: Path) -> CheckpointMetadata:
    return validate_config(CheckpointMetadata, read_metadata(path, KIND), path)


def load_head(path: Path) -> nn.Linear:
    """Return the last layer alone, for the algorithms that need no backbone."""
    return make_frozen_linear(**load_tensors(path, "head."))


def load_statistics(path: Path) -> dict[str, Tensor]:
    return load_tensors(path, "statistics.")


def load_source_images(path: Path) -> SourceImages | None:
    """Return the images that a checkpoint was trained on, or None if the file does not record them."""
    if not is_native_checkpoint(path):
        return None
    arrays = {name: tensor.numpy() for name, tensor in load_tensors(path, "images.").items()}
    if not arrays:
        return None
    file_hashes, pixel_hashes = (
        arrays[name].view(f"S{arrays[name].shape[1]}").ravel() for name in ("file_hashes", "pixel_hashes")
    )
    signatures = arrays.get(f"signatures-{SIGNATURE_VERSION}")
    return SourceImages(file_hashes, pixel_hashes, signatures, arrays["is_validation"])


def _encode_source_images(images: SourceImages) -> dict[str, Tensor]:
    arrays: dict[str, np.ndarray] = {"is_validation": images.is_validation}
    for name, hashes in {"file_hashes": images.file_hashes, "pixel_hashes": images.pixel_hashes}.items():
        arrays[name] = np.array(hashes, dtype=np.bytes_)[:, None].view(np.uint8)
    if images.signatures is not None:
        arrays[f"signatures-{SIGNATURE_VERSION}"] = images.signatures
    return {name: torch.tensor(array) for name, array in arrays.items()}


def hash_weights(module: nn.Module) -> str:
    weights = module.state_dict()
    return hash_json({name: hash_bytes(tensor.cpu().float().numpy().tobytes()) for name, tensor in weights.items()})
