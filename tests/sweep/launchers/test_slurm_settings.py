"""The parts of the Slurm launcher that need no cluster."""

import pytest
from helpers import assert_input_error, write_sweep

from tta_bench.core.errors import InputError
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.launchers.slurm.cluster import parse_minutes
from tta_bench.sweep.launchers.slurm.tasks import merge_batches


def test_missing_slurm_commands_are_reported(tmp_path, data_directory, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = write_sweep(tmp_path), "--data", data_directory, "--out", tmp_path / "out", "--launcher", "slurm"
    assert "scontrol is not on the PATH" in assert_input_error("sweep", *arguments)


@pytest.mark.parametrize(
    ("duration", "expected"), [("00:30:00", 30), ("2-01:05:59", 2945), ("UNLIMITED", None), ("", None)]
)
def test_parse_minutes(duration, expected):
    assert parse_minutes(duration) == expected


@pytest.mark.parametrize(("max_task_count", "expected_lengths"), [(99, [1, 3, 10]), (8, [1, 3, 4]), (3, [1, 1, 1])])
def test_merge_batches_keeps_each_job_once_in_its_group(max_task_count, expected_lengths):
    groups = [[[index] for index in range(length)] for length in (1, 3, 10)]
    merged_groups = merge_batches(groups, max_task_count)
    assert list(map(len, merged_groups)) == expected_lengths
    assert [sorted(*batch for batch in group) for group in merged_groups] == [list(range(n)) for n in (1, 3, 10)]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"time": "5"}, "set slurm.minutes"),
        ({"--array": "1"}, "'array' is reserved"),
        ({"-p": "gpu"}, "not the long name"),
        ({"comment": "a\nb"}, "line break"),
    ],
)
def test_invalid_sbatch_options_are_refused(tmp_path, options, expected_message):
    with pytest.raises(InputError, match=f"slurm.sbatch_options: .*{expected_message}"):
        read_sweep(write_sweep(tmp_path, slurm={"sbatch_options": options}))
