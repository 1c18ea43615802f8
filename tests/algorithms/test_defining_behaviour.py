"""The defining behavior of individual algorithms, and cases that the reference vectors do not cover."""

import pytest
import torch
from algorithm_helpers import create_adapter, make_source_model
from helpers import build_confident_model, make_image_batch
from torch import nn
from torch.nn.functional import normalize

import tta_bench
from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.calibration import fit_temperature_and_bias
from tta_bench.models.classifier import make_frozen_linear


def build_linear_network(weight, bias=None):
    return nn.Sequential(make_frozen_linear(weight, torch.zeros(len(weight)) if bias is None else bias))


def copy_parameters(adapter):
    return [parameter.detach().clone() for parameter in adapter.parameters]


@pytest.mark.parametrize("suffix", ["", "-clf"])
@pytest.mark.parametrize(
    ("name", "accepting_settings", "rejecting_settings"),
    [
        ("pl", {"threshold": 0.5}, {"threshold": 1.0}),
        ("eata", {"entropy_limit": 1}, {"entropy_limit": 0}),
        ("sar", {"entropy_limit": 1, "recovery_limit": 0}, {"entropy_limit": 0}),
        ("deyo", {"least_drop": 0}, {"least_drop": 1}),
        ("deyo", {"least_drop": 0}, {"entropy_limit": 0}),
    ],
)
def test_empty_selection_takes_no_optimizer_step(model, name, suffix, accepting_settings, rejecting_settings):
    adapter, predict = create_adapter(model, name + suffix, weight_decay=0.1, **accepting_settings)
    predict(make_image_batch(16))  # creates momentum
    expected_counts, expected_parameters = dict(adapter.counts), copy_parameters(adapter)
    assert expected_counts["updates"] == 1
    assert 0 < expected_counts["selected"] <= 16
    adapter.settings = adapter.settings.model_copy(update=rejecting_settings)
    predict(make_image_batch(16, 1))
    assert adapter.counts == expected_counts
    torch.testing.assert_close(copy_parameters(adapter), expected_parameters, rtol=0, atol=0)


@pytest.mark.parametrize("class_count", [2, 5])
def test_eata_default_selects_samples_after_first_batch_with_few_classes(class_count):
    adapter, predict = create_adapter(build_confident_model(class_count), "eata-clf")
    predict(make_image_batch(32))
    first_batch_count = adapter.counts["selected"]
    for seed in range(1, 5):
        predict(make_image_batch(32, seed))
    assert adapter.counts["selected"] > first_batch_count + 10


def test_eata_warns_without_source_images(model):
    with pytest.warns(UserWarning, match="first batch"):
        tta_bench.adapt(model, "eata")(make_image_batch(8))


def test_sar_recovery_resets_parameters_momentum_and_mean_entropy(model):
    adapter, predict = create_adapter(model, "sar", lr=0.1, recovery_limit=10)
    expected = copy_parameters(adapter)
    predict(make_image_batch(16))
    assert adapter.counts["recoveries"] == 1
    torch.testing.assert_close(copy_parameters(adapter), expected, rtol=0, atol=0)
    assert not adapter.optimizer.state
    assert adapter.mean_entropy.isnan()


def test_t3a_with_unbounded_bank_uses_every_feature():
    weight, features = torch.eye(3, 8), make_image_batch(90).flatten(1)[:, ::400].abs()
    _, predict = create_adapter(build_linear_network(weight), "t3a", bank_size=None)
    actual = [predict(batch) for batch in features.split(30)][-1]
    entries = torch.cat([weight, features])
    labels = (entries @ weight.T).argmax(dim=1)
    prototypes = normalize(torch.stack([normalize(entries)[labels == label].sum(dim=0) for label in range(3)]))
    torch.testing.assert_close(actual, (features[60:] @ prototypes.T).softmax(dim=1))


@pytest.mark.parametrize(("name", "declared_value"), [("tnn", True), ("t3a", False)])
def test_wrong_returns_logits_declaration_raises(model, name, declared_value):
    adapter, predict = create_adapter(model, name)
    adapter.returns_logits = declared_value
    with pytest.raises(TypeError, match=f"set returns_logits = {not declared_value}"):
        predict(make_image_batch(4))


def test_views_averages_logits_of_flips_and_transpose(model):
    images = make_image_batch(4)
    logits = sum(model(view) for view in (images, images.flip(2), images.flip(3), images.transpose(2, 3))) / 4
    torch.testing.assert_close(create_adapter(model, "views")[1](images), logits.softmax(dim=1).detach())


def sample_gaussian_classes(prior, sample_count, seed):
    """Return features and labels for which the identity is the calibrated classifier under a uniform prior."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor(prior), sample_count, replacement=True, generator=generator)
    return 1.5 * (1.5 * torch.eye(3)[labels] + torch.randn(sample_count, 3, generator=generator)), labels


def test_em_estimates_target_prior_with_miscalibrated_head():
    source = make_source_model(build_linear_network(4 * torch.eye(3), torch.tensor([0.0, 3, 0])))
    features, labels = sample_gaussian_classes([0.3, 0.3, 0.4], 3000, 0)
    source.examples = lambda: [source.make_batch(features)]
    source.statistics = algorithms["em"].compute_source_statistics(source, labels)
    adapter = algorithms["em"](source, algorithms["em"].Settings())
    for batch in sample_gaussian_classes([0.8, 0.05, 0.15], 3000, 1)[0].split(100):
        adapter(source.make_batch(batch))
    assert adapter.prior.tolist() == pytest.approx([0.8, 0.05, 0.15], abs=0.03)


def test_calibration_is_finite_on_separable_data_with_absent_class():
    scale, biases = fit_temperature_and_bias(torch.tensor([[9.0, 0, 0], [0, 9, 0]]), torch.tensor([0, 1]))
    assert 0.5 < scale < 2
    assert biases.abs().max() < 1
