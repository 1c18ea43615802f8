import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from tta_bench.metrics import METRICS, compute_metric, compute_weighted_metric
from tta_bench.metrics.classification import is_collapsed

pytestmark = pytest.mark.filterwarnings("error")


def make_predictions(seed, class_count, image_count=60, has_ties=False):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(class_count), rng.integers(class_count, size=image_count)])
    shape = len(labels), class_count
    one_hot = np.eye(class_count)[labels]
    scores = rng.integers(1, 4, shape) + one_hot if has_ties else rng.random(shape) + 0.3 * one_hot
    return scores / scores.sum(axis=1, keepdims=True), labels


def find_sensitivity_by_threshold_search(is_positive, scores):
    thresholds = [value for value in [*scores, np.inf] if np.mean(scores[~is_positive] >= value) <= 0.05]
    return np.mean(scores[is_positive] >= min(thresholds))


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 6), st.booleans())
def test_point_metrics_match_their_definitions(seed, class_count, has_ties):
    probabilities, labels = make_predictions(seed, class_count, has_ties=has_ties)
    predicted, is_binary = probabilities.argmax(axis=1), class_count == 2
    scores, classes = (probabilities[:, 1], [1]) if is_binary else (probabilities, range(class_count))
    expected = {
        "auc": sklearn_metrics.roc_auc_score(labels, scores, multi_class="ovr"),
        "f1": sklearn_metrics.f1_score(labels, predicted, average="binary" if is_binary else "weighted"),
        "accuracy": np.mean(labels == predicted),
        "macro-f1": sklearn_metrics.f1_score(labels, predicted, average="macro"),
        "balanced-accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted),
        "brier": sklearn_metrics.brier_score_loss(labels, scores),
        "kappa": sklearn_metrics.cohen_kappa_score(labels, predicted, weights="quadratic"),
        "sensitivity": np.mean(
            [find_sensitivity_by_threshold_search(labels == k, probabilities[:, k]) for k in classes]
        ),
        "specificity": np.mean([np.mean(predicted[labels != k] != k) for k in classes]),
    }
    assert {name: compute_metric(name, probabilities, labels) for name in expected} == pytest.approx(expected)


def test_auc_is_the_exact_ratio_of_concordant_pairs():
    for seed in range(20):
        probabilities, labels = make_predictions(seed, 2, has_ties=bool(seed % 2))
        scores = probabilities[:, 1].astype(np.float32)
        concordance = (np.sign(scores[labels == 1, None] - scores[labels == 0]).astype(float) + 1) / 2
        assert compute_metric("auc", probabilities.astype(np.float32), labels) == concordance.mean()


def test_referable_metrics_sum_the_probabilities_of_grades_2_to_4():
    probabilities, labels = make_predictions(0, 5)
    scores, is_referable = probabilities[:, 2:].sum(axis=1), labels >= 2
    expected = {
        "referable-auc": sklearn_metrics.roc_auc_score(is_referable, scores),
        "referable-f1": sklearn_metrics.f1_score(is_referable, scores > 0.5),
        "referable-sensitivity": find_sensitivity_by_threshold_search(is_referable, scores),
        "referable-specificity": np.mean(scores[~is_referable] <= 0.5),
    }
    assert {name: compute_metric(name, probabilities, labels) for name in expected} == pytest.approx(expected)


def test_binary_metrics_match_worked_example():
    scores, labels = np.array([0.9, 0.7, 0.7, 0.25, 0.1]), np.array([1, 1, 0, 1, 0])
    probabilities = np.stack([1 - scores, scores], axis=1)
    assert compute_metric("auc", probabilities, labels) == pytest.approx(4.5 / 6)  # 4 concordant pairs and 1 tie
    assert compute_metric("f1", probabilities, labels) == pytest.approx(2 / 3)  # TP = 2, FP = 1, FN = 1
    # Bins: two at 0.9, both correct; two at 0.7, one correct; one at 0.75, incorrect.
    assert compute_metric("ece", probabilities, labels) == pytest.approx((0.2 + 0.4 + 0.75) / 5)


def test_absent_class_is_excluded_from_auc_and_keeps_its_distance_in_kappa():
    probabilities, labels = make_predictions(0, 5)
    probabilities, labels = probabilities[labels != 1], labels[labels != 1]
    expected_auc = np.mean([sklearn_metrics.roc_auc_score(labels == k, probabilities[:, k]) for k in (0, 2, 3, 4)])
    expected_kappa = sklearn_metrics.cohen_kappa_score(
        labels, probabilities.argmax(axis=1), labels=range(5), weights="quadratic"
    )
    assert compute_metric("auc", probabilities, labels) == pytest.approx(expected_auc)
    assert compute_metric("kappa", probabilities, labels) == pytest.approx(expected_kappa)


@pytest.mark.parametrize("name", ["auc", "pairwise-auc", "sensitivity"])
def test_ranking_metrics_are_undefined_for_one_class(name):
    probabilities, labels = make_predictions(0, 5)
    assert compute_metric(name, probabilities, np.full_like(labels, 2)) is None


@pytest.mark.parametrize(
    ("name", "class_count"),
    [(name, count) for name, metric in METRICS.items() for count in (2, 5) if count == 5 or not metric.is_referable],
)
def test_weighted_metric_equals_point_metric_on_repeated_images(name, class_count):
    probabilities, labels = make_predictions(1, class_count, has_ties=True)
    is_correct = probabilities.argmax(axis=1) == labels
    random_counts = np.random.default_rng(0).integers(0, 3, (2, len(labels)))
    counts = np.array([*random_counts, labels != 1, labels == 1, (labels == 0) & is_correct], dtype=int)
    expected = [compute_metric(name, probabilities.repeat(row, axis=0), labels.repeat(row)) for row in counts]
    actual = compute_weighted_metric(name, probabilities, labels, counts.astype(float), np.zeros_like(labels))
    np.testing.assert_allclose(actual, np.array(expected, dtype=float), atol=1e-12)


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if not metric.is_referable])
def test_weighted_metric_memory_is_linear_in_class_count(name):
    class_count, rng = 2000, np.random.default_rng(0)
    probabilities, labels = rng.random((20, class_count)), rng.integers(class_count, size=20)
    tracemalloc.start()
    compute_weighted_metric(name, probabilities, labels, np.ones((10, 20)), np.zeros_like(labels))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < class_count**2  # one class_count × class_count matrix of float64 takes eight times this


def test_folds_are_scored_separately():
    probabilities, labels = make_predictions(2, 2)
    folds = np.arange(len(labels)) % 3
    expected = np.mean([compute_metric("auc", probabilities[folds == k], labels[folds == k]) for k in range(3)])
    assert compute_metric("auc", probabilities, labels, folds) == pytest.approx(expected)


def test_fold_without_positive_image_is_excluded_from_f1():
    labels = (np.arange(50) < 3).astype(int)
    assert compute_metric("f1", np.eye(2)[labels], labels, np.arange(50) % 5) == 1


@pytest.mark.parametrize(
    ("predicted_share", "true_share", "expected"),
    [(1.0, 0.99, True), (0.99, 0.5, True), (0.99, 0.99, False), (1.0, 1.0, False), (0.9, 0.3, False)],
)
def test_is_collapsed_accounts_for_class_imbalance(predicted_share, true_share, expected):
    assert is_collapsed(predicted_share, true_share) == expected


def make_logits(class_count=4):
    rng = np.random.default_rng(3)
    labels = rng.integers(class_count, size=80)
    return rng.normal(size=(80, class_count)) + np.eye(class_count)[labels], labels


def test_pairwise_auc_equals_mean_auc_of_logit_differences():
    logits, labels = make_logits(5)
    logits, labels = logits[labels != 3], labels[labels != 3]
    areas = []
    for first, second in combinations([0, 1, 2, 4], 2):
        mask = np.isin(labels, [first, second])
        areas.append(sklearn_metrics.roc_auc_score(labels[mask] == first, (logits[:, first] - logits[:, second])[mask]))
    assert compute_metric("pairwise-auc", softmax(logits, axis=1), labels) == pytest.approx(np.mean(areas))


def test_pairwise_auc_equals_auc_for_two_classes():
    probabilities, labels = make_predictions(0, 2)
    expected = compute_metric("auc", probabilities, labels)
    assert compute_metric("pairwise-auc", probabilities, labels) == pytest.approx(expected)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("temperature", "offsets"), [(0.2, 0), (7, 0), (1, [3, 0, -2, 1]), (0.5, [0, 4, 0, -1])])
def test_pairwise_auc_is_invariant_to_temperature_and_logit_offsets(temperature, offsets, has_zeros):
    logits, labels = make_logits()
    if has_zeros:
        logits[logits < np.minimum(logits.max(axis=1, keepdims=True), 0)] = -np.inf
    before, after = (softmax(z, axis=1).astype(np.float32) for z in (logits, logits / temperature + offsets))
    assert compute_metric("pairwise-auc", after, labels) == pytest.approx(
        compute_metric("pairwise-auc", before, labels)
    )
    assert compute_metric("auc", after, labels) != pytest.approx(compute_metric("auc", before, labels))


def test_pairwise_auc_orders_hard_votes_as_for_abstaining_and_against():
    labels, votes = np.array([0, 0, 0, 1, 1]), np.array([0, 2, 1, 1, 2])
    # Class 0 scores +1, 0, -1 and class 1 scores -1, 0: of 6 pairs, 3 are concordant and 2 are tied.
    assert compute_metric("pairwise-auc", np.eye(3)[votes], labels) == pytest.approx(4 / 6)


def test_pairwise_auc_ties_undefined_ratio_with_finite_ratios():
    probabilities = np.array([[0, 0, 1], [0.1, 0.8, 0.1], [0.2, 0.7, 0.1], [0, 0.5, 0.5]])
    assert compute_metric("pairwise-auc", probabilities, np.array([0, 1, 1, 1])) == pytest.approx((0.5 + 0.5 + 1) / 3)
