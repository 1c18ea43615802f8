"""`tta-bench adapt`: its table, its state, and the transaction over both."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ENVIRONMENT, assert_input_error, build_confident_model, invoke_cli, make_image, wait_until
from PIL import Image, ImageDraw

import tta_bench
from tta_bench import inference
from tta_bench.api import STATE_KIND, OnlineAdapter
from tta_bench.core.hashing import hash_file, hash_json
from tta_bench.core.locking import is_locked
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.inference import AdaptOptions, adapt_directory
from tta_bench.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.safetensors_io import read_metadata

FOREIGN_OPTIONS = ["--backbone", "tiny", "--algorithm", "t3a", "--preprocess", "plain", "--image-size", 32]


@pytest.fixture
def checkpoint_path(completed_sweep):
    return min((completed_sweep / "out/checkpoints").glob("*.safetensors"))


@pytest.fixture
def state_dict_path(tmp_path):
    torch.save(build_confident_model().state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def write_images(directory, indices, seed=1000):
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        make_image(seed + 2 * index, index).save(directory / f"{index:02}.png")
    return directory


def run_adapt(*arguments):
    result = invoke_cli("adapt", *arguments)
    assert result.exit_code == 0, result.output
    assert "not a medical device" in result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def get_probabilities(rows):
    return torch.tensor([[float(row[key]) for key in row if key.startswith("probability_")] for row in rows])


def get_paths(rows):
    return [row["path"] for row in rows]


def count_recorded_images(state_path):
    return len(read_metadata(state_path, STATE_KIND)["notes"]["pixel_hashes"])


@pytest.mark.parametrize(
    ("first_count", "options"),
    [
        (13, []),
        (16, ["--algorithm", "funotta", "--batch-size", 8, "--set", "bank_size=4"]),
        (32, ["--algorithm", "tent"]),
    ],
)
def test_two_runs_with_state_equal_one_run(checkpoint_path, tmp_path, first_count, options):
    expected = run_adapt(checkpoint_path, write_images(tmp_path / "all", range(40)), *options)
    first = write_images(tmp_path / "monday", range(first_count))
    second = write_images(tmp_path / "tuesday", range(first_count, 40))
    options = [*options, "--state", tmp_path / "state"]
    actual = run_adapt(checkpoint_path, first, *options) + run_adapt(checkpoint_path, second, *options)
    assert list(expected[0])[:6] == ["path", "class", "unadapted_class", *(f"probability_{i}" for i in range(3))]
    assert get_paths(actual) == get_paths(expected)
    torch.testing.assert_close(get_probabilities(actual), get_probabilities(expected), atol=1e-5, rtol=0)
    assert "already adapted" in assert_input_error("adapt", checkpoint_path, first, *options)


def test_state_identifies_images_by_content(checkpoint_path, tmp_path):
    expected = run_adapt(checkpoint_path, write_images(tmp_path / "all", range(8)))[5:]
    inbox, state = tmp_path / "inbox", ["--state", tmp_path / "state"]
    run_adapt(checkpoint_path, write_images(inbox / "monday", range(5)), *state)
    write_images(inbox / "tuesday", range(5, 8))
    (inbox / "monday/00.png").rename(inbox / "renamed.png")
    Image.open(inbox / "monday/01.png").save(inbox / "converted.bmp")
    actual = run_adapt(checkpoint_path, inbox, *state)
    assert get_paths(actual) == ["tuesday/05.png", "tuesday/06.png", "tuesday/07.png"]
    torch.testing.assert_close(get_probabilities(actual), get_probabilities(expected), atol=1e-5, rtol=0)


def test_new_images_under_old_names_are_adapted_on(checkpoint_path, tmp_path):
    run_adapt(checkpoint_path, write_images(tmp_path / "a", range(3)), "--state", tmp_path / "state")
    rows = run_adapt(checkpoint_path, write_images(tmp_path / "a", range(3), seed=2000), "--state", tmp_path / "state")
    assert (len(rows), count_recorded_images(tmp_path / "state")) == (3, 6)


def test_copies_in_one_run_are_adapted_on_once_and_get_equal_rows(checkpoint_path, tmp_path):
    directory, options = write_images(tmp_path / "a", range(4)), ["--algorithm", "neo"]
    expected = get_probabilities(run_adapt(checkpoint_path, directory, *options))[[0, 0, 1, 2, 3]]
    shutil.copy(directory / "00.png", directory / "00b.png")
    assert torch.equal(get_probabilities(run_adapt(checkpoint_path, directory, *options)), expected)


def write_version_1_state(path, names, directory):
    """Version 0.1.0 recorded a hash of each image's relative name and file hash."""
    notes = {"seen": [hash_json(name, hash_file(directory / name)) for name in names]}
    tta_bench.adapt(build_confident_model(), "t3a").save_state(path, notes)


@pytest.mark.parametrize(("old_root", "new_root"), [("inbox/monday", "inbox"), ("inbox", "inbox/monday")])
def test_images_of_version_1_state_are_left_out(state_dict_path, tmp_path, old_root, new_root):
    monday = write_images(tmp_path / "inbox/monday", range(4))
    names = [path.relative_to(tmp_path / old_root).as_posix() for path in sorted(monday.iterdir())[:3]]
    write_version_1_state(tmp_path / "state", names, tmp_path / old_root)
    arguments = [state_dict_path, tmp_path / new_root, *FOREIGN_OPTIONS, "--state", tmp_path / "state"]
    assert [path[-6:] for path in get_paths(run_adapt(*arguments))] == ["03.png"]
    (monday / "00.png").rename(monday / "renamed.png")
    assert "already adapted" in assert_input_error("adapt", *arguments)


def test_foreign_checkpoint_uses_disc_crop_unless_its_state_has_another(state_dict_path, tmp_path):
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((60, 10, 240, 190), fill=(150, 60, 30))
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a/fundus.png")
    arguments = [state_dict_path, tmp_path / "a", *FOREIGN_OPTIONS, "--preprocess", "fundus"]
    by_crop = {crop: run_adapt(*arguments, "--crop", crop) for crop in ("disc", "threshold")}
    assert run_adapt(*arguments) == by_crop["disc"] != by_crop["threshold"]
    write_version_1_state(tmp_path / "state", [], tmp_path)
    assert run_adapt(*arguments, "--state", tmp_path / "state") == by_crop["threshold"]


def test_state_of_other_model_or_algorithm_is_refused(completed_sweep, checkpoint_path, tmp_path):
    directory, state = write_images(tmp_path / "a", range(3)), ["--state", tmp_path / "state"]
    other_checkpoint_path = max((completed_sweep / "out/checkpoints").glob("*.safetensors"))
    run_adapt(checkpoint_path, directory, *state)
    assert "another algorithm" in assert_input_error("adapt", checkpoint_path, directory, *state, "--algorithm", "t3a")
    assert "another model" in assert_input_error("adapt", other_checkpoint_path, directory, *state)
    message = assert_input_error("adapt", checkpoint_path, directory, "--state", checkpoint_path)
    assert "not a tta_bench adapter state" in message


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (["--preprocess", "fundus"], "another preprocessing: plain; expected fundus"),
        (["--image-size", 48], "another image size: 32; expected 48"),
        (["--fit", "pad"], "another fit"),
        (["--mean", "0.5,0.5,0.5", "--std", "0.5,0.5,0.5"], "another mean"),
    ],
)
def test_state_of_other_input_format_is_refused(state_dict_path, tmp_path, change, expected):
    options = [*FOREIGN_OPTIONS, "--state", tmp_path / "state"]
    run_adapt(state_dict_path, write_images(tmp_path / "a", range(2)), *options)
    directory = write_images(tmp_path / "b", range(2, 4))
    assert expected in assert_input_error("adapt", state_dict_path, directory, *options, *change)


def test_python_api_keeps_image_history_of_loaded_state(checkpoint_path, tmp_path):
    run_adapt(checkpoint_path, write_images(tmp_path / "a", range(3)), "--state", tmp_path / "state")
    checkpoint = Checkpoint.load(checkpoint_path)
    adapter = tta_bench.adapt(checkpoint.build_model(), "steady", statistics=checkpoint.statistics)
    adapter.load_state(tmp_path / "state")
    adapter.save_state(tmp_path / "state")
    assert count_recorded_images(tmp_path / "state") == 3


def test_concurrent_runs_on_one_state_are_serialized(checkpoint_path, tmp_path, caplog):
    directories = [write_images(tmp_path / "a", range(4)), write_images(tmp_path / "b", range(2, 7))]
    expected = get_probabilities(run_adapt(checkpoint_path, write_images(tmp_path / "all", range(7))))[4:]
    first, second = (AdaptOptions(checkpoint_path, path, state_path=tmp_path / "state") for path in directories)
    has_table, may_commit = threading.Event(), threading.Event()

    def delay_commit(table):
        has_table.set()
        assert may_commit.wait(240)

    with ThreadPoolExecutor(2) as executor, caplog.at_level("INFO", "tta_bench.core.locking"):
        first_run = executor.submit(adapt_directory, first, delay_commit)
        assert has_table.wait(240)
        assert is_locked(tmp_path / ".state.lock")
        second_run = executor.submit(adapt_directory, second)
        wait_until(lambda: "Waiting" in caplog.text or second_run.done())
        may_commit.set()
    assert len(first_run.result().names) == 4
    assert second_run.result().names == ["04.png", "05.png", "06.png"]
    torch.testing.assert_close(torch.from_numpy(second_run.result().probabilities), expected, atol=1e-5, rtol=0)
    assert count_recorded_images(tmp_path / "state") == 7


def raise_interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("image_count", [4, 6])
def test_run_interrupted_before_state_completes_when_repeated(checkpoint_path, tmp_path, monkeypatch, image_count):
    directory = write_images(tmp_path / "a", range(4))
    arguments = [checkpoint_path, directory, "--state", tmp_path / "state", "--out", tmp_path / "table.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(OnlineAdapter, "save_state", raise_interrupt)
        assert invoke_cli("adapt", *arguments).exit_code == 130
    assert (tmp_path / "table.csv").exists()
    write_images(directory, range(image_count))
    run_adapt(*arguments)
    assert (tmp_path / "table.csv").read_text() == invoke_cli("adapt", checkpoint_path, directory).stdout
    assert count_recorded_images(tmp_path / "state") == image_count


def test_table_without_sidecar_is_replaced_only_by_equal_table(checkpoint_path, tmp_path):
    directory, table_path = write_images(tmp_path / "a", range(3)), tmp_path / "table.csv"
    table_path.write_text(invoke_cli("adapt", checkpoint_path, directory).stdout)
    assert "--force" in assert_input_error(
        "adapt", checkpoint_path, directory, "--out", table_path, "--algorithm", "neo"
    )
    run_adapt(checkpoint_path, directory, "--out", table_path)


def test_table_is_replaced_by_rerun_on_same_images(checkpoint_path, tmp_path):
    directory, table_path = write_images(tmp_path / "a", range(3)), tmp_path / "table.csv"
    run_adapt(checkpoint_path, directory, "--out", table_path)
    run_adapt(checkpoint_path, directory, "--out", table_path, "--algorithm", "neo")
    assert table_path.read_text() == invoke_cli("adapt", checkpoint_path, directory, "--algorithm", "neo").stdout


@pytest.mark.parametrize("content", ["other images", "edited", "labels", "earlier images of the state"])
def test_other_file_is_replaced_only_with_force(checkpoint_path, tmp_path, content):
    directory, table_path = write_images(tmp_path / "a", range(3)), tmp_path / "table.csv"
    state = ["--state", tmp_path / "state"] if "state" in content else []
    arguments = [checkpoint_path, directory, "--out", table_path, *state]
    run_adapt(*arguments)
    if content == "edited":
        table_path.write_text(table_path.read_text().replace("\n", ",checked\n"))
    elif content == "labels":
        table_path.write_text("path,label\n00.png,1\n01.png,0\n02.png,2\n")
    else:
        write_images(directory, range(3, 6) if state else range(3), seed=2000)
    expected = table_path.read_text()
    assert "would be lost" in assert_input_error("adapt", *arguments)
    assert table_path.read_text() == expected
    run_adapt(*arguments, "--force")
    assert table_path.read_text() != expected


@pytest.mark.parametrize("name", ["state", "link", "model.pt", "a/00.png"])
def test_force_never_replaces_an_input(state_dict_path, tmp_path, name):
    options = [*FOREIGN_OPTIONS, "--state", tmp_path / "state"]
    directory = write_images(tmp_path / "a", range(2))
    run_adapt(state_dict_path, directory, *options)
    (tmp_path / "link").symlink_to("state")
    write_images(directory, range(3))
    expected = (tmp_path / name).read_bytes()
    message = assert_input_error("adapt", state_dict_path, directory, *options, "--out", tmp_path / name, "--force")
    assert "choose another name" in message
    assert (tmp_path / name).read_bytes() == expected


def test_unreadable_image_is_refused_before_any_file_is_written(checkpoint_path, tmp_path):
    directory = write_images(tmp_path / "a", range(3))
    (directory / "empty.jpg").touch()
    options = ["--out", tmp_path / "table.csv", "--state", tmp_path / "state"]
    assert "empty.jpg" in assert_input_error("adapt", checkpoint_path, directory, *options)
    assert os.listdir(tmp_path) == ["a"]


def test_collapse_is_logged_and_formula_names_are_escaped(checkpoint_path, tmp_path):
    directory = write_images(tmp_path / "a", range(inference._MIN_IMAGES_FOR_COLLAPSE + 4))
    (directory / "00.png").rename(directory / "=cmd.png")
    assert "collapsed" not in invoke_cli("adapt", checkpoint_path, directory).stderr
    for path in directory.iterdir():
        make_image(9999).save(path)
    result = invoke_cli("adapt", checkpoint_path, directory)
    assert "collapsed" in result.stderr
    assert "\n'=cmd.png," in result.stdout


@pytest.mark.parametrize(("mean", "std"), [(IMAGENET_MEAN, IMAGENET_STD), ((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))])
def test_foreign_checkpoint_gives_outputs_of_its_model(state_dict_path, tmp_path, mean, std):
    directory = write_images(tmp_path / "a", range(3))
    pixels = torch.stack([torch.tensor(Preprocessing(size=32)(str(path))) for path in sorted(directory.iterdir())])
    images = ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    options = [] if mean == IMAGENET_MEAN else ["--mean", json.dumps(mean)[1:-1], "--std", json.dumps(std)[1:-1]]
    rows = run_adapt(state_dict_path, directory, *FOREIGN_OPTIONS, "--algorithm", "source", *options)
    expected = build_confident_model()(images).softmax(dim=1).detach()
    torch.testing.assert_close(get_probabilities(rows), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--backbone", "tiny"], "give --preprocess"),
        ([*FOREIGN_OPTIONS, "--mean", "0.5,0.5,0.5"], "mean and std must be given together"),
        ([*FOREIGN_OPTIONS, "--mean", "124,116,104", "--std", "58,57,57"], "mean.0: Input should be less than"),
        ([*FOREIGN_OPTIONS, "--classes", "a,a,b"], "a is listed twice"),
        ([*FOREIGN_OPTIONS, "--set", "bank_size"], "expected key=value"),
        ([*FOREIGN_OPTIONS, "--set", "seed=1"], "unknown key 'seed'"),
    ],
)
def test_invalid_option_is_refused(state_dict_path, tmp_path, options, expected):
    assert expected in assert_input_error("adapt", state_dict_path, write_images(tmp_path / "a", [0]), *options)


def test_importing_adapt_changes_no_global_state():
    program = """
import logging, torch
from PIL import Image
def get_state():
    return Image.MAX_IMAGE_PIXELS, torch.backends.cudnn.deterministic, torch.get_num_threads(), logging.root.handlers[:]
expected = get_state()
import tta_bench, tta_bench.inference
tta_bench.adapt(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 2)), "t3a")(torch.ones(1, 3, 1, 1))
assert get_state() == expected, get_state()
"""
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, check=True)


def test_missing_source_statistics_are_reported_in_one_line(state_dict_path, tmp_path):
    options = ["--backbone", "tiny", "--algorithm", "steady", "--preprocess", "plain", "--image-size", 32]
    result = invoke_cli("adapt", state_dict_path, write_images(tmp_path / "images", range(2)), *options)
    assert result.exit_code == 0
    assert result.stderr.count("Warning: steady has no source statistics") == 1
    assert "UserWarning" not in result.stderr


def test_default_algorithm_is_that_of_the_state_or_else_views(checkpoint_path, tmp_path, monkeypatch):
    monkeypatch.undo()
    directory, state_options = write_images(tmp_path / "images", range(3)), ["--state", tmp_path / "state"]
    assert run_adapt(checkpoint_path, directory) == run_adapt(checkpoint_path, directory, "--algorithm", "views")
    run_adapt(checkpoint_path, directory, "--algorithm", "steady", *state_options)
    write_images(directory, range(3, 6))
    expected = get_probabilities(run_adapt(checkpoint_path, directory, "--algorithm", "steady"))[3:]
    actual = get_probabilities(run_adapt(checkpoint_path, directory, *state_options))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
