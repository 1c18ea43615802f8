import gc
import os
import shutil

import pytest
import torch
from helpers import build_confident_model, make_sites, run_sweep_in_process, write_sweep
from hypothesis import find, settings, strategies

from tta_bench.algorithms import algorithms
from tta_bench.core.garbage_collection import freeze_imported_objects, pause_collection

SLOWEST_FILE_NAMES = ["test_slurm.py", "test_local.py", "test_every_algorithm.py", "test_reproduce.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.pop("COLUMNS", None)  # text tables are split to fit it


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported libraries from garbage collection, which otherwise traverses them after most jobs."""
    # Hypothesis checks its generator with gc.get_referrers on first use, which must therefore precede gc.freeze.
    find(strategies.none(), lambda _: True)
    with pause_collection(), freeze_imported_objects():
        return (yield)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no xdist worker is left with one of them at the end."""
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILE_NAMES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    with freeze_imported_objects():  # most libraries are imported lazily
        return (yield)


def pytest_unconfigure():
    gc.unfreeze()  # otherwise triton reports its frozen objects as leaks at exit


@pytest.fixture
def restore_registry(monkeypatch):
    """Unregister the algorithms that the test registers."""
    monkeypatch.setattr(algorithms, "_entries", {name: algorithms[name] for name in algorithms})


@pytest.fixture
def data_directory(tmp_path):
    return make_sites(tmp_path / "data")


@pytest.fixture(scope="session")
def model():
    return build_confident_model()


@pytest.fixture(scope="session")
def completed_sweep(tmp_path_factory):
    """A directory with `data/`, `small.yaml` and that sweep's `out/`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("completed")
    fast_tent = {"name": "tent-clf", "grid": {"lr": [1e-4, 0.3, 3], "steps": [3]}}
    sweep_path = write_sweep(directory, algorithms=["source", "t3a", fast_tent], seeds=[0, 1, 2])
    run_sweep_in_process(sweep_path, make_sites(directory / "data"), directory / "out")
    return directory


@pytest.fixture
def completed_sweep_copy(completed_sweep, tmp_path):
    return shutil.copytree(completed_sweep, tmp_path / "moved")
