"""Failures, the forgetting probe, costs, memory and the no-update diagnostic of `GridEvaluator`."""

import itertools
import time
import weakref

import numpy as np
import pytest
import torch
from algorithm_helpers import evaluate_grid, make_batches, make_source_model
from helpers import make_image_batch

from tta_bench.algorithms import Adapter, algorithms
from tta_bench.evaluation import grid_evaluator
from tta_bench.evaluation.grid_evaluator import MAX_CONCURRENT_MODELS, GridEvaluator


@pytest.fixture
def source(model):
    return make_source_model(model)


def get_costs(result, *names):
    return [tuple(run.costs[name] for name in names) for run in result.runs]


def test_diverging_setting_fails_without_affecting_others(source):
    settings = [{"lr": 1e30}, {"lr": 1e30, "bank_size": 3}, {"lr": 1e-4}]
    result = evaluate_grid(algorithms["unidg"], source, settings, image_count=48)
    assert [bool(run.error) for run in result.runs] == [True, True, False]
    assert [bool(run.costs) for run in result.runs] == [False, False, True]
    assert np.isnan(result.probabilities[:2]).all()
    assert np.isfinite(result.probabilities[2]).all()


@pytest.mark.parametrize("name", ["funotta", "unidg"])
def test_every_probe_batch_is_predicted_from_the_adapted_state(source, name):
    evaluator = GridEvaluator(algorithms[name], source, [{"bank_size": 4}, {"bank_size": 4, "lr": 0.01}], 0)
    first, second = make_batches(source, seed=1)
    adapted, probed = evaluator.evaluate_with_probe(make_batches(source), [first, second, first])
    expected = evaluator.evaluate([*make_batches(source), first]).probabilities[:, 32:]
    np.testing.assert_array_equal(probed.probabilities[:, :16], expected)
    np.testing.assert_array_equal(probed.probabilities[:, 32:], expected)
    assert get_costs(probed, "forward_passes") == get_costs(adapted, "forward_passes")


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("source", [{}], [(1, 0)]),
        ("views", [{}], [(4, 0)]),
        ("norm", [{}], [(1, 0)]),
        ("tast", [{"neighbours": 2}, {"neighbours": 4}], [(1, 0), (1, 0)]),
        ("tent", [{"steps": 1}, {"steps": 3}], [(1, 1), (3, 3)]),
        ("sar", [{"entropy_limit": 1}, {"entropy_limit": 0}], [(2, 2), (1, 0)]),
        ("unidg", [{"bank_size": 3}, {"bank_size": 5}], [(2, 1), (2, 1)]),
        ("eata", [{"entropy_limit": 0}, {"entropy_limit": 0, "lr": 0.1}], [(1.25, 0.25)] * 2),  # Fisher: 8 of 32 images
    ],
)
def test_backbone_passes_are_those_of_a_setting_alone(source, name, settings, expected):
    assert get_costs(evaluate_grid(algorithms[name], source, settings), "forward_passes", "backward_passes") == expected


def test_per_image_sharing_charges_each_setting_for_its_own_images(source):
    class PartialSecondPass(Adapter):
        class Settings(Adapter.Settings):
            image_count: int

        def step(self, batch):
            mask = torch.arange(batch.image_count) < self.settings.image_count
            features = batch.once_per_image("pass", mask, lambda missing: self.source.frozen(batch.images[missing]))
            torch.testing.assert_close(features[mask], batch.features[mask])
            return self.source.head(batch.features)

    result = evaluate_grid(PartialSecondPass, source, [{"image_count": count} for count in (8, 4, 16)])
    assert get_costs(result, "forward_passes") == [(1.5,), (1.25,), (2,)]
    assert result.used_views == [{"plain"}] * 3


def test_shared_time_is_charged_once_to_every_setting(source, monkeypatch):
    clock_seconds = 0
    monkeypatch.setattr(time, "perf_counter", lambda: clock_seconds)

    def advance_clock(seconds):
        nonlocal clock_seconds
        clock_seconds += seconds

    class Timed(Adapter):
        def step(self, batch):
            advance_clock(1)
            batch.once("outer", lambda: (advance_clock(10), batch.once("inner", lambda: advance_clock(100))))
            batch.once("inner", lambda: advance_clock(100))
            self.share("stream", lambda: advance_clock(1000))
            return self.source.head(batch.features)

    result = evaluate_grid(Timed, source, [{}, {}])
    assert get_costs(result, "standalone_seconds") == [(1222,), (1222,)]
    assert [run.seconds for run in result.runs] == [1222, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("t3a", 0), ("tent-clf", 64 * 3 + 3), ("tent", 2 * (16 + 32 + 64 + 64)), ("tast", 16 * 64 + 5 * (64 + 16 + 16))],
)
def test_trained_parameter_count(source, name, expected):
    assert get_costs(evaluate_grid(algorithms[name], source, [{}]), "trained_parameters") == [(expected,)]


def test_peak_memory_covers_weights_optimizer_state_gradients_and_activations(model, source):
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # Autograd keeps the input, and two tensors of each stage: before BatchNorm and after ReLU.
    activation_bytes = 4 * 16 * (3 * 32**2 + 2 * (16 * 16**2 + 32 * 8**2 + 64 * 4**2 + 64 * 2**2))
    ((tent_bytes,),), ((shot_bytes,),), ((norm_bytes,),) = (
        get_costs(evaluate_grid(algorithms[name], source, [{}]), "peak_memory_bytes")
        for name in ("tent", "shot", "norm")
    )
    assert tent_bytes == pytest.approx(weight_bytes + activation_bytes, rel=0.05)
    assert shot_bytes == pytest.approx(4 * weight_bytes + activation_bytes, rel=0.05)  # gradients and Adam's moments
    assert weight_bytes < norm_bytes < tent_bytes


def test_live_model_count_does_not_grow_with_the_grid(source, monkeypatch):
    live_models, live_counts = weakref.WeakSet(), []

    class Counting(algorithms["tent"]):
        def step(self, batch):
            live_models.add(self.model)
            live_counts.append(len(live_models))
            return super().step(batch)

    settings = [{"lr": index * 1e-3} for index in range(10)]
    actual = evaluate_grid(Counting, source, settings)
    assert max(live_counts) == MAX_CONCURRENT_MODELS
    monkeypatch.setattr(grid_evaluator, "MAX_CONCURRENT_MODELS", 10)
    np.testing.assert_array_equal(actual.probabilities, evaluate_grid(Counting, source, settings).probabilities)
    assert [run.settings for run in actual.runs] == settings


def test_settings_that_share_a_model_run_in_one_group(source):
    call_counter = itertools.count()

    class Counting(algorithms["unidg"]):
        def train_on_batch(self, batch):
            next(call_counter)
            return super().train_on_batch(batch)

    settings = [{"lr": lr, "bank_size": size} for lr in (1e-4, 1e-3, 1e-2, 1e-1) for size in (2, 3)]
    evaluate_grid(Counting, source, settings, image_count=16)
    assert next(call_counter) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["tent", "tent-clf", "shot"])
def test_no_update_diagnostic_flags_only_the_setting_without_effect(model, name, dtype):
    result = evaluate_grid(algorithms[name], make_source_model(model, dtype), [{"lr": 0}, {"lr": 0.01}])
    assert [run.diagnostics["equals_no_update_form"] for run in result.runs] == [1, 0]


def test_no_update_diagnostic_sees_a_difference_in_the_last_image(source):
    class LateChange(Adapter):
        no_update_form = "source"

        def step(self, batch):
            return self.source.head(batch.features) * (0 if len(batch.features) == 1 else 1)

    (run,) = evaluate_grid(LateChange, source, [{}], image_count=33).runs
    assert run.diagnostics["equals_no_update_form"] == 0


def test_functional_gradients_work_while_costs_are_measured(source):
    class Functional(Adapter):
        def step(self, batch):
            gradient = torch.func.grad(lambda images: self.source.classifier(images).square().sum())(batch.images)
            return self.source.classifier(batch.images - 0.01 * gradient)

    result = GridEvaluator(Functional, source, [{}], 0).evaluate([source.make_batch(make_image_batch(4))])
    assert get_costs(result, "forward_passes", "backward_passes") == [(2, 1)]
