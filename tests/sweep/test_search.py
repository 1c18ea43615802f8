"""Grids, explicit lists of settings and random search."""

import numpy as np
import pytest
from helpers import build_small_plan, read_target_predictions, run_sweep_in_process, write_sweep
from scipy import stats

from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.sweep.grid import expand_grid
from tta_bench.sweep.jobs import adapt
from tta_bench.sweep.search_config import AlgorithmConfig, Distribution

DISTRIBUTIONS = {"lr": {"loguniform": ["1e-5", "1e-1"]}, "steps": {"choice": ["1", "3"]}}


def expand_entry(search=True, **entry):
    return expand_grid(validate_config(AlgorithmConfig, {"name": "tent-clf", **entry}, "algorithms"), search)


def test_default_outside_grid_is_run_but_not_searched():
    grid = expand_entry(name="t3a", grid={"bank_size": ["5", "inf"]})
    assert grid.settings == [{"bank_size": 5}, {"bank_size": None}, {"bank_size": 100}]
    assert (grid.default, grid.searched, grid.changed) == (2, 2, {})


def test_fixed_setting_leaves_declared_grid_and_is_reported():
    grid = expand_entry(name="tnn", settings={"bank_size": "7"})
    assert (grid.searched, grid.changed) == (4, {"bank_size": 7})


def test_list_runs_its_items_and_not_their_product():
    grid = expand_entry(settings={"steps": "2"}, grid=[{"lr": "0.5", "steps": "3"}, {"lr": "0.25"}])
    assert [(settings["lr"], settings["steps"]) for settings in grid.settings[:2]] == [(0.5, 3), (0.25, 2)]
    assert (grid.search, grid.searched, grid.default, grid.changed) == ("list", 2, 2, {"steps": 2})


def test_random_search_follows_its_distributions():
    grid = expand_entry(trials=1000, distributions=DISTRIBUTIONS)
    trials = [grid.settings[index] for index in grid.trial_indices]
    assert len(trials) == 1000
    assert stats.kstest([trial["lr"] for trial in trials], stats.loguniform(1e-5, 1e-1).cdf).pvalue > 0.001
    assert stats.binomtest(sum(trial["steps"] == 3 for trial in trials), 1000).pvalue > 0.001


def test_trials_depend_on_search_seed_and_not_on_their_count_or_other_settings():
    def list_rates(trials, distributions=DISTRIBUTIONS, **entry):
        return [
            settings["lr"] for settings in expand_entry(trials=trials, distributions=distributions, **entry).settings
        ]

    expected = list_rates(3)[:3]
    assert list_rates(10)[:3] == list_rates(3, {"lr": DISTRIBUTIONS["lr"]})[:3] == expected
    assert set(list_rates(3, search_seed=1)[:3]).isdisjoint(expected)


def test_repeated_draws_are_run_once():
    grid = expand_entry(trials=20, distributions={"steps": {"randint": [2, 4]}})
    assert sorted(settings["steps"] for settings in grid.settings[: grid.searched]) == [2, 3, 4]
    assert len(grid.trial_indices) == 20


def test_narrow_interval_keeps_distinct_values():
    distribution = Distribution(uniform=(0.9999, 0.99999))
    values = [distribution.compute_quantile(probability) for probability in (0, 0.25, 0.5)]
    assert values == pytest.approx([0.9999, 0.9999225, 0.999945], abs=1e-8)


def test_search_false_runs_default_alone():
    assert expand_entry(False, trials=5, distributions=DISTRIBUTIONS).settings == expand_entry(grid={}).settings


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"trials": 3}, "both `trials` and `distributions`"),
        ({"distributions": DISTRIBUTIONS}, "both `trials` and `distributions`"),
        ({"trials": 0, "distributions": DISTRIBUTIONS}, "trials: Input should be greater than or equal to 1"),
        ({"trials": 3, "distributions": DISTRIBUTIONS, "grid": {}}, "`grid` or `trials`"),
        ({"trials": 3, "distributions": {"lr": {"log_uniform": [1, 2]}}}, "did you mean 'loguniform'"),
        ({"trials": 3, "distributions": {"lr": {"loguniform": [0, 1]}}}, "distributions.lr.loguniform.0"),
        ({"trials": 3, "distributions": {"lr": {"uniform": [2, 1]}}}, "distributions.lr: the lower bound 2"),
        ({"trials": 3, "distributions": {"lr": {}}}, "distributions.lr: give exactly one"),
        ({"trials": 3, "distributions": {"lr": {"uniform": [-1e-9, 1]}}}, "lr: Input should be greater"),
        ({"trials": 3, "distributions": {"steps": {"uniform": [1, 3]}}}, "steps: Input should be a valid integer"),
        ({"trials": 3, "distributions": {"step": {"choice": [1]}}}, "did you mean 'steps'"),
        ({"grid": [{"lrr": 1}]}, "did you mean 'lr'"),
        ({"grid": []}, "grid"),
    ],
)
def test_invalid_search_is_refused_by_key(entry, message):
    with pytest.raises(InputError, match=message):
        expand_entry(**entry)


@pytest.mark.parametrize("stream", ["shuffled", "continual"])
def test_raising_trials_runs_only_new_settings_and_equals_a_fresh_run(tmp_path, data_directory, monkeypatch, stream):
    def run_trials(trial_count, output_name):
        entry = {"name": "tent-clf", "trials": trial_count, "distributions": DISTRIBUTIONS}
        sweep_path = write_sweep(tmp_path, algorithms=[entry], streams=stream, batch_sizes=8, train={"steps": 2})
        run_sweep_in_process(sweep_path, data_directory, tmp_path / output_name)
        return read_target_predictions(tmp_path / output_name)

    expected = run_trials(5, "fresh")
    run_trials(2, "out")
    evaluated_settings, create_evaluator = [], adapt.GridEvaluator

    def record_settings(algorithm, source, settings, seed):
        evaluated_settings.append(settings)
        return create_evaluator(algorithm, source, settings, seed)

    monkeypatch.setattr(adapt, "GridEvaluator", record_settings)
    actual = run_trials(5, "out")
    new_settings = build_small_plan(tmp_path).algorithm_grids[0].settings[2:5]
    assert evaluated_settings == [new_settings] * (3 if stream == "shuffled" else 2)
    for key, predictions in expected.items():
        np.testing.assert_array_equal(actual[key].probabilities, predictions.probabilities)
