"""`tta_bench.run_sweep` and `tta_bench.load_experiment`."""

import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_SWEEP, make_sites
from processes import run_python

import tta_bench
from tta_bench.core.errors import InputError
from tta_bench.records import read_predictions, read_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import read_indexes

STREAMS = ["shuffled", "prevalence", "mixed", "continual"]
SCRIPT = """
import tta_bench
from tta_bench.algorithms import Adapter, algorithms

for scale in (2, 3):  # as when a notebook cell is edited and run again
    exec(f'''
@algorithms.register("scaled")
class Scaled(Adapter):
    needs_backbone = False

    def step(self, batch):
        print("scale", {scale})
        return {scale} * self.source.head(batch.features)
''')
    for _ in range(2):
        overrides = ["algorithms=scaled", "seeds=0", "dataset.targets=B"]
        tta_bench.run_sweep("small.yaml", launcher="inline", overrides=overrides)
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    changes = {"algorithms": ["t3a", "eata", "steady"], "search": False, "seeds": [3], "streams": STREAMS}
    sweep = SMALL_SWEEP | changes | {"batch_sizes": [8], "precision": "float32"}
    tta_bench.run_sweep(sweep, make_sites(directory / "data"), directory / "out", launcher="inline")
    return directory / "out"


def read_stored_predictions(output_directory, algorithm, stream):
    output = OutputDirectory(output_directory)
    (index,) = read_indexes(output)
    (entry,) = (each for each in index.entries if (each.method, each.stream, each.target) == (algorithm, stream, "B"))
    return read_predictions(path := output.get_record_path(entry.key), read_record(path))


@pytest.mark.parametrize(
    ("algorithm", "stream"), [*(("t3a", stream) for stream in STREAMS), ("eata", "shuffled"), ("steady", "shuffled")]
)
def test_replay_gives_the_predictions_of_the_sweep(output_directory, algorithm, stream):
    title = f"{stream}, batch 8"
    experiment = tta_bench.load_experiment(output_directory, target="B", seed=3, stream=title)
    actual = torch.cat(list(map(experiment.adapt(algorithm), experiment.batches)))
    expected = read_stored_predictions(output_directory, algorithm, title)
    assert experiment.labels[experiment.target_mask].tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual[experiment.target_mask], expected.probabilities[0], atol=1e-4)


def test_source_labels_give_the_statistics_of_the_sweep(output_directory):
    experiment = tta_bench.load_experiment(output_directory, target="B", seed=3, stream="shuffled, batch 8")
    recomputed = experiment.adapt("em", statistics={}, source_labels=experiment.source_labels)
    torch.testing.assert_close(recomputed(experiment.batches[0]), experiment.adapt("em")(experiment.batches[0]))


def test_batches_are_decoded_again_without_the_cache(output_directory, tmp_path):
    arguments = {"target": "A", "seed": 3, "stream": "shuffled, batch 8"}
    expected = tta_bench.load_experiment(output_directory, **arguments).batches
    copy = shutil.copytree(output_directory, tmp_path / "out", ignore=shutil.ignore_patterns("cache"))
    actual = tta_bench.load_experiment(copy, **arguments).batches
    assert [len(batch) for batch in actual] == [8, 8, 8, 8, 1]
    assert torch.equal(torch.cat(list(actual[1:])), torch.cat(list(expected[1:])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "A", "seed": 3}, "give stream= one of"),
        ({"target": "C", "seed": 3}, "unknown target 'C'; choose from A, B"),
        ({"target": "A", "seed": 0}, "unknown seed '0'; choose from 3"),
    ],
)
def test_load_experiment_names_unknown_or_ambiguous_argument(output_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        tta_bench.load_experiment(output_directory, **arguments)


def test_run_sweep_refuses_unknown_key(tmp_path):
    with pytest.raises(InputError, match="did you mean 'seeds'"):
        tta_bench.run_sweep(SMALL_SWEEP | {"seed": [0]}, tmp_path, tmp_path / "out")


def test_class_in_main_runs_inline_and_runs_again_only_after_an_edit(completed_sweep_copy):
    assert run_python("-c", SCRIPT, cwd=completed_sweep_copy).splitlines() == ["scale 2", "scale 3"]
