"""Exactly the dependent work reruns, and no stale or corrupt record reaches a table."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from algorithm_helpers import BUILT_IN_NAMES
from helpers import (
    assert_input_error,
    build_small_plan,
    collect_csv_rows,
    invoke_cli,
    make_image,
    read_target_predictions,
    run_collect,
    run_sweep_in_process,
    write_sweep,
)

from tta_bench.algorithms import algorithms
from tta_bench.storage.sweep_index import read_indexes
from tta_bench.sweep.completion import find_pending_keys
from tta_bench.sweep.jobs import train

QUICK_SETTINGS = {"memo": {"augmentations": 2}, "cotta": {"augmentations": 2}, "rotta": {"update_interval": 8}}


def count_pending_jobs(directory, *overrides):
    return Counter(job.stage for job in build_small_plan(directory, *overrides).list_jobs(pending=True))


def rerun_sweep(directory, *overrides):
    return run_sweep_in_process(directory / "small.yaml", directory / "data", directory / "out", overrides)


def count_seeds(directory):
    rows = collect_csv_rows(directory / "out")
    return {(row["algorithm"], row["target"]): int(row["n"]) for row in rows if row["metric"] == "auc"}


def replace_target_image(directory):
    make_image(12345).save(next((directory / "data/sites/A/0").iterdir()))


def test_moving_renaming_and_clearing_caches_rerun_nothing(completed_sweep_copy):
    path = next((completed_sweep_copy / "data/sites/A/0").iterdir())
    path.rename(path.with_name("renamed.PNG"))
    shutil.rmtree(completed_sweep_copy / "out/cache")
    assert count_pending_jobs(completed_sweep_copy) == {}


def test_changed_target_image_reruns_only_that_target(completed_sweep_copy):
    replace_target_image(completed_sweep_copy)
    assert count_pending_jobs(completed_sweep_copy) == {"prepare": 1, "verify": 1, "features": 3, "adapt": 9}
    build_small_plan(completed_sweep_copy).save()
    seed_counts = count_seeds(completed_sweep_copy)
    assert [seed_counts["t3a", target] for target in ("A", "B", "average")] == [0, 3, 0]


def test_changed_source_label_reruns_training(completed_sweep_copy):
    path = next((completed_sweep_copy / "data/sites/Home/0").iterdir())
    path.rename(completed_sweep_copy / "data/sites/Home/1" / path.name)
    expected = {"verify": 1, "train": 3, "features": 9, "summarise": 3, "adapt": 24}
    assert count_pending_jobs(completed_sweep_copy) == expected


def test_image_replaced_after_planning_is_not_stored_under_the_old_key(tmp_path, data_directory):
    write_sweep(tmp_path)
    plan = build_small_plan(tmp_path)
    replace_target_image(tmp_path)
    with pytest.raises(AssertionError, match="has changed since the sweep was planned"):
        run_sweep_in_process(None, None, None, plan=plan)


def test_retrained_model_never_shares_a_table_with_the_deleted_one(completed_sweep_copy, monkeypatch):
    output_directory = completed_sweep_copy / "out"
    original_report = run_collect(output_directory)
    original_records = {path: path.read_bytes() for path in (output_directory / "records").iterdir()}
    shutil.rmtree(output_directory / "checkpoints")
    rerun_sweep(completed_sweep_copy)
    assert all(path.read_bytes() == content for path, content in original_records.items())  # equal weights
    shutil.rmtree(output_directory / "checkpoints")
    monkeypatch.setattr(train, "derive_seed", lambda *_: 1)  # other weights, as on other hardware
    rerun_sweep(completed_sweep_copy, "algorithms=[source]")
    assert set(count_seeds(completed_sweep_copy).values()) == {0}
    rerun_sweep(completed_sweep_copy)
    assert set(count_seeds(completed_sweep_copy).values()) == {3}
    assert run_collect(output_directory) != original_report


@pytest.mark.parametrize("pattern", ["checkpoints/*.safetensors", "checkpoints/.*.done", "records/*.npz"])
def test_stored_index_planner_and_jobs_agree_on_completion(completed_sweep_copy, pattern):
    min((completed_sweep_copy / "out").glob(pattern)).unlink()
    plan = build_small_plan(completed_sweep_copy)
    (stored_index,) = read_indexes(plan.output_directory)
    expected = {job.key for job in plan.jobs if not job.is_complete(plan.output_directory)}
    assert expected
    assert {job.key for job in plan.list_jobs(pending=True)} == expected
    assert find_pending_keys(plan.output_directory, stored_index) == expected


def test_changed_setting_or_version_reruns_only_that_algorithm(completed_sweep_copy, monkeypatch):
    override = "algorithms=[source, {name: t3a, grid: {bank_size: [3]}}]"
    assert count_pending_jobs(completed_sweep_copy, override) == {"verify": 1, "adapt": 6}
    monkeypatch.setattr(algorithms["t3a"], "version", 2)
    assert count_pending_jobs(completed_sweep_copy) == {"verify": 1, "adapt": 9}


def test_permuted_target_labels_change_no_prediction_of_any_algorithm(tmp_path, data_directory):
    entries = [{"name": name, "settings": QUICK_SETTINGS.get(name, {})} for name in BUILT_IN_NAMES]
    dataset = {"folder": "sites", "source": "Home", "targets": "A"}
    write_sweep(tmp_path, algorithms=entries, search=False, dataset=dataset)
    rerun_sweep(tmp_path)
    original = read_target_predictions(tmp_path / "out")
    for index, path in enumerate(sorted((data_directory / "sites/A").rglob("*.png"))):
        path.rename(data_directory / "sites/A" / str(index % 3) / path.name)
    assert {job.stage for job in rerun_sweep(tmp_path)} == {"verify", "adapt"}
    permuted = read_target_predictions(tmp_path / "out")
    assert len(permuted) == len(BUILT_IN_NAMES)
    for key, predictions in permuted.items():
        assert predictions.probabilities.shape == (1, 33, 3)
        assert np.array_equal(original[key].probabilities, predictions.probabilities), key
        assert np.array_equal(predictions.images, permuted["source", "A"].images)
        assert not np.array_equal(original[key].labels, predictions.labels)


def test_later_sweep_on_changed_site_makes_earlier_table_stale(completed_sweep_copy):
    replace_target_image(completed_sweep_copy)
    build_small_plan(completed_sweep_copy, "name=later").save()
    arguments = completed_sweep_copy / "out", "--sweep", "small"
    assert "stale: the site A has changed" in " ".join(run_collect(*arguments).split())
    assert {row["n"] for row in collect_csv_rows(*arguments) if row["target"] == "A"} == {"0"}


@pytest.mark.parametrize("corruption", ["truncated", "altered", "swapped", "predictions"])
def test_corrupt_record_is_named_excluded_and_rerun(completed_sweep_copy, corruption):
    arguments = completed_sweep_copy / "out", "--metric", "accuracy"
    original_report = run_collect(*arguments)
    plan = build_small_plan(completed_sweep_copy)
    first_path, second_path = (plan.output_directory.get_record_path(entry.key) for entry in plan.entries[:2])
    content = json.loads(first_path.read_text())
    content["runs"][0]["metrics"]["auc"] = 0.999
    path, replacement = {
        "truncated": (first_path, first_path.read_bytes()[:100]),
        "altered": (first_path, json.dumps(content).encode()),
        "swapped": (first_path, second_path.read_bytes()),
        "predictions": (first_path.with_suffix(".npz"), b"PK"),
    }[corruption]
    path.write_bytes(replacement)
    report = run_collect(*arguments)
    assert path.name in report
    assert "(n=2)" in report
    assert len(rerun_sweep(completed_sweep_copy)) == 1
    assert run_collect(*arguments) == original_report


def test_record_of_newer_format_is_refused_and_not_replaced(completed_sweep_copy):
    output_directory = completed_sweep_copy / "out"
    path = output_directory / "records" / f"{build_small_plan(completed_sweep_copy).entries[0].key}.json"
    path.write_text('{"version": 2}')
    assert "format version 2" in assert_input_error("collect", output_directory)
    options = "--data", completed_sweep_copy / "data", "--out", output_directory
    assert "upgrade" in assert_input_error("sweep", completed_sweep_copy / "small.yaml", *options)
    assert path.read_text() == '{"version": 2}'


def test_two_protocols_in_one_directory_are_never_pooled(completed_sweep_copy):
    expected = collect_csv_rows(completed_sweep_copy / "out")
    rerun_sweep(completed_sweep_copy, "protocol=paper", "seeds=[0]")
    rows = collect_csv_rows(completed_sweep_copy / "out")
    assert [row for row in rows if row["protocol"] == "default"] == expected
    paper_cells = {(row["selection"], row["n"]) for row in rows if row["protocol"] == "paper"}
    assert paper_cells == {("oracle", "1"), ("default", "1")}


def test_dry_run_lists_jobs_counts_runs_and_trains_nothing(tmp_path, data_directory):
    options = "--data", data_directory, "--out", tmp_path / "out", "--dry-run"
    report = invoke_cli("sweep", write_sweep(tmp_path), *options).stdout
    assert "to run  train tiny on Home, seed 0" in report
    assert "14 runs (10 on targets, 4 on the source's validation images)" in report
    assert not (tmp_path / "out/checkpoints").exists()


def test_clean_deletes_only_the_caches_of_replaced_images(completed_sweep_copy):
    output_directory = completed_sweep_copy / "out"

    def list_files(pattern):
        return set(output_directory.glob(pattern))

    assert "Deleted 0" in invoke_cli("clean", output_directory).stdout
    replace_target_image(completed_sweep_copy)
    rerun_sweep(completed_sweep_copy)
    result_paths = list_files("records/*") | list_files("checkpoints/*")
    assert "Would delete" in invoke_cli("clean", output_directory, "--dry-run").stdout
    assert (len(list_files("cache/features/*/*.npy")), len(list_files("cache/images/*.pictures.npy"))) == (12, 4)
    invoke_cli("clean", output_directory)
    assert (len(list_files("cache/features/*/*.npy")), len(list_files("cache/images/*.pictures.npy"))) == (9, 3)
    assert list_files("records/*") | list_files("checkpoints/*") == result_paths
    assert count_pending_jobs(completed_sweep_copy) == {}
