"""A setting in a stack gives the predictions, counters and costs that it gives alone."""

import time

import numpy as np
import pytest
from algorithm_helpers import evaluate_grid, make_batches, make_source_model

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.stack import MAX_STACK_SIZE, group_into_stacks
from tta_bench.evaluation.grid_evaluator import GridEvaluator

# In each list, some settings select no sample in steps in which others do.
SETTING_VARIANTS = {
    "tent-clf": [{}, {}, {}],
    "pl-clf": [{"threshold": value} for value in (0.5, 0.99, 1 - 1e-9)],
    "shot-clf": [{"threshold": value, "pseudo_label_weight": value} for value in (0.5, 0.99, 1 - 1e-9)],
    "eata-clf": [
        {"entropy_limit": entropy_limit, "similarity_limit": similarity_limit, "fisher_weight": 1}
        for entropy_limit, similarity_limit in ((1, 0.9), (0.05, 0.2), (0, 0.5))
    ],
    "sar-clf": [
        {"entropy_limit": entropy_limit, "recovery_limit": recovery_limit, "radius": 0.01 + entropy_limit / 10}
        for entropy_limit, recovery_limit in ((1, 0), (0.4, 0.15), (0, 0.1))
    ],
    "deyo-clf": [{"least_drop": value, "entropy_offset": value} for value in (-1, 0.3, 1)],
}


@pytest.fixture
def source(model):
    return make_source_model(model)


def test_every_stackable_algorithm_has_variants():
    assert {name for name in algorithms if algorithms[name].stackable_settings} == set(SETTING_VARIANTS)


@pytest.mark.parametrize("name", SETTING_VARIANTS)
def test_stacked_settings_equal_each_setting_alone(source, name):
    algorithm = algorithms[name]
    settings = [
        variant | common
        for variant in SETTING_VARIANTS[name]
        for common in ({"lr": 0.01, "steps": 3, "weight_decay": 0.1}, {"lr": 0.02, "steps": 1, "weight_decay": 0})
    ]
    assert len(group_into_stacks(algorithm, [algorithm.Settings(**values) for values in settings])) == 1

    def evaluate(selected_settings):
        evaluator = GridEvaluator(algorithm, source, selected_settings, 0)
        return evaluator.evaluate_with_probe(make_batches(source, 24, 4), make_batches(source, 8, 4, seed=1))

    stacked_results = evaluate(settings)
    for index, values in enumerate(settings):
        for stacked, alone in zip(stacked_results, evaluate([values]), strict=True):
            np.testing.assert_allclose(stacked.probabilities[index], alone.probabilities[0], atol=1e-5, rtol=0)
            actual, (expected,) = stacked.runs[index], alone.runs
            assert (actual.settings, actual.diagnostics) == (values, expected.diagnostics)
            for cost in ("forward_passes", "backward_passes", "trained_parameters"):
                assert actual.costs[cost] == expected.costs[cost]
            assert actual.costs["peak_memory_bytes"] == pytest.approx(expected.costs["peak_memory_bytes"], abs=4096)


def test_diverging_setting_does_not_fail_its_stack(source):
    settings = [{"lr": 1e-3}, {"lr": 1e38}, {"lr": 1e-2}]
    result = evaluate_grid(algorithms["tent-clf"], source, settings, image_count=64)
    assert [run.error is not None for run in result.runs] == [False, True, False]
    expected = evaluate_grid(algorithms["tent-clf"], source, settings[::2], image_count=64).probabilities
    np.testing.assert_allclose(result.probabilities[::2], expected, atol=1e-5, rtol=0)


def test_setting_is_charged_the_time_of_its_own_steps(source, monkeypatch):
    clock_seconds, compute_loss = 0, algorithms["tent-clf"].loss

    def advance_clock_and_compute_loss(adapter, logits):
        nonlocal clock_seconds
        clock_seconds += 1
        return compute_loss(adapter, logits)

    monkeypatch.setattr(time, "perf_counter", lambda: clock_seconds)
    monkeypatch.setattr(algorithms["tent"], "loss", advance_clock_and_compute_loss)
    runs = evaluate_grid(algorithms["tent-clf"], source, [{"steps": 3}, {"steps": 1}]).runs
    assert [run.costs["standalone_seconds"] for run in runs] == [6, 2]
    assert sum(run.seconds for run in runs) == clock_seconds == 6


def test_stacks_are_bounded_and_agree_on_other_settings():
    algorithm = algorithms["deyo-clf"]
    settings = [algorithm.Settings(perturbation="pixel")]
    settings += [algorithm.Settings(lr=index) for index in range(MAX_STACK_SIZE + 2)]
    expected_sizes = [1, MAX_STACK_SIZE // 2 + 1, MAX_STACK_SIZE // 2 + 1]
    assert list(map(len, group_into_stacks(algorithm, settings))) == expected_sizes


def test_subclass_is_not_stacked():
    class Subclass(algorithms["tent-clf"]):
        pass

    assert group_into_stacks(Subclass, [Subclass.Settings(lr=lr) for lr in (1, 2)]) == [[0], [1]]
