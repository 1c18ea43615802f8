"""Backbones from encoder files, repositories and plugins."""

import argparse
import json
import shutil

import pytest
import timm
import torch
from helpers import make_image_batch
from safetensors.torch import save_file
from torch import nn

from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models.backbone_spec import BackboneOptions, resolve_backbone
from tta_bench.models.backbones import Network, backbones
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.encoder_weights import load_encoder_weights
from tta_bench.models.safetensors_io import add_key_prefix
from tta_bench.models.weight_files import read_weight_file

CLASSES, IMAGES = ["a", "b", "c"], make_image_batch(2)


def build_vit(seed=0, **arguments):
    torch.manual_seed(seed)
    return timm.create_model("test_vit", **{"num_classes": 0, "img_size": 32} | arguments).eval()


def resolve_options(directory, keep_head=False, **options):
    return resolve_backbone(validate_config(BackboneOptions, options, "backbones"), directory, 0, 3, 32, keep_head)


def create_initial_model(directory, **options):
    return resolve_options(directory, **options).create_initial_model(CLASSES, Preprocessing(size=32))


def convert_to_dino(weights, prefix):
    return add_key_prefix(f"{prefix}backbone.", weights) | {f"{prefix}head.mlp.0.weight": torch.ones(2, 2)}


MAE_DECODER = {"mask_token": torch.ones(1, 1, 8), "decoder_pos_embed": torch.ones(1, 5, 8)}
ENCODER_FORMATS = {
    "timm": (lambda weights: weights, []),
    "timm with head": (lambda weights: weights | {"head.weight": torch.ones(3, 64)}, ["head.weight"]),
    "mae": (lambda weights: {"model": weights | MAE_DECODER, "args": argparse.Namespace()}, list(MAE_DECODER)),
    "dino": (
        lambda weights: {
            "student": convert_to_dino(build_vit(seed=1).state_dict(), "module."),
            "teacher": convert_to_dino(weights, ""),
        },
        ["head.mlp.0.weight"],
    ),
}


@pytest.mark.parametrize("file_format", ENCODER_FORMATS)
def test_encoder_gives_original_features_and_accounts_for_tensors(tmp_path, file_format):
    encoder, network = build_vit(), build_vit(seed=2, num_classes=3)
    convert, expected_skipped = ENCODER_FORMATS[file_format]
    torch.save(convert(encoder.state_dict()), tmp_path / "encoder.pth")
    report = load_encoder_weights(network, read_weight_file(tmp_path / "encoder.pth"))
    assert torch.equal(network.forward_head(network.forward_features(IMAGES), pre_logits=True), encoder(IMAGES))
    assert report.loaded == list(encoder.state_dict())
    assert (report.resized, report.skipped, report.missing) == ([], expected_skipped, ["head.weight", "head.bias"])


@pytest.mark.parametrize("prefix", ["", "module.encoder."])
@pytest.mark.parametrize("architecture", ["resnet18", "convnext_atto", "efficientnet_b0", "regnetx_002"])
def test_convolutional_encoder_gives_original_features(tmp_path, architecture, prefix):
    original = timm.create_model(architecture, num_classes=7).eval()
    torch.save(add_key_prefix(prefix, original.state_dict()), tmp_path / "encoder.pth")
    network = timm.create_model(architecture, num_classes=3).eval()
    load_encoder_weights(network, read_weight_file(tmp_path / "encoder.pth"))
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(network.forward_features(images), original.forward_features(images))


def test_position_embedding_is_interpolated_to_image_size(tmp_path, caplog):
    encoder = build_vit(img_size=64)
    torch.save(encoder.state_dict(), tmp_path / "encoder.pth")
    with caplog.at_level("INFO", "tta_bench.models.backbone_spec"):
        network, metadata = create_initial_model(tmp_path, name="test_vit", pretrained="encoder.pth")
    grid = encoder.pos_embed[:, 1:].reshape(1, 4, 4, -1).permute(0, 3, 1, 2)
    expected = nn.functional.interpolate(grid, 2, mode="bicubic", antialias=True).flatten(2).transpose(1, 2)
    torch.testing.assert_close(network.pos_embed, torch.cat([encoder.pos_embed[:, :1], expected], dim=1))
    assert "1 resized (pos_embed), 0 skipped, 2 missing (head.weight, head.bias)" in caplog.text
    assert metadata.weights_tag == "encoder.pth"


def test_average_pooling_replaces_final_norm(tmp_path):
    torch.save(build_vit().state_dict(), tmp_path / "encoder.pth")
    network, metadata = create_initial_model(tmp_path, name="test_vit", pretrained="encoder.pth", global_pool="avg")
    assert Checkpoint(metadata, network.state_dict()).build_model().global_pool == "avg"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"depth": 2}, r"blocks\.2\.\S+ is missing"),
        ({"depth": 7}, r"blocks\.6\.\S+ is not expected"),
        ({"embed_dim": 32}, "cls_token has shape"),
        ({"patch_size": 8}, r"patch_embed\.proj\.weight has shape \[64, 3, 8, 8\]"),
    ],
)
def test_encoder_of_other_architecture_is_refused(tmp_path, arguments, expected):
    torch.save(build_vit(**arguments).state_dict(), tmp_path / "encoder.pth")
    with pytest.raises(InputError, match=expected):
        create_initial_model(tmp_path, name="test_vit", pretrained="encoder.pth")


def test_key_inputs_identify_weights_by_content(tmp_path):
    def get_key_inputs(file_name):
        return resolve_options(tmp_path, name="test_vit", pretrained=file_name).extra_key_inputs

    torch.save(build_vit().state_dict(), tmp_path / "a.pth")
    shutil.copy(tmp_path / "a.pth", tmp_path / "b.pth")
    spec = resolve_options(tmp_path, name="test_vit", pretrained="a.pth")
    assert get_key_inputs("a.pth") == get_key_inputs("b.pth") != ()
    torch.save(build_vit(seed=1).state_dict(), tmp_path / "a.pth")
    assert get_key_inputs("a.pth") != get_key_inputs("b.pth")
    with pytest.raises(InputError, match="has changed"):
        spec.create_initial_model(CLASSES, Preprocessing(size=32))


def test_key_inputs_are_empty_for_default_options(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    normalization = {"mean": [0.5] * 3, "std": [0.5] * 3}
    for options in (
        {},
        {"pretrained": "false"},
        {"checkpoint": "model.pt"},
        {"checkpoint": "model.pt", **normalization},
    ):
        assert resolve_options(tmp_path, name="test_vit", **options).extra_key_inputs == ()
    spec = resolve_options(tmp_path, name="resnet18", checkpoint="model.pt", **normalization)
    assert spec.extra_key_inputs == ({"normalization": ((0.5,) * 3, (0.5,) * 3)},)


def write_repository(directory, network, **config):
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    config |= {"architecture": "test_vit", "model_args": {"depth": 2, "img_size": 32}}
    config["pretrained_cfg"] = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.4, 0.4]}
    (directory / "config.json").write_text(json.dumps(config))


def test_checkpoint_from_local_directory_opens_without_that_directory(tmp_path):
    original = build_vit(depth=2, num_classes=3)
    write_repository(tmp_path / "model", original)
    network, metadata = create_initial_model(tmp_path, name="local-dir:model")
    Checkpoint(metadata, network.state_dict()).save(tmp_path / "checkpoint.safetensors")
    shutil.rmtree(tmp_path / "model")
    checkpoint = Checkpoint.load(tmp_path / "checkpoint.safetensors")
    assert checkpoint.metadata.mean == (0.1, 0.2, 0.3)
    assert torch.equal(checkpoint.build_model().eval().forward_features(IMAGES), original.forward_features(IMAGES))
    assert not torch.equal(network.head.weight, original.head.weight)


def test_classifier_with_own_head_gives_original_outputs(tmp_path):
    original = build_vit(depth=2, num_classes=3)
    write_repository(tmp_path / "model", original, label_names=CLASSES)
    spec = resolve_options(tmp_path, keep_head=True, name="local-dir:model")
    assert spec.is_imported
    assert torch.equal(
        spec.import_checkpoint(CLASSES, Preprocessing(size=32)).build_model().eval()(IMAGES), original(IMAGES)
    )
    with pytest.raises(InputError, match="has its outputs in the order"):
        spec.import_checkpoint(CLASSES[::-1], Preprocessing(size=32))
    with pytest.raises(InputError, match=r"head.weight has shape \[3, 64\], not \[2, 64\]"):
        spec.import_checkpoint(CLASSES[:2], Preprocessing(size=32))


def build_probe(classes, image_size, pretrained):
    return Network(
        nn.Sequential(nn.Conv2d(3, 4, image_size).requires_grad_(False), nn.Flatten(), nn.Linear(4, classes))
    )


def test_plugin_that_freezes_parameters_gets_new_key(tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "_entries", {name: backbones[name] for name in backbones} | {"probe": build_probe})
    assert resolve_options(tmp_path, name="probe").extra_key_inputs == ({"frozen": ("0.weight", "0.bias")},)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "test_vit", "pretrained": "absent.pth"}, "pretrained is 'absent.pth', but there is no file"),
        ({"name": "test_vit", "pretrained": "a.pth", "checkpoint": "b.pth"}, "not both"),
        ({"name": "test_vit", "sigmoid": True}, "applies only to a `checkpoint`"),
        ({"name": "local-dir:absent"}, "has no config.json in timm's format"),
        ({"name": "tiny", "keep_head": True}, "train.steps is 0"),
        ({"name": "tiny", "global_pool": "avg"}, "not a timm model"),
        ({"name": "test_vit", "pretrained": False, "global_pool": "median"}, "median"),
    ],
)
def test_invalid_backbone_options_are_refused(tmp_path, options, expected):
    with pytest.raises(InputError, match=expected):
        create_initial_model(tmp_path, **options)
