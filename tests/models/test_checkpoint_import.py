"""Importing classifiers that other programs saved."""

import argparse
import collections
import subprocess
from functools import cache
from pathlib import PurePosixPath

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import build_confident_model, make_image_batch
from safetensors.torch import save_file

from tta_bench.core.errors import InputError
from tta_bench.data.images.near_duplicates import SIGNATURE_BYTES
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models import checkpoints
from tta_bench.models.checkpoint_import import INFERRED_ARCHITECTURES, ImportOptions, import_checkpoint
from tta_bench.models.checkpoints import Checkpoint, SourceImages, load_source_images
from tta_bench.models.safetensors_io import add_key_prefix

IMAGES = make_image_batch(4)


@cache
def build_timm_model(name="test_resnet", class_count=3, **arguments):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=class_count, **arguments)
    network(IMAGES)  # so that the BatchNorm statistics are not the identity
    return network.eval().requires_grad_(False)


def import_content(tmp_path, content, backbone="test_resnet", classes=(), size=32, **options):
    torch.save(content, tmp_path / "model.pth")
    return import_checkpoint(
        tmp_path / "model.pth", backbone, classes, Preprocessing(size=size), ImportOptions(**options)
    )


def assert_same_outputs(checkpoint, network):
    torch.testing.assert_close(checkpoint.build_model().eval()(IMAGES), network(IMAGES), atol=1e-5, rtol=0)


def rename_head(weights, name):
    return {key.replace("fc.", f"{name}.") if key.startswith("fc.") else key: value for key, value in weights.items()}


def convert_to_domainbed(weights):
    encoder = {f"network.{key}": value for key, value in weights.items() if not key.startswith("fc.")}
    head = {key.removeprefix("fc."): value for key, value in weights.items() if key.startswith("fc.")}
    parts = {"featurizer.": encoder, "classifier.": head, "network.module.0.": encoder, "network.module.1.": head}
    tensors = {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}
    tensors |= {"discriminator.input.weight": torch.ones(4, 4), "update_count": torch.ones(1)}
    return {"model_hparams": {"dropout": np.float64(0.1), "width": np.int64(3)}, "model_dict": tensors}


def scale_weights(weights):
    return {key: value * 2 for key, value in weights.items()}


METADATA = {
    "args": argparse.Namespace(lr=1e-3, output=PurePosixPath("runs")),
    "history": collections.defaultdict(list, loss=[np.float32(1)]),
    "confusion": np.eye(2),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
}
FORMATS = {
    "plain": lambda weights: weights,
    "data parallel": lambda weights: {"state_dict": add_key_prefix("module.", weights)},
    "compiled": lambda weights: add_key_prefix("_orig_mod.", weights),
    "domainbed": convert_to_domainbed,
    "metadata objects": lambda weights: {"model": weights, **METADATA},
    "unknown wrapper key": lambda weights: {"best": {"net": weights}, "loss": torch.ones(())},
    "lightning": lambda weights: {
        "state_dict": add_key_prefix("model.", weights) | {"criterion.weight": torch.ones(3)}
    },
    "dropout before head": lambda weights: rename_head(weights, "fc.1"),
    "separate head": lambda weights: {
        key if key.startswith("out.") else f"encoder.{key}": value for key, value in rename_head(weights, "out").items()
    },
    "equal copies": lambda weights: {"model": weights, "model_ema": dict(weights)},
    "no batch counters": lambda weights: {key: value for key, value in weights.items() if "num_batches" not in key},
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_imported_model_gives_original_outputs(tmp_path, file_format):
    network = build_timm_model()
    checkpoint = import_content(tmp_path, FORMATS[file_format](network.state_dict()))
    assert checkpoint.metadata.classes == ["0", "1", "2"]
    assert_same_outputs(checkpoint, network)


def test_safetensors_file_is_read_under_any_name(tmp_path):
    network, path = build_timm_model(), tmp_path / "model.bin"
    save_file(network.state_dict(), path)
    assert_same_outputs(import_checkpoint(path, "test_resnet", (), Preprocessing(size=32)), network)


def test_import_leaves_allowed_globals_of_torch_unchanged(tmp_path):
    expected = set(torch.serialization.get_safe_globals())
    import_content(tmp_path, FORMATS["metadata objects"](build_timm_model().state_dict()))
    assert set(torch.serialization.get_safe_globals()) == expected


def test_callable_beside_valid_weights_is_refused_by_name(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return subprocess.call, (["touch", str(tmp_path / "created")],)

    with pytest.raises(InputError, match=r"refers to \w+\.call, and loading it could run code"):
        import_content(tmp_path, {"model": build_timm_model().state_dict(), "args": FileCreator()})
    assert not (tmp_path / "created").exists()


def test_vit_fine_tuned_by_mae_is_built_with_average_pooling(tmp_path):
    network = build_timm_model("test_vit", global_pool="avg", img_size=32, fc_norm=True)
    checkpoint = import_content(tmp_path, {"model": network.state_dict(), **METADATA}, "test_vit")
    checkpoint.save(tmp_path / "native.safetensors")
    assert_same_outputs(Checkpoint.load(tmp_path / "native.safetensors"), network)


def test_torchvision_key_names_identify_torchvision_model(tmp_path):
    network = torchvision.models.efficientnet_b0(num_classes=4).eval()
    checkpoint = import_content(tmp_path, network.state_dict(), backbone=None)
    assert checkpoint.metadata.backbone == "torchvision/efficientnet_b0"
    assert_same_outputs(checkpoint, network)


def test_resnet18_is_inferred_and_its_blurred_variant_is_not(tmp_path):
    network = build_timm_model("resnet18")
    assert_same_outputs(import_content(tmp_path, FORMATS["lightning"](network.state_dict()), backbone=None), network)
    with pytest.raises(InputError, match="resnet18, resnetblur18, which give different outputs"):
        import_content(tmp_path, build_timm_model("resnetblur18").state_dict(), backbone=None)


def test_architecture_with_keys_of_another_must_be_named(tmp_path):
    network = build_timm_model("tf_efficientnet_b0")
    with pytest.raises(InputError, match=r"tf_efficientnet_b0.*--backbone"):
        import_content(tmp_path, network.state_dict(), backbone=None)
    assert_same_outputs(import_content(tmp_path, network.state_dict(), "tf_efficientnet_b0"), network)


def test_architecture_named_in_file_is_used_and_enforced(tmp_path):
    network = build_timm_model()
    content = {"arch": "test_resnet", "state_dict": network.state_dict()}
    assert_same_outputs(import_content(tmp_path, content, backbone=None), network)
    with pytest.raises(InputError, match="names its architecture as test_resnet, not resnet18"):
        import_content(tmp_path, content, "resnet18")


@pytest.mark.parametrize("architecture", INFERRED_ARCHITECTURES)
def test_inferred_architectures_list_variants_with_equal_keys(architecture):
    def get_shapes(name):
        with torch.device("meta"):
            return {key: value.shape for key, value in timm.create_model(name).state_dict().items()}

    family, depth = ("efficientnet", "b0") if "b0" in architecture else (architecture.rstrip("0123456789"), "")
    depth = depth or architecture.removeprefix(family)
    names = set(timm.list_models([f"{family}*{depth}", f"tf_{family}_{depth}"])) - {architecture, "resnetblur18"}
    expected = get_shapes(architecture)
    assert sorted(name for name in names if get_shapes(name) == expected) == list(INFERRED_ARCHITECTURES[architecture])


def test_one_output_is_read_as_sigmoid_only_on_request(tmp_path):
    network = build_timm_model(class_count=1)
    for classes in ((), ["no", "yes"]):
        with pytest.raises(InputError, match=r"has 1 output.*--sigmoid"):
            import_content(tmp_path, network.state_dict(), classes=classes)
    checkpoint = import_content(tmp_path, network.state_dict(), classes=["no", "yes"], sigmoid=True)
    actual = checkpoint.build_model().eval()(IMAGES).softmax(dim=1)
    torch.testing.assert_close(actual[:, 1:], network(IMAGES).sigmoid())


@pytest.mark.parametrize("is_nested", [True, False])
def test_file_with_two_models_requires_weights_key(tmp_path, is_nested):
    network = build_timm_model()
    models = {"model": scale_weights(network.state_dict()), "ema": network.state_dict()}
    content = models if is_nested else {**add_key_prefix(f"{name}.", weights) for name, weights in models.items()}
    with pytest.raises(InputError, match="different models under the keys 'model', 'ema'"):
        import_content(tmp_path, content)
    assert_same_outputs(import_content(tmp_path, content, weights_key="ema"), network)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"bn1.running_var": None}, {}, "bn1.running_var is missing"),
        ({"bn1.weight": torch.ones(5)}, {}, r"bn1.weight has shape \[5\]"),
        ({"layer1.0.se.weight": torch.ones(3, 3)}, {}, "layer1.0.se.weight is not expected"),
        ({"input_mean": torch.ones(3)}, {}, "input_mean is not expected"),
        ({"second_head.weight": torch.ones(3, 96)}, {}, "second_head.weight is not expected"),
        ({"fc.weight": None, "fc.bias": None}, {}, "no classification head"),
        ({"fc.bias": None}, {}, "a tensor of the head is missing"),
        ({"fc.weight": None, "fc.bias": None, "arcface.weight": torch.ones(3, 96)}, {}, "arcface.weight is not"),
        ({"fc.weight": torch.ones(3, 7)}, {}, r"fc.weight has shape \[3, 7\]"),
        ({"fc.bias": torch.full((3,), torch.nan)}, {}, "fc.bias has NaN"),
        ({}, {"classes": ["a", "b"]}, "outputs for 3 classes, not for the 2"),
        ({}, {"sigmoid": True}, "sigmoid needs exactly 1"),
        ({}, {"weights_key": "ema"}, "no state dict under the key 'ema'"),
        ({}, {"backbone": None}, "give --backbone"),
    ],
)
def test_file_that_does_not_fit_is_refused(tmp_path, changes, options, expected):
    weights = {key: value for key, value in (build_timm_model().state_dict() | changes).items() if value is not None}
    with pytest.raises(InputError, match=expected):
        import_content(tmp_path, weights, **options)


def test_vit_whose_weights_differ_in_normalization_requires_it(tmp_path):
    weights = build_timm_model("vit_small_patch16_224", img_size=32).state_dict()
    with pytest.raises(InputError, match="give `mean` and `std`"):
        import_content(tmp_path, weights, "vit_small_patch16_224")
    assert import_content(tmp_path, weights, "vit_small_patch16_224.dino").metadata.mean == (0.485, 0.456, 0.406)


def test_reorder_classes_permutes_outputs(tmp_path):
    network = build_timm_model()
    checkpoint = import_content(tmp_path, network.state_dict(), classes=["b", "c", "a"]).reorder_classes(
        ["a", "b", "c"]
    )
    assert checkpoint.metadata.classes == ["a", "b", "c"]
    assert_same_outputs(checkpoint, lambda images: network(images)[:, [2, 0, 1]])


def test_source_images_survive_saving_and_importing(tmp_path, monkeypatch):
    foreign = import_content(tmp_path, build_confident_model().state_dict(), "tiny")
    hashes = np.array([b"a" * 24, b"b" * 24])
    signatures = np.random.default_rng(0).integers(0, 256, (2, SIGNATURE_BYTES), dtype=np.uint8)
    expected, path = SourceImages(hashes, hashes[::-1], signatures, np.array([True, False])), tmp_path / "native"
    Checkpoint(foreign.metadata, foreign.state_dict, source_images=expected).save(path)
    actual = import_checkpoint(path, None, (), Preprocessing(size=32)).source_images
    np.testing.assert_equal(vars(actual), vars(expected))
    assert load_source_images(tmp_path / "model.pth") is None
    monkeypatch.setattr(checkpoints, "SIGNATURE_VERSION", -1)
    assert load_source_images(path).signatures is None
