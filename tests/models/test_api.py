"""`tta_bench.adapt`."""

import pytest
import timm
import torch
from helpers import make_image_batch

import tta_bench
from tta_bench.algorithms import Adapter, algorithms
from tta_bench.core.errors import InputError


class MeanSubtraction(Adapter):
    class Settings(Adapter.Settings):
        scale: float = 1

    @classmethod
    def summarise(cls, source, labels):
        return {"offset": source.compute_example_logits().mean(dim=0)}

    def start(self):
        self.total = self.source.statistics.get("offset", torch.zeros(self.source.class_count))

    def step(self, batch):
        logits = self.source.head(batch.features)
        self.total = self.total + logits.mean(dim=0)
        return logits - self.settings.scale * self.total


class NormalizationReporter(Adapter):
    def step(self, batch):
        return torch.tensor([self.source.pixel_mean, self.source.pixel_std]).float()


@torch.no_grad()
def test_unregistered_class_runs_with_settings_and_source_statistics(model):
    images, source_images = make_image_batch(4), make_image_batch(6, seed=1)
    source = {"source_images": [source_images], "source_labels": torch.arange(6) % 3}
    expected = model(images) - 0.5 * (model(source_images).mean(dim=0) + model(images).mean(dim=0))
    actual = tta_bench.adapt(model, MeanSubtraction, scale=0.5, **source)(images)
    torch.testing.assert_close(actual, expected.softmax(dim=1), atol=1e-5, rtol=0)
    assert all(algorithms[name] is not MeanSubtraction for name in algorithms)


@pytest.mark.parametrize(("saved", "loaded"), [(MeanSubtraction, MeanSubtraction), ("neo", algorithms["neo"])])
def test_state_of_class_resumes_exactly(model, tmp_path, saved, loaded):
    adapter, resumed = tta_bench.adapt(model, saved), tta_bench.adapt(model, loaded)
    adapter(make_image_batch(4))
    adapter.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    assert torch.equal(resumed(make_image_batch(4, seed=1)), adapter(make_image_batch(4, seed=1)))


def test_refused_state_leaves_adapter_unchanged(model, tmp_path):
    tta_bench.adapt(model, MeanSubtraction, scale=2).save_state(tmp_path / "state")
    adapter, reference = tta_bench.adapt(model, MeanSubtraction), tta_bench.adapt(model, MeanSubtraction)
    assert torch.equal(adapter(make_image_batch(4)), reference(make_image_batch(4)))
    with pytest.raises(InputError, match="state was saved with another setting: scale is 2"):
        adapter.load_state(tmp_path / "state")
    assert torch.equal(adapter(make_image_batch(4)), reference(make_image_batch(4)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [[0.5] * 3, [0.5] * 3]), ({"pixel_mean": [1, 0, 0], "pixel_std": [1, 2, 3]}, [[1.0, 0, 0], [1, 2, 3]])],
)
def test_pixel_normalization_comes_from_arguments_or_timm(options, expected):
    adapter = tta_bench.adapt(
        timm.create_model("test_vit", num_classes=3, img_size=32), NormalizationReporter, **options
    )
    torch.testing.assert_close(adapter(make_image_batch(2)), torch.tensor(expected).softmax(dim=1))


@pytest.mark.parametrize(
    ("algorithm", "options", "expected"),
    [
        ("funota", {}, "did you mean 'funotta'"),
        ("t3a", {"banksize": 3}, "did you mean 'bank_size'"),
        (torch.nn.Linear, {}, "expected a registered name or a subclass of Adapter"),
        ("t3a", {"source_labels": torch.zeros(2)}, r"len\(source_labels\) is 2; expected 0"),
    ],
)
def test_invalid_argument_is_refused(model, algorithm, options, expected):
    with pytest.raises(InputError, match=expected):
        tta_bench.adapt(model, algorithm, **options)


def test_invalid_batch_is_refused_without_changing_state(model):
    adapter = tta_bench.adapt(model, "neo")
    for images in (make_image_batch(2).byte(), make_image_batch(1)[0], make_image_batch(2) * torch.nan):
        with pytest.raises(InputError, match="images"):
            adapter(images)
    assert torch.equal(adapter(make_image_batch(4)), tta_bench.adapt(model, "neo")(make_image_batch(4)))
