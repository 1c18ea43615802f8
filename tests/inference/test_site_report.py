"""The site report, the flags and `--skip-unreadable` of `tta-bench adapt`."""

import csv
import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from helpers import ROOT, assert_input_error, build_confident_model, invoke_cli
from PIL import Image

from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus
from tta_bench.evaluation.screening.screener import ImageScreener
from tta_bench.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from tta_bench.models.checkpoints import Checkpoint, CheckpointMetadata

INVALID_FLAGS = {"black.png": "blank", "white.png": "blank", "noise.png": "noise", "grid.png": "unlike_source"}


def write_fundus_images(directory, image_count, seed=1, camera=CAMERAS[0]):
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        draw_fundus(rng.random(), camera, 64, rng).save(directory / f"{index:02}.png")
    return directory


def write_invalid_images(directory):
    Image.new("RGB", (80, 64), "black").save(directory / "black.png")
    Image.new("RGB", (80, 64), "white").save(directory / "white.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)).save(directory / "noise.png")
    grid = np.kron(np.indices((4, 4)).sum(axis=0) % 2, np.ones((16, 16)))
    Image.fromarray((grid[..., None] * [0, 120, 255]).astype(np.uint8)).save(directory / "grid.png")
    return directory


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    """A checkpoint whose source is 40 generated fundus images."""
    directory, preprocessing = tmp_path_factory.mktemp("source"), Preprocessing(size=64)
    pixels = np.stack([preprocessing(str(path)) for path in sorted(write_fundus_images(directory, 40, 0).iterdir())])
    metadata = CheckpointMetadata(
        backbone="tiny",
        classes=["none", "<b>mild</b>", "severe"],
        preprocessing=preprocessing,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        weights_tag="random",
        weights_hash="",
    )
    checkpoint = Checkpoint(metadata, build_confident_model().state_dict())
    reference = ImageScreener(checkpoint, torch.device("cpu")).compute_reference(pixels, np.arange(40) // 16)
    replace(checkpoint, reference=reference).save(directory / "model.safetensors")
    return directory / "model.safetensors"


def run_adapt(checkpoint_path, directory, *options, algorithm="norm"):
    """Return the CSV's rows by path, and standard error."""
    result = invoke_cli("adapt", checkpoint_path, directory, "--algorithm", algorithm, *options)
    assert result.exit_code == 0, result.output
    return {row["path"]: row for row in csv.DictReader(io.StringIO(result.stdout))}, result.stderr


def get_flags(rows):
    return {path: row["flag"] for path, row in rows.items() if row["flag"]}


def read_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def get_statuses(page):
    return [finding["class"][1] for finding in page.select(".finding")]


def test_report_agrees_with_table_and_omits_flagged_images_from_class_mix(checkpoint_path, tmp_path):
    directory = write_invalid_images(write_fundus_images(tmp_path / "a", 24))
    rows, messages = run_adapt(checkpoint_path, directory, "--report", tmp_path / "site.html")
    page, usable_rows = read_page(tmp_path / "site.html"), [row for row in rows.values() if not row["flag"]]
    assert get_flags(rows) == INVALID_FLAGS
    assert [image["alt"] for image in page.select("figure img")] == sorted(INVALID_FLAGS)
    changed_count = sum(row["class"] != row["unadapted_class"] for row in usable_rows)
    assert changed_count > 0
    for expected in ("4 of 28 (2 blank, 1 noise, 1 unlike any source image)", f"{changed_count} of 24"):
        assert expected in messages
        assert expected in page.text
    for table_row, source_count in zip(page.select("tbody tr"), (16, 16, 8), strict=True):
        counts = [sum(row[key] == table_row.th.text for row in usable_rows) for key in ("unadapted_class", "class")]
        assert [cell.text for cell in table_row.select("small")] == [f"({count})" for count in (*counts, source_count)]


def test_blank_and_noise_frames_change_no_other_prediction(checkpoint_path, tmp_path):
    directory = write_fundus_images(tmp_path / "a", 4)
    expected, _ = run_adapt(checkpoint_path, directory)
    (write_invalid_images(directory) / "grid.png").unlink()
    (directory / "white.png").rename(directory / "00a.png")
    actual, _ = run_adapt(checkpoint_path, directory)
    assert {path: row for path, row in actual.items() if not row["flag"]} == expected
    assert actual["00a.png"]["probability_none"] == actual["00a.png"]["unadapted_probability_none"]


def test_file_name_that_is_not_utf_8_is_escaped(checkpoint_path, tmp_path):
    directory = write_invalid_images(write_fundus_images(tmp_path / "a", 1))
    (directory / "black.png").rename(directory / os.fsdecode(b"caf\xe9.png"))
    run_adapt(checkpoint_path, directory, "--out", tmp_path / "table.csv", "--report", tmp_path / "site.html")
    assert all("caf\\xe9.png" in (tmp_path / name).read_text() for name in ("table.csv", "site.html"))


def test_site_distance_warns_of_another_camera_only(checkpoint_path, tmp_path):
    for index, expected in enumerate(["normal", "warning"]):
        directory = write_fundus_images(tmp_path / str(index), 30)
        for path in directory.iterdir() if index else ():
            Image.open(path).point(lambda level: round(0.85 * level)).save(path)
        run_adapt(checkpoint_path, directory, "--report", tmp_path / f"{index}.html", algorithm="source")
        assert get_statuses(read_page(tmp_path / f"{index}.html"))[1:] == [expected, "normal", "normal"]


def test_few_images_are_flagged_and_give_no_site_signal(checkpoint_path, tmp_path):
    directory = write_invalid_images(write_fundus_images(tmp_path / "a", 0))
    rows, messages = run_adapt(checkpoint_path, directory, "--report", tmp_path / "site.html")
    assert get_flags(rows) == INVALID_FLAGS
    assert "too few images" in messages
    assert get_statuses(read_page(tmp_path / "site.html")) == ["warning", *["unavailable"] * 3]


def test_report_is_self_contained_and_escapes_names(checkpoint_path, tmp_path):
    directory = write_invalid_images(write_fundus_images(tmp_path / "a", 2))
    (directory / "black.png").rename(directory / '"><script>é.png')
    run_adapt(checkpoint_path, directory, "--report", tmp_path / "site.html")
    page = read_page(tmp_path / "site.html")
    assert not page.select("script, b")
    assert '"><script>é.png' in page.text
    assert "<b>mild</b>" in page.text
    assert all(tag.get("src", tag.get("href")).startswith("data:") for tag in page.select("[src], [href]"))


@pytest.mark.parametrize("kind", ["first release", "state dict"])
def test_checkpoint_without_reference_names_unavailable_signals(tmp_path, kind):
    path, options = min((ROOT / "tests/version_1/output/checkpoints").glob("*.safetensors")), []
    if kind == "state dict":
        path, options = tmp_path / "model.pt", ["--backbone", "tiny", "--preprocess", "plain", "--image-size", 64]
        torch.save(build_confident_model().state_dict(), path)
    directory = write_invalid_images(write_fundus_images(tmp_path / "a", 22))
    rows, messages = run_adapt(path, directory, *options, "--report", tmp_path / "site.html")
    expected_names = [
        "black.png",
        "white.png",
        *(["noise.png"] if options else []),
    ]  # the old model's input is too small
    assert get_flags(rows) == {name: INVALID_FLAGS[name] for name in expected_names}
    for text in (messages, read_page(tmp_path / "site.html").text):
        assert "checked for blank and noise frames only" in text
        assert "unavailable, because the checkpoint has no summary of its source images" in text


def test_sweep_stores_reference_and_noise_source_is_not_flagged(completed_sweep):
    path = min((completed_sweep / "out/checkpoints").glob("*.safetensors"))
    assert Checkpoint.load(path).reference["class_counts"].tolist() == [10, 10, 10]
    rows, messages = run_adapt(path, completed_sweep / "data/sites/A")
    assert get_flags(rows) == {}
    assert "unavailable" not in messages


def test_unadapted_probabilities_are_those_of_the_source_model(checkpoint_path, tmp_path):
    directory = write_fundus_images(tmp_path / "a", 3)
    actual, expected = (run_adapt(checkpoint_path, directory, algorithm=name)[0] for name in ("norm", "source"))
    keys = [key for key in expected["00.png"] if key.startswith("probability_")]
    assert list(actual["00.png"])[3:] == [*keys, *(f"unadapted_{key}" for key in keys), "flag"]
    for path, row in actual.items():
        assert [row[f"unadapted_{key}"] for key in keys] == [expected[path][key] for key in keys]
        assert [row[key] for key in keys] != [expected[path][key] for key in keys]


def test_table_of_first_release_is_replaced_only_if_new_table_contains_it(checkpoint_path, tmp_path):
    directory, table_path = write_fundus_images(tmp_path / "a", 3), tmp_path / "table.csv"
    table = invoke_cli("adapt", checkpoint_path, directory, "--algorithm", "norm").stdout
    table_path.write_text("".join(",".join(line.split(",")[:6]) + "\n" for line in table.splitlines()))
    assert "would be lost" in assert_input_error(
        "adapt", checkpoint_path, directory, "--algorithm", "t3a", "--out", table_path
    )
    run_adapt(checkpoint_path, directory, "--out", table_path)
    assert table_path.read_text() == table


def test_report_of_other_images_is_kept_and_nothing_is_written(checkpoint_path, tmp_path):
    report_path, monday = tmp_path / "site.html", write_fundus_images(tmp_path / "a", 2)
    for algorithm in ("source", "norm"):
        run_adapt(checkpoint_path, monday, "--report", report_path, algorithm=algorithm)
    expected, tuesday = report_path.read_text(), write_fundus_images(tmp_path / "b", 2, seed=2)
    options = ["--report", report_path, "--out", tmp_path / "table.csv", "--state", tmp_path / "state"]
    assert "would be lost" in assert_input_error("adapt", checkpoint_path, tuesday, "--algorithm", "norm", *options)
    assert report_path.read_text() == expected
    assert not {"table.csv", "state"} & set(os.listdir(tmp_path))
    run_adapt(checkpoint_path, tuesday, *options, "--force")
    assert report_path.read_text() != expected


@pytest.mark.parametrize("name", ["table.csv", "state", "a/00.png"])
def test_report_never_replaces_another_file_of_the_run(checkpoint_path, tmp_path, name):
    options = ["--out", tmp_path / "table.csv", "--state", tmp_path / "state", "--report", tmp_path / name, "--force"]
    directory = write_fundus_images(tmp_path / "a", 1)
    assert "are the same file" in assert_input_error("adapt", checkpoint_path, directory, *options)


def write_unreadable_files(directory):
    (directory / "00a.png").write_bytes((directory / "00.png").read_bytes()[:200])
    (directory / "empty.jpg").touch()
    (directory / "link.png").symlink_to("missing.png")
    return ["00a.png", "empty.jpg", "link.png"]


def test_skip_unreadable_lists_files_and_equals_run_without_them(checkpoint_path, tmp_path):
    directory = write_fundus_images(tmp_path / "a", 4)
    expected, _ = run_adapt(checkpoint_path, directory)
    names = write_unreadable_files(directory)
    refusal = assert_input_error("adapt", checkpoint_path, directory, "--algorithm", "norm")
    actual, messages = run_adapt(checkpoint_path, directory, "--skip-unreadable", "--report", tmp_path / "site.html")
    assert actual == expected
    assert "--skip-unreadable" in refusal
    for text in (refusal, messages, read_page(tmp_path / "site.html").text):
        assert all(name in text for name in names)


def test_skipped_file_is_listed_until_it_is_repaired(checkpoint_path, tmp_path):
    directory, options = write_fundus_images(tmp_path / "a", 2), ["--state", tmp_path / "state", "--skip-unreadable"]
    write_unreadable_files(directory)
    run_adapt(checkpoint_path, directory, *options)
    message = assert_input_error("adapt", checkpoint_path, directory, "--algorithm", "norm", *options)
    assert "3 image file(s) cannot be read, and no other image is left" in message
    shutil.copy(write_fundus_images(tmp_path / "b", 1, seed=2) / "00.png", directory / "00a.png")
    rows, messages = run_adapt(checkpoint_path, directory, *options)
    assert list(rows) == ["00a.png"]
    assert "2 image file(s) cannot be read" in messages
