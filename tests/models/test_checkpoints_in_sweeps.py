"""Sweeps that start from a checkpoint."""

import json
import os
import shutil

import pytest
import torch
from helpers import (
    assert_input_error,
    build_confident_model,
    collect_csv_rows,
    make_sites,
    run_collect,
    run_sweep_in_process,
    write_sweep,
)

from tta_bench.models.checkpoints import Checkpoint

DATASET = {"folder": "sites", "source": ["Home"], "preprocess": "plain"}


def test_checkpoint_that_would_run_code_is_refused_without_running_it(tmp_path, data_directory):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"model_dict": DirectoryCreator()}, data_directory / "model.pt")
    assert "could run code" in assert_input_error("adapt", data_directory / "model.pt", data_directory / "sites/A")
    path = write_sweep(tmp_path, dataset=DATASET, backbones=[{"name": "tiny", "checkpoint": "model.pt"}])
    options = ["--data", data_directory, "--out", tmp_path / "out", "--launcher", "inline"]
    assert "could run code" in assert_input_error("sweep", path, *options)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("name", ["seed-{seed}.safetensors", "seed-{seed}.pt"])
def test_sweep_from_checkpoint_equals_sweep_that_trained_it(tmp_path, data_directory, name):
    run_sweep_in_process(write_sweep(tmp_path, dataset=DATASET), data_directory, tmp_path / "trained")
    (trained_path,) = (tmp_path / "trained/checkpoints").glob("*.safetensors")
    if name.endswith(".pt"):
        torch.save(Checkpoint.load(trained_path).state_dict, data_directory / name.format(seed=0))
    else:
        shutil.copy(trained_path, data_directory / name.format(seed=0))
    path = write_sweep(tmp_path, dataset=DATASET, backbones=[{"name": "tiny", "checkpoint": name}])
    run_sweep_in_process(path, data_directory, tmp_path / "imported")
    assert collect_csv_rows(tmp_path / "imported") == collect_csv_rows(tmp_path / "trained")


def test_foreign_checkpoint_requires_class_order_and_counts_as_one_model(tmp_path):
    sites = {site: {"glaucoma": 6, "normal": 6} for site in ("Home", "A", "B")}
    data_directory = make_sites(tmp_path / "data", sites)
    torch.save(build_confident_model(2).state_dict(), data_directory / "model.pt")
    path = write_sweep(tmp_path, dataset=DATASET, backbones=[{"name": "tiny", "checkpoint": "model.pt"}], seeds=[0, 1])
    assert "dataset.classes" in assert_input_error("sweep", path, "--data", data_directory, "--out", tmp_path / "out")
    run_sweep_in_process(path, data_directory, tmp_path / "out", ["dataset.classes=[glaucoma, normal]"])
    (table,) = json.loads(run_collect(tmp_path / "out", "--format", "json"))
    assert {test["p_pairs"] for test in table["against_source"]} == {None}
    assert any("share one checkpoint" in note for note in table["notes"])
