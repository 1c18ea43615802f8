"""The table that `sweep` prints, its progress lines and its HTML report."""

import logging

import numpy as np
import pytest
from fake_sweeps import write_fake_sweep
from helpers import collect_csv_rows, invoke_cli, run_collect

from tta_bench.cli import console
from tta_bench.collect import figures
from tta_bench.collect.report.summary import render_summary
from tta_bench.collect.results import load_results
from tta_bench.collect.stored_reports import hash_report_inputs
from tta_bench.core.progress import track_progress
from tta_bench.storage.output_directory import OutputDirectory


def rerun_sweep(directory, *options):
    result = invoke_cli(
        "sweep", directory / "small.yaml", "--data", directory / "data", "--out", directory / "out", *options
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def load_sweep(directory):
    return load_results(OutputDirectory(directory / "out"))[0]


def find_row(table, title):
    return next(line.split() for line in table.splitlines() if line.startswith(f"{title} "))


def test_summary_has_the_scores_of_collect_and_the_share_of_flipped_predictions(completed_sweep):
    results = load_sweep(completed_sweep)
    cells = {(row["algorithm"], row["target"], row["metric"]): row for row in collect_csv_rows(completed_sweep / "out")}
    expected = ["T3A", *(f"{float(cells['t3a', target, 'auc']['mean']):.1f}" for target in "AB")]
    for metric in ("auc", "f1"):
        cell, source_cell = cells["t3a", "average", metric], cells["source", "average", metric]
        change = float(cell["mean"]) - float(source_cell["mean"])
        expected += [f"{float(cell['mean']):.1f}", "±", f"{float(cell['std']):.1f}", f"{change:+.2f}"]
    default_index = results.get_algorithm_grid("t3a").default
    runs = [results.load_predictions(entry.key) for entry in results.get_entries("tiny", "shuffled", "t3a")]
    shares = [np.mean(run.probabilities[default_index].argmax(1) != run.unadapted.argmax(1)) for run in runs]
    expected.append(f"{100 * np.mean(shares):.1f}")
    assert [word for word in find_row(render_summary(results, 80), "T3A") if word not in "!="] == expected


@pytest.mark.parametrize(("line_width", "expected_titles"), [(80, ["A", "B"]), (66, [])])
def test_summary_fits_line_width_by_leaving_out_targets(completed_sweep, line_width, expected_titles):
    table = render_summary(load_sweep(completed_sweep), line_width)
    assert max(map(len, table.splitlines())) <= line_width
    assert find_row(table, "Method") == ["Method", *expected_titles, "Mean", "Change", "Mean", "Change", "Flipped"]


def test_sweep_prints_tests_only_with_details(completed_sweep_copy):
    summary = rerun_sweep(completed_sweep_copy)
    assert summary.count("Method") == 1
    assert "t-test" not in summary
    assert rerun_sweep(completed_sweep_copy, "--details") == run_collect(completed_sweep_copy / "out")
    assert not (completed_sweep_copy / "out/reports").exists()


def test_report_is_written_again_only_when_its_inputs_change(completed_sweep_copy, monkeypatch):
    plot_calls = []
    monkeypatch.setattr(figures, "plot_figures", lambda *arguments: plot_calls.append(arguments) or [])
    path = completed_sweep_copy / "out/reports/small.html"
    for _ in range(2):
        assert rerun_sweep(completed_sweep_copy, "--html").endswith(f"Report: {path}\n")
    assert len(plot_calls) == 1
    assert path.read_text().startswith(run_collect(completed_sweep_copy / "out", "--format", "html"))
    rerun_sweep(completed_sweep_copy, "--html", "--set", "algorithms=[source]")
    assert "T3A" not in path.read_text()


def test_stored_summary_is_printed_only_for_the_same_rows_and_width(completed_sweep_copy, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    expected = rerun_sweep(completed_sweep_copy)
    assert rerun_sweep(completed_sweep_copy) == expected
    monkeypatch.setenv("COLUMNS", "66")
    assert rerun_sweep(completed_sweep_copy) != expected
    assert "T3A" not in rerun_sweep(completed_sweep_copy, "--set", "algorithms=[source]")


def test_hash_of_report_inputs_covers_records(tmp_path):
    write_fake_sweep(tmp_path / "out")
    results = load_sweep(tmp_path)
    hashes = [hash_report_inputs(results)]
    key = next(iter(results.records))
    results.records[key].predictions_hash = "other"
    hashes.append(hash_report_inputs(results))
    results.output_directory.get_record_path(key).unlink()
    hashes.append(hash_report_inputs(load_sweep(tmp_path)))
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(("name", "expected"), [("../a b/c", "a-b-c.html"), ("..", "sweep.html")])
def test_report_path_stays_in_reports_directory(tmp_path, name, expected):
    assert OutputDirectory(tmp_path).get_report_path(name) == tmp_path / "reports" / expected


@pytest.mark.parametrize(("interval_seconds", "expected_counts"), [(3600, [8]), (0, [2, 4, 6, 8])])
def test_progress_lines_precede_end_of_stage_only_after_interval(
    monkeypatch, capsys, interval_seconds, expected_counts
):
    monkeypatch.setattr(console, "_MIN_PROGRESS_INTERVAL_SECONDS", interval_seconds)
    with console.log_to_console(logging.INFO, allow_progress_bars=False):
        list(track_progress(range(8), "adapt"))
    assert capsys.readouterr().err.splitlines() == [f"adapt: {count}/8" for count in expected_counts]


def test_summary_keeps_synthetic_notice_marks_and_missing_runs(tmp_path):
    def copy_source_predictions(record, predictions):
        if record.algorithm == "t3a":
            predictions.probabilities[:] = predictions.unadapted
            record.runs[0].metrics = record.unadapted

    write_fake_sweep(tmp_path / "out", synthetic=True, edit=copy_source_predictions)
    results = load_sweep(tmp_path)
    results.output_directory.get_record_path(results.get_entries("tiny", "shuffled", "tent")[0].key).unlink()
    table = render_summary(load_sweep(tmp_path), 80)
    assert "SYNTHETIC DATA" in table
    assert "Missing (not run): tent on A, seed 0" in table
    assert "(n=1)" in find_row(table, "tent")
    assert "=" in find_row(table, "t3a")
    assert "Under 1% flipped on tiny: t3a." in table
