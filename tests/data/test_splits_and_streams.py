import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tta_bench.data.splits import FOLD_COUNT, assign_folds, assign_group_ids, make_validation_mask
from tta_bench.data.streams import StreamSpec

SEEDS = st.integers(0, 1000)
IMAGE_ROWS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40), st.integers(0, 200)), min_size=1, max_size=120)


@given(IMAGE_ROWS, SEEDS)
def test_folds_keep_each_patient_and_pixel_hash_together(rows, seed):
    labels, patients, pixel_hashes = np.array(rows).T
    patient_ids = np.where(patients % 4 == 0, "", patients.astype(str))
    folds = assign_folds(labels, assign_group_ids(pixel_hashes.astype(bytes), patient_ids), seed)
    assert all(len(set(folds[patient_ids == patient])) == 1 for patient in set(patient_ids) - {""})
    assert all(len(set(folds[pixel_hashes == pixel_hash])) == 1 for pixel_hash in set(pixel_hashes))


@given(st.lists(st.integers(1, 60), min_size=2, max_size=5), SEEDS)
def test_validation_mask_selects_one_fifth_of_each_class(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    validation = make_validation_mask(labels, np.arange(len(labels)), seed)
    for label, count in enumerate(counts):
        assert abs(validation[labels == label].sum() - count / 5) < 1
        assert not validation[labels == label].all()


def test_validation_mask_keeps_single_image_class_in_training_set():
    labels = np.repeat([0, 1], [54, 1])
    assert not make_validation_mask(labels, np.arange(len(labels)), seed=1)[labels == 1].any()


@given(IMAGE_ROWS, SEEDS)
def test_validation_mask_differs_from_last_fold_only_to_keep_classes_in_training_set(rows, seed):
    labels, patients, _ = np.array(rows).T
    group_ids = np.unique(patients, return_inverse=True)[1]
    last_fold_mask = assign_folds(labels, group_ids, seed) == FOLD_COUNT - 1
    mask = make_validation_mask(labels, group_ids, seed)
    assert set(labels[~mask]) == set(labels)
    assert set(group_ids[mask]).isdisjoint(group_ids[~mask])
    assert np.array_equal(mask, last_fold_mask) == (set(labels[~last_fold_mask]) == set(labels))


def test_validation_mask_is_determined_by_seed():
    labels, group_ids = np.arange(100) % 2, np.arange(100)
    assert np.array_equal(make_validation_mask(labels, group_ids, 0), make_validation_mask(labels, group_ids, 0))
    assert not np.array_equal(make_validation_mask(labels, group_ids, 0), make_validation_mask(labels, group_ids, 1))


@given(
    IMAGE_ROWS, SEEDS, st.integers(1, 40), st.sampled_from(["shuffled", "correlated", "sorted", "mixed", "continual"])
)
def test_stream_yields_each_image_once(rows, seed, batch_size, name):
    labels, sites, _ = np.array(rows).T
    batches = StreamSpec(name=name).make_batch_indices(labels, sites % 3, seed, batch_size)
    assert sorted(np.concatenate(batches)) == list(range(len(labels)))
    assert all(0 < len(batch) <= batch_size for batch in batches)


LABELS = np.repeat([0, 1, 2], [600, 300, 100])
SITES = np.arange(1000) % 2


def make_order(labels=LABELS, batch_size=32, **stream):
    return np.concatenate(StreamSpec(**stream).make_batch_indices(labels, SITES, 0, batch_size))


def test_shuffled_order_is_independent_of_labels_and_batch_size():
    assert np.array_equal(make_order(), make_order(LABELS[::-1], batch_size=1))


def test_label_correlation_increases_as_concentration_decreases():
    streams = [{}, *({"name": "correlated", "concentration": c} for c in (1, 0.05)), {"name": "sorted"}]
    changes = [np.count_nonzero(np.diff(LABELS[make_order(**stream)])) for stream in streams]
    assert changes == sorted(set(changes), reverse=True)
    assert changes[-1] == 2


@pytest.mark.parametrize(("shares", "counts"), [([], [100] * 3), ([1, 2, 1], [100, 200, 100]), ([9, 1, 0], [600, 67])])
def test_prevalence_stream_has_requested_shares_without_repeats(shares, counts):
    indices = make_order(name="prevalence", shares=shares)
    assert np.bincount(LABELS[indices]).tolist() == counts
    assert len(set(indices)) == len(indices)


def test_continual_batches_hold_one_site_and_mixed_batches_several():
    batches = StreamSpec(name="continual").make_batch_indices(LABELS, SITES, 0, 300)
    assert [set(SITES[batch]) for batch in batches] == [{0}, {0}, {1}, {1}]
    assert set(SITES[make_order(name="mixed")[:32]]) == {0, 1}
