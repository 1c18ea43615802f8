"""`version_1/` was written by the first release. Never regenerate it: every later release must open it whole."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_input_error, collect_csv_rows, invoke_cli, make_image_batch, run_collect
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tta_bench
from tta_bench.collect.results import load_results
from tta_bench.core.errors import InputError
from tta_bench.models import safetensors_io
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.records import Predictions, RunResult, read_predictions, read_record, write_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep

VERSION_1_DIRECTORY = Path(__file__).parent.parent / "version_1"
(CHECKPOINT_PATH,) = (VERSION_1_DIRECTORY / "output/checkpoints").glob("*.safetensors")


def test_version_1_records_give_their_original_tables(tmp_path):
    output_directory = shutil.copytree(VERSION_1_DIRECTORY / "output", tmp_path / "out")
    actual = collect_csv_rows(output_directory, "--selection", "all", "--metric", "auc,f1,ece")
    expected = list(csv.DictReader(io.StringIO((VERSION_1_DIRECTORY / "cells.csv").read_text(encoding="utf-8"))))
    assert [{key: cell[key] for key in expected[0]} for cell in actual] == expected
    assert "Missing" not in run_collect(output_directory, "--selection", "all")
    assert invoke_cli("status", output_directory).exit_code == 0


def test_version_1_sweep_file_checkpoint_and_adapter_state_load():
    assert read_sweep(VERSION_1_DIRECTORY / "sweep.yaml").train.steps == 60
    checkpoint = Checkpoint.load(CHECKPOINT_PATH)
    expected = np.load(VERSION_1_DIRECTORY / "next_batch.npz")
    images = torch.from_numpy(expected["images"])
    adapter = tta_bench.adapt(checkpoint.build_model(), "funotta", statistics=checkpoint.statistics)
    adapter.load_state(VERSION_1_DIRECTORY / "funotta.state")
    torch.testing.assert_close(adapter(images).numpy(), expected["funotta"], atol=1e-4, rtol=0)
    with pytest.warns(UserWarning, match="steady has no source statistics"):  # it has those of steady's version 1
        loaded, fresh = (
            tta_bench.adapt(checkpoint.build_model(), "steady", statistics=checkpoint.statistics) for _ in range(2)
        )
    loaded.load_state(VERSION_1_DIRECTORY / "steady.state")
    assert torch.equal(loaded(images), fresh(images))


def test_newer_checkpoint_or_state_is_refused(tmp_path, monkeypatch, model):
    adapter = tta_bench.adapt(model, "neo")
    adapter(make_image_batch(2))
    with monkeypatch.context() as patch:
        patch.setattr(safetensors_io, "FORMAT_VERSION", 2)
        Checkpoint.load(CHECKPOINT_PATH).save(tmp_path / "new.safetensors")
        adapter.save_state(tmp_path / "state")
    assert "format version 2" in assert_input_error("adapt", tmp_path / "new.safetensors", tmp_path)
    with pytest.raises(InputError, match="format version 2"):
        adapter.load_state(tmp_path / "state")


numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.none() | st.booleans() | st.integers() | numbers | st.text()
runs = st.builds(
    RunResult,
    settings=st.dictionaries(st.text(), values, max_size=3),
    error=st.none() | st.text(),
    metrics=st.dictionaries(st.text(), st.none() | numbers, max_size=2),
    diagnostics=st.dictionaries(st.text(), numbers, max_size=2),
    seconds=numbers,
)


@given(st.text(), st.lists(runs, max_size=3), arrays(np.float32, (2, 4, 3)))
def test_record_round_trips(tmp_path_factory, target, run_results, probabilities):
    template = next(iter(load_results(OutputDirectory(VERSION_1_DIRECTORY / "output"))[0].records.values()))
    record = template.model_copy(update={"target": target, "runs": run_results})
    indices = np.arange(4)
    predictions = Predictions(probabilities, probabilities[0], indices % 3, indices.astype(bytes), indices, indices * 0)
    path = tmp_path_factory.getbasetemp() / f"{record.key}.json"
    write_record(path, record, predictions)
    actual = read_record(path)
    assert actual.model_dump(exclude={"predictions_hash"}) == record.model_dump(exclude={"predictions_hash"})
    np.testing.assert_equal(vars(read_predictions(path, actual)), vars(predictions))
