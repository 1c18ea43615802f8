"""Locating pretrained weights. The hub's client is replaced, and its cache is a temporary directory."""

import pytest
import timm
import torch
from huggingface_hub import constants
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import save_file

from tta_bench.core.errors import InputError
from tta_bench.models import hub
from tta_bench.models.backbone_spec import BackboneOptions, resolve_backbone
from tta_bench.models.backbones import build_network, download_weights

NAME = "test_resnet.r160_in1k"


class MissingFileError(RemoteEntryNotFoundError):
    def __init__(self):
        Exception.__init__(self, "404")


class FakeHub:
    """Serves `files` of any repository into the cache, after raising each of `errors` once."""

    def __init__(self, cache_directory):
        self.cache_directory = cache_directory
        self.files, self.errors, self.requests, self.delays = {}, [], [], []

    def download(self, repository, file_name, revision=None):
        self.requests.append((repository, file_name, revision))
        if self.errors:
            raise self.errors.pop(0)
        if file_name not in self.files:
            raise MissingFileError
        root = self.cache_directory / f"models--{repository.replace('/', '--')}"
        path = root / "snapshots" / ("0" * 40) / file_name
        for directory in (root / "refs", path.parent):
            directory.mkdir(parents=True, exist_ok=True)
        (root / "refs" / (revision or "main")).write_text("0" * 40)
        self.files[file_name](path)
        return str(path)


@pytest.fixture
def weights():
    return timm.create_model(NAME).state_dict()


@pytest.fixture
def fake_hub(tmp_path, monkeypatch, weights):
    fake = FakeHub(tmp_path)
    fake.files["model.safetensors"] = lambda path: save_file(weights, path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "hf_hub_download", fake.download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *_, **__: pytest.fail("timm requested the hub"))
    monkeypatch.setattr(hub.time, "sleep", fake.delays.append)
    return fake


def test_weights_are_downloaded_once_and_then_read_from_cache(fake_hub, weights):
    download_weights(NAME)
    for _ in range(2):
        network = build_network(NAME, 3, 32, pretrained=True)
        assert torch.equal(network.module.conv1[0].weight, weights["conv1.0.weight"])
    assert fake_hub.requests == [(f"timm/{NAME}", "model.safetensors", None)]
    assert network.weights_tag == NAME


def test_failed_download_is_retried(fake_hub):
    fake_hub.errors = [OverflowError("timeout is too large"), ConnectionError()]
    assert hub.resolve_weights_path(timm.get_pretrained_cfg(NAME)).is_file()
    assert (len(fake_hub.requests), fake_hub.delays) == (3, [1, 4])


def test_repository_without_safetensors_gives_pytorch_file(fake_hub, weights):
    fake_hub.files = {"pytorch_model.bin": lambda path: torch.save(weights, path)}
    assert torch.equal(build_network(NAME, 1000, 32, pretrained=True).module.fc.weight, weights["fc.weight"])
    assert fake_hub.delays == []


def test_offline_error_names_exact_tag(fake_hub):
    fake_hub.errors = [ConnectionError("no route")] * 3
    with pytest.raises(InputError, match=r"resnet18\.tv_in1k .*no route.*`hf download timm/resnet18\.tv_in1k`"):
        download_weights("resnet18")


def test_backbone_without_hub_weights_makes_no_request(fake_hub, tmp_path):
    download_weights("tiny")
    resolve_backbone(BackboneOptions(name="resnet18", pretrained=False), tmp_path, 0, 2, 32).download_weights()
    assert fake_hub.requests == []


def test_hub_name_is_resolved_once_at_its_revision(fake_hub, tmp_path):
    fake_hub.files["config.json"] = lambda path: path.write_text(
        '{"architecture": "test_resnet", "pretrained_cfg": {}}'
    )
    options = BackboneOptions(name="hf-hub:owner/model@v2")
    first, second = (resolve_backbone(options, tmp_path, seed, 2, 32) for seed in range(2))
    assert first == second
    assert (first.name, first.weights_path.name) == ("test_resnet", "model.safetensors")
    assert fake_hub.requests == [("owner/model", "config.json", "v2"), ("owner/model", "model.safetensors", "v2")]


@pytest.mark.parametrize("name", ["hf-hub:", "hf-hub:a/b/c", "hf-hub:a/b@c@d"])
def test_malformed_hub_name_is_refused_without_request(fake_hub, tmp_path, name):
    with pytest.raises(InputError, match="not a valid hub name"):
        resolve_backbone(BackboneOptions(name=name), tmp_path, 0, 2, 32)
    assert fake_hub.requests == []
