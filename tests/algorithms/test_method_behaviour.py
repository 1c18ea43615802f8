"""Behaviour of individual algorithms that their reference vectors do not cover."""

import copy
import logging

import pytest
import torch
from algorithm_helpers import BUILT_IN_NAMES, create_adapter, make_source_model
from helpers import build_confident_model, make_image_batch
from timm.layers import BatchNormAct2d
from torch import nn

import tta_bench
from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.batch_norm import SourcePriorBatchNorm, wrap_batch_norm_layers
from tta_bench.algorithms.parts.class_balanced_memory import ClassBalancedMemory
from tta_bench.algorithms.parts.gradient import HEAD_GRID
from tta_bench.core.errors import InputError
from tta_bench.evaluation.grid_evaluator import GridEvaluator
from tta_bench.listing import get_backbone_passes
from tta_bench.models.classifier import make_frozen_linear
from tta_bench.sweep.config import AlgorithmConfig
from tta_bench.sweep.grid import expand_grid


def make_linear_network(weight):
    return nn.Sequential(make_frozen_linear(weight, torch.zeros(len(weight))))


def compute_displacement(adapter):
    pairs = zip(adapter.parameters, adapter.source_parameters, strict=True)
    return torch.cat([(parameter.detach() - source_parameter).flatten() for parameter, source_parameter in pairs])


def test_norm_equals_batch_norm_in_training_mode(model):
    images = make_image_batch(16) + 1
    expected = copy.deepcopy(model).train()(images).softmax(dim=1).detach()
    torch.testing.assert_close(tta_bench.adapt(model, "norm")(images), expected)


def test_batch_norm_wrapper_keeps_fused_activations_and_shared_layers():
    torch.manual_seed(0)
    layer = BatchNormAct2d(3)
    network, images = nn.Sequential(layer, layer, nn.Flatten(), nn.BatchNorm1d(48)), make_image_batch(8, size=4)
    network(images + 1)  # moves the running statistics away from 0 and 1
    expected = network.eval()(images)
    wrap_batch_norm_layers(network, lambda layer: SourcePriorBatchNorm(layer, source_weight=1))
    torch.testing.assert_close(network(images), expected)


@pytest.mark.parametrize("name", ["norm-prior", "delta", "tipi"])
def test_one_value_per_channel_is_normalized_with_source_statistics(name):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 32), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3)).eval()
    image = make_image_batch(1)
    actual = tta_bench.adapt(network, name, **({} if name == "norm-prior" else {"lr": 0}))(image)
    torch.testing.assert_close(actual, network(image).softmax(dim=1).detach())


def test_neo_is_invariant_to_a_feature_shift():
    network, features = make_linear_network(torch.eye(3, 8)), make_image_batch(40).flatten(1)[:, ::400]
    (_, predict), (_, predict_shifted) = create_adapter(network, "neo"), create_adapter(network, "neo")
    for batch in features.split(16):
        torch.testing.assert_close(actual := predict(batch), predict_shifted(batch + torch.arange(8)))
    torch.testing.assert_close(actual, network(batch - features.mean(dim=0)).softmax(dim=1))


def test_lame_assigns_low_margin_sample_to_neighbor_class():
    network = make_linear_network(torch.eye(2, 4))
    features = torch.tensor([[2, 0, 9, 0]] * 3 + [[0.9, 1, 9, 0]] + [[0, 2, 0, 9]] * 4)
    _, predict = create_adapter(network, "lame", neighbours=3)
    assert network(features).argmax(dim=1).tolist() == [0, 0, 0, 1, 1, 1, 1, 1]
    assert predict(features).argmax(dim=1).tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    torch.testing.assert_close(predict(features[3:4]), network(features[3:4]).softmax(dim=1))


def test_lame_default_keeps_two_classes_where_dense_affinities_collapse():
    labels = torch.tensor([0] * 22 + [1] * 10)
    features = 5 * torch.rand(32, 64, generator=torch.Generator().manual_seed(0))
    features[:, :2] = 4 * torch.eye(2)[labels]
    network = make_linear_network(torch.eye(2, 64))
    assert torch.equal(create_adapter(network, "lame", neighbours=3)[1](features).argmax(dim=1), labels)
    for affinity in ("rbf", "linear"):
        assert not create_adapter(network, "lame", affinity=affinity)[1](features).argmax(dim=1).any()


@pytest.mark.parametrize(("batch_size", "neighbor_count"), [(1, 5), (8, 1)])
def test_lame_rbf_with_zero_bandwidth_keeps_source_classes(model, batch_size, neighbor_count):
    images = make_image_batch(batch_size)
    actual = tta_bench.adapt(model, "lame", affinity="rbf", neighbours=neighbor_count)(images)
    assert torch.equal(actual.argmax(dim=1), model(images).argmax(dim=1))


def test_roid_selects_samples_unlike_its_mean_prediction(model):
    adapter, _ = create_adapter(model, "roid")
    adapter.mean_prediction = torch.tensor([0.9, 0.05, 0.05])
    logits = torch.tensor([[5.0, 0, 0], [5, 0, 0], [0, 5, 0], [0, 2, 0]])
    weights, selection_mask = adapter.compute_sample_weights(logits)
    assert selection_mask.tolist() == [False, False, True, True]
    assert weights[2] > weights[3]


def test_roid_divides_the_loss_of_a_short_batch_by_the_full_batch_size(model):
    displacements = []
    for first_batch_size in (8, 32):
        # With source_momentum=0 and no optimizer momentum, the first batch leaves only its size behind.
        adapter, predict = create_adapter(
            model, "roid", lr=1, momentum=0, source_momentum=0, probability_momentum=1, consistency_loss=False
        )
        predict(make_image_batch(first_batch_size))
        adapter.settings = adapter.settings.model_copy(update={"source_momentum": 1})
        predict(make_image_batch(8, seed=1))
        displacements.append(compute_displacement(adapter))
    assert displacements[0].norm() > 0.01
    torch.testing.assert_close(displacements[0], 4 * displacements[1])


def test_cotta_restores_the_configured_share_of_weights(model):
    adapter, predict = create_adapter(model, "cotta", lr=1, weight_decay=0.1, restore=0.25, confidence_limit=0)
    predict(make_image_batch(16))
    assert (compute_displacement(adapter) == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert adapter.counts["augmented_batches"] == 0


@pytest.mark.parametrize(("class_count", "expected"), [(2, 0.92), (10, 0.92), (100, 0.72), (1000, 0.1)])
def test_cotta_default_confidence_limit_follows_class_count(class_count, expected):
    assert create_adapter(make_linear_network(torch.eye(class_count, 4)), "cotta")[0].confidence_limit == expected


def test_cotta_default_augments_and_differs_from_norm():
    network, images = build_confident_model(5), make_image_batch(16)
    adapter, predict = create_adapter(network, "cotta", augmentations=4)
    assert (predict(images) - tta_bench.adapt(network, "norm")(images)).abs().max() > 0.05
    assert adapter.counts["augmented_batches"] == 1


def test_rotta_updates_after_update_interval_images_at_any_batch_size(model):
    settings = {"update_interval": 16, "memory_size": 9, "lr": 0}
    adapters = [create_adapter(model, "rotta", **settings) for _ in range(2)]
    outputs = [
        torch.cat([predict(batch) for batch in make_image_batch(32).split(batch_size)])
        for (_, predict), batch_size in zip(adapters, (1, 16), strict=True)
    ]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    source_probabilities = model(make_image_batch(32)).softmax(dim=1)
    torch.testing.assert_close(outputs[0][:16], source_probabilities[:16], atol=1e-5, rtol=0)
    assert (outputs[0][16:] - source_probabilities[16:]).abs().max() > 1e-3


def test_class_balanced_memory_evicts_from_the_largest_class_when_full():
    memory = ClassBalancedMemory(capacity=4, class_count=3, age_weight=0, entropy_weight=1)
    for index, (label, entropy) in enumerate([(0, 0.5), (0, 0.9), (0, 0.95), (1, 0.9), (1, 0.1), (2, 0.3)]):
        memory.add(torch.tensor(index), label, entropy)
    images, ages = memory.stack_entries()
    assert images.tolist() == [0, 1, 4, 5]  # 2 exceeds class 0's quota; 3 ties with 1 and has the higher class index
    assert (4 * ages).tolist() == [6, 5, 2, 1]


def test_memo_predictions_do_not_depend_on_other_images(model):
    images, other_images = make_image_batch(3), make_image_batch(3, seed=1)
    other_images[2] = images[2]
    first, second = (
        tta_bench.adapt(model, "memo", augmentations=2, momentum=0.9, lr=0.01)(batch)[2]
        for batch in (images, other_images)
    )
    assert torch.equal(first, second)


def test_rmt_without_source_statistics_is_refused(model):
    with pytest.raises(InputError, match="source_images and source_labels"):
        tta_bench.adapt(model, "rmt")(make_image_batch(2))


def test_rmt_has_no_prototype_for_a_class_without_source_images(model):
    source = make_source_model(model)
    source.examples = lambda: [source.make_batch(make_image_batch(4))]
    prototypes = algorithms["rmt"].compute_source_statistics(source, torch.tensor([0, 2, 2, 0]))["rmt.prototypes"]
    assert len(prototypes) == 2
    assert prototypes.isfinite().all()


def test_temperature_recovers_the_scale_of_an_overconfident_model_and_adds_no_bias():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 3, generator=generator)
    labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator).squeeze(1)
    source = make_source_model(make_linear_network(4 * torch.eye(3)))
    source.examples = lambda: [source.make_batch(logits)]
    algorithm = algorithms["temperature"]
    source.statistics = algorithm.compute_source_statistics(source, labels)
    actual = algorithm(source, algorithm.Settings())(source.make_batch(logits))
    torch.testing.assert_close(actual, logits.softmax(dim=1), atol=0.02, rtol=0)
    assert torch.equal(actual.argmax(dim=1), logits.argmax(dim=1))


def test_temperature_without_source_statistics_logs_a_warning(model, caplog):
    with caplog.at_level(logging.WARNING, "tta_bench"):
        tta_bench.adapt(model, "temperature")
    assert "no source statistics" in caplog.text


@pytest.mark.parametrize("name", ["deyo", "deyo-clf"])
def test_deyo_stores_occlusion_settings_only_if_they_differ_from_defaults(name):
    def expand_settings(**settings):
        return expand_grid(AlgorithmConfig(name=name, settings=settings), search=False).settings

    (default,) = expand_settings()
    assert list(default) == [
        "lr", "steps", "weight_decay", "entropy_limit", "entropy_offset", "least_drop", "perturbation"
    ]  # fmt: skip
    assert expand_settings(occlusion_size=0.5, occlusion_top=None) == [default]
    assert expand_settings(occlusion_size=0.3, occlusion_left=0) == [
        default | {"occlusion_size": 0.3, "occlusion_left": 0}
    ]


def test_deyo_occlusion_outside_the_image_is_refused(model):
    with pytest.raises(InputError, match=r"occlusion_left is 0\.6 and occlusion_size is 0\.5"):
        tta_bench.adapt(model, "deyo", occlusion_left=0.6)


@pytest.mark.parametrize("name", ["deyo", "deyo-clf"])
def test_deyo_grid_does_not_share_images_between_occlusions(model, name):
    geometries = [{}, {"occlusion_size": 0.9}, {"occlusion_top": 0}]
    grid = [{"perturbation": "occlusion", "lr": 0.01, "least_drop": 0} | geometry for geometry in geometries]
    source, batches = make_source_model(model), make_image_batch(32).split(16)
    actual = torch.from_numpy(
        GridEvaluator(algorithms[name], source, grid, 0).evaluate(map(source.make_batch, batches)).probabilities
    )
    for probabilities, settings in zip(actual, grid, strict=True):
        adapter = tta_bench.adapt(model, name, **settings)
        torch.testing.assert_close(probabilities, torch.cat([adapter(batch) for batch in batches]), atol=1e-5, rtol=0)
    assert all((actual[0] - other).abs().max() > 1e-4 for other in actual[1:])


@pytest.mark.parametrize("name", ["pl", "shot"])
def test_backbone_grid_has_low_rates_and_classifier_grid_is_the_papers(name):
    assert sum(lr <= 1e-5 for lr in algorithms[name].grid["lr"]) == 3
    assert algorithms[f"{name}-clf"].grid == HEAD_GRID


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_declared_backbone_passes_bound_the_measured_passes(name):
    """Filters select only some images, so the mean over a batch can lie up to one pass below the declared maximum."""
    image_counts = [0, 0]

    def count_images(layer, inputs, output):
        def count_backward(gradient):
            image_counts[1] += len(gradient)

        image_counts[0] += len(output)
        if output.requires_grad:
            output.register_hook(count_backward)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 8), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(648, 3)).eval()
    nn.init.normal_(network[3].weight, std=0.15)
    network[2].register_forward_hook(count_images)
    source, algorithm = make_source_model(network), algorithms[name]
    source.examples = lambda: [source.make_batch(make_image_batch(8, 50, size=16))]
    source.statistics = algorithm.compute_source_statistics(source, torch.arange(8) % 3)
    adapter, batch_size = algorithm(source, algorithm.Settings()), 2 if name == "memo" else 64
    adapter(source.make_batch(make_image_batch(batch_size, size=16)))  # EATA estimates its Fisher weights here
    image_counts[:] = 0, 0
    batch = source.make_batch(make_image_batch(batch_size, seed=1, size=16))
    for view in () if algorithm.needs_backbone else algorithm.views:
        batch.view(view)  # a sweep caches every declared view
    adapter(batch)
    for declared, image_count in zip(get_backbone_passes(algorithm), image_counts, strict=True):
        assert declared - 1 < image_count / batch_size <= declared
