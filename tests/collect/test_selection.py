import json

import numpy as np
import pytest
from fake_sweeps import load_sweep, write_fake_sweep, write_scheme
from helpers import assert_input_error, collect_csv_rows, run_collect

from tta_bench.collect.options import ReportOptions
from tta_bench.collect.table_builder import build_table_groups

RULES = ["default", "source-val", "leave-one-out", "oracle"]


def get_selected_indices(results, rule, criterion="auc", site="A"):
    """Return tent's settings index for each column of `site`, for the AUC and then the F1."""
    ((table,),) = build_table_groups(results, ReportOptions([rule], criterion))
    columns = [column for column in results.columns if column.site == site]
    return [table.rows[1].cells[column, metric].settings_index for metric in table.metrics for column in columns]


def set_scores(results, get_metrics):
    for record in results.records.values():
        for settings_index, run in enumerate(record.runs):
            run.metrics = get_metrics(record, settings_index) or run.metrics


@pytest.mark.parametrize("output", ["fake_output", "all_pairs_output", "corrupted_output"])
def test_only_oracle_depends_on_scores_of_the_scored_site(request, output):
    results, selections = load_sweep(request.getfixturevalue(output)), {rule: set() for rule in RULES}
    for best_index in (0, 2):
        set_scores(
            results,
            lambda record, index, best_index=best_index: (
                record.target.startswith("A") and dict.fromkeys(["auc", "f1"], 9.0 * (index == best_index))
            ),
        )
        for rule, seen in selections.items():
            seen.add(tuple(get_selected_indices(results, rule, "each")))
    assert [len(seen) for seen in selections.values()] == [1, 1, 1, 2]


def test_each_rule_selects_the_best_of_its_own_runs(fake_output):
    results = load_sweep(fake_output)
    best = {"A": 0, "B": 2, "C": 2, "source validation": 0}
    set_scores(results, lambda record, index: {"auc": float(index == best[record.target]), "f1": float(index == 2)})
    assert [get_selected_indices(results, rule)[0] for rule in RULES] == [1, 0, 2, 0]
    assert [get_selected_indices(results, "source-val", site=site)[0] for site in "BC"] == [0, 0]
    assert [get_selected_indices(results, "oracle", each) for each in ("auc", "f1", "each")] == [[0, 0], [2, 2], [0, 2]]


def test_tie_goes_to_default_despite_rounding_error_then_to_lowest_index(fake_output):
    results = load_sweep(fake_output)
    set_scores(results, lambda _, index: {"auc": 0.7 if index == 1 else 0.7 + 1e-15, "f1": float(index != 1)})
    assert get_selected_indices(results, "oracle", "each") == [1, 0]


def test_settings_that_failed_on_one_seed_are_not_selected(fake_output):
    results = load_sweep(fake_output)
    set_scores(results, lambda _, index: {"auc": [1, 0.1, 0.2][index], "f1": 0})
    results.records[results.get_entries("tiny", "shuffled", "tent")[0].key].runs[0].error = "not finite"
    assert get_selected_indices(results, "oracle") == [2, 2]


def test_criterion_each_minimizes_a_metric_where_lower_is_better(fake_output):
    def get_brier_scores(*options):
        rows = collect_csv_rows(fake_output, "--metric", "brier", "--algorithm", "tent", *options)
        return np.array([float(row["mean"]) for row in rows])

    best, default = get_brier_scores("--selection", "oracle", "--criterion", "each"), get_brier_scores()
    assert (best <= default).all()
    assert (best < default).any()


def test_source_val_reads_only_the_validation_images_of_the_same_source(tmp_path):
    def favor_index_by_source(record, _):
        for index, run in enumerate(record.runs):
            run.metrics["auc"] = float(index == (0 if record.source == ["B", "C"] else 2))

    results = load_sweep(write_scheme(tmp_path, "leave-one-domain-out", edit=favor_index_by_source))
    assert [get_selected_indices(results, "source-val", site=site)[0] for site in "ABC"] == [0, 2, 2]


def test_rule_without_runs_to_read_leaves_cell_empty_and_says_so(tmp_path, fake_output):
    write_fake_sweep(tmp_path, targets=load_sweep(fake_output).index.targets[:1])
    (table,) = json.loads(run_collect(tmp_path, "--selection", "leave-one-out", "--format", "json"))
    assert {cell["mean"] for cell in table["cells"] if cell["algorithm"] == "tent"} == {None}
    assert table["notes"] == [
        "tiny. No records for the rule leave-one-out to choose by (it needs a second target): tent on A."
    ]


def test_default_report_uses_no_target_labels_and_oracle_says_it_does(fake_output):
    assert {cell["selection"] for cell in collect_csv_rows(fake_output)} == {"default"}
    assert "CHOSEN WITH ITS LABELS" in run_collect(fake_output, "--selection", "oracle", "--format", "markdown")
    assert "did you mean 'oracle'" in assert_input_error("collect", fake_output, "--selection", "orcale")
