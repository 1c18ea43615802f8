import pytest
import timm
import torch
from helpers import make_image_batch
from safetensors.torch import load_file
from torch import nn

import tta_bench
from tests.test_pinned_results import STATE_DIRECTORY, build_state_model
from tta_bench.algorithms.parts.moment_alignment import MomentAligner
from tta_bench.algorithms.parts.source_model import add_statistics_namespace, select_statistics
from tta_bench.models.classifier import make_frozen_linear
from tta_bench.sweep.grid import expand_grid
from tta_bench.sweep.search_config import AlgorithmConfig

MEANS = 3 * torch.eye(3)
CAMERA_SHIFT = torch.tensor([6.0, 0, -2])
# Uniform images are equal in every view, and the logits are their colors.
NETWORK = nn.Sequential(
    nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), make_frozen_linear(torch.eye(3), torch.zeros(3))
).eval()


def sample_images(labels, seed, shift=0):
    colors = MEANS[labels] + 0.5 * torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(seed))
    return (colors + shift)[:, :, None, None].expand(-1, -1, 4, 4)


def create_steady_adapter(network=NETWORK, **settings):
    labels = torch.arange(240) % 3
    return tta_bench.adapt(
        network, "steady", source_images=[sample_images(labels, 0)], source_labels=labels, **settings
    )


def test_steady_corrects_camera_shift():
    labels = torch.arange(90) % 3
    images = sample_images(labels, 1, CAMERA_SHIFT)
    assert (NETWORK(images).argmax(dim=1) == labels).float().mean() < 0.4
    assert (create_steady_adapter()(images).argmax(dim=1) == labels)[32:].float().mean() > 0.7


def test_steady_logits_equal_formula():
    source, target = (sample_images(torch.arange(count) % 3, seed)[:, :, 0, 0] for count, seed in ((240, 0), (9, 1)))
    target = 2 * target + CAMERA_SHIFT
    expected = []
    for index, color in enumerate(target):
        seen = target[: min(index + 1, 6)]
        weight = len(seen) / (len(seen) + 1)
        mean = source.mean(dim=0).lerp(seen.mean(dim=0), weight)
        variance = source.var(dim=0, correction=0).lerp(seen.var(dim=0, correction=0), weight)
        aligned = (color - mean) * (source.var(dim=0, correction=0) / variance).sqrt() + source.mean(dim=0)
        expected.append((2 / 3 * aligned + 1 / 3 * color) / 2)
    actual = create_steady_adapter(warmup_images=6)(target[:, :, None, None].expand(-1, -1, 4, 4))
    torch.testing.assert_close(actual, torch.stack(expected).softmax(dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_steady_output_is_independent_of_batch_size(batch_size):
    stream, adapter = sample_images(torch.arange(40) % 3, 1, CAMERA_SHIFT), create_steady_adapter()
    actual = torch.cat([adapter(batch) for batch in stream.split(batch_size)])
    torch.testing.assert_close(actual, create_steady_adapter()(stream))


def test_steady_output_is_independent_of_class_mix_after_warmup():
    adapter, probe = create_steady_adapter(), sample_images(torch.arange(3), 2)
    adapter(sample_images(torch.arange(32) % 3, 1))
    expected = adapter(probe)
    adapter(sample_images(torch.zeros(100, dtype=torch.long), 3))
    assert torch.equal(adapter(probe), expected)


@pytest.mark.parametrize("settings", [{"warmup_images": 0}, {"patience": 1e9}])
def test_steady_without_adaptation_only_applies_views_and_temperature(settings):
    images = sample_images(torch.arange(9) % 3, 1, CAMERA_SHIFT)
    torch.testing.assert_close(create_steady_adapter(**settings)(images), (NETWORK(images) / 2).softmax(dim=1))


def test_source_moments_weigh_classes_equally():
    """The source images are sorted, and most of them have one class."""
    labels = torch.tensor([0] * 500 + [1] * 20 + [2] * 20)
    batches = sample_images(labels, 0).split(64)
    adapter = tta_bench.adapt(NETWORK, "steady", source_images=batches, source_labels=labels)
    torch.testing.assert_close(adapter._adapter.aligners[0].source_moments[0], MEANS.mean(dim=0), atol=0.15, rtol=0)


def test_alignment_strength_falls_linearly_with_depth():
    adapter = create_steady_adapter(nn.Sequential(*(nn.BatchNorm2d(3) for _ in range(3)), NETWORK))
    assert [aligner.strength for aligner in adapter._adapter.aligners] == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.GroupNorm(2, 4), (8, 4, 4, 4), 1),
        (timm.layers.LayerNorm2d(4), (8, 4, 4, 4), 1),
        (nn.LayerNorm(4), (8, 4, 4), -1),
        (timm.layers.RmsNorm(4), (8, 5, 6, 4), -1),
    ],
)
def test_aligner_gives_each_channel_the_source_moments(layer, shape, axis):
    moments = torch.tensor([[0.0, 1, 2, 3], [1, 4, 9, 16]])
    (aligned,) = MomentAligner(moments, 1, 0).train()(layer, (5 + 2 * torch.randn(shape),))
    variance, mean = torch.var_mean(aligned.movedim(axis, 0).flatten(1), dim=1, correction=0)
    torch.testing.assert_close(torch.stack([mean, variance]), moments, atol=1e-3, rtol=0)


def test_steady_makes_six_forward_passes_per_image(model):
    batch_sizes = []
    instrumented_model = nn.Sequential(nn.Identity(), model)
    instrumented_model[0].register_forward_hook(lambda layer, inputs, output: batch_sizes.append(len(output)))
    statistics = {"steady.view_mask": torch.ones(6, dtype=bool)}
    adapter = tta_bench.adapt(instrumented_model, "steady", statistics=statistics, warmup_images=4)
    adapter(make_image_batch(1))
    batch_sizes.clear()
    adapter(make_image_batch(7))
    assert sum(batch_sizes) == 6 * 7


def test_steady_excludes_views_that_raise_source_loss():
    """A model that compares the top and bottom halves is invariant to mirroring, but not to rotation."""
    network = nn.Sequential(
        nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), make_frozen_linear(4 * torch.eye(2), torch.zeros(2))
    )
    labels = torch.arange(64) % 2
    batch = torch.eye(2)[labels].repeat_interleave(4, dim=1)[:, None, :, None].expand(-1, 1, -1, 8)
    adapter = tta_bench.adapt(network, "steady", source_images=[batch], source_labels=labels, temperature=1)
    assert adapter._adapter.aligned_views == ["plain", "cropped", "mirrored-cropped"]
    assert adapter._adapter.source_views == ["mirrored"]
    torch.testing.assert_close(adapter(batch), network(batch).softmax(dim=1), atol=5e-3, rtol=0)


def test_subclass_statistics_have_their_own_namespace():
    saved = add_statistics_namespace("steady", {"steady.view_mask": 1})
    saved |= add_statistics_namespace("variant", {"steady.view_mask": 2})
    assert [select_statistics(name, saved)["steady.view_mask"] for name in ("steady", "variant")] == [1, 2]


def test_steady_without_statistics_warns_and_aligns_with_running_statistics():
    with pytest.warns(UserWarning, match="aligns only BatchNorm layers"):
        adapter = tta_bench.adapt(NETWORK, "steady", patience=0, warmup_images=30)
    images = sample_images(torch.arange(30) % 3, 1, CAMERA_SHIFT)
    adapter(images)
    logits = NETWORK(images)
    standardized = (logits - logits.mean(dim=0)) / logits.std(dim=0, correction=0)
    expected = (logits.lerp(standardized, 2 / 3) / 2).softmax(dim=1)
    torch.testing.assert_close(adapter(images), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:steady has no source statistics")
def test_version_1_state_loads_and_starts_a_new_estimate(tmp_path):
    network = build_state_model()
    network.load_state_dict(load_file(STATE_DIRECTORY / "model.safetensors"))
    statistics = load_file(STATE_DIRECTORY / "statistics.safetensors")
    loaded, reloaded, fresh = (tta_bench.adapt(network, "steady", statistics=statistics) for _ in range(3))
    loaded.load_state(STATE_DIRECTORY / "steady.state")
    assert torch.equal(loaded(make_image_batch(5)), fresh(make_image_batch(5)))
    loaded.save_state(tmp_path / "state")
    reloaded.load_state(tmp_path / "state")
    assert torch.equal(reloaded(make_image_batch(5, 1)), fresh(make_image_batch(5, 1)))


def test_version_1_settings_are_valid():
    grid = expand_grid(AlgorithmConfig(name="steady", settings={"patience": 1e9, "temperature": 1}), search=False)
    assert grid.settings == [{"warmup_images": 32, "patience": 1e9, "temperature": 1}]
