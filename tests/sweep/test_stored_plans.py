"""What a later run of a sweep keeps of its stored plan, and what makes that plan stale."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from helpers import ROOT, build_small_plan, invoke_cli, make_sites, run_sweep_in_process, write_sweep
from test_pinned_results import SWEEP_DIRECTORY, write_pinned_data

from tta_bench.algorithms import algorithms
from tta_bench.core import versions
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.staleness import find_stale_entries
from tta_bench.storage.sweep_index import SweepIndex, read_indexes
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.plan import build_plan


def read_stored_indexes(directory):
    return {index.name: index for index in read_indexes(OutputDirectory(directory / "out"))}


def list_cells(index):
    return sorted((entry.method, entry.target, entry.seed, entry.key) for entry in index.entries)


def find_stale_targets(directory, name="small"):
    indexes = read_stored_indexes(directory)
    stale_entries = find_stale_entries(indexes[name], list(indexes.values()))
    return {entry.target for entry in indexes[name].entries if entry.key in stale_entries}


def correct_label(site_directory):
    path = next((site_directory / "0").iterdir())
    path.rename(site_directory / "1" / path.name)


@pytest.mark.parametrize("override", ["algorithms=[source]", "seeds=[1]", "dataset.targets=B", "source_val=false"])
def test_narrowed_run_keeps_every_result_and_cache(completed_sweep_copy, override):
    expected = read_stored_indexes(completed_sweep_copy)["small"]
    build_small_plan(completed_sweep_copy, override).save()
    (actual,) = read_stored_indexes(completed_sweep_copy).values()
    assert list_cells(actual) == list_cells(expected)
    assert (actual.methods, actual.seeds) == (expected.methods, expected.seeds)
    assert [site.name for site in actual.targets] == ["A", "B"]
    assert "Deleted 0" in invoke_cli("clean", completed_sweep_copy / "out").output


def test_run_of_another_algorithm_adds_its_row(completed_sweep_copy):
    run_sweep_in_process(None, None, None, plan=build_small_plan(completed_sweep_copy, "algorithms=neo", "seeds=0"))
    (index,) = read_stored_indexes(completed_sweep_copy).values()
    counts = Counter(entry.method for entry in index.entries if entry.role == "target")
    assert counts == {"source": 6, "t3a": 6, "tent-clf": 6, "neo": 2}
    assert [grid.label for grid in index.methods] == ["source", "t3a", "tent-clf", "neo"]


def test_narrowed_run_does_not_restore_a_row_that_another_sweep_made_stale(completed_sweep_copy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(algorithms["t3a"], "version", 2)
        build_small_plan(completed_sweep_copy, "name=later").save()
    plan = build_small_plan(completed_sweep_copy, "algorithms=[source]")
    # As for a plugin that the narrowed run does not load.
    del plan.indexes[0].algorithm_versions["t3a"]
    plan.save()
    assert [grid.label for grid in read_stored_indexes(completed_sweep_copy)["small"].methods] == ["source", "tent-clf"]


def test_unfinished_row_of_an_earlier_plan_is_not_shown(completed_sweep_copy):
    build_small_plan(completed_sweep_copy, "algorithms=neo").save()
    build_small_plan(completed_sweep_copy).save()
    assert [grid.label for grid in read_stored_indexes(completed_sweep_copy)["small"].methods] == [
        "source",
        "t3a",
        "tent-clf",
    ]


@pytest.mark.parametrize(
    "overrides",
    [["search=false"], ["target_images=10"], ["train.steps=2", "seeds=0"], ["dataset.folder=other/sites"]],
    ids=str,
)
def test_run_that_cannot_share_the_tables_is_stored_as_a_variant(completed_sweep_copy, overrides):
    make_sites(completed_sweep_copy / "data/other", {name: {0: 5, 1: 5, 2: 5} for name in ("B", "A", "Home")})
    expected = read_stored_indexes(completed_sweep_copy)["small"]
    for _ in range(2):
        build_small_plan(completed_sweep_copy, *overrides).save()
    indexes = read_stored_indexes(completed_sweep_copy)
    assert list(indexes) == ["small", "small (variant 1)"]
    assert indexes["small"] == expected
    assert find_stale_targets(completed_sweep_copy) == set()


def test_changed_setting_replaces_only_its_row(completed_sweep_copy):
    build_small_plan(completed_sweep_copy, "algorithms=[{name: t3a, grid: {bank_size: [3, 4]}}]").save()
    (index,) = read_stored_indexes(completed_sweep_copy).values()
    assert {grid.label: grid.searched for grid in index.methods} == {"source": 1, "t3a": 2, "tent-clf": 3}
    assert len({(entry.method, entry.target, entry.seed) for entry in index.entries}) == len(index.entries)


def test_changed_training_replaces_the_plan(completed_sweep_copy):
    plan = build_small_plan(completed_sweep_copy, "train.lr=0.01")
    plan.save()
    (index,) = read_stored_indexes(completed_sweep_copy).values()
    assert list_cells(index) == list_cells(plan.indexes[0])


def test_relabeled_row_is_not_listed_twice(completed_sweep_copy):
    build_small_plan(completed_sweep_copy, "algorithms=[{name: t3a, label: Templates}]").save()
    (index,) = read_stored_indexes(completed_sweep_copy).values()
    assert {grid.label for grid in index.methods} == {"source", "Templates", "tent-clf"}


def test_narrowed_run_keeps_the_results_of_a_version_1_plan(tmp_path):
    """The stored plan is stripped of every field that the first release did not write."""
    data_directory, output_directory = write_pinned_data(tmp_path / "data"), OutputDirectory(tmp_path / "out")
    plan = build_plan(read_sweep(SWEEP_DIRECTORY / "sweep.yaml"), data_directory, output_directory)
    (template_path,) = (ROOT / "tests/version_1/output/sweeps").glob("*.json")
    template = json.loads(template_path.read_text(encoding="utf-8"))
    content = plan.indexes[0].model_dump(include=set(template))
    for key in ("source", "targets"):
        content[key] = [{name: site[name] for name in template[key][0]} for site in content[key]]
    replace(plan, indexes=(SweepIndex(**content),)).save()
    output_directory.records_directory.mkdir()
    for entry in plan.entries:
        output_directory.get_record_path(entry.key).touch()

    narrowed = read_sweep(SWEEP_DIRECTORY / "sweep.yaml", ["algorithms=[source]", "streams=continual"])
    build_plan(narrowed, data_directory, output_directory).save()
    (index,) = read_indexes(output_directory)
    assert list_cells(index) == list_cells(plan.indexes[0])


def test_stored_sweep_file_gives_the_same_plan(tmp_path, data_directory):
    write_sweep(
        tmp_path,
        dataset={"folder": "sites", "source": "Home", "patient_pattern": r"^(\d+)", "preprocess": "fundus"},
        backbones=[{"name": "tiny", "label": "no", "train": {"freeze_backbone": False}}],
        algorithms=[
            {"name": "t3a", "label": "010", "grid": {"bank_size": [None, 5]}},
            {"name": "tent", "trials": 2, "distributions": {"lr": {"loguniform": [1e-5, 1e-2]}}},
        ],
        streams=["shuffled", {"name": "correlated", "concentration": 0.5}],
        upper_bound=True,
    )
    plan = build_small_plan(tmp_path, "train.lr=0.0123", "train.freeze_backbone=true")
    plan.save()
    (file_name,) = read_stored_indexes(tmp_path)["small"].sweep_files
    stored_sweep = read_sweep(tmp_path / "out/sweeps" / file_name)
    assert (stored_sweep.name, stored_sweep.train.lr, stored_sweep.dataset.crop) == ("small", 0.0123, "disc")
    stored_plan = build_plan(stored_sweep, data_directory, plan.output_directory)
    assert "train.rotation 180" in plan.resolved_sweep_file
    assert stored_plan.entries == plan.entries
    assert stored_plan.resolved_sweep_file == plan.resolved_sweep_file


@pytest.mark.parametrize("folder", ["sites", "sites/", "./sites", "{data}/sites", "link"])
def test_corrected_label_makes_earlier_sweep_stale_however_the_path_is_spelled(tmp_path, data_directory, folder):
    (data_directory / "link").symlink_to(data_directory / "sites")
    write_sweep(tmp_path)
    build_small_plan(tmp_path).save()
    correct_label(data_directory / "sites/A")
    build_small_plan(tmp_path, "name=later", f"dataset.folder={folder.format(data=data_directory)}").save()
    assert find_stale_targets(tmp_path) == {"A"}
    assert find_stale_targets(tmp_path, "later") == set()


def test_other_data_directory_with_equal_names_makes_nothing_stale(tmp_path, data_directory):
    sweep_path = write_sweep(tmp_path)
    build_small_plan(tmp_path).save()
    other_directory = make_sites(tmp_path / "other", {name: {0: 5, 1: 5, 2: 5} for name in ("B", "A", "Home")})
    build_plan(read_sweep(sweep_path, ["name=later"]), other_directory, OutputDirectory(tmp_path / "out")).save()
    assert find_stale_targets(tmp_path) == set()


def test_relabeled_copy_of_a_site_makes_nothing_stale(tmp_path, data_directory):
    write_sweep(tmp_path)
    build_small_plan(tmp_path).save()
    correct_label(shutil.copytree(data_directory / "sites", data_directory / "second_reader") / "A")
    build_small_plan(tmp_path, "name=later", "dataset.folder=second_reader").save()
    assert find_stale_targets(tmp_path) == set()


@pytest.mark.parametrize(
    ("name", "expected_stages"),
    [
        ("metrics", {"adapt"}),
        ("streams", {"adapt"}),
        ("features", {"features", "adapt"}),
        ("splits", {"verify", "train", "features", "adapt"}),
        ("training", {"verify", "train", "features", "adapt"}),
        ("images", {"prepare", "verify", "train", "features", "adapt"}),
    ],
)
def test_raised_version_changes_dependent_keys_and_makes_records_stale(
    completed_sweep_copy, monkeypatch, name, expected_stages
):
    (index,) = read_stored_indexes(completed_sweep_copy).values()
    monkeypatch.setattr(versions, f"{name.upper()}_VERSION", 2)
    stored_keys, plan = {job.key for job in index.jobs}, build_small_plan(completed_sweep_copy)
    new_jobs = [job for job in plan.jobs if job.key not in stored_keys]
    assert {job.stage for job in new_jobs if job.stage != "summarise"} == expected_stages
    assert {entry.key for entry in plan.entries}.isdisjoint(entry.key for entry in index.entries)
    stale_entries = find_stale_entries(index)
    assert stale_entries.keys() == {entry.key for entry in index.entries}
    assert f"the version of {name} has changed" in next(iter(stale_entries.values()))
