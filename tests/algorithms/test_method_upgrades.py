"""States and output directories from before the corrections of CoTTA, ROID and LAME and the newer algorithms."""

import json

import numpy as np
import pytest
import torch
from helpers import run_sweep_in_process, write_sweep
from safetensors import safe_open
from safetensors.torch import load_file
from test_pinned_results import CORRECTED_ALGORITHMS, STATE_DIRECTORY, STATE_SETTINGS, build_state_model

import tta_bench
from tta_bench.algorithms import SourceModel, algorithms
from tta_bench.algorithms.parts.state import deserialize_state
from tta_bench.core.errors import InputError
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig
from tta_bench.records import read_predictions, read_record


@pytest.fixture(scope="module")
def network():
    network = build_state_model()
    network.load_state_dict(load_file(STATE_DIRECTORY / "model.safetensors"))
    return network


def create_adapter_with_stored_tensors(source, name):
    """Copy a version 1 state's tensors into a current adapter one by one, without its migration."""
    path = STATE_DIRECTORY / f"{name}.state"
    with safe_open(path, "pt") as file:
        entries = dict(json.loads(file.metadata()["tta_bench"])["state"]["object"])
    adapter = algorithms[name](source, algorithms[name].Settings(**STATE_SETTINGS[name]))

    def load_entry(key, current=None):
        return deserialize_state(current, entries[key], load_file(path), source.device)

    for key in entries.keys() & {"model", "teacher"}:
        load_entry(key, getattr(adapter, key))
    if "tendency" in entries:
        adapter.mean_prediction = load_entry("tendency")
    if "optimiser" in entries:
        moments = deserialize_state(None, entries["optimiser"]["optimiser"], load_file(path), source.device)["state"]
        adapter.optimizer.load_state_dict(adapter.optimizer.state_dict() | {"state": moments})
    return adapter


@pytest.mark.parametrize("name", CORRECTED_ALGORITHMS)
def test_version_1_state_continues_with_corrected_arithmetic(network, name):
    with np.load(STATE_DIRECTORY / "next_batches.npz") as arrays:
        batches, version_1_outputs = torch.from_numpy(arrays["images"]), torch.from_numpy(arrays[name])
    loaded, fresh = (tta_bench.adapt(network, name, **STATE_SETTINGS[name]) for _ in range(2))
    loaded.load_state(STATE_DIRECTORY / f"{name}.state")
    source = SourceModel.from_classifier(Classifier(network, DeviceConfig(torch.device("cpu"))))
    reference = create_adapter_with_stored_tensors(source, name)

    actual = torch.stack([loaded(batch) for batch in batches])
    expected = torch.stack([reference(source.make_batch(batch)) for batch in batches])
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    assert (actual - version_1_outputs).abs().max() > 1e-3
    is_stateless = name == "lame"
    assert torch.allclose(actual, torch.stack([fresh(batch) for batch in batches]), atol=1e-4, rtol=0) == is_stateless


def test_version_1_state_with_another_setting_is_refused(network):
    adapter = tta_bench.adapt(network, "cotta", **STATE_SETTINGS["cotta"], restore=0.5)
    with pytest.raises(InputError, match="restore"):
        adapter.load_state(STATE_DIRECTORY / "cotta.state")


def test_new_source_statistics_do_not_rerun_adaptation_jobs(tmp_path, data_directory):
    sweep_path = write_sweep(tmp_path, algorithms=["source", "em"], search=False, train={"steps": 2})
    with pytest.MonkeyPatch.context() as patch:
        older_names = set(algorithms) - {"rmt", "temperature"}
        patch.setattr(algorithms, "_entries", {name: algorithms[name] for name in older_names})
        run_sweep_in_process(sweep_path, data_directory, tmp_path / "out")
    jobs = run_sweep_in_process(sweep_path, data_directory, tmp_path / "out")
    assert [job.stage for job in jobs] == ["summarise"]


def test_sweep_supplies_source_statistics_to_rmt_and_temperature(tmp_path, data_directory):
    sweep_path = write_sweep(tmp_path, algorithms=["rmt", "temperature"], search=False)
    run_sweep_in_process(sweep_path, data_directory, tmp_path / "out")
    record_paths = list((tmp_path / "out/records").glob("*.json"))
    assert len(record_paths) == 4
    for path in record_paths:
        predictions = read_predictions(path, read_record(path))
        assert np.abs(predictions.probabilities[0] - predictions.unadapted).max() > 1e-3
