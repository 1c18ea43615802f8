"""Job keys, predictions and adapter states from the first release. Never regenerate the files in `version_1/`."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, run_sweep_in_process
from safetensors.torch import load_file
from torch import nn

import tta_bench
from tta_bench.algorithms import Adapter, algorithms
from tta_bench.records import read_predictions, read_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import read_indexes

SWEEP_DIRECTORY = ROOT / "tests/version_1/pinned_sweep"
STATE_DIRECTORY = ROOT / "tests/version_1/states"
STATE_SETTINGS = json.loads((STATE_DIRECTORY / "settings.json").read_text(encoding="utf-8"))
TOLERANCE = 1e-4
CORRECTED_ALGORITHMS = ("cotta", "lame", "roid")  # algorithms/test_method_upgrades.py loads their states


class SteadyVersion1(Adapter):
    """The declarations of the first release's `steady` that job keys depend on. Its outputs are not compared."""

    class Settings(Adapter.Settings):
        patience: float = 64
        temperature: float = 2

    __module__ = "tta_bench.algorithms.steady"
    needs_backbone = False
    views = ("plain", "mirrored", "transposed", "turned", "zoomed")

    @classmethod
    def summarise(cls, source, labels):
        return {}

    def step(self, batch):
        return self.source.head(batch.features)


def write_pinned_data(data_directory):
    """Write the checkpoint and the synthetic images, as PPM files so that no encoder affects their hashes."""
    with np.load(SWEEP_DIRECTORY / "images.npz") as arrays:
        for relative_path, pixels in zip(arrays["paths"], arrays["pixels"], strict=True):
            path = data_directory / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"P6 16 16 255\n" + pixels.tobytes())
    (checkpoint_path,) = (ROOT / "tests/version_1/output/checkpoints").glob("*.safetensors")
    shutil.copy(checkpoint_path, data_directory / "model.safetensors")
    return data_directory


@pytest.fixture(scope="module")
def pinned_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pinned")
    with pytest.MonkeyPatch.context() as patch:
        # The `summarise` key covers every registered algorithm that has source statistics, including plugins.
        entries = {name: algorithms[name] for name in STATE_SETTINGS} | {"steady": SteadyVersion1}
        patch.setattr(algorithms, "_entries", entries)
        # In the first release, those included version 1 of CoTTA.
        patch.setattr(algorithms["cotta"], "version", 1)
        patch.setattr(algorithms["cotta"], "summarise", classmethod(lambda cls, source, labels: {}))
        # It did not cover the site report's reference.
        patch.setattr("tta_bench.sweep.jobs.source_statistics._REFERENCE_SUMMARY", {})
        run_sweep_in_process(SWEEP_DIRECTORY / "sweep.yaml", write_pinned_data(directory / "data"), directory / "out")
    return OutputDirectory(directory / "out")


def test_job_and_record_keys_equal_version_1(pinned_output):
    expected = json.loads((SWEEP_DIRECTORY / "keys.json").read_text(encoding="utf-8"))
    (index,) = read_indexes(pinned_output)
    assert {job.key: job.stage for job in index.jobs} == expected["jobs"]
    assert {entry.key: entry.job for entry in index.entries} == expected["records"]


def test_predictions_of_imported_checkpoint_equal_version_1(pinned_output):
    (index,) = read_indexes(pinned_output)
    keys = {entry.key for entry in index.entries if entry.backbone == "imported"}
    with np.load(SWEEP_DIRECTORY / "predictions.npz") as expected:
        assert keys == {name.partition(".")[0] for name in expected.files}
        for key in keys - {entry.key for entry in index.entries if entry.method == "steady"}:
            path = pinned_output.get_record_path(key)
            actual = read_predictions(path, read_record(path))
            np.testing.assert_array_equal(actual.images, expected[f"{key}.images"])
            np.testing.assert_allclose(actual.probabilities, expected[f"{key}.probabilities"], atol=TOLERANCE, rtol=0)


def build_state_model():
    stages = [
        nn.Sequential(nn.Conv2d(in_channels, 8, 2, stride=2), nn.BatchNorm2d(8), nn.Tanh()) for in_channels in (3, 8)
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize("name", [name for name in STATE_SETTINGS if name not in {*CORRECTED_ALGORITHMS, "steady"}])
def test_version_1_adapter_state_gives_expected_next_outputs(name):
    """Several batches are compared, because optimizer state affects only the outputs after the next update."""
    network = build_state_model()
    network.load_state_dict(load_file(STATE_DIRECTORY / "model.safetensors"))
    statistics = load_file(STATE_DIRECTORY / "statistics.safetensors")
    adapter = tta_bench.adapt(network, name, statistics=statistics, **STATE_SETTINGS[name])
    adapter.load_state(STATE_DIRECTORY / f"{name}.state")
    with np.load(STATE_DIRECTORY / "next_batches.npz") as expected:
        actual = torch.stack([adapter(batch) for batch in torch.from_numpy(expected["images"])])
        np.testing.assert_allclose(actual.numpy(), expected[name], atol=TOLERANCE, rtol=0)
