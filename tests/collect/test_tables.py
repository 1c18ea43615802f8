import json
import shutil
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import pytest
from fake_sweeps import GRIDS, TARGETS, load_sweep, make_grid, make_site, make_site_file, write_fake_sweep, write_scheme
from helpers import assert_input_error, collect_csv_rows, run_collect
from scipy import stats
from sklearn.metrics import accuracy_score, roc_auc_score

from tta_bench.collect.bootstrap import Bootstrap
from tta_bench.collect.predictions import load_predictions
from tta_bench.collect.scores import load_scores
from tta_bench.collect.significance import compute_delong_test
from tta_bench.collect.table_layout import format_interval, format_signed
from tta_bench.records import Predictions
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import write_site_file
from tta_bench.storage.sweep_index import ImportedModel


def collect_table(output_directory, *options):
    (table,) = json.loads(run_collect(output_directory, "--format", "json", *options))
    return table


def get_means(table, algorithm, metric="auc"):
    return {c["target"]: c["mean"] for c in table["cells"] if (c["algorithm"], c["metric"]) == (algorithm, metric)}


def load_default_auc(output_directory, algorithm):
    scores = load_scores(output_directory)
    return scores[scores["is_default"] & (scores["algorithm"] == algorithm)].set_index(["source", "target", "seed"])[
        "auc"
    ]


def test_cells_match_recomputation_from_stored_predictions(completed_sweep):
    output_directory = completed_sweep / "out"
    rows = collect_csv_rows(output_directory, "--metric", "auc,accuracy", "--algorithm", "t3a")
    cells = {(row["target"], row["metric"]): row for row in rows}
    functions = {
        "auc": lambda labels, probabilities: roc_auc_score(labels, probabilities, multi_class="ovr"),
        "accuracy": lambda labels, probabilities: accuracy_score(labels, probabilities.argmax(axis=1)),
    }
    for metric, function in functions.items():
        values = {"A": [], "B": []}
        for entry in load_sweep(output_directory).get_entries("tiny", "shuffled", "t3a"):
            arrays = np.load(output_directory / "records" / f"{entry.key}.npz")
            values[entry.target].append(100 * function(arrays["labels"], arrays["probabilities"][2]))
        values["average"] = list(map(fmean, zip(values["A"], values["B"], strict=True)))
        for target, by_seed in values.items():
            actual = [float(cells[target, metric][key]) for key in ("mean", "std", "n")]
            assert actual == pytest.approx([fmean(by_seed), stdev(by_seed), 3], abs=1e-5)


def test_missing_runs_are_listed_and_excluded_from_pairs(tmp_path):
    for entry in load_sweep(write_fake_sweep(tmp_path, seeds=[0, 1, 2])).get_entries("tiny", "shuffled", "t3a"):
        if entry.target == "A" and entry.seed:
            (tmp_path / "records" / f"{entry.key}.json").unlink()
    report = run_collect(tmp_path)
    assert "Missing (not run): t3a on A, seed 1; t3a on A, seed 2" in report
    row = next(line for line in report.splitlines() if line.startswith("t3a"))
    assert (row.count("(n=1)"), row.count("±")) == (4, 4)
    assert {each["pairs"] for each in collect_table(tmp_path)["against_source"] if each["method"] == "t3a"} == {7}


@pytest.mark.parametrize(
    "options",
    [["--format", "html"], ["--bootstrap", 5], *(["--report", name] for name in ("cost", "classes", "recalibration"))],
)
def test_sweep_without_records_reports_them_as_missing(tmp_path, options):
    shutil.rmtree(write_fake_sweep(tmp_path, targets=TARGETS[:1], seeds=[0]) / "records")
    assert "Missing (not run)" in run_collect(tmp_path, *options)


def test_average_excludes_target_with_undefined_metric(tmp_path):
    table = collect_table(write_fake_sweep(tmp_path, targets=[*TARGETS[:2], make_site("One", (5, 0, 0))]))
    auc, f1 = get_means(table, "t3a"), get_means(table, "t3a", "f1")
    assert auc["average"] == pytest.approx(fmean([auc["A"], auc["B"]]))
    assert f1["average"] == pytest.approx(fmean([f1["A"], f1["B"], f1["One"]]))


def test_ranks_follow_the_direction_of_each_metric(fake_output):
    table = collect_table(fake_output, "--metric", "auc,brier")
    for metric, sign in (("auc", -1), ("brier", 1)):
        cells = [cell for cell in table["cells"] if (cell["target"], cell["metric"]) == ("average", metric)]
        assert [cell["rank"] for cell in sorted(cells, key=lambda cell: sign * cell["mean"])] == [1, 2, None]


@pytest.mark.parametrize("images_per_patient", [1, 4])
def test_bootstrap_resamples_patients_and_has_binomial_width(images_per_patient):
    indices, probabilities = np.arange(800), np.tile([0.9, 0.1], (1, 800, 1))
    groups = indices // images_per_patient
    predictions = Predictions(probabilities, probabilities[0], indices // 4 % 2, indices, groups, indices * 0)
    samples = Bootstrap(2000).compute_samples("A", [predictions], 0, "accuracy")
    assert samples.std() == pytest.approx(50 / (800 / images_per_patient) ** 0.5, rel=0.06)


def test_best_average_gets_stars_unless_seeds_share_one_checkpoint(tmp_path):
    def improve_t3a(record, _):
        if record.algorithm == "t3a":
            record.runs[0].metrics = {
                name: value + 0.1 + 0.01 * record.seed for name, value in record.unadapted.items()
            }

    for one_model, expected in (([], {("t3a", "average", 2)}), (["tiny"], set())):
        table = collect_table(write_fake_sweep(tmp_path, GRIDS[::2], edit=improve_t3a, one_model=one_model))
        assert {
            (cell["algorithm"], cell["target"], cell["stars"]) for cell in table["cells"] if cell["stars"]
        } == expected


def test_bootstrap_intervals_contain_means_and_are_reproducible(fake_output):
    rows = collect_csv_rows(fake_output, "--bootstrap", 200, "--metric", "auc")
    assert all(float(row["low"]) < float(row["mean"]) < float(row["high"]) for row in rows)
    assert rows == collect_csv_rows(fake_output, "--bootstrap", 200, "--metric", "auc")


def test_change_that_rounds_to_zero_has_no_sign():
    assert [format_signed(value) for value in (-0.02, 0.02, 0, -0.06, 0.06)] == ["0.0", "0.0", "0.0", "-0.1", "+0.1"]
    assert format_interval((-0.02, 0.3)) == "[0.0, 0.3]"


def test_algorithm_and_target_options_select_and_order_without_changing_cells(fake_output):
    options = "--selection", "leave-one-out"
    whole = collect_table(fake_output, *options)
    table = collect_table(fake_output, *options, "--algorithm", "t3a,tent", "--target", "C", "--target", "A")
    assert list(dict.fromkeys(cell["algorithm"] for cell in table["cells"])) == ["t3a", "tent"]
    expected = {target: get_means(whole, "tent")[target] for target in "CA"}
    assert list(get_means(table, "tent")) == ["C", "A", "average"]
    assert get_means(table, "tent") == pytest.approx(expected | {"average": fmean(expected.values())})
    assert {cell["rank"] for cell in table["cells"]} == {1, 2}
    assert {(each["other"], each["targets"]) for each in table["against_source"]} == {("source", 2)}
    assert "Methods reported and ranked: 2 of 3." in table["caption"]


def test_baseline_option_tests_against_any_row(fake_output):
    table = collect_table(fake_output, "--baseline", "t3a", "--metric", "auc")
    comparisons = {each["method"]: each for each in table["against_source"]}
    assert list(comparisons) == ["source", "tent"]
    tent, t3a = (load_default_auc(fake_output, name) for name in ("tent", "t3a"))
    assert comparisons["tent"]["difference"] == pytest.approx((tent - t3a).mean())
    assert comparisons["tent"]["p_pairs"] == pytest.approx(stats.ttest_rel(tent, t3a).pvalue)
    assert "; against t3a" in run_collect(fake_output, "--baseline", "t3a")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--algorithm", "tnet"], "unknown --algorithm 'tnet'; did you mean 'tent'"),
        (["--target", "D"], "unknown --target 'D'; choose from A, B, C"),
        (["--baseline", "t3b"], "unknown --baseline 't3b'; did you mean 't3a'"),
        (["--group-by", "age"], "unknown metadata column 'age'; choose from sex"),
        (["--group-by", "sex", "--report", "cost"], "--group-by does not apply to --report cost"),
        (["--bootstrap", 9, "--report", "classes"], "--bootstrap does not apply to --report classes"),
        (["--average-over", "severities"], "has no corrupted target"),
        (["--metric", "referable-auc"], "five grades"),
        (["--published"], "--published: the paper has scores only"),
    ],
)
def test_invalid_option_is_refused_by_name(fake_output, options, expected):
    assert expected in assert_input_error("collect", fake_output, *options)


def test_group_by_scores_each_value_and_counts_its_images(fake_output):
    rows = collect_csv_rows(
        fake_output, "--group-by", "sex", "--metric", "auc", "--algorithm", "t3a", "--bootstrap", 20
    )
    cells = {(row["group"], row["target"]): row for row in rows}
    frames = [load_predictions(fake_output, algorithm="t3a", target="B", seed=seed) for seed in (0, 1)]
    for sex, image_count in (("F", 11), ("M", 10)):
        groups = [frame[frame["sex"] == sex] for frame in frames]
        areas = [roc_auc_score(each["label"], each.filter(like="probability"), multi_class="ovr") for each in groups]
        assert float(cells[sex, "B"]["mean"]) == pytest.approx(100 * fmean(areas))
        assert cells[sex, "B"]["images"] == str(image_count)
    assert "tiny, sex = F" in run_collect(fake_output, "--group-by", "sex")


def test_group_by_omits_sweeps_without_the_column(tmp_path):
    plain_site = make_site("Plain")
    write_fake_sweep(tmp_path, name="with metadata")
    write_fake_sweep(tmp_path, targets=[plain_site], name="without metadata")
    output_directory = OutputDirectory(tmp_path)
    output_directory.get_site_path(plain_site.key).unlink()
    write_site_file(output_directory, plain_site.key, replace(make_site_file(plain_site), metadata={}))
    assert {row["sweep"] for row in collect_csv_rows(tmp_path)} == {"with metadata", "without metadata"}
    assert {row["sweep"] for row in collect_csv_rows(tmp_path, "--group-by", "sex")} == {"with metadata"}


def test_delong_test_aligns_seeds_and_skips_targets_with_repeated_patients(tmp_path):
    def pair_images_of_b(record, predictions):
        if record.target == "B":
            predictions.groups[:] //= 2

    sites = [make_site(name, (12, 9)) for name in ("Home", "A", "B")]
    write_fake_sweep(tmp_path, GRIDS[::2], sites[1:], sites[:1], edit=pair_images_of_b)
    frames = [
        [load_predictions(tmp_path, algorithm=name, target="A", seed=seed).sort_values("path") for seed in (0, 1)]
        for name in ("t3a", "source")
    ]
    scores = [np.array([frame["probability_1"] for frame in seeds]) for seeds in frames]
    difference, p_value = compute_delong_test(*scores, frames[0][0]["label"].to_numpy(dtype=int))
    (comparison,) = collect_table(tmp_path, "--baseline", "source")["delong"]
    assert comparison["target"] == "A"
    assert (comparison["difference"], comparison["p"]) == pytest.approx((100 * difference, p_value))
    assert "DeLong's test against source" in run_collect(tmp_path, "--baseline", "source")


@pytest.mark.parametrize(
    ("diagnostics", "copies_source", "expected"),
    [
        ({"selected": 0, "updates": 0}, False, True),
        ({"selected": 0}, False, True),
        ({"selected": 5, "updates": 2, "equals_no_update_form": 1}, False, True),
        ({}, True, True),
        ({"selected": 0, "updates": 2, "equals_no_update_form": 0}, False, False),
    ],
)
def test_run_without_effect_is_marked(tmp_path, diagnostics, copies_source, expected):
    def edit(record, predictions):
        if (record.algorithm, record.target, record.seed) == ("t3a", "B", 1):
            record.runs[0].diagnostics, record.runs[0].metrics = diagnostics, record.unadapted
            if copies_source:
                predictions.probabilities[0] = predictions.unadapted

    table = collect_table(write_fake_sweep(tmp_path, GRIDS[::2], edit=edit))
    marked = {(cell["algorithm"], cell["target"]) for cell in table["cells"] if cell["no_effect"]}
    assert marked == ({("t3a", "B")} if expected else set())
    assert ("= No effect" in run_collect(tmp_path)) == expected


def test_caption_names_referable_classes_and_imported_model_input(tmp_path):
    sites = [make_site(name, [3] * 5) for name in ("Home", "A")]
    model = ImportedModel(preprocess="fundus", mean=[0.485, 0.456, 0.406], std=[0.5] * 3)
    classes = ["No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"]
    write_fake_sweep(tmp_path, GRIDS[:1], sites[1:], sites[:1], classes=classes, imported_models={"tiny": model})
    caption = collect_table(tmp_path, "--metric", "referable-auc")["caption"]
    assert "Referable classes: Moderate, Severe, Proliferate_DR." in caption
    assert (
        "fundus preprocessing and normalisation with mean (0.485, 0.456, 0.406) and standard deviation (0.5," in caption
    )


def test_kappa_is_refused_without_severity_order(tmp_path):
    write_fake_sweep(tmp_path, GRIDS[:1], graded=False)
    assert "dataset.grades" in assert_input_error("collect", tmp_path, "--metric", "kappa")
    assert "kappa" not in {row["metric"] for row in collect_csv_rows(tmp_path, "--metric", "all", "--target", "A")}


def test_pairwise_auc_footnote_names_rows_with_zero_probabilities(tmp_path):
    def round_to_votes(record, predictions):
        if record.algorithm == "tast":
            predictions.probabilities[:] = np.eye(3)[predictions.probabilities.argmax(axis=2)]

    write_fake_sweep(tmp_path, [GRIDS[0], make_grid("tast")], edit=round_to_votes)
    (note,) = collect_table(tmp_path, "--metric", "pairwise-auc")["notes"]
    assert note.startswith("Pairwise AUC: tast gave probabilities of exactly 0")


def test_leave_one_domain_out_is_one_table_with_a_column_per_held_out_site(tmp_path):
    table = collect_table(write_scheme(tmp_path, "leave-one-domain-out"))
    by_target = load_default_auc(tmp_path, "tent").groupby("target").mean()
    assert list(get_means(table, "tent")) == ["A", "B", "C", "average"]
    assert get_means(table, "tent") == pytest.approx({**by_target, "average": by_target.mean()})
    assert {cell["source"] for cell in table["cells"] if cell["target"] == "B"} == {"A + C"}
    assert {(each["pairs"], each["targets"]) for each in table["against_source"]} == {(6, 3)}


def test_caption_gives_sample_sizes_by_role_under_a_scheme(tmp_path):
    sites = [make_site("A", whole_size=90), make_site("B")]
    caption = collect_table(write_scheme(tmp_path, "all-pairs", sites, grids=GRIDS[:1]))["caption"]
    assert "sample of images: as a source, A 21 of 90; as a target, A 21 of 90." in caption


def test_footnote_names_a_default_that_the_rule_cannot_choose(tmp_path):
    write_fake_sweep(tmp_path, [make_grid("tent", GRIDS[1].settings, searched=2, default=2)], TARGETS[:1])
    table = collect_table(tmp_path, "--selection", "oracle")
    assert table["notes"] == ["The default of tent is outside its search, so this rule cannot choose it."]
    assert all(cell["setting"] != {"lr": 0.001} for cell in table["cells"])
    assert collect_table(tmp_path)["notes"] == []


def test_leave_one_out_caption_names_sites_that_trained_another_column(all_pairs_output, fake_output):
    notice = "For A, B, C, another column's model was trained on the scored site"
    assert notice in collect_table(all_pairs_output, "--selection", "leave-one-out")["caption"]
    assert "another column" not in collect_table(fake_output, "--selection", "leave-one-out")["caption"]


def test_all_pairs_has_source_by_target_matrix_and_tests_each_site_once(all_pairs_output):
    t3a, source = (load_default_auc(all_pairs_output, name) for name in ("t3a", "source"))
    options = "--metric", "auc", "--algorithm", "t3a"
    matrix = run_collect(all_pairs_output, *options, "--format", "markdown").split("source by target")[1]
    cells = [f"{t3a['B'][target].mean():.1f} ± {t3a['B'][target].std():.1f}" for target in "AC"]
    assert f"| B | {cells[0]} |  | {cells[1]} |" in matrix
    (comparison,) = collect_table(all_pairs_output, *options)["against_source"]
    assert comparison["p_targets"] == pytest.approx(
        stats.ttest_1samp((t3a - source).groupby("target").mean(), 0).pvalue
    )


@pytest.mark.parametrize(
    ("axis", "columns", "members"),
    [
        ("corruptions", ["A, severity 1", "A, severity 5", "B, severity 1", "B, severity 5"], ["A fog 5", "A snow 5"]),
        ("severities", ["A, fog", "A, snow", "B, fog", "B, snow"], ["A snow 1", "A snow 5"]),
    ],
)
def test_average_over_merges_corrupted_targets(corrupted_output, axis, columns, members):
    whole, means = (get_means(collect_table(corrupted_output, *each), "t3a") for each in ([], ["--average-over", axis]))
    assert list(means) == [*columns, "average"]
    assert means[columns[1]] == pytest.approx(fmean(whole[name] for name in members))
    assert means["average"] == pytest.approx(whole["average"])


def test_corruptions_of_one_site_count_as_the_same_patients(tmp_path):
    def predict_by_image(record, predictions):
        predictions.probabilities[:] = np.eye(3)[predictions.site_indices % 3]

    targets = [make_site(f"A fog {level}", base_site="A", corruption="fog", severity=level) for level in (1, 2, 3)]
    write_fake_sweep(tmp_path, GRIDS[::2], targets, edit=predict_by_image)
    table = collect_table(tmp_path, "--metric", "accuracy", "--bootstrap", 50)
    assert {(each["pairs"], each["targets"]) for each in table["against_source"]} == {(2, 1)}
    # Equal predictions on three corruptions must not narrow the interval of their average.
    assert len({(round(cell["low"], 6), round(cell["high"], 6)) for cell in table["cells"]}) == 1
