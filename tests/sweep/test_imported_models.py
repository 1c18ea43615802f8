"""The preprocessing, normalization and class order of the models that a sweep imports."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, build_small_plan, make_sites, read_target_predictions, run_sweep_in_process, write_sweep

from tta_bench.core.errors import InputError
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.storage.sweep_index import read_indexes

GRADES = ["No_DR", "Mild", "Moderate"]
(VERSION_1_CHECKPOINT,) = (ROOT / "tests/version_1/output/checkpoints").glob("*.safetensors")


def test_foreign_checkpoint_requires_preprocess(tmp_path, data_directory, model):
    torch.save(model.state_dict(), data_directory / "model.pth")
    write_sweep(tmp_path, backbones=[{"name": "tiny", "checkpoint": "model.pth"}])
    with pytest.raises(InputError, match=r"backbone tiny .* set dataset\.preprocess"):
        build_small_plan(tmp_path)


def test_foreign_checkpoint_gets_stated_normalization_and_severity_order(tmp_path, model):
    data_directory = make_sites(tmp_path / "data", {"Home": dict.fromkeys(GRADES, 5), "A": dict.fromkeys(GRADES, 3)})
    torch.save(model.state_dict(), data_directory / "model.pth")
    output_classes, mean, std = sorted(GRADES), [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
    write_sweep(
        tmp_path,
        dataset={"folder": "sites", "source": "Home", "preprocess": "plain", "classes": output_classes},
        backbones=[{"name": "tiny", "checkpoint": "model.pth", "mean": mean, "std": std}],
        algorithms=["source"],
        precision="float32",
    )
    plan = build_small_plan(tmp_path)
    run_sweep_in_process(None, None, None, plan=plan)

    (index,) = read_indexes(plan.output_directory)
    assert (index.classes, index.graded) == (GRADES, True)
    assert index.imported_models["tiny"].model_dump() == {"preprocess": "plain", "mean": mean, "std": std}
    predictions = read_target_predictions(tmp_path / "out")["source", "A"]
    paths = np.array(plan.verification.experiments[0].targets[0].images.site.paths)[predictions.site_indices]
    pixels = np.stack([Preprocessing(size=32)(path) for path in paths])
    with torch.no_grad():
        outputs = model(torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)).softmax(dim=1)
    expected = outputs[:, [output_classes.index(name) for name in GRADES]]
    np.testing.assert_allclose(predictions.probabilities[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "disc"),
        (["protocol=paper"], "threshold"),
        (["dataset.crop=threshold"], "threshold"),
        (["backbones=[{name: tiny, checkpoint: old.safetensors}]"], "threshold"),
    ],
)
def test_crop_follows_protocol_key_and_checkpoint(tmp_path, data_directory, overrides, expected):
    shutil.copy(VERSION_1_CHECKPOINT, data_directory / "old.safetensors")
    write_sweep(tmp_path)
    plan = build_small_plan(tmp_path, "dataset.preprocess=fundus", *overrides)
    (experiment,) = plan.verification.experiments
    assert {spec.preprocessing.crop for spec in (*experiment.source, *experiment.base_sites)} == {expected}
    assert plan.indexes[0].crop == expected


def test_crop_that_contradicts_checkpoint_is_refused(tmp_path, data_directory):
    shutil.copy(VERSION_1_CHECKPOINT, data_directory / "old.safetensors")
    write_sweep(tmp_path, backbones=[{"name": "tiny", "checkpoint": "old.safetensors"}])
    with pytest.raises(InputError, match=r"old\.safetensors was trained with `crop: threshold`"):
        build_small_plan(tmp_path, "dataset.preprocess=fundus", "dataset.crop=disc")


def test_native_checkpoint_as_pretrained_classifier_is_refused(tmp_path, data_directory):
    shutil.copy(VERSION_1_CHECKPOINT, data_directory / "old.safetensors")
    write_sweep(tmp_path, backbones=[{"name": "tiny", "pretrained": "old.safetensors"}])
    with pytest.raises(InputError, match="give it as `checkpoint`"):
        build_small_plan(tmp_path, "train.steps=0")


def test_backbone_train_overrides_only_its_own_model(tmp_path, data_directory):
    write_sweep(tmp_path, backbones=["tiny", {"name": "tiny", "label": "probe", "train": {"freeze_backbone": True}}])
    plan = build_small_plan(tmp_path)
    plain, probe = plan.verification.experiments[0].models
    assert (plain.training.freeze_backbone, probe.training.freeze_backbone, probe.training.steps) == (False, True, 40)
    assert plain.key == build_small_plan(tmp_path, "backbones=tiny").verification.experiments[0].models[0].key
    assert plan.indexes[0].training == "tiny: 40 steps at batch 8; probe: 40 steps at batch 8 (frozen backbone)"
