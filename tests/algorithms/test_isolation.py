"""An algorithm cannot affect another setting, the source model or the caller, in a sweep or through `adapt`."""

import copy
import random

import numpy as np
import pytest
import torch
from algorithm_helpers import evaluate_grid, make_batches, make_source_model, predict_stream
from helpers import make_image_batch
from torch import nn

import tta_bench
from tta_bench.algorithms import Adapter, algorithms
from tta_bench.algorithms.parts.losses import compute_softmax_entropy
from tta_bench.evaluation.grid_evaluator import GridEvaluator

GLOBAL_DRAWS = {
    "torch": lambda: torch.rand(3),
    "numpy": lambda: torch.from_numpy(np.random.standard_normal(3)).float(),
    "python": lambda: torch.tensor([random.gauss() for _ in range(3)]),
}


class GlobalNoise(Adapter):
    class Settings(Adapter.Settings):
        library: str = "torch"
        extra_draw_count: int = 0

    needs_backbone = False

    def start(self):
        draw = GLOBAL_DRAWS[self.settings.library]
        self.offset = self.share("offset", draw) + draw()

    def step(self, batch):
        draw = GLOBAL_DRAWS[self.settings.library]
        for _ in range(self.settings.extra_draw_count):
            draw()
        return self.source.head(batch.features) + self.offset + batch.once("noise", draw) + draw()


class InPlaceTent(Adapter):
    """Configures and trains `source.classifier` itself, and keeps no reference to it."""

    def start(self):
        layers = [layer for layer in self.source.classifier.train().modules() if isinstance(layer, nn.BatchNorm2d)]
        for layer in layers:
            layer.requires_grad_().track_running_stats = False
            layer.running_mean = layer.running_var = None
        self.optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), 0.01)

    @torch.enable_grad()
    def step(self, batch):
        logits = self.source.classifier(batch.images)
        compute_softmax_entropy(logits).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits


class InPlaceEverything(Adapter):
    def step(self, batch):
        self.source.head.bias += batch.features.mul_(2).mean(dim=0)[:3]
        self.source.statistics["offset"] += batch.view("mirrored").add_(1).mean(dim=0)[:3]
        return self.source.head(self.source.frozen(batch.images.neg_())) + self.source.statistics["offset"]


@pytest.fixture
def adapt_with(model, monkeypatch):
    def create_adapter(algorithm, **options):
        monkeypatch.setitem(algorithms._entries, "under-test", algorithm)
        return tta_bench.adapt(model, "under-test", statistics={"offset": torch.zeros(3)}, **options)

    return create_adapter


def get_global_states():
    return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()


@pytest.mark.parametrize("library", GLOBAL_DRAWS)
def test_global_draws_depend_only_on_seed_and_own_settings(model, adapt_with, library):
    source, settings = make_source_model(model), [{"library": library, "extra_draw_count": n} for n in (3, 0)]
    together = evaluate_grid(GlobalNoise, source, settings).probabilities
    GLOBAL_DRAWS[library]()
    alone = evaluate_grid(GlobalNoise, source, settings[1:]).probabilities
    through_api = predict_stream(adapt_with(GlobalNoise, library=library), make_image_batch(32))
    other_seed = evaluate_grid(GlobalNoise, source, settings[1:], seed=1).probabilities
    np.testing.assert_array_equal(together[1], alone[0])
    np.testing.assert_array_equal(through_api, alone[0])
    assert np.abs(other_seed - alone).max() > 0.01


@pytest.mark.parametrize("library", GLOBAL_DRAWS)
def test_global_draws_differ_between_batches(adapt_with, library):
    adapter = adapt_with(GlobalNoise, library=library)
    assert not torch.equal(adapter(make_image_batch(4)), adapter(make_image_batch(4)))


@pytest.mark.parametrize("library", GLOBAL_DRAWS)
def test_caller_global_generators_are_unchanged(model, adapt_with, library):
    GLOBAL_DRAWS[library]()  # an odd number of normal draws leaves one cached in NumPy and Python
    expected = get_global_states()
    adapt_with(GlobalNoise, library=library)(make_image_batch(4))
    evaluate_grid(GlobalNoise, make_source_model(model), [{"library": library}])
    assert get_global_states() == expected


def test_seed_that_an_algorithm_sets_in_start_affects_its_steps(model):
    class SelfSeeded(Adapter):
        class Settings(Adapter.Settings):
            noise_seed: int

        def start(self):
            torch.manual_seed(self.settings.noise_seed)

        def step(self, batch):
            return torch.randn(len(batch.features), 3)

    settings = [{"noise_seed": noise_seed} for noise_seed in (1, 2, 1)]
    first, second, third = evaluate_grid(SelfSeeded, make_source_model(model), settings).probabilities
    assert np.array_equal(first, third)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("algorithm", [InPlaceTent, InPlaceEverything])
def test_in_place_changes_reach_no_other_setting(model, adapt_with, algorithm):
    source = make_source_model(model)
    source.statistics = {"offset": torch.zeros(3)}
    expected_weights, images = copy.deepcopy(source.classifier.state_dict()), make_image_batch(32)
    actual = evaluate_grid(algorithm, source, [{}] * 3).probabilities
    expected = predict_stream(adapt_with(algorithm), images)
    np.testing.assert_array_equal(actual, expected.expand(3, -1, -1))
    torch.testing.assert_close(source.classifier.state_dict(), expected_weights, rtol=0, atol=0)
    assert not source.classifier.training
    assert not source.statistics["offset"].any()
    assert torch.equal(images, make_image_batch(32))


@pytest.mark.parametrize("algorithm", [GlobalNoise, InPlaceTent, InPlaceEverything])
def test_reset_and_saved_state_cover_source_changes_and_global_draws(adapt_with, algorithm, tmp_path):
    adapter, resumed, images = adapt_with(algorithm), adapt_with(algorithm), make_image_batch(48)
    expected = predict_stream(adapter, images)
    adapter.reset()
    assert torch.equal(predict_stream(adapter, images[:32]), expected[:32])
    adapter.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    assert torch.equal(resumed(images[32:]), expected[32:])


@pytest.mark.parametrize("algorithm", [GlobalNoise, InPlaceTent, InPlaceEverything])
def test_probe_rolls_back_source_changes_and_global_draws(model, algorithm):
    source = make_source_model(model)
    source.statistics = {"offset": torch.zeros(3)}
    evaluator = GridEvaluator(algorithm, source, [{}], 0)
    _, probed = evaluator.evaluate_with_probe(make_batches(source), make_batches(source, 16, seed=1) * 2)
    np.testing.assert_array_equal(probed.probabilities[:, :16], probed.probabilities[:, 16:])


def test_summarise_is_seeded_and_cannot_change_the_source(model):
    class Summarizing(GlobalNoise):
        @classmethod
        def summarise(cls, source, labels):
            return {"bias": source.head.bias.add_(torch.rand(3))}

    source = make_source_model(model)
    expected_bias = source.head.bias.clone()
    first, second = (Summarizing.compute_source_statistics(source, torch.zeros(8)) for _ in range(2))
    assert torch.equal(first["bias"], second["bias"])
    assert torch.equal(source.head.bias, expected_bias)


@pytest.mark.parametrize("shape", [[1, 3], [16, 1], [16], [3, 16], [1, 16, 3], [15, 3]])
def test_wrong_output_shape_raises_with_both_shapes(model, adapt_with, shape):
    class WrongOnSecondBatch(Adapter):
        def step(self, batch):
            self.counts["batches"] += 1
            return torch.full([16, 3] if self.counts["batches"] == 1 else shape, 2.0)

    with pytest.raises(ValueError, match="returned shape") as sweep_error:
        evaluate_grid(WrongOnSecondBatch, make_source_model(model), [{}])
    with pytest.raises(ValueError, match="returned shape") as api_error:
        predict_stream(adapt_with(WrongOnSecondBatch), make_image_batch(32))
    assert f"shape {shape}; expected [16, 3]" in str(sweep_error.value)
    assert str(api_error.value) == str(sweep_error.value)


def test_step_without_return_value_raises_type_error(adapt_with):
    class ReturnsNone(Adapter):
        def step(self, batch):
            pass

    with pytest.raises(TypeError, match=r"returned NoneType; expected a tensor of shape \[4, 3\]"):
        adapt_with(ReturnsNone)(make_image_batch(4))
