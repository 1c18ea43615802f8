"""`tta-bench leaderboard`, on generated images in the publishers' layouts."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ENVIRONMENT, assert_input_error, invoke_cli
from leaderboard_trees import write_bus_bra, write_ham10000, write_pacs
from scipy import stats

import tta_bench
from tta_bench.algorithms import algorithms
from tta_bench.leaderboard import export
from tta_bench.leaderboard.planning import LeaderboardRequest, plan_leaderboard
from tta_bench.leaderboard.tasks import RANKING, STREAMS, TASKS
from tta_bench.storage.output_directory import OutputDirectory

SMALL_OVERRIDES = [
    *("backbones=tiny", "image_size=16", "seeds=[0, 1]", "train.steps=4", "train.batch_size=8", "train.lr=0.01"),
    *("algorithms=[source, norm, t3a]", "pacs:algorithms=[source]", "pacs:seeds=[0]", "breast:target_images=10"),
    *("streams:streams=[shuffled, sorted]", "streams:algorithms=[source, t3a]", "streams:seeds=[0]"),
    "skin:train.rotation=5",
]
PLUGIN = """
from tta_bench.algorithms import algorithms

@algorithms.register("leaderboard-plugin")
class Plugin(algorithms["source"]):
    pass
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for write_dataset in (write_ham10000, write_bus_bra, write_pacs):
        write_dataset(directory)
    return directory


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory, data_directory):
    directory = tmp_path_factory.mktemp("out")
    options = ["--study=ranking,streams", "--launcher=inline", *(f"--set={override}" for override in SMALL_OVERRIDES)]
    built_in = {name: algorithms[name] for name in algorithms if algorithms[name].__module__.startswith("tta_bench.")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithms, "_entries", built_in)  # captions would list the plugins of earlier tests
        result = invoke_cli("leaderboard", "--data", data_directory, "--out", directory, *options)
    assert result.exit_code == 0, result.output
    return directory, result


@pytest.fixture
def records_copy(completed_run, tmp_path):
    """An output directory with nothing but the plans and the records."""
    for name in ("sweeps", "records"):
        shutil.copytree(completed_run[0] / name, tmp_path / name)
    return tmp_path


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(export.CaptionedFigure, "save", lambda *arguments: None)


def write_report(directory, *options):
    result = invoke_cli("leaderboard", "--out", directory, "--report-only", *options)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def read_ranking(directory, subset=""):
    return pd.read_csv(directory / "leaderboard" / subset / "leaderboard.csv", index_col="algorithm")


def load_ranking_scores(directory, *metrics):
    scores = tta_bench.load_scores(directory, metrics=metrics)
    return scores[scores["sweep"].str.match("leaderboard-(skin|breast)")]


def plan_skin_task(data_directory, output_directory, **options):
    request = LeaderboardRequest(tasks=[TASKS["skin"]], **options)
    return {
        plan.sweep.name: plan for plan in plan_leaderboard(request, data_directory, OutputDirectory(output_directory))
    }


@pytest.mark.parametrize("metric", ["auc", "pairwise-auc", "f1"])
def test_ranking_has_mean_worst_and_interval_of_changes_over_medical_shifts(completed_run, metric):
    scores = load_ranking_scores(completed_run[0], metric)
    means = scores.groupby(["algorithm", "target"])[metric].mean()
    ranking = read_ranking(completed_run[0])
    for algorithm in ("norm", "t3a"):
        changes = means[algorithm] - means["source"]
        assert len(changes) == 5
        assert changes.std() > 0
        expected = [changes.mean(), changes.min(), *stats.ttest_1samp(changes, 0).confidence_interval()]
        actual = ranking.loc[algorithm, [f"{metric}_{name}" for name in ("mean", "worst", "low", "high")]]
        np.testing.assert_allclose(actual.astype(float), expected, atol=1e-5)
    assert list(ranking["rank"]) == [1, 2, 3]
    assert ranking["auc_mean"].is_monotonic_decreasing


def test_absent_data_is_left_out_with_warning(completed_run):
    assert "Leaving out the task glaucoma" in completed_run[1].stderr
    assert "The task breast runs without BUSI, BUSIS, UDIAT" in completed_run[1].stderr


@pytest.mark.parametrize(
    "phrase",
    [
        "Tasks left out: dr, glaucoma, fetal.",
        "The backbone tiny is not one of the protocol's.",
        "Settings: 2 seed(s), not 3; train.rotation 5.0, not 180 (skin); image_size 16, not 224; train.steps",
        "train.steps 4, not 1000; train.batch_size 8, not 64; train.lr 0.01, not 1e-4. Targets",
        "Left out of streams: correlated, prevalence, mixed, continual.",
        "Targets left out: BUSI, BUSIS, UDIAT.",
        "source vidir_modern 18 of 2987",
        "BUSBRA-Logiq7 10 of 902",
        "Methods left out, or not applicable to this backbone: cmf",
    ],
)
def test_caption_states_each_reduction(completed_run, phrase):
    assert phrase in " ".join(completed_run[1].stdout.split())


def test_pacs_table_has_accuracy_beside_published_row(completed_run):
    table = pd.read_csv(completed_run[0] / "leaderboard/pacs.csv", index_col="algorithm")
    scores = tta_bench.load_scores(completed_run[0], sweep="leaderboard-pacs-tiny", metrics="accuracy")
    assert table.loc["source", scores["target"]].tolist() == pytest.approx(scores["accuracy"].tolist())
    assert table.loc["DomainBed's ERM", ["sketch", "average"]].tolist() == [79.3, 85.5]


def test_stream_table_has_mean_and_worst_change_on_each_stream(completed_run):
    table = pd.read_csv(completed_run[0] / "leaderboard/streams.csv").query("algorithm == 't3a' and metric == 'auc'")
    scores = tta_bench.load_scores(completed_run[0]).query("sweep.str.startswith('stream') and algorithm == 't3a'")
    changes = (scores["auc"] - scores["unadapted_auc"]).groupby(scores["stream"]).agg(["mean", "min"])
    assert list(table["stream"]) == ["shuffled", "sorted", "shuffled, batch 1"]
    np.testing.assert_allclose(table[["mean", "worst"]], changes.loc[table["stream"]], atol=1e-5)


def test_report_needs_only_records_and_no_torch(completed_run, records_copy):
    command = [sys.executable, "-X", "importtime", "-m", "tta_bench", "leaderboard", "--report-only", "--out"]
    process = subprocess.run([*command, records_copy], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    expected, actual = (
        {path.name: path.read_bytes() for path in (directory / "leaderboard").iterdir()}
        for directory in (completed_run[0], records_copy)
    )
    assert actual == expected
    assert {"leaderboard.md", "leaderboard.tex", "leaderboard.html", "heat-map-tiny.png", "heat-map-tiny.pdf"} < {
        *actual
    }


@pytest.mark.usefixtures("without_figures")
def test_algorithm_without_one_run_is_ranked_only_on_complete_subsets(records_copy):
    scores = load_ranking_scores(records_copy)
    (key,) = scores.query("algorithm == 'norm' and target == 'rosendahl' and seed == 1")["key"]
    OutputDirectory(records_copy).get_record_path(key).unlink()
    assert "Runs without a score (not run): norm 1." in write_report(records_copy)
    ranking = read_ranking(records_copy)
    assert (ranking.index[-1], list(ranking["shift_count"])) == ("norm", [5, 5, 4])
    assert list(ranking["rank"].fillna(0)) == [1, 2, 0]
    for option, subset, shift_count in (("--task=breast", "breast", 2), ("--report-seed=0", "seed-0", 5)):
        write_report(records_copy, option)
        assert read_ranking(records_copy, subset)["rank"].notna().all()
        assert set(read_ranking(records_copy, subset)["shift_count"]) == {shift_count}


@pytest.mark.usefixtures("without_figures")
def test_missing_predictions_remove_only_pairwise_auc(completed_run, records_copy):
    key = load_ranking_scores(records_copy).query("algorithm == 'norm'")["key"].iloc[0]
    OutputDirectory(records_copy).get_record_path(key).with_suffix(".npz").unlink()
    assert "(predictions missing or damaged): norm 1." in write_report(records_copy)
    expected = read_ranking(completed_run[0])
    expected.loc["norm", expected.columns.str.startswith("pairwise")] = np.nan
    pd.testing.assert_frame_equal(read_ranking(records_copy), expected)


def test_default_plan_has_every_applicable_algorithm_at_its_default(data_directory, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(PLUGIN)
    try:
        plans = plan_skin_task(data_directory, tmp_path, plugins=[str(plugin_path)], excluded_algorithms=["memo"])
        expected = set(algorithms) - {"memo"}
    finally:
        algorithms.unregister_module(algorithms["leaderboard-plugin"].__module__)
    names = {name: {grid.algorithm for grid in plan.algorithm_grids} for name, plan in plans.items()}
    assert "leaderboard-plugin" in expected
    assert names == {
        "leaderboard-skin-resnet50": expected,
        "leaderboard-skin-dinov2-s": expected - {"norm", "norm-prior"},
    }
    assert {len(grid.settings) for plan in plans.values() for grid in plan.algorithm_grids} == {1}


def test_stream_study_shares_models_and_shuffled_records_with_ranking(data_directory, tmp_path):
    overrides = ["backbones=resnet50", "ranking:algorithms=[source, norm, tent, t3a, funotta, lame, rotta, steady]"]
    ranking, streams, _ = plan_skin_task(
        data_directory, tmp_path, studies=[RANKING, STREAMS], overrides=overrides
    ).values()
    assert {entry.key for entry in ranking.entries} == {
        entry.key for entry in streams.entries if entry.stream == "shuffled"
    }


def test_backbone_label_selects_protocol_training(data_directory, tmp_path):
    (plan,) = plan_skin_task(data_directory, tmp_path, overrides=["backbones=dinov2-s", "algorithms=source"]).values()
    assert plan.indexes[0].training == "1000 steps at batch 64 (AdamW, 50 warm-up steps, layer decay 0.9)"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--task=skins", "unknown task 'skins'"),
        ("--study=stream", "unknown study 'stream'"),
        ("--exclude=mem", "unknown algorithm 'mem'"),
        ("--set=pac:seeds=[0]", "unknown task or study 'pac'"),
        ("--set=dataset.name=demo", "the leaderboard sets dataset.name itself"),
        ("--task=fetal", "has no data for these studies and the tasks fetal"),
        ("--report-only", "takes no --study, --set"),
    ],
)
def test_invalid_option_is_rejected(data_directory, tmp_path, option, message):
    arguments = "--data", data_directory, "--out", tmp_path, "--set=backbones=tiny", option
    assert message in assert_input_error("leaderboard", *arguments)


def test_report_of_task_without_results_is_rejected(records_copy):
    message = assert_input_error("leaderboard", "--out", records_copy, "--report-only", "--task=dr")
    assert "has no result of `tta-bench leaderboard` on the tasks dr" in message


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize(("task", "is_disclosed"), [("breast", True), ("skin", False)])
def test_table_says_where_target_labels_chose_the_design_of_steady(data_directory, tmp_path, task, is_disclosed):
    options = [f"--set={override}" for override in (*SMALL_OVERRIDES, "algorithms=[source, steady]", "seeds=[0]")]
    arguments = "--data", data_directory, "--out", tmp_path, "--task", task, "--launcher=inline"
    result = invoke_cli("leaderboard", *arguments, *options)
    assert "Steady" in result.stdout, result.output
    assert ("chosen with target labels" in result.stdout) == is_disclosed
