"""`export_model`: a module that predicts as its adapter does without an update."""

import pickle

import pytest
import torch
from algorithm_helpers import predict_stream
from helpers import make_image_batch

import tta_bench
from tta_bench.algorithms import Adapter, GradientAdapter, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import export_rescaled_classifier
from tta_bench.algorithms.tent import Tent
from tta_bench.core.errors import InputError

REFUSALS = {"lame": "for each batch", "memo": "each image alone"}
EXPORTABLE_NAMES = [
    name for name in algorithms if algorithms[name].__module__.startswith("tta_bench.") and name not in REFUSALS
]
SETTINGS = {"lr": 0.01, "bank_size": 5, "update_interval": 8, "memory_size": 8, "confidence_limit": 0}


def create_adapted_adapter(model, name):
    settings = {key: value for key, value in SETTINGS.items() if key in algorithms[name].Settings.model_fields}
    source = {"source_images": [make_image_batch(9, 50)], "source_labels": torch.arange(9) % 3}
    adapter = tta_bench.adapt(model, name, **source, **settings)
    predict_stream(adapter, make_image_batch(32, 1) + 0.5)
    return adapter


@pytest.mark.parametrize("name", EXPORTABLE_NAMES)
def test_exported_model_equals_adapter_without_update(model, name):
    """The module is exported at the state that predicts the last batch: before its update, or after it."""
    adapter, images = create_adapted_adapter(model, name), make_image_batch(16, 2)
    if algorithms[name].prediction_order is PredictionOrder.AFTER_UPDATE:
        optimizer = getattr(adapter._adapter, "optimizer", None)
        for group in optimizer.param_groups if optimizer else ():
            group["lr"] = 0  # some algorithms predict after their bank's update and before their gradient step
        expected, exported = adapter(images), adapter.export_model()
    else:
        exported, expected = adapter.export_model(), adapter(images)
    torch.testing.assert_close(exported(images).softmax(dim=1), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", EXPORTABLE_NAMES)
def test_exported_model_is_constant_independent_and_picklable(model, name):
    adapter, images = create_adapted_adapter(model, name), make_image_batch(16, 2)
    exported = adapter.export_model()
    expected = exported(images)
    exported(images + 1)
    assert torch.equal(adapter(images), create_adapted_adapter(model, name)(images))
    assert torch.equal(pickle.loads(pickle.dumps(exported))(images), expected)
    assert not any(parameter.requires_grad for parameter in exported.parameters())


@pytest.mark.parametrize(("name", "expected"), [*REFUSALS.items(), ("cotta", "confidence_limit=0")])
def test_export_is_refused_with_reason(model, name, expected):
    with pytest.raises(InputError, match=f"{name} cannot be exported: .*{expected}"):
        tta_bench.adapt(model, name).export_model()


def test_custom_loss_is_exported_by_default(model):
    class Margin(GradientAdapter):
        def loss(self, logits):
            return -logits.amax(dim=1).mean()

    adapter, images = tta_bench.adapt(model, Margin, lr=0.1), make_image_batch(8)
    unadapted = adapter(images)
    actual = adapter.export_model()(images).softmax(dim=1)
    torch.testing.assert_close(actual, adapter(images))
    assert not torch.allclose(actual, unadapted)


def test_custom_step_does_not_inherit_export(model):
    class Doubled(Tent):
        def step(self, batch):
            return 2 * super().step(batch)

    with pytest.raises(InputError, match="Doubled defines `step` and no `export_model`"):
        tta_bench.adapt(model, Doubled).export_model()


def test_custom_export_is_used(model):
    class Doubled(Adapter):
        def step(self, batch):
            return 2 * self.source.head(batch.features)

        def export_model(self):
            return export_rescaled_classifier(self.source, 2, 0)

    adapter, images = tta_bench.adapt(model, Doubled), make_image_batch(8)
    torch.testing.assert_close(adapter.export_model()(images).softmax(dim=1), adapter(images))
