"""Assigns every tensor of a classifier's file to a network, whatever prefixes and head names the file has."""

import re

from torch import nn

from tta_bench.models.classifier import list_head_keys
from tta_bench.models.safetensors_io import remove_key_prefix
from tta_bench.models.weight_files import (
    StateDict,
    WeightFile,
    are_state_dicts_equal,
    find_key_prefixes,
    select_only_state_dict,
    summarize_keys,
)

# Tensors that only training uses: those of loss functions and metrics, and an averaged model's counter.
_TRAINING_KEY_PATTERN = re.compile(r"(\w*_)?(criterion|loss|metrics?)(_\w+)?\.[\w.]+|n_averaged|class_weights?")
_DOMAINBED_ENCODER_PREFIX = "featurizer.network."
_DOMAINBED_HEAD_PREFIX = "classifier."


class MismatchError(Exception):
    """A file's tensors are not those of a network.

    Attributes:
        problem_count: The number of tensors that are missing, unexpected or of another shape.
        is_in_head: Whether everything before the head fits.
    """

    def __init__(self, problems: list[str], is_in_head: bool = False) -> None:
        super().__init__(summarize_keys(problems))
        self.problem_count, self.is_in_head = len(problems), is_in_head


def match_classifier(module: nn.Module, weight_file: WeightFile) -> StateDict:
    """Return the file's tensors under the keys of `module`. The head may have another number of outputs.

    No tensor of `module` is left out, and no tensor that could affect the output of the file's model is dropped.

    Raises:
        MismatchError: No state dict of the file fits.
        InputError: Several different ones fit.
    """
    expected = module.state_dict()
    expected_head = {key: expected.pop(key) for key in list_head_keys(module)}
    first_key = next(iter(expected or expected_head))
    readings, errors = {}, []
    for outer_prefix, tensors in weight_file.state_dicts.items():
        encoders = {}
        for prefix in find_key_prefixes(tensors, first_key):
            candidate = remove_key_prefix(prefix, tensors)
            if problems := _list_encoder_problems(expected, candidate):
                errors.append(MismatchError(problems))
            else:
                encoders[prefix] = {key: candidate[key] for key in expected if key in candidate}
        if encoders:
            named_encoders = {outer_prefix + prefix: encoder for prefix, encoder in encoders.items()}
            encoder = select_only_state_dict(weight_file.path, named_encoders)
            head = _match_head(expected_head, _remove_encoders(tensors, encoders), next(iter(encoders)), expected)
            readings[outer_prefix] = encoder | head
    if not readings:
        raise min(errors, key=lambda error: error.problem_count)
    return select_only_state_dict(weight_file.path, readings)


def _list_encoder_problems(expected: StateDict, actual: StateDict) -> list[str]:
    problems = []
    for key, tensor in expected.items():
        if key not in actual:
            if not key.endswith("num_batches_tracked"):  # older files lack it, and it affects no output
                problems.append(f"{key} is missing")
        elif actual[key].shape != tensor.shape:
            problems.append(f"{key} has shape {list(actual[key].shape)}, not {list(tensor.shape)}")
    return problems


def _remove_encoders(tensors: StateDict, encoders: dict[str, StateDict]) -> StateDict:
    """Return the tensors that are neither in a copy of the encoder nor used by training alone."""
    encoder_keys = {prefix + key for prefix, encoder in encoders.items() for key in encoder}
    remainder = {key: tensor for key, tensor in tensors.items() if key not in encoder_keys}
    if _DOMAINBED_ENCODER_PREFIX in encoders:  # the algorithm's other parts, such as a discriminator, do not predict
        prefixes = (_DOMAINBED_ENCODER_PREFIX, _DOMAINBED_HEAD_PREFIX)
        return {key: tensor for key, tensor in remainder.items() if key.startswith(prefixes)}
    return {key: tensor for key, tensor in remainder.items() if not _TRAINING_KEY_PATTERN.fullmatch(key)}


def _match_head(expected: StateDict, remainder: StateDict, prefix: str, expected_encoder: StateDict) -> StateDict:
    """Return `remainder`, which must be the head alone, under the keys of `expected`."""
    if remainder.keys() == {prefix + key for key in expected}:
        head = remove_key_prefix(prefix, remainder)
    else:
        head = _match_renamed_head(expected, remainder, prefix, expected_encoder)
    output_count = len(head[next(iter(expected))])
    shapes = {key: (output_count, *tensor.shape[1:]) for key, tensor in expected.items()}
    problems = [
        f"{key} has shape {list(head[key].shape)}, not {list(shape)}"
        for key, shape in shapes.items()
        if head[key].shape != shape
    ]
    if problems:
        raise MismatchError(problems, is_in_head=True)
    return head


def _match_renamed_head(
    expected: StateDict, remainder: StateDict, prefix: str, expected_encoder: StateDict
) -> StateDict:
    """Match one linear layer under any name, such as `fc.1` after a dropout, or several copies of it."""
    if not remainder:
        raise MismatchError(["it has no classification head; give an encoder to a sweep as `pretrained`"], True)
    layers: dict[str, StateDict] = {}
    for key, tensor in remainder.items():
        layer_name, _, tensor_name = key.rpartition(".")
        layers.setdefault(layer_name, {})[tensor_name] = tensor
    layer, *other_layers = layers.values()
    expected_keys = {key.rpartition(".")[2]: key for key in expected}
    is_one_layer = len(expected_keys) == len(expected) and layer.keys() == expected_keys.keys()
    if not (is_one_layer and all(are_state_dicts_equal(layer, other) for other in other_layers)):
        encoder_modules = tuple({prefix + key.partition(".")[0] + "." for key in expected_encoder})
        problems = [f"{key} is not expected" for key in remainder if key.removeprefix(prefix) not in expected]
        is_in_head = not any(key.startswith(encoder_modules) for key in remainder)
        raise MismatchError(problems or ["a tensor of the head is missing"], is_in_head)
    return {key: layer[tensor_name] for tensor_name, key in expected_keys.items()}
