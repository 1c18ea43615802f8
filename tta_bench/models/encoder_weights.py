"""Loads a pretrained encoder from a file in MAE's, DINO's or timm's format."""

import re
import sys
from dataclasses import dataclass

from torch import nn

from tta_bench.core.errors import InputError
from tta_bench.models.classifier import list_head_keys
from tta_bench.models.safetensors_io import remove_key_prefix
from tta_bench.models.weight_files import (
    StateDict,
    WeightFile,
    find_key_prefixes,
    require_finite_tensors,
    select_only_state_dict,
    summarize_keys,
)

# The parts of a pretraining model that are not its encoder. Any other unused tensor means a wrong architecture.
_SKIPPED_KEY_PATTERN = re.compile(r"mask_token|decoder[\w.]*|(\w+_)?(head|projector|predictor|fc|classifier)\.[\w.]+")
_FINAL_NORM_KEYS = ("weight", "bias")


@dataclass(frozen=True)
class LoadReport:
    """The keys of an encoder's tensors, by what happened to them.

    Attributes:
        loaded: Copied into the network.
        resized: The position embeddings among `loaded` that were interpolated to the image size.
        skipped: In the file, and not part of the encoder.
        missing: In the network and not in the file, so left at their initial values.
    """

    loaded: list[str]
    resized: list[str]
    skipped: list[str]
    missing: list[str]

    def __str__(self) -> str:
        parts = [f"{len(self.loaded)} tensors loaded"]
        for outcome, keys in {"resized": self.resized, "skipped": self.skipped, "missing": self.missing}.items():
            parts.append(f"{len(keys)} {outcome}" + (f" ({summarize_keys(keys)})" if keys else ""))
        return ", ".join(parts)


def load_encoder_weights(module: nn.Module, weight_file: WeightFile, keep_head: bool = False) -> LoadReport:
    """Copy a file's encoder into `module`.

    Args:
        module: The network, built for the image size at which it will run.
        weight_file: The file's tensors.
        keep_head: Whether the file's classification head is loaded too.

    Raises:
        InputError: The file lacks a tensor of the encoder, has one of another shape, or has encoder tensors that
            `module` lacks.
    """
    expected = module.state_dict()
    new_keys = [] if keep_head else list_head_keys(module)
    original, skipped = _select_encoder(weight_file, [name for name, _ in module.named_parameters()])
    tensors = _convert_tensors(module, original, weight_file)
    if "fc_norm.weight" in expected and "fc_norm.weight" not in tensors and "norm.weight" not in expected:
        # Average pooling replaces the encoder's final norm with a new one after the pooling, as in MAE's fine-tuning.
        new_keys += [f"fc_norm.{key}" for key in _FINAL_NORM_KEYS]
        skipped += [f"norm.{key}" for key in _FINAL_NORM_KEYS if tensors.pop(f"norm.{key}", None) is not None]
    loaded = {key: tensor for key, tensor in tensors.items() if key in expected and key not in new_keys}
    unused = [key for key in tensors if key not in loaded]
    missing = [key for key in expected if key not in loaded and not key.endswith("num_batches_tracked")]
    resized = [key for key in loaded if key in original and original[key].numel() != loaded[key].numel()]

    problems = [f"{key} is missing" for key in missing if key not in new_keys]
    for key, tensor in loaded.items():
        if tensor.shape != expected[key].shape or (key in resized and "pos" not in key):
            problems.append(f"{key} has shape {list(original.get(key, tensor).shape)}, not {list(expected[key].shape)}")
    problems += [
        f"{key} is not expected" for key in unused if not (key in new_keys or _SKIPPED_KEY_PATTERN.fullmatch(key))
    ]
    if problems:
        raise InputError(f"{weight_file.path} does not fit the architecture: {summarize_keys(problems)}")
    require_finite_tensors(weight_file.path, loaded)
    module.load_state_dict(loaded, strict=False)
    dropped = [key for key in original if key not in tensors and _SKIPPED_KEY_PATTERN.fullmatch(key)]
    return LoadReport(list(loaded), resized, [*skipped, *dropped, *unused], missing)


def _select_encoder(weight_file: WeightFile, parameter_keys: list[str]) -> tuple[StateDict, list[str]]:
    """Return the encoder's tensors without their key prefix, and the other keys of the state dict that holds them."""
    state_dicts, first_key = weight_file.state_dicts, parameter_keys[0]
    match_counts = {
        (outer, inner): sum(inner + key in tensors for key in parameter_keys)
        for outer, tensors in state_dicts.items()
        for inner in find_key_prefixes(tensors, first_key)
        if inner + first_key in tensors
    }
    # A block can repeat the first key, as each block of a ResNet repeats `conv1.weight`, but not all the others.
    locations = [location for location, count in match_counts.items() if count == max(match_counts.values())]
    # DINO saves a student and a teacher, and the teacher is the model that its authors evaluate and publish.
    locations = [location for location in locations if "".join(location).startswith("teacher.")] or locations
    # Without `first_key`, the file may have a publisher's original names, which timm converts.
    locations = locations or [(max(state_dicts, key=lambda outer: len(state_dicts[outer])), "")]
    candidates = {outer + inner: remove_key_prefix(inner, state_dicts[outer]) for outer, inner in locations}
    encoder = select_only_state_dict(weight_file.path, candidates)
    outer, inner = locations[0]
    return encoder, [key for key in state_dicts[outer] if not key.startswith(inner)]


def _convert_tensors(module: nn.Module, tensors: StateDict, weight_file: WeightFile) -> StateDict:
    """Apply timm's converter for the architecture, which renames keys and resizes position embeddings."""
    convert = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None)
    if convert is None:
        return dict(tensors)
    try:
        return dict(convert(dict(tensors), module))
    except (RuntimeError, AssertionError, AttributeError, LookupError, ValueError) as error:
        raise InputError(f"{weight_file.path} does not fit the architecture: {str(error)[:200]}") from None
