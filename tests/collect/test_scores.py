import shutil
from dataclasses import replace

import numpy as np
import pytest
from fake_sweeps import GRIDS, load_sweep, make_grid, make_site, make_site_file, write_fake_sweep
from helpers import ROOT, collect_csv_rows
from PIL import Image
from sklearn.metrics import accuracy_score, roc_auc_score

from tta_bench.collect.predictions import find_site_indices, load_predictions
from tta_bench.collect.scores import COST_COLUMNS, load_scores
from tta_bench.core.errors import InputError


def test_load_scores_has_one_row_per_run_and_reproduces_the_table(fake_output):
    scores = load_scores(fake_output)
    identity = ["sweep", "dataset", "source", "backbone", "stream", "algorithm", "settings_index", "target", "seed"]
    assert len(scores.drop_duplicates(identity)) == len(scores) == 5 * 3 * 2
    assert scores[scores["algorithm"] == "tent"].groupby("settings_index")["lr"].max().tolist() == [0.1, 0.01, 0.001]
    means = scores[scores["is_default"]].groupby(["algorithm", "target"])[["auc", "f1"]].mean()
    for row in collect_csv_rows(fake_output):
        if row["target"] != "average":
            assert means.loc[(row["algorithm"], row["target"]), row["metric"]] == pytest.approx(float(row["mean"]))


def test_load_scores_includes_source_validation_only_on_request(fake_output):
    assert set(load_scores(fake_output)["target"]) == {"A", "B", "C"}
    assert (load_scores(fake_output, include_source_validation=True)["role"] == "validation").sum() == 3 * 2


def test_load_scores_omits_stale_and_missing_records_with_a_warning(tmp_path, caplog):
    write_fake_sweep(tmp_path)
    (tmp_path / "records" / f"{load_scores(tmp_path)['key'][0]}.json").unlink()
    write_fake_sweep(tmp_path, [make_grid("tent", version="2")], name="later", planned_at=1)
    assert load_scores(tmp_path, sweep="fake")["algorithm"].value_counts().to_dict() == {"t3a": 6, "source": 5}
    assert "1 record(s): not run" in caplog.text
    assert "8 record(s): stale" in caplog.text


def test_loaders_expand_the_home_directory(fake_output, monkeypatch):
    monkeypatch.setenv("HOME", str(fake_output.parent))
    assert len(load_scores(f"~/{fake_output.name}")) == 30
    assert len(load_predictions(f"~/{fake_output.name}", algorithm="t3a", target="A", seed=0)) == 21


def test_load_scores_is_empty_without_records(tmp_path):
    shutil.rmtree(write_fake_sweep(tmp_path, GRIDS[:1]) / "records")
    assert load_scores(tmp_path, metrics="accuracy")[["algorithm", "auc", "accuracy"]].empty


def test_load_scores_prefixes_a_setting_that_is_named_like_a_column(tmp_path):
    scores = load_scores(write_fake_sweep(tmp_path, [make_grid("mine", [{"seed": 7}])], seeds=[0]))
    assert (set(scores["seed"]), set(scores["settings_seed"])) == ({0}, {7})


def test_first_release_records_load_with_empty_costs():
    scores = load_scores(ROOT / "tests/version_1/output")
    assert scores["auc"].notna().all()
    assert scores[list(COST_COLUMNS)].isna().all(axis=None)


def test_load_predictions_reproduces_scores_and_joins_paths(completed_sweep):
    output_directory = completed_sweep / "out"
    scores = load_scores(output_directory, metrics=["accuracy"]).set_index(["algorithm", "target", "seed"])
    for run in scores.sort_index().loc["t3a", "A", 1].itertuples():
        settings_index = None if run.is_default else run.settings_index
        frame = load_predictions(output_directory, algorithm="t3a", target="A", seed=1, settings_index=settings_index)
        probabilities = frame[["probability_0", "probability_1", "probability_2"]].to_numpy()
        assert 100 * roc_auc_score(frame["label"], probabilities, multi_class="ovr") == pytest.approx(run.auc)
        predicted = probabilities.argmax(axis=1).astype(str)
        assert 100 * accuracy_score(frame["label"], predicted) == pytest.approx(run.accuracy)
    assert frame["path"].nunique() == 33
    assert [path.split("/")[-2] for path in frame["path"]] == frame["label"].tolist()
    assert Image.open(frame["path"][0]).size == (32, 32)


def test_load_predictions_is_in_order_of_arrival_with_metadata(fake_output):
    frame = load_predictions(fake_output, algorithm="t3a", target="B", seed=1)
    order = np.random.default_rng(1).permutation(21)
    assert frame["path"].tolist() == [f"B/{index}.png" for index in order]
    assert frame["sex"].tolist() == ["FM"[index % 2] for index in order]


def test_load_predictions_works_without_site_files(tmp_path):
    shutil.rmtree(write_fake_sweep(tmp_path, GRIDS[:1]) / "sites")
    frame = load_predictions(tmp_path, algorithm="source", target="A", seed=0)
    assert frame["path"].isna().all()
    assert frame["label"].value_counts().to_dict() == {"0": 8, "1": 7, "2": 6}


def test_old_record_joins_each_duplicate_file_to_its_own_row(fake_output):
    results, site_file = load_sweep(fake_output), make_site_file(make_site("A"))
    predictions = results.load_predictions(results.entries[0].key)
    site_file.file_hashes[[1, 2, 20]] = site_file.file_hashes[0]  # image 20 has another label
    old = replace(predictions, images=site_file.file_hashes[predictions.site_indices], site_indices=None)
    indices = find_site_indices(old, site_file)
    assert sorted(indices) == list(range(21))
    assert (site_file.labels[indices] == old.labels).all()
    assert (site_file.file_hashes[indices] == old.images).all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"algorithm": "tnet"}, "unknown algorithm 'tnet'; did you mean 'tent'"),
        ({"seed": 5}, "unknown seed '5'; choose from 0, 1"),
        ({"settings_index": 3}, "settings_index is 3; tent has the indices 0 to 2"),
        ({"source": None}, r"pass source= one of \['B', 'C'\]"),
    ],
)
def test_load_predictions_names_the_invalid_argument(all_pairs_output, arguments, expected):
    with pytest.raises(InputError, match=expected):
        load_predictions(all_pairs_output, **{"algorithm": "tent", "target": "A", "seed": 0, "source": "B"} | arguments)
