import pytest
import torch
from helpers import ROOT, assert_input_error

from tta_bench.core.errors import InputError
from tta_bench.resources import list_shipped_sweeps
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.config_checks import validate_sweep
from tta_bench.sweep.grid import expand_grid
from tta_bench.sweep.launchers.config import ResourceConfig
from tta_bench.sweep.launchers.local import get_worker_limits

SWEEP_HEADER = "dataset: {folder: sites, source: Home}\nbackbones: [tiny]\n"


def read_sweep_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    return read_sweep(tmp_path / "a.yaml", overrides)


def test_every_sweep_file_has_a_unique_shipped_name():
    paths = sorted((ROOT / "sweeps").rglob("*.yaml"))
    assert ROOT / "sweeps/demo.yaml" in paths
    assert sorted(list_shipped_sweeps().values()) == paths


@pytest.mark.parametrize("path", list_shipped_sweeps().values(), ids=lambda path: path.stem)
def test_every_shipped_sweep_is_valid(path):
    sweep = read_sweep(path.stem)
    validate_sweep(sweep)
    assert all(expand_grid(config, sweep.search).settings for config in sweep.algorithms)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_scalars_are_typed_by_the_schema_in_any_encoding(tmp_path, encoding):
    text = "dataset: {folder: x, source: [no, 010, 1.50, Genève]}\r\nalgorithms: t3a\r\n"
    text += "train: {lr: 1e-4}\r\nseeds: [010]\r\n"
    sweep = read_sweep_text(tmp_path, text, encoding=encoding)
    assert sweep.dataset.source == ["no", "010", "1.50", "Genève"]
    assert (sweep.train.lr, sweep.seeds) == (0.0001, [10])


def test_overrides_set_nested_keys(tmp_path):
    sweep = read_sweep_text(
        tmp_path, "dataset: dr\nalgorithms: [t3a]\n", "train.steps=5", "seeds=[3, 4]", "dataset.targets=IDRiD"
    )
    assert (sweep.train.steps, sweep.seeds, sweep.dataset.name, sweep.dataset.targets) == (5, [3, 4], "dr", ["IDRiD"])


ALIAS_BOMB = "k0: &k0 [x, x]\n" + "".join(
    f"k{level + 1}: &k{level + 1} [{', '.join([f'*k{level}'] * 9)}]\n" for level in range(10)
)
VALUES = str(list(range(1, 102)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWEEP_HEADER + "algoritms: [t3a]", "unknown key 'algoritms'; did you mean 'algorithms'?"),
        (SWEEP_HEADER + "algorithms: [funota]", "did you mean 'funotta'?"),
        (SWEEP_HEADER + "algorithms: [{name: t3a, grid: {banksize: [1]}}]", "did you mean 'bank_size'?"),
        (
            SWEEP_HEADER + "algorithms: [{name: t3a, grid: {bank_size: [0]}}]",
            "bank_size: Input should be greater than 0",
        ),
        (SWEEP_HEADER + "algorithms: [t3a]\ntrain: {lr: '0,1'}", "train.lr: Input should be a valid number"),
        (SWEEP_HEADER + "algorithms: [t3a]\ntrain: {lr: .nan}", "train.lr"),
        (SWEEP_HEADER + "algorithms: [t3a]\nseeds: [1, 1]", "1 is listed twice"),
        (SWEEP_HEADER + "algorithms: [t3a, {name: t3a, grid: {}}]", "give each a `label`"),
        (SWEEP_HEADER + "algorithms: [t3a]\nalgorithms: [tnn]", "line 4: 'algorithms' is given twice"),
        (SWEEP_HEADER + "algorithms: [t3a]\ntrain:\n\tsteps: 1", "line 5"),
        (
            SWEEP_HEADER + "algorithms: [t3a]\nstreams: [{name: prevalence, shares: [1, 1]}]",
            "one number for each of 0, 1, 2",
        ),
        (SWEEP_HEADER + "algorithms: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("dataset: drr\nalgorithms: [t3a]", "did you mean 'dr'?"),
        ("version: 2\nnew_key: 1", "format version 2"),
        ("", "not a sweep file"),
        ("[" * 5000, "nested too deeply"),
        (ALIAS_BOMB, "200,000 values"),
        ("#" * 2**20 + "\n", "limit of 1 MB"),
        (
            SWEEP_HEADER
            + f"algorithms: [{{name: tast, grid: {{bank_size: {VALUES}, neighbours: {VALUES}, steps: {VALUES}}}}}]",
            "1,000,000",
        ),
    ],
    ids=range(19),
)
def test_invalid_sweep_file_is_refused_before_training(tmp_path, data_directory, text, message):
    (tmp_path / "a.yaml").write_text(text)
    assert message in assert_input_error(
        "sweep", tmp_path / "a.yaml", "--data", data_directory, "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out" / "checkpoints").exists()


@pytest.mark.parametrize("override", ["seeds=5", "seeds=1", "upper_bound.seeds=2"])
def test_single_positive_seed_is_refused_as_ambiguous(tmp_path, override):
    with pytest.raises(InputError, match=r"seeds: (\d) is ambiguous; write \[\1\] for that one seed, or \[0"):
        read_sweep_text(tmp_path, SWEEP_HEADER + "algorithms: t3a", override)


@pytest.mark.parametrize(("override", "expected"), [("seeds=0", [0]), ("seeds=[5]", [5])])
def test_unambiguous_single_seed_is_accepted(tmp_path, override, expected):
    assert read_sweep_text(tmp_path, SWEEP_HEADER + "algorithms: t3a", override).seeds == expected


def test_key_without_value_takes_its_default(tmp_path):
    expected = read_sweep_text(tmp_path, SWEEP_HEADER + "algorithms: t3a")
    assert read_sweep_text(tmp_path, SWEEP_HEADER + "algorithms: t3a\nname:\nplugins:\ntrain:\n  # lr: 1") == expected


@pytest.mark.parametrize(("gpus", "limits"), [(0, {"cpu": 8}), (2, {"cuda:0": 3, "cuda:1": 3, "cpu": 2})])
def test_worker_limits_follow_visible_gpu_count(monkeypatch, gpus, limits):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert get_worker_limits(ResourceConfig(workers_per_gpu=3), 8) == limits
