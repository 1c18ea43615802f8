"""The collector reads no more files than a request needs."""

from unittest.mock import Mock

from fake_sweeps import load_sweep

from tta_bench.collect import results
from tta_bench.collect.options import ReportOptions
from tta_bench.collect.predictions import load_predictions
from tta_bench.collect.table_builder import build_table_groups


def test_load_predictions_reads_records_of_its_seed_only(fake_output, monkeypatch):
    expected = {f"{entry.key}.json" for entry in load_sweep(fake_output).entries if entry.seed == 1}
    monkeypatch.setattr(results, "read_record", read_record := Mock(wraps=results.read_record))
    load_predictions(fake_output, algorithm="tent", target="A", seed=1)
    assert {call.args[0].name for call in read_record.call_args_list} == expected


def test_several_metrics_read_each_predictions_file_once(fake_output, monkeypatch):
    monkeypatch.setattr(results, "read_predictions", read_predictions := Mock(wraps=results.read_predictions))
    sweep = load_sweep(fake_output)
    build_table_groups(sweep, ReportOptions(metrics=["accuracy", "brier", "ece"]))
    assert read_predictions.call_count == sum(entry.role == "target" for entry in sweep.entries)
