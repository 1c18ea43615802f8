"""Tests that require a CUDA GPU."""

import copy
import warnings

import pytest
import torch
from helpers import make_image_batch, run_collect, start_sweep_process, wait_for_exit, write_sweep

import tta_bench
from tests.algorithms.test_reference_vectors import CASES, check_case
from tta_bench.algorithms import algorithms
from tta_bench.collect.results import load_results
from tta_bench.models.device import configure_process
from tta_bench.storage.output_directory import OutputDirectory

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SOURCE_DATA = {"source_images": [make_image_batch(8, 50)], "source_labels": torch.arange(8) % 3}
ALGORITHM_NAMES = [name for name in algorithms if algorithms[name].__module__.startswith("tta_bench.")]


@pytest.fixture(autouse=True)
def disable_tf32():
    configure_process()


def create_gpu_adapter(model, name, **settings):
    return tta_bench.adapt(copy.deepcopy(model).cuda(), name, **SOURCE_DATA, **settings)


@pytest.mark.parametrize("name", CASES)
def test_reference_vector_matches_on_gpu(name):
    check_case(name, torch.device("cuda"))


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_gpu_adapter_agrees_with_cpu_and_resumes_exactly(model, name, tmp_path):
    cpu, gpu, resumed = (
        tta_bench.adapt(model, name, **SOURCE_DATA),
        create_gpu_adapter(model, name),
        create_gpu_adapter(model, name),
    )
    for batch in make_image_batch(32).split(16):
        torch.testing.assert_close(gpu(batch).cpu(), cpu(batch), atol=5e-3, rtol=0)
    gpu.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    for batch in make_image_batch(32, 1).split(16):
        assert torch.equal(resumed(batch), gpu(batch))


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_adapter_does_not_synchronize_per_sample(model, name):
    adapter, batch = create_gpu_adapter(model, name, precision="auto"), make_image_batch(512).cuda()
    adapter(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            adapter(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("synchroniz" in str(warning.message) for warning in caught) < len(batch) / 3


def test_sweep_uses_visible_gpu_and_is_independent_of_worker_count(tmp_path, data_directory):
    backbones = [{"name": "resnet18", "pretrained": False}]
    sweep_path = write_sweep(
        tmp_path, backbones=backbones, algorithms=["t3a", "tent", "unidg"], search=False, seeds=[0, 1], image_size=64
    )
    visible_devices = {"comma": "0,", "uuid": f"GPU-{torch.cuda.get_device_properties(0).uuid}", "none": ""}
    processes = [
        start_sweep_process(
            sweep_path,
            "--data",
            data_directory,
            "--out",
            tmp_path / name,
            "--workers-per-gpu",
            worker_count,
            "--workers",
            2,
            environment={"CUDA_VISIBLE_DEVICES": devices},
        )
        for worker_count, (name, devices) in enumerate(visible_devices.items(), start=1)
    ]
    for process, name in zip(processes, visible_devices, strict=True):
        wait_for_exit(process)
        records = load_results(OutputDirectory(tmp_path / name))[0].records.values()
        gpu_algorithms = {
            record.algorithm for record in records if record.provenance.device == torch.cuda.get_device_name(0)
        }
        assert gpu_algorithms == (set() if name == "none" else {"tent", "unidg"})
    assert run_collect(tmp_path / "comma", "--format", "json") == run_collect(tmp_path / "uuid", "--format", "json")
