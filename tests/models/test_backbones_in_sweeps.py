"""Sweeps with encoder files, repositories and frozen backbones."""

import json

import pytest
import timm
import torch
from helpers import assert_input_error, run_collect, run_sweep_in_process, write_sweep
from safetensors.torch import save_file

from tta_bench.models.checkpoints import Checkpoint

QUICK_SWEEP = {
    "dataset": {"folder": "sites", "source": ["Home"], "targets": ["B"], "preprocess": "plain"},
    "algorithms": ["source"],
    "train": {"steps": 3, "batch_size": 4, "lr": 0.01},
}
PROBE_PLUGIN = """
import torch
from tta_bench.models.backbones import Network, backbones


@backbones.register("frozen-test-probe")
def build_probe(classes, image_size, pretrained):
    convolution = torch.nn.Conv2d(3, 4, image_size).requires_grad_(False)
    torch.nn.init.constant_(convolution.weight, 1e-3)
    return Network(torch.nn.Sequential(convolution, torch.nn.Flatten(), torch.nn.Linear(4, classes)))
"""


def run_backbone(directory, backbone, **changes):
    """Return the stages that ran and the newest checkpoint."""
    path = write_sweep(directory, **QUICK_SWEEP, backbones=[backbone], **changes)
    jobs = run_sweep_in_process(path, directory / "data", directory / "out")
    paths = (directory / "out/checkpoints").glob("*.safetensors")
    return {job.stage for job in jobs}, Checkpoint.load(max(paths, key=lambda path: path.stat().st_mtime_ns))


def create_vit_weights(class_count=0):
    return timm.create_model("test_vit", num_classes=class_count, img_size=32).state_dict()


def test_linear_probe_keeps_encoder_and_reruns_when_its_content_changes(tmp_path, data_directory):
    backbone = {"name": "test_vit", "pretrained": "encoder.pth", "train": {"freeze_backbone": True}}
    for _ in range(2):
        expected = create_vit_weights()
        torch.save({"model": expected}, data_directory / "encoder.pth")
        stages, checkpoint = run_backbone(tmp_path, backbone)
        assert "train" in stages
        torch.testing.assert_close({key: checkpoint.state_dict[key] for key in expected}, expected, atol=0, rtol=0)
    (data_directory / "encoder.pth").rename(data_directory / "renamed.pth")
    assert "train" not in run_backbone(tmp_path, backbone | {"pretrained": "renamed.pth"})[0]


def test_zero_steps_use_classifier_unchanged_and_state_its_normalization(tmp_path, data_directory):
    expected, directory = create_vit_weights(3), data_directory / "model"
    directory.mkdir()
    save_file(expected, directory / "model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.4, 0.4]}}
    (directory / "config.json").write_text(json.dumps(config))
    _, checkpoint = run_backbone(tmp_path, {"name": "local-dir:model", "train": {"steps": 0}})
    torch.testing.assert_close(checkpoint.state_dict, expected, atol=0, rtol=0)
    assert "plain preprocessing and normalisation with mean (0.1, 0.2, 0.3)" in " ".join(
        run_collect(tmp_path / "out").split()
    )


@pytest.mark.usefixtures("data_directory")
def test_parameters_that_plugin_freezes_stay_frozen(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE_PLUGIN)
    _, checkpoint = run_backbone(tmp_path, "frozen-test-probe", plugins=["probe.py"])
    assert (checkpoint.state_dict["0.weight"] == 1e-3).all()


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ({"name": "resnet18", "pretrained": "encoder.pth"}, "does not fit the architecture"),
        ({"name": "tiny", "train": {"layer_decay": 0.5}}, "train.layer_decay is 0.5"),
    ],
)
def test_unusable_backbone_is_refused_before_training(tmp_path, data_directory, backbone, expected):
    torch.save(create_vit_weights(), data_directory / "encoder.pth")
    path = write_sweep(tmp_path, **QUICK_SWEEP, backbones=[{"name": "tiny", "label": "valid"}, backbone])
    options = ["--data", data_directory, "--out", tmp_path / "out", "--launcher", "inline"]
    assert expected in assert_input_error("sweep", path, *options)
    assert not list(tmp_path.glob("out/checkpoints/*.safetensors"))
