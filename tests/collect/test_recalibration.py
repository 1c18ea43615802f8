import json

import numpy as np
import pytest
from fake_sweeps import GRIDS, TARGETS, make_probabilities, make_site, write_fake_sweep
from helpers import assert_input_error, collect_csv_rows, run_collect
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from tta_bench.collect.predictions import load_predictions
from tta_bench.collect.report.recalibration import recalibrate

OFFSETS = np.array([1.5, 0, -1])


def collect_changes(directory, *options):
    records = json.loads(run_collect(directory, "--report", "recalibration", "--format", "json", *options))
    return {record["algorithm"]: record for record in records}


def test_recalibrate_recovers_a_temperature_and_offsets():
    probabilities = make_probabilities(np.arange(300) % 3, 3, "source")
    expected = softmax(np.log(probabilities) / 4 + OFFSETS, axis=1)
    np.testing.assert_allclose(recalibrate(probabilities, expected), expected, atol=1e-4)


def test_recalibrate_accepts_zero_probabilities_and_hard_votes():
    probabilities = np.array([[1, 0], [0.8, 0.2], [0.7, 0.3], [0, 1]], np.float32)
    votes = np.eye(2, dtype=np.float32)[[0, 0, 1, 1]]
    assert recalibrate(probabilities, votes).argmax(axis=1).tolist() == [0, 0, 1, 1]


def test_recalibration_explains_all_of_a_method_that_only_recalibrates(tmp_path):
    def replace_t3a(record, predictions):
        if record.algorithm == "t3a":
            predictions.probabilities[0] = softmax(np.log(predictions.unadapted) / 4 + OFFSETS, axis=1)

    changes = collect_changes(write_fake_sweep(tmp_path, edit=replace_t3a))["t3a"]
    assert changes["method_f1"] < -10
    assert changes["method_pairwise-auc"] == pytest.approx(0)
    assert changes["recalibrated_auc"] == pytest.approx(changes["method_auc"], abs=0.05)
    assert changes["recalibrated_f1"] == pytest.approx(changes["method_f1"])


def test_recalibration_does_not_explain_better_discrimination(tmp_path):
    def replace_t3a(record, predictions):
        if record.algorithm == "t3a":
            predictions.probabilities[0] = 0.1 + 0.7 * np.eye(3)[predictions.labels]

    targets = [make_site("A", (200, 200, 200))]
    changes = collect_changes(write_fake_sweep(tmp_path, targets=targets, edit=replace_t3a))["t3a"]
    assert min(changes["method_auc"], changes["method_pairwise-auc"]) > 10
    assert abs(changes["recalibrated_auc"]) < 1


@pytest.mark.parametrize("rule", ["default", "oracle"])
def test_changes_equal_those_of_the_score_table(tmp_path, rule):
    write_fake_sweep(tmp_path, targets=[*TARGETS, make_site("One", (5, 0, 0))])
    rows = collect_csv_rows(tmp_path, "--selection", rule)
    means = {(row["algorithm"], row["metric"]): row["mean"] for row in rows if row["target"] == "average"}
    changes = collect_changes(tmp_path, "--selection", rule)
    for (algorithm, metric), mean in means.items():
        expected = pytest.approx(float(mean) - float(means["source", metric]), abs=1e-4) if mean else None
        assert changes[algorithm][f"method_{metric}"] == expected
    assert changes["source"]["recalibrated_auc"] == 0


def test_second_softmax_matches_scikit_learn(tmp_path):
    write_fake_sweep(tmp_path, GRIDS[:1], TARGETS[:1], seeds=[0])
    frame = load_predictions(tmp_path, algorithm="source", target="A", seed=0)
    probabilities = frame.filter(like="probability").to_numpy()
    before, after = (
        100 * roc_auc_score(frame["label"], values, multi_class="ovr")
        for values in (probabilities, softmax(probabilities, axis=1))
    )
    assert after != before
    assert collect_changes(tmp_path)["source"]["second_softmax_auc"] == pytest.approx(after - before)


def test_method_with_damaged_predictions_has_no_changes(tmp_path):
    write_fake_sweep(tmp_path, GRIDS[:1])
    next((tmp_path / "records").glob("*.npz")).write_bytes(b"damaged")
    report = run_collect(tmp_path, "--report", "recalibration", "--format", "markdown")
    assert "| source | – | – | – | – | – | – |" in report
    assert "is damaged" in report


def test_recalibration_report_refuses_other_metrics(fake_output):
    error = assert_input_error("collect", fake_output, "--report", "recalibration", "--metric", "ece")
    assert "--metric does not apply" in error
