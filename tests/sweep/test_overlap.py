"""No image or patient is on both sides of training, selection and scoring."""

import shutil

import numpy as np
import pytest
from helpers import (
    QUICK_SWEEP,
    assert_input_error,
    build_small_plan,
    make_sites,
    read_target_predictions,
    run_sweep_in_process,
    write_sweep,
)
from PIL import Image

from tta_bench.core.hashing import hash_file
from tta_bench.models.checkpoints import Checkpoint, load_source_images
from tta_bench.sweep.jobs.source_split import load_validation_indices


def write_near_duplicate(original_path, path):
    image = Image.open(original_path)
    image.putpixel((0, 0), (255, 255, 255))
    image.save(path)


def get_refusal(directory, *overrides, command="sweep"):
    options = ["--out", directory / "out", *(["--launcher", "inline"] if command == "sweep" else [])]
    settings = [f"--set={override}" for override in overrides]
    return assert_input_error(command, directory / "small.yaml", "--data", directory / "data", *options, *settings)


@pytest.mark.parametrize("first_site", ["Home", "A"])
def test_near_duplicate_in_target_is_refused_or_dropped(tmp_path, data_directory, first_site):
    copy_path = data_directory / "sites/B/0/copy.png"
    write_near_duplicate(next((data_directory / "sites" / first_site / "0").iterdir()), copy_path)
    sweep_path = write_sweep(tmp_path, **QUICK_SWEEP)
    message = get_refusal(tmp_path)
    assert all(part in message for part in ("'B' shares 1 image", repr(first_site), "copy.png", "overlap: drop"))
    assert not any((tmp_path / "out" / name).exists() for name in ("checkpoints", "sweeps", "sites"))

    run_sweep_in_process(sweep_path, data_directory, tmp_path / "out", ["dataset.overlap=drop"])
    predictions = read_target_predictions(tmp_path / "out")
    assert (len(predictions["source", "A"].images), len(predictions["source", "B"].images)) == (33, 18)
    assert hash_file(copy_path).encode() not in predictions["source", "B"].images


def test_targets_that_were_run_apart_are_still_compared(tmp_path, data_directory):
    shutil.copy(next((data_directory / "sites/A/0").iterdir()), data_directory / "sites/B/0/copy.png")
    sweep_path = write_sweep(tmp_path, **QUICK_SWEEP)
    for target in "AB":
        run_sweep_in_process(sweep_path, data_directory, tmp_path / "out", [f"dataset.targets={target}"])
    assert "'B' shares 1 image(s) with the target 'A'" in get_refusal(tmp_path)


def test_dropping_keys_cover_the_earlier_targets_only(tmp_path, data_directory):
    write_sweep(tmp_path, **QUICK_SWEEP)

    def get_record_keys(targets):
        plan = build_small_plan(tmp_path, "dataset.overlap=drop", f"dataset.targets={targets}")
        return {entry.target: entry.key for entry in plan.entries}

    both = get_record_keys("[A, B]")
    assert both["A"] == get_record_keys("[A]")["A"]
    assert both["B"] != get_record_keys("[B]")["B"]


def test_patient_in_source_and_target_is_refused_unless_ids_are_local(tmp_path, data_directory):
    for site in ("Home", "A"):
        path = next((data_directory / "sites" / site / "0").iterdir())
        path.rename(path.with_name(f"9001_{site}.png"))
    dataset = {"folder": "sites", "source": "Home", "patient_pattern": r"^\d+"}
    sweep_path = write_sweep(tmp_path, dataset=dataset, **QUICK_SWEEP)
    assert "'A' shares 1 patient(s)" in get_refusal(tmp_path)
    run_sweep_in_process(sweep_path, data_directory, tmp_path / "out", ["dataset.patient_ids=local"])
    assert len(read_target_predictions(tmp_path / "out")["source", "A"].images) == 33
    assert "'A' shares 1 patient(s)" in get_refusal(tmp_path)  # the stored records do not make it acceptable


@pytest.fixture
def checkpoint_path(completed_sweep_copy):
    """The seed-0 model of `completed_sweep`, as `data/model.safetensors`."""
    plan = build_small_plan(completed_sweep_copy)
    path = plan.verification.experiments[0].models[0].get_checkpoint_path(plan.output_directory)
    return shutil.copy(path, completed_sweep_copy / "data/model.safetensors")


@pytest.mark.parametrize("key", ["checkpoint", "pretrained"])
@pytest.mark.parametrize("command", ["sweep", "check"])
def test_checkpoint_is_not_scored_on_its_training_site(completed_sweep_copy, checkpoint_path, command, key):
    backbones = f"backbones=[{{name: tiny, {key}: model.safetensors}}]"
    message = get_refusal(completed_sweep_copy, backbones, "dataset.source=A", command=command)
    assert "'Home' shares 30 image(s) with the training data of the checkpoint model.safetensors" in message


def test_imported_checkpoint_is_validated_on_images_that_it_was_not_trained_on(completed_sweep_copy, checkpoint_path):
    overrides = "backbones=[{name: tiny, checkpoint: model.safetensors}]", "seeds=[1]", "algorithms=[source]"
    plan = build_small_plan(completed_sweep_copy, *overrides)
    run_sweep_in_process(None, None, None, plan=plan)
    actual = load_validation_indices(plan.verification.experiments[0].models[0], plan.output_directory)
    assert actual.tolist() == np.flatnonzero(load_source_images(checkpoint_path).is_validation).tolist()


def test_near_duplicates_share_a_side_of_the_split_unless_the_checkpoint_has_no_record(tmp_path):
    data_directory = make_sites(tmp_path / "data", {"Home": {0: 10, 1: 10}, "A": {0: 2, 1: 2}})
    original_paths = sorted((data_directory / "sites/Home").rglob("*.png"))
    for path in original_paths:
        write_near_duplicate(path, path.with_suffix(".copy.png"))
    write_sweep(tmp_path, **QUICK_SWEEP)
    plan = build_small_plan(tmp_path)
    run_sweep_in_process(None, None, None, plan=plan)
    (model,) = plan.verification.experiments[0].models

    def count_split_pairs():
        paths = {model.source[0].site.paths[index] for index in load_validation_indices(model, plan.output_directory)}
        assert len(paths) == 8
        return sum((str(path) in paths) != (str(path.with_suffix(".copy.png")) in paths) for path in original_paths)

    assert count_split_pairs() == 0
    # The first release recorded no images, and its split did not know near-duplicates.
    path = model.get_checkpoint_path(plan.output_directory)
    checkpoint = Checkpoint.load(path)
    Checkpoint(checkpoint.metadata, checkpoint.state_dict).save(path)
    plan.output_directory.get_validation_indices_path(model.key).unlink()
    assert count_split_pairs() > 0
