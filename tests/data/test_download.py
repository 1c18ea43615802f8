"""The dataset download, against a server on the loopback interface. No test uses the publisher's address."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from helpers import assert_input_error, collect_csv_rows, invoke_cli, make_image

from tta_bench.data import download
from tta_bench.data.download import RemoteFile
from tta_bench.data.readers import medmnist
from tta_bench.resources import list_shipped_sweeps
from tta_bench.sweep.config import read_sweep

PUBLISHED_FILES = dict(medmnist.REMOTE_FILES)


def make_archive():
    arrays, buffer = {}, io.BytesIO()
    for split, seeds in {"train": range(48), "val": range(48, 56), "test": range(56, 72)}.items():
        arrays[f"{split}_images"] = np.stack([make_image(2 * seed, seed % 8, 28) for seed in seeds])
        arrays[f"{split}_labels"] = np.array([[seed % 8] for seed in seeds], np.uint8)
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


ARCHIVE = make_archive()


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        if self.server.status is None:
            self.rfile.read()  # sends nothing until the client disconnects
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(ARCHIVE)))
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Replaces every MedMNIST address with that of a server, whose `status` and `content` a test may change."""
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.status, server.content, server.request_count = 200, ARCHIVE, 0
        url, md5 = f"http://127.0.0.1:{server.server_port}/archive", hashlib.md5(ARCHIVE).hexdigest()
        monkeypatch.setattr(medmnist, "REMOTE_FILES", {name: RemoteFile(name, url, md5) for name in PUBLISHED_FILES})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def make_sweep_arguments(directory, *overrides):
    options = [f"--set={override}" for override in ("seeds=[0]", "train={steps: 2, batch_size: 8}", *overrides)]
    return "sweep", "medmnist", "--data", directory / "data", "--out", directory / "out", "--launcher=inline", *options


def test_shipped_sweep_downloads_once_and_scores_every_corruption(tmp_path, server):
    for _ in range(2):
        result = invoke_cli(*make_sweep_arguments(tmp_path), "--no-html")
        assert result.exit_code == 0, result.output
    assert server.request_count == 1
    assert [path.read_bytes() for path in (tmp_path / "data").iterdir()] == [ARCHIVE]
    rows = collect_csv_rows(tmp_path / "out")
    assert len({(row["algorithm"], row["target"]) for row in rows if row["target"] != "average"}) == 7 * 5


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [
        (404, b"", "HTTP Error 404"),
        (200, ARCHIVE[::-1], "its MD5 checksum is"),
        (200, ARCHIVE[:1000], "its MD5 checksum is"),
        (None, b"", "timed out"),
    ],
    ids=["not found", "other content", "truncated", "no response"],
)
def test_failed_download_names_cause_and_writes_no_file(tmp_path, server, monkeypatch, status, content, cause):
    server.status, server.content = status, content
    if status is None:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    result = invoke_cli(*make_sweep_arguments(tmp_path))
    assert result.exit_code == 1
    assert f"failed: {cause}" in result.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_existing_file_in_any_directory_is_kept(tmp_path, server):
    path = tmp_path / "data/downloads/bloodmnist.npz"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"not an archive")
    assert "not a readable .npz file" in assert_input_error(*make_sweep_arguments(tmp_path))
    assert (path.read_bytes(), server.request_count) == (b"not an archive", 0)


def test_check_dry_run_and_unset_key_do_not_download(tmp_path, server):
    assert_input_error("check", "medmnist", "--data", tmp_path / "data")
    assert_input_error(*make_sweep_arguments(tmp_path), "--dry-run")
    assert_input_error(*make_sweep_arguments(tmp_path, "dataset.download=false"))
    assert server.request_count == 0


@pytest.mark.parametrize("override", ["dataset.options.size=64", "dataset.name=ham10000"])
def test_dataset_without_download_is_rejected(tmp_path, override):
    assert "has no download" in assert_input_error(*make_sweep_arguments(tmp_path, override))


def test_only_one_shipped_sweep_downloads():
    assert [name for name in list_shipped_sweeps() if read_sweep(name).dataset.download] == ["medmnist"]


def test_bloodmnist_has_publishers_address_and_checksum():
    assert PUBLISHED_FILES["bloodmnist.npz"][1:] == (
        "https://zenodo.org/records/10519652/files/bloodmnist.npz?download=1",
        "7053d0359d879ad8a5505303e11de1dc",
    )
