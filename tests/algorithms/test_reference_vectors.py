"""Compares the algorithm classes with outputs of their official implementations.

`TTA_BENCH_VECTORS` selects another directory of cases. Every setting is read from the case.
"""

import itertools
import json
import math
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tta_bench.algorithms import SourceModel, algorithms
from tta_bench.algorithms.parts.batch_norm import BatchNormWrapper
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig

BUNDLED_DIRECTORY = Path(__file__).parent.parent / "reference_vectors"
VECTOR_DIRECTORY = Path(os.environ.get("TTA_BENCH_VECTORS") or BUNDLED_DIRECTORY)
CASES = sorted(path.stem for path in VECTOR_DIRECTORY.glob("*.json"))
TOLERANCE = 1e-4
SETTING_NAMES = {
    "lr_head": "head_lr",
    "lr_ensemble": "lr",
    "beta": "threshold",
    "kappa": "pseudo_label_weight",
    "epsilon": "similarity_limit",
    "rho": "radius",
    "e0": "recovery_limit",
    "delta": "least_drop",
    "M": "bank_size",
    "R": "neighbours",
    "N": "members",
    "tau": "sharpness",
    "lambda": "margin_weight",
    "sigma": "margin",
    "lambda1": "contrastive_weight",
    "lambda2": "alignment_weight",
    "num_neighbors": "neighbours",
    "num_augmentations": "augmentations",
    "prior_correction": "correct_prior",
    "restore_probability": "restore",
    "confidence_threshold": "confidence_limit",
}
"""A case's name of a hyperparameter to the setting's name, where the algorithm has no setting of the former name."""


def load_arrays(file_name):
    return {key: torch.from_numpy(array) for key, array in np.load(VECTOR_DIRECTORY / file_name).items()}


def select_arrays(arrays, prefix):
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def build_reference_network(inputs):
    layers = OrderedDict()
    if "images" in inputs:
        for index in (1, 2):
            out_channels, in_channels = inputs[f"conv{index}.weight"].shape[:2]
            layers[f"conv{index}"] = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
            layers[f"bn{index}"] = nn.BatchNorm2d(out_channels)
            layers[f"relu{index}"] = nn.ReLU()
        layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers["head"] = nn.Linear(*reversed(inputs["head.weight"].shape))
    network = nn.Sequential(layers)
    network.load_state_dict({name: inputs.get(name, value) for name, value in network.state_dict().items()})
    return network


def get_algorithm_name(case):
    if case["form"] == "classifier_only":
        return f"{case['method']}-clf"
    if case["method"] == "norm" and "source_weight" in case["hyperparameters"]:
        return "norm-prior"
    if case["method"] == "neo" and "update_rate" in case["hyperparameters"]:
        return "neo-continual"
    return case["method"]


def convert_settings(case, algorithm, inputs):
    hyperparameters, fields = dict(case["hyperparameters"]), algorithm.Settings.model_fields
    settings = {"weight_decay": 0} if "weight_decay" in fields else {}
    entropy_names = {"E1": "entropy_limit", "E0": "entropy_offset" if "E1" in hyperparameters else "entropy_limit"}
    for symbol in entropy_names.keys() & hyperparameters.keys():
        settings[entropy_names[symbol]] = hyperparameters.pop(symbol) / math.log(case["num_classes"])
    if "occlusion_side" in hyperparameters:
        image_size = inputs["images"].shape[-1]
        size, offset = (hyperparameters.pop(key) / image_size for key in ("occlusion_side", "occlusion_corner"))
        settings.update(perturbation="occlusion", occlusion_size=size, occlusion_top=offset, occlusion_left=offset)
    settings |= {key if key in fields else SETTING_NAMES[key]: value for key, value in hyperparameters.items()}
    return algorithm.Settings(**settings)


def apply_reference_augmentation(images, view_index):
    """The deterministic augmentation A_n of formulas.md."""
    augmented = (images.flip(3) if view_index % 2 == 0 else images).roll(view_index % 4 + 1, dims=2)
    augmented[:, view_index % 3] *= 0.5
    return augmented


def make_reference_noise(images):
    return (7 * torch.arange(images.numel(), device=images.device) % 17 / 16).view(images.shape)


def remove_backbone_prefix(name):
    return name.removeprefix("classifier.backbone.").replace(".layer.", ".")


def replace_random_draws(adapter, expected, device):
    """Substitute the case's recorded or deterministic values for every random draw."""
    if hasattr(adapter, "augment"):
        view_indices = itertools.cycle(range(getattr(adapter.settings, "augmentations", 1)))
        adapter.augment = lambda images: apply_reference_augmentation(images, next(view_indices))
    if hasattr(adapter, "sample_uniform"):
        adapter.sample_uniform = make_reference_noise
    if masks := select_arrays(expected, "restore_mask."):
        parameters = adapter.model.trainable_parameters
        iterators = {value: iter(masks[remove_backbone_prefix(name)].to(device)) for name, value in parameters.items()}
        adapter.sample_restore_mask = lambda parameter: next(iterators[parameter])
    for module_name in ("ensemble", "projector"):
        if initial_state := select_arrays(expected, f"init.{module_name}."):
            getattr(adapter, module_name).load_state_dict(initial_state)
    if "kmeans_start" in expected:
        adapter.bank.get_initial_centers = iter(expected["kmeans_start"].to(device)).__next__


def collect_model_state(model):
    state = {
        remove_backbone_prefix(name): value
        for name, value in model.state_dict().items()
        if not (name.startswith("classifier.head") or name.endswith("num_batches_tracked"))
    }
    for name, layer in model.named_modules():
        if isinstance(layer, BatchNormWrapper):  # the wrapper holds the statistics, not the wrapped layer
            state |= dict(layer.named_buffers(remove_backbone_prefix(name), recurse=False))
    return state


def collect_final_state(adapter):
    """Return the adapter's tensors under the names of a case's `final.*` arrays."""
    state = collect_model_state(adapter.model) if hasattr(adapter, "model") else {}
    if hasattr(adapter, "teacher"):
        state |= {f"teacher.{name}": value for name, value in collect_model_state(adapter.teacher).items()}
    if hasattr(adapter, "hidden_parameters"):
        for name, value in zip(adapter.model.trainable_parameters, adapter.hidden_parameters, strict=True):
            state[f"hidden.{remove_backbone_prefix(name)}"] = value
    for module_name in ("ensemble", "projector"):
        state |= dict(getattr(adapter, module_name, nn.Identity()).named_parameters(module_name))
    return state


def count_bank_entries(adapter):
    if hasattr(adapter, "memory"):
        return len(adapter.memory)
    if hasattr(adapter, "bank_features"):
        return len(adapter.bank_features)
    return (getattr(adapter, "classes", None) or adapter.bank.classes).counts.sum().item()


def assert_close(actual, expected, atol=TOLERANCE, rtol=0):
    torch.testing.assert_close(actual.detach().cpu(), expected, check_dtype=False, atol=atol, rtol=rtol)


def check_final_state(adapter, expected, source_state, method):
    actual_state, expected_state = collect_final_state(adapter), select_arrays(expected, "final.")
    assert expected_state.keys() <= actual_state.keys()
    for name, value in actual_state.items():
        if method == "delta" and name.endswith(("running_mean", "running_var", "is_initialized")):
            continue  # the cases do not record DELTA's statistics; every output after the first depends on them
        # A tensor without a `final.*` array must keep its source value.
        assert_close(value, expected_state.get(name, source_state.get(name.removeprefix("teacher."))))
    if expected_fisher := select_arrays(expected, "fisher."):
        for name, fisher in zip(adapter.model.trainable_parameters, adapter.fisher, strict=True):
            assert_close(fisher, expected_fisher[remove_backbone_prefix(name)], atol=1e-9, rtol=1e-3)


def check_case(name, device):
    case = json.loads((VECTOR_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))
    inputs, expected = load_arrays(case["inputs"]), load_arrays(f"{name}.npz")
    network = build_reference_network(inputs)
    source = SourceModel.from_classifier(Classifier(network, DeviceConfig(device)))

    def make_batches(prefix):
        if "images" in inputs:
            return [source.make_batch(((images / 255 - 0.5) / 0.25).to(device)) for images in inputs[f"{prefix}images"]]
        return [source.make_batch(features.to(device)) for features in inputs[f"{prefix}features"]]

    source.examples = lambda: make_batches("fisher_")
    algorithm = algorithms[get_algorithm_name(case)]
    assert algorithm.returns_logits == (case["output"] == "logits")
    if "prototypes" in expected:
        source.statistics = algorithm.compute_source_statistics(source, inputs["fisher_labels"].flatten().to(device))
        assert_close(source.statistics["rmt.prototypes"], expected["prototypes"])
    adapter = algorithm(source, convert_settings(case, algorithm, inputs))
    replace_random_draws(adapter, expected, device)

    for index, batch in enumerate(make_batches("")):
        previous_counts = adapter.counts.copy()
        with torch.no_grad():
            assert_close(adapter.step(batch), expected["outputs"][index])
        batch_counts = adapter.counts - previous_counts
        if "selected" in expected and adapter.settings.steps == 1:
            assert batch_counts["selected"] == expected["selected"][index]
        if "augmented" in expected:
            assert batch_counts["augmented_batches"] == int(expected["augmented"][index])
        if "bank_size" in expected:
            assert count_bank_entries(adapter) == expected["bank_size"][index]
    check_final_state(adapter, expected, network.state_dict(), case["method"])


@pytest.mark.parametrize("name", CASES or ["no cases were found"])
def test_reference_vector(name):
    check_case(name, torch.device("cpu"))


def test_matches_official_code_is_declared_by_exactly_the_algorithms_with_an_official_case():
    cases = [json.loads(path.read_text(encoding="utf-8")) for path in BUNDLED_DIRECTORY.glob("*.json")]
    expected = {get_algorithm_name(case) for case in cases if case["form"] != "reconstruction"}
    assert {name for name in algorithms if algorithms[name].matches_official_code} == expected
