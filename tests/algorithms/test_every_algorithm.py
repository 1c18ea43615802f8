"""Properties that every built-in algorithm must have."""

import copy
import math
from functools import cache

import numpy as np
import pytest
import timm
import torch
from algorithm_helpers import BUILT_IN_NAMES, evaluate_grid, make_source_model, predict_stream
from helpers import build_confident_model, make_confident, make_image_batch
from torch import nn

import tta_bench
from tta_bench.algorithms import PredictionOrder, SourceData, SourceModel, algorithms
from tta_bench.algorithms.parts.trainable import Trains, select_backbone_parameters
from tta_bench.core.errors import InputError
from tta_bench.evaluation.memory_usage import list_trained_parameters
from tta_bench.sweep.grid import expand_grid
from tta_bench.sweep.search_config import AlgorithmConfig

SOURCE_LABELS = torch.arange(8) % 2
STREAM = make_image_batch(80)
# Values at which every part of the state affects the output within a few batches, at a low cost.
HIGH_SENSITIVITY_SETTINGS = {"lr": 0.001, "bank_size": 5, "augmentations": 2, "update_interval": 8, "memory_size": 8}
FAMILY_MODELS = {
    "vit": ("vit_tiny_patch16_224", {"img_size": 32, "depth": 4, "embed_dim": 24}),
    "swin": ("swin_tiny_patch4_window7_224", {"img_size": 32, "depths": (1, 1, 1, 1), "embed_dim": 12}),
    "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
    "rms_norm": ("aimv2_large_patch14_224", {"img_size": 32, "patch_size": 16, "depth": 4, "embed_dim": 16}),
}
every_algorithm = pytest.mark.parametrize("name", BUILT_IN_NAMES)


@pytest.fixture(scope="module")
def model():
    """Two stages in place of the four of `tiny`, because these tests copy and run the model thousands of times."""
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Conv2d(in_channels, out_channels, 4, 4, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU())
        for in_channels, out_channels in ((3, 8), (8, 32))
    ]
    return make_confident(nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)))


def select_known_settings(name, **settings):
    return {key: value for key, value in settings.items() if key in algorithms[name].Settings.model_fields}


def create_adapter(model, name, image_size=32, **settings):
    settings = select_known_settings(name, **HIGH_SENSITIVITY_SETTINGS | settings)
    source_images = [make_image_batch(8, 50, image_size)]
    return tta_bench.adapt(model, name, source_images=source_images, source_labels=SOURCE_LABELS, **settings)


@cache
def predict_with_new_adapter(model, name):
    """Return the expected probabilities on `STREAM`, or on any number of its first batches."""
    return predict_stream(create_adapter(model, name), STREAM)


def make_source_with_statistics(model, name):
    source = make_source_model(model)
    source.statistics = algorithms[name].compute_source_statistics(source, SOURCE_LABELS)
    return source


@every_algorithm
@pytest.mark.parametrize(("image_count", "batch_size", "class_count"), [(33, 32, 2), (33, 32, 5), (4, 1, 2), (4, 1, 5)])
def test_output_is_one_finite_distribution_per_image(name, image_count, batch_size, class_count):
    adapter = create_adapter(build_confident_model(class_count, size=16), name, 16)
    probabilities = predict_stream(adapter, make_image_batch(image_count, size=16), batch_size)
    assert probabilities.shape == (image_count, class_count)
    assert not probabilities.requires_grad
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(image_count))


@every_algorithm
def test_reset_equals_new_adapter_and_caller_model_is_unchanged(model, name):
    caller_model = copy.deepcopy(model).train()
    adapter = create_adapter(caller_model, name)
    predict_stream(adapter, make_image_batch(48, 1))
    adapter.reset()
    assert torch.equal(predict_stream(adapter, STREAM[:48]), predict_with_new_adapter(model, name)[:48])
    assert all(layer.training for layer in caller_model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in caller_model.parameters())
    torch.testing.assert_close(caller_model.state_dict(), model.state_dict(), rtol=0, atol=0)


@every_algorithm
def test_later_images_do_not_change_earlier_predictions(model, name):
    first = predict_with_new_adapter(model, name)[:48]
    second = predict_stream(create_adapter(model, name), torch.cat([STREAM[:32], make_image_batch(16, 1)]))
    assert torch.equal(first[:32], second[:32])
    assert not torch.equal(first[32:], second[32:])


@every_algorithm
def test_saved_state_continues_exactly(model, name, tmp_path):
    original, resumed = create_adapter(model, name), create_adapter(model, name)
    predict_stream(original, STREAM[:48])
    original.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    assert torch.equal(predict_stream(resumed, STREAM[48:]), predict_with_new_adapter(model, name)[48:])


@every_algorithm
def test_dropout_is_disabled(model, name):
    """At a learning rate of 0, only dropout could make the output differ from that of a model without it."""
    model_with_dropout = copy.deepcopy(nn.Sequential(*model[:-1], nn.Dropout(0.5), model[-1])).train()
    images = make_image_batch(16).repeat(2, 1, 1, 1)
    actual = predict_stream(create_adapter(model_with_dropout, name, lr=0, head_lr=0), images)
    assert torch.equal(actual, predict_stream(create_adapter(model, name, lr=0, head_lr=0), images))
    if name.partition("-")[0] in {"source", "tent", "pl", "shot", "eata", "sar", "deyo", "norm", "roid", "lame"}:
        assert torch.equal(actual[:16], actual[16:])


@every_algorithm
def test_output_is_independent_of_caller_gradient_mode_and_random_state(model, name):
    expected, rng_state = predict_with_new_adapter(model, name)[:32], torch.get_rng_state()
    for gradient_mode in (torch.no_grad, torch.inference_mode):
        with gradient_mode():
            assert torch.equal(predict_stream(create_adapter(model, name), STREAM[:32]), expected)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.fixture(scope="module", params=FAMILY_MODELS)
def model_without_batch_norm(request):
    torch.manual_seed(0)
    name, arguments = FAMILY_MODELS[request.param]
    network = timm.create_model(name, num_classes=3, **arguments)
    nn.init.normal_(network.get_classifier().weight, std=1)
    return network


@every_algorithm
def test_backbone_without_batch_norm_runs_or_is_refused_by_the_constructor(model_without_batch_norm, name):
    if algorithms[name].needs_batch_norm:
        with pytest.raises(InputError, match="requires BatchNorm"):
            create_adapter(model_without_batch_norm, name)
    else:
        assert predict_stream(create_adapter(model_without_batch_norm, name), make_image_batch(9), 8).isfinite().all()


def observe_prediction_order(model, name):
    """Infer the order from outputs alone.

    An update precedes the output if the learning rate changes the first batch's output, or if the other images of
    that batch do, once BatchNorm and the correction of the prior no longer couple them.
    """
    images, other_images = make_image_batch(16), make_image_batch(16, 1) + 1
    # These values disable the correction of the prior, SAR's recovery, CoTTA's confidence gate and DeYO's filter.
    settings = {"correct_prior": False, "recovery_limit": 0, "confidence_limit": 0, "least_drop": -1}

    def predict_last_batch(network, *batches, **overrides):
        adapter = create_adapter(network, name, **settings | overrides)
        return [adapter(batch) for batch in batches][-1]

    if torch.equal(predict_last_batch(model, images, images), predict_last_batch(model, other_images, images)):
        return PredictionOrder.STATELESS
    if not torch.equal(predict_last_batch(model, images), predict_last_batch(model, images, lr=0)):
        return PredictionOrder.AFTER_UPDATE
    if not algorithms[name].needs_batch_norm:
        uncoupled_model = copy.deepcopy(model)
        for stage in uncoupled_model[:2]:
            stage[1] = nn.GroupNorm(1, stage[1].num_features)
        batches = images, torch.cat([other_images[:-4], images[-4:]])
        first, second = (predict_last_batch(uncoupled_model, batch)[-4:] for batch in batches)
        if not torch.allclose(first, second, atol=1e-5, rtol=0):
            return PredictionOrder.AFTER_UPDATE
    return PredictionOrder.BEFORE_UPDATE


@every_algorithm
def test_declared_prediction_order_matches_behavior(model, name):
    assert observe_prediction_order(model, name) is algorithms[name].prediction_order


@every_algorithm
def test_declared_trained_parameters_match_the_optimizers(model, name):
    algorithm, source = algorithms[name], make_source_with_statistics(model, name)
    parameters = select_backbone_parameters(source.classifier.backbone, algorithm.trains)
    if algorithm.trains in {Trains.HEAD, Trains.EVERYTHING}:
        parameters += source.head.parameters()
    trained_parameters = list_trained_parameters(algorithm(source, algorithm.Settings()))
    extra_count = sum(map(torch.numel, trained_parameters)) - sum(map(torch.numel, parameters))
    assert extra_count > 0 if algorithm.trained_extras else extra_count == 0


@every_algorithm
def test_algorithm_without_source_data_reads_none(model, name):
    algorithm = algorithms[name]
    if algorithm.source_data is SourceData.NONE:
        source = make_source_model(model)
        source.examples = lambda: pytest.fail("source images were read")
        evaluate_grid(algorithm, source, [select_known_settings(name, **HIGH_SENSITIVITY_SETTINGS)], image_count=16)
        assert not algorithm.has_source_statistics()


@every_algorithm
def test_grid_results_equal_those_of_each_setting_through_the_api(model, name):
    """Sharing banks, models and perturbations between settings must change no result."""
    scale = {"bank_size": lambda size: size and size // 10, "lr": lambda lr: 10 * lr}
    grid = [
        values
        | select_known_settings(name, **HIGH_SENSITIVITY_SETTINGS)
        | {key: scale[key](values[key]) for key in scale.keys() & values.keys()}
        for values in expand_grid(AlgorithmConfig(name=name), search=True).settings
    ]
    result = evaluate_grid(algorithms[name], make_source_with_statistics(model, name), grid, image_count=48)
    for index in {0, len(grid) // 2, len(grid) - 1}:
        expected = predict_stream(create_adapter(model, name, **grid[index]), make_image_batch(48))
        np.testing.assert_allclose(result.probabilities[index], expected, atol=1e-5, rtol=0)


@every_algorithm
def test_algorithm_is_documented_and_its_grid_contains_its_default(name):
    algorithm, grid = algorithms[name], expand_grid(AlgorithmConfig(name=name), search=True)
    assert algorithm.__doc__
    assert all(field.description for field in algorithm.Settings.model_fields.values())
    assert len(grid.settings) == grid.searched == math.prod(map(len, algorithm.grid.values()))
    assert algorithm.no_update_form in {None, *algorithms}


@pytest.mark.parametrize("name", [name for name in BUILT_IN_NAMES if not algorithms[name].needs_backbone])
def test_feature_only_algorithm_builds_no_backbone(model, name):
    full_source = make_source_with_statistics(model, name)
    head_only_source = SourceModel(
        full_source.head, lambda: pytest.fail("the backbone was built"), full_source.statistics
    )
    adapter = algorithms[name](head_only_source, algorithms[name].Settings())
    assert adapter(full_source.make_batch(make_image_batch(8))).shape == (8, 3)


def test_grid_sizes_equal_those_of_the_funotta_paper():
    expected = {"tent-clf": 6, "pl-clf": 6, "shot-clf": 6, "eata-clf": 30, "sar-clf": 12, "deyo-clf": 24}
    expected |= {"t3a": 4, "tast": 24, "tnn": 16, "unidg": 16, "funotta": 16}
    assert {name: expand_grid(AlgorithmConfig(name=name), search=True).searched for name in expected} == expected


@pytest.mark.parametrize("batch_size", [1, 32])
def test_source_equals_the_model_at_any_batch_size(model, batch_size):
    actual = predict_stream(create_adapter(model, "source"), make_image_batch(32), batch_size)
    torch.testing.assert_close(actual, model(make_image_batch(32)).softmax(dim=1).detach())
