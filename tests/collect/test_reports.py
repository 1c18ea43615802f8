import json

import numpy as np
import pandas as pd
import pytest
from fake_sweeps import GRIDS, TARGETS, load_sweep, make_grid, write_fake_sweep
from helpers import ROOT, assert_input_error, collect_csv_rows, run_collect, run_sweep_in_process, write_sweep
from scipy import stats
from sklearn.metrics import roc_auc_score

from tta_bench.collect.options import ReportOptions
from tta_bench.collect.predictions import load_predictions
from tta_bench.collect.report.cost import build_cost_report
from tta_bench.collect.scores import load_scores
from tta_bench.collect.table_builder import build_table_groups


def add_costs(record, _):
    for settings_index, run in enumerate(record.runs):
        run.costs = {
            "forward_passes": 1 + settings_index,
            "backward_passes": record.seed,
            "trained_parameters": 12_345,
            "peak_memory_bytes": 1e6 * (1 + record.seed),
            "standalone_seconds": 0.21,
        }


def test_cost_report_summarizes_the_selected_settings(tmp_path):
    write_fake_sweep(tmp_path, edit=add_costs)
    (row,) = json.loads(run_collect(tmp_path, "--report", "cost", "--algorithm", "tent", "--format", "json"))
    expected = {
        "forward_passes": 2,
        "backward_passes": 0.5,
        "trained_parameters": 12_345,
        "peak_memory_bytes": 2e6,
        "seconds_per_image": 0.01,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert "| tent | 2.00 | 0.50 | 12,345 | 2.0 | 10.00 |" in run_collect(
        tmp_path, "--report", "cost", "--format", "markdown"
    )


def test_cost_of_a_stream_over_several_sites_is_divided_by_all_its_images(tmp_path):
    results = load_sweep(write_fake_sweep(tmp_path, GRIDS[:1], edit=add_costs))
    results.entries = [entry._replace(job=str(entry.seed)) for entry in results.entries]
    (record,) = build_cost_report(*build_table_groups(results, ReportOptions())).records
    assert record["seconds_per_image"] == pytest.approx(0.21 / (3 * 21))


def test_cost_report_is_empty_for_first_release_records():
    rows = collect_csv_rows(ROOT / "tests/version_1/output", "--report", "cost")
    assert {(row["forward_passes"], row["seconds_per_image"]) for row in rows} == {("", "")}


def test_class_report_matches_counts_from_predictions(fake_output):
    rows = collect_csv_rows(fake_output, "--report", "classes", "--algorithm", "tent", "--target", "B")
    frames = [load_predictions(fake_output, algorithm="tent", target="B", seed=seed) for seed in (0, 1)]
    assert [row["class"] for row in rows] == ["0", "1", "2"]
    for row in rows:
        by_seed = []
        for frame in frames:
            predicted = frame.filter(like="probability").to_numpy().argmax(axis=1)
            is_actual, is_predicted = frame["label"] == row["class"], predicted == int(row["class"])
            true_positives = (is_actual & is_predicted).sum()
            scores = {
                "sensitivity": true_positives / is_actual.sum(),
                "specificity": np.mean(~is_predicted[~is_actual]),
                "precision": true_positives / is_predicted.sum(),
                "f1": 2 * true_positives / (is_actual.sum() + is_predicted.sum()),
                "auc": roc_auc_score(is_actual, frame[f"probability_{row['class']}"]),
            }
            counts = {f"predicted_{label}": (predicted[is_actual] == label).sum() for label in range(3)}
            by_seed.append({name: 100 * value for name, value in scores.items()} | counts | {"images": is_actual.sum()})
        expected = pd.DataFrame(by_seed).mean().to_dict()
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-5)


def test_rank_report_pools_the_sites_of_all_datasets(tmp_path):
    write_fake_sweep(tmp_path)
    write_fake_sweep(tmp_path, [*GRIDS, make_grid("only-here")], TARGETS[:2], name="other", dataset="skin")
    scores = load_scores(tmp_path)
    scores = scores[scores["is_default"] & (scores["algorithm"] != "only-here")]
    means = scores.pivot_table("auc", ["dataset", "target"], "algorithm")
    rows = collect_csv_rows(tmp_path, "--report", "ranks", "--metric", "auc")
    expected = dict(zip(means.columns, stats.rankdata(-means, axis=1).mean(axis=0), strict=True))
    assert {row["algorithm"]: float(row["mean_rank"]) for row in rows} == pytest.approx(expected)
    assert rows[0]["sites"] == "5"
    assert float(rows[0]["friedman_p"]) == pytest.approx(stats.friedmanchisquare(*means.to_numpy().T).pvalue, abs=1e-6)
    assert "on every site: only-here" in run_collect(tmp_path, "--report", "ranks", "--format", "markdown")


def test_rank_report_counts_the_corruptions_of_a_site_once(corrupted_output):
    assert {row["sites"] for row in collect_csv_rows(corrupted_output, "--report", "ranks")} == {"2"}


def test_rank_report_refuses_two_scores_for_one_cell(tmp_path):
    write_fake_sweep(tmp_path)
    write_fake_sweep(tmp_path, [make_grid("tent", [{"lr": 5}])], name="other")
    assert "different scores for tent on A" in assert_input_error("collect", tmp_path, "--report", "ranks")


def test_time_per_image_on_a_continual_stream_includes_all_feature_extraction(tmp_path, data_directory):
    sweep_path = write_sweep(tmp_path, algorithms=["source"], streams=["continual"], train={"steps": 2})
    run_sweep_in_process(sweep_path, data_directory, tmp_path / "out")
    feature_costs = [json.loads(path.read_bytes()) for path in (tmp_path / "out/cache").rglob("*.cost.json")]
    (row,) = json.loads(run_collect(tmp_path / "out", "--report", "cost", "--format", "json"))
    assert row["seconds_per_image"] >= min(cost["seconds_per_image"] for cost in feature_costs)
    assert (row["forward_passes"], row["backward_passes"], row["trained_parameters"]) == (1, 0, 0)
