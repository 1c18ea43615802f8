"""Sweeps with several sources, corrupted targets and manifest metadata."""

import csv

import numpy as np
import pytest
from helpers import QUICK_SWEEP, build_small_plan, read_target_predictions, run_sweep_in_process, write_sweep

from tta_bench.core.errors import InputError
from tta_bench.records import read_record
from tta_bench.storage.site_files import read_site_file
from tta_bench.storage.sweep_index import read_indexes


def list_folds(plan):
    indexes = read_indexes(plan.output_directory)
    return {(index.name, index.source_name): [site.name for site in index.targets] for index in indexes}


def test_leave_one_domain_out_scores_each_site_with_a_model_of_the_others(tmp_path, data_directory):
    write_sweep(tmp_path, dataset={"folder": "sites", "scheme": "leave-one-domain-out"}, **QUICK_SWEEP)
    plan = build_small_plan(tmp_path)
    jobs = run_sweep_in_process(None, None, None, plan=plan)
    assert [job.stage for job in jobs if job.stage in {"verify", "train"}] == ["verify", "train", "train", "train"]
    records = [read_record(plan.output_directory.get_record_path(entry.key)) for entry in plan.entries]
    expected = {"A": ["B", "Home"], "B": ["A", "Home"], "Home": ["A", "B"]}
    assert {record.target: record.source for record in records} == expected

    fixed_plan = build_small_plan(tmp_path, "dataset={folder: sites, source: [A, Home]}")
    assert [job.stage for job in fixed_plan.list_jobs(pending=True)] == ["verify"]

    build_small_plan(tmp_path, "dataset.targets=[A, B]").save()
    assert list_folds(plan) == {
        **{("small", " + ".join(source)): [target] for target, source in expected.items()},
        ("small (variant 1)", "A"): ["B"],
        ("small (variant 1)", "B"): ["A"],
    }


def test_all_pairs_trains_on_each_site_and_replaces_folds_when_a_site_is_added(tmp_path, data_directory):
    write_sweep(tmp_path, dataset={"folder": "sites", "scheme": "all-pairs"}, **QUICK_SWEEP)
    build_small_plan(tmp_path, "dataset.targets=[A, B]").save()
    (plan := build_small_plan(tmp_path)).save()
    expected = {("small", "A"): ["B", "Home"], ("small", "B"): ["A", "Home"], ("small", "Home"): ["A", "B"]}
    assert list_folds(plan) == expected
    assert {index.scheme for index in plan.indexes} == {"all-pairs"}


def test_scheme_refuses_an_imported_model(tmp_path, data_directory):
    backbones = [{"name": "tiny", "checkpoint": "model.pth"}]
    write_sweep(tmp_path, dataset={"folder": "sites", "scheme": "all-pairs"}, backbones=backbones)
    with pytest.raises(InputError, match=r"dataset\.scheme is all-pairs.*tiny is not trained"):
        build_small_plan(tmp_path)


def test_corrupted_targets_share_the_groups_of_their_site(tmp_path, data_directory):
    corruptions = {"names": ["gaussian_noise"], "severities": [1, 5], "clean": True}
    dataset = {"folder": "sites", "source": "Home", "targets": "B", "corruptions": corruptions}
    write_sweep(tmp_path, dataset=dataset, streams="continual", **QUICK_SWEEP)
    plan = build_small_plan(tmp_path)
    run_sweep_in_process(None, None, None, plan=plan)
    assert [(site.name, site.base_site, site.severity) for site in plan.indexes[0].targets] == [
        ("B", "", 0),
        ("B gaussian_noise 1", "B", 1),
        ("B gaussian_noise 5", "B", 5),
    ]
    predictions = list(read_target_predictions(tmp_path / "out").values())
    clean_groups, *corrupted_groups = (each.groups[np.argsort(each.site_indices)].tolist() for each in predictions)
    assert corrupted_groups == [clean_groups, clean_groups]
    clean, mild, severe = (each.unadapted[np.argsort(each.site_indices)] for each in predictions)
    assert 0 < np.abs(mild - clean).mean() < np.abs(severe - clean).mean()


def test_metadata_is_stored_with_its_images_and_changes_no_key(tmp_path, data_directory):
    with (data_directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site", "camera"])
        for path in (data_directory / "sites").rglob("*.png"):
            writer.writerow([path.relative_to(data_directory), path.parent.name, path.parts[-3], f"unit {path.stem}"])
    write_sweep(tmp_path, dataset={"manifest": "labels.csv", "source": "Home"})
    plan = build_small_plan(tmp_path, "dataset.columns.metadata=[camera]")
    plain_plan = build_small_plan(tmp_path, "name=plain")
    assert plan.entries == plain_plan.entries
    plan.save()
    plain_plan.save()
    site = read_site_file(plan.output_directory, plan.indexes[0].targets[0].key)
    assert [f"{value.removeprefix('unit ')}.png" for value in site.metadata["camera"]] == [
        path.rpartition("/")[2] for path in site.paths
    ]
