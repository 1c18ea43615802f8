"""`check` with the hashes that an earlier `check` cached."""

import shutil

import pytest
from helpers import invoke_cli, write_sweep

from tta_bench.data import identity_cache


@pytest.fixture
def run_check(tmp_path, data_directory, monkeypatch):
    """Return a function that runs `check`, and returns its output and the number of files that it decoded."""
    decoded_paths, identify_images = [], identity_cache.identify_images

    def record_paths(paths, *arguments):
        decoded_paths.extend(paths)
        return identify_images(paths, *arguments)

    def invoke_check(*options, output_directory=tmp_path / "out"):
        decoded_paths.clear()
        result = invoke_cli(
            "check", write_sweep(tmp_path), "--data", data_directory, "--out", output_directory, *options
        )
        return result.output, len(decoded_paths)

    monkeypatch.setattr(identity_cache, "identify_images", record_paths)
    return invoke_check


def test_check_decodes_only_changed_files_and_reports_their_faults(run_check, data_directory):
    expected, decoded_count = run_check()
    assert decoded_count == 81
    assert run_check() == (expected, 0)
    source_path, copied_path, truncated_path = (
        min(data_directory.glob(f"sites/{site}/0/*")) for site in ("Home", "A", "B")
    )
    shutil.copy2(source_path, copied_path)
    truncated_path.write_bytes(b"")
    expected, decoded_count = run_check()
    assert decoded_count == 2
    assert f"{copied_path} is a copy of {source_path}" in expected
    assert "B has 1 unreadable file(s)" in expected
    assert run_check() == (expected, 1)


def test_cache_is_not_used_after_preprocessing_or_code_changes_or_corruption(run_check, tmp_path, monkeypatch):
    expected = run_check()
    assert run_check("--set", "image_size=24") == expected
    monkeypatch.setattr(identity_cache, "_hash_decoding_code", lambda: "edited")
    assert run_check() == expected
    for path in (tmp_path / "out/cache/identities").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert run_check() == expected


def test_check_runs_where_cache_cannot_be_written(run_check, tmp_path):
    (tmp_path / "file").touch()
    assert run_check(output_directory=tmp_path / "file/out") == run_check()
