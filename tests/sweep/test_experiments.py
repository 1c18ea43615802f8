"""Streams, the upper bound, overlap and failures, through whole sweeps."""

import shutil

import numpy as np
import pytest
from fake_sweeps import load_sweep
from helpers import (
    build_small_plan,
    collect_csv_rows,
    run_collect,
    run_sweep_in_process,
    write_near_duplicates,
    write_sweep,
)
from PIL import Image

from tta_bench.evaluation.feature_extraction import read_feature_cost
from tta_bench.models.transforms import PLAIN_VIEW
from tta_bench.records import read_record
from tta_bench.sweep.jobs.specs import DomainSpec


def test_each_stream_and_batch_size_has_its_own_table(tmp_path, data_directory):
    streams = ["shuffled", "correlated", "sorted", "prevalence", "mixed", "continual"]
    run_sweep_in_process(
        write_sweep(tmp_path, streams=streams, batch_sizes=[32, 1]),
        data_directory,
        output_directory := tmp_path / "out",
    )
    cells = {
        (row["stream"], row["algorithm"], row["target"]): row["mean"]
        for row in collect_csv_rows(output_directory)
        if row["metric"] == "auc"
    }
    titles = {stream for stream, _, _ in cells}
    assert len(titles) == 12 == run_collect(output_directory).count("selection default\n")
    assert len({cells[stream, "source", "A"] for stream in titles if "prevalence" not in stream}) == 1
    ece = {
        (row["stream"], row["target"]): row["mean"]
        for row in collect_csv_rows(output_directory, "--metric", "ece")
        if row["algorithm"] == "t3a"
    }
    assert ece["continual", "B"] != ece["shuffled", "B"]  # the bank still holds site A
    assert float(cells["continual", "source", "forgetting"]) == 0
    assert all(row["n"] == "1" for row in collect_csv_rows(output_directory, "--metric", "accuracy"))
    assert ("continual", "t3a", "forgetting") in cells
    assert ("mixed", "t3a", "forgetting") not in cells
    assert all(row["n"] == "1" for row in collect_csv_rows(output_directory, "--selection", "all"))


def test_upper_bound_scores_each_image_once_and_is_not_ranked(tmp_path, data_directory):
    run_sweep_in_process(
        write_sweep(tmp_path, upper_bound={"targets": "A", "epochs": 1}),
        data_directory,
        output_directory := tmp_path / "out",
    )
    results = load_sweep(output_directory)
    (entry,) = results.get_entries("tiny", "shuffled", "upper-bound")
    predictions = results.load_predictions(entry.key)
    assert len(set(predictions.images)) == 33
    assert sorted(np.bincount(predictions.folds)) == [6, 6, 7, 7, 7]
    assert not np.allclose(predictions.probabilities[0], predictions.unadapted)
    upper_bound_cells = {
        row["target"]: (row["n"], row["rank"])
        for row in collect_csv_rows(output_directory)
        if row["algorithm"] == "upper-bound"
    }
    assert upper_bound_cells == {"A": ("1", ""), "B": ("0", ""), "average": ("0", "")}


def test_image_in_source_and_target_is_refused_or_dropped(tmp_path, data_directory):
    original = next((data_directory / "sites/Home/0").iterdir())
    Image.open(original).save(data_directory / "sites/A/0/saved again.tif")
    sweep_path, output_directory = write_sweep(tmp_path, train={"steps": 2}), tmp_path / "out"
    with pytest.raises(
        AssertionError, match=f"refused: .*'A' shares 1 image.*overlap: drop.*\n.*saved again.tif is .*{original.name}"
    ):
        run_sweep_in_process(sweep_path, data_directory, output_directory)
    assert not (output_directory / "checkpoints").exists()
    run_sweep_in_process(sweep_path, data_directory, output_directory, ["dataset.overlap=drop"])
    assert {
        sum(record.class_counts) for record in load_sweep(output_directory).records.values() if record.target == "A"
    } == {33}


def test_diverged_setting_is_recorded_as_failed_and_collapse_is_flagged(tmp_path, data_directory):
    diverging = {"name": "pl", "label": "diverging", "settings": {"threshold": 0.01, "lr": 1e30}}
    write_near_duplicates((data_directory / "sites/B").rglob("*.png"))
    unidg = {"name": "unidg", "grid": {"lr": [1e30, 1e-4]}}
    run_sweep_in_process(
        write_sweep(tmp_path, algorithms=[diverging, "source", unidg], batch_sizes=8),
        data_directory,
        output_directory := tmp_path / "out",
    )
    cells = {
        row["algorithm"]: row
        for row in collect_csv_rows(output_directory, "--selection", "oracle")
        if row["target"] == "A"
    }
    assert (cells["diverging"]["n"], cells["unidg"]["n"]) == ("0", "1")
    assert '"lr": 0.0001' in cells["unidg"]["setting"]
    assert {
        row["target"]
        for row in collect_csv_rows(output_directory)
        if (row["algorithm"], row["collapsed"]) == ("source", "True")
    } == {"B"}
    assert all(phrase in run_collect(output_directory) for phrase in ("Failed settings", "! Collapsed"))


def test_report_names_absent_classes(tmp_path, data_directory):
    for class_directory in ("A/1", "B/0", "B/1"):
        shutil.rmtree(data_directory / "sites" / class_directory)
    run_sweep_in_process(write_sweep(tmp_path), data_directory, output_directory := tmp_path / "out")
    auc = {
        row["target"]: row["mean"]
        for row in collect_csv_rows(output_directory)
        if (row["algorithm"], row["metric"]) == ("source", "auc")
    }
    assert auc["B"] == ""
    assert auc["average"] == auc["A"] != ""
    assert all(note in run_collect(output_directory) for note in ("A has no image of class 1", "B has one class only"))


def test_record_stores_provenance_and_diagnostics(tmp_path, data_directory):
    backbones = [{"name": "test_vit", "pretrained": False}]
    run_sweep_in_process(
        write_sweep(tmp_path, backbones=backbones, algorithms=["eata", "pl-clf"], search=False, train={"steps": 2}),
        data_directory,
        tmp_path / "out",
    )
    for record in load_sweep(tmp_path / "out").records.values():
        assert record.provenance.weights_tag == "random"
        assert len(record.provenance.weights_hash) == 24
        assert record.provenance.precision in {"float32", "bfloat16"}
        assert {"selected", "updates", "largest_class_share"} <= record.runs[0].diagnostics.keys()


def test_cost_includes_the_backbone_for_an_algorithm_that_reads_cached_features(completed_sweep):
    plan = build_small_plan(completed_sweep)
    (entry,) = (each for each in plan.entries if (each.method, each.target, each.seed) == ("source", "A", 0))
    (run,) = read_record(plan.output_directory.get_record_path(entry.key)).runs
    (experiment,) = plan.verification.experiments
    domain = DomainSpec(experiment.models[0], experiment.targets[0])
    feature_cost = read_feature_cost(domain.get_features_path(plan.output_directory, PLAIN_VIEW))
    assert (run.costs["forward_passes"], run.costs["backward_passes"], run.costs["trained_parameters"]) == (1, 0, 0)
    assert run.costs["standalone_seconds"] >= 33 * feature_cost.seconds_per_image > 0
    assert run.costs["peak_memory_bytes"] > feature_cost.model_bytes > 0


def test_time_and_memory_are_omitted_if_the_feature_cache_records_no_cost(completed_sweep_copy):
    for path in (completed_sweep_copy / "out/cache/features").rglob("*.cost.json"):
        path.unlink()
    plan = build_small_plan(completed_sweep_copy, "algorithms=neo", "seeds=0")
    run_sweep_in_process(None, None, None, plan=plan)
    run = read_record(plan.output_directory.get_record_path(plan.entries[0].key)).runs[0]
    assert run.costs.keys() == {"forward_passes", "backward_passes", "trained_parameters"}
