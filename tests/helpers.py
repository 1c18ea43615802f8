"""Generated data, small sweeps, and functions that run them."""

import csv
import io
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from typer.testing import CliRunner

from tta_bench.cli import app
from tta_bench.models.backbones import build_network
from tta_bench.records import read_predictions, read_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import read_indexes
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.job_runner import JobRunner
from tta_bench.sweep.jobs.base import STAGES
from tta_bench.sweep.plan import build_plan

ROOT = Path(__file__).parent.parent
os.environ["TTA_BENCH_HTML"] = "0"  # a report takes seconds to draw; `--html` overrides this
# Without cached bytecode, each of the many processes that the tests start would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
SMALL_SWEEP = {
    "dataset": {"folder": "sites", "source": ["Home"]},
    "backbones": ["tiny"],
    "algorithms": ["source", "t3a"],
    "seeds": [0],
    "image_size": 32,
    "train": {"steps": 40, "batch_size": 8, "lr": 0.003, "validate_every": 20},
    "resources": {"threads": 1},
}
ONE_TARGET = {"folder": "sites", "source": "Home", "targets": "B"}
QUICK_SWEEP = {"algorithms": ["source"], "train": {"steps": 2, "batch_size": 8}}
"""Changes to `SMALL_SWEEP` for a test that does not depend on the model's accuracy."""


def make_image(seed, label=0, size=32):
    """Noise with a faint, class-dependent tint."""
    pixels = np.random.default_rng(seed).integers(20, 200, (size, size, 3))
    pixels[..., label % 3] += np.random.default_rng(seed + 1).integers(0, 50)
    return Image.fromarray(pixels.astype(np.uint8))


@cache
def _encode_image(seed, label):
    make_image(seed, label).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_near_duplicates(paths):
    """Overwrite images with ones that differ by one pixel, to which any model assigns one class."""
    for index, path in enumerate(sorted(paths)):
        image = make_image(9999)
        image.putpixel((0, 0), (index, 0, 0))
        image.save(path)


def make_sites(data_directory, sites=None):
    """Write {site: {class: image count}} as `sites/<site>/<class>/<seed>.png`, and return `data_directory`."""
    sites = sites or {"Home": {0: 10, 1: 10, 2: 10}, "A": {0: 15, 1: 10, 2: 8}, "B": {0: 6, 1: 6, 2: 6}}
    seed = 0
    for site, image_counts in sites.items():
        for class_index, (label, image_count) in enumerate(image_counts.items()):
            directory = data_directory / "sites" / site / str(label)
            directory.mkdir(parents=True)
            for _ in range(image_count):
                seed += 2
                (directory / f"{seed}.png").write_bytes(_encode_image(seed, class_index))
    return data_directory


def write_sweep(directory, name="small", **changes):
    """Write `SMALL_SWEEP` with `changes` as `<name>.yaml`, and return its path."""
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(SMALL_SWEEP | changes, sort_keys=False))
    return path


def build_small_plan(directory, *overrides):
    """Plan `small.yaml` of a directory, with its `data/` and `out/`."""
    sweep = read_sweep(directory / "small.yaml", overrides)
    return build_plan(sweep, directory / "data", OutputDirectory(directory / "out"))


def read_target_predictions(output_directory):
    """Return the predictions of a directory's one sweep, with one seed and stream, by (algorithm label, target)."""
    output = OutputDirectory(output_directory)
    (index,) = read_indexes(output)
    entries = [entry for entry in index.entries if entry.role == "target"]
    paths = {(entry.method, entry.target): output.get_record_path(entry.key) for entry in entries}
    return {key: read_predictions(path, read_record(path)) for key, path in paths.items()}


def run_sweep_in_process(sweep_path, data_directory, output_directory, overrides=(), plan=None):
    """Run a sweep's pending jobs in this process, as a launcher would, and return them."""
    plan = plan or build_plan(read_sweep(sweep_path, overrides), data_directory, OutputDirectory(output_directory))
    jobs = plan.list_jobs(pending=True)
    runner = JobRunner(plan.output_directory, tuple(plan.sweep.plugins), plan.sweep.precision, 1)

    def run_stages(stages):
        for job in jobs:
            if job.stage in stages and (failure := runner.run(job)):
                log = plan.output_directory.get_log_path(job.key).read_text()
                raise AssertionError(f"{failure.kind}: {failure.cause}\n{log}")

    run_stages(STAGES[:2])
    plan.save()
    run_stages(STAGES[2:])
    return jobs


def list_sweep_arguments(directory, output_directory=None):
    """Return the arguments of `sweep` for `small.yaml` and `data/` of `directory`, by default with its `out/`."""
    return directory / "small.yaml", "--data", directory / "data", "--out", output_directory or directory / "out"


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_input_error(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 2, result.output
    assert "Traceback" not in result.stderr
    return result.stderr


def run_collect(output_directory, *options):
    result = invoke_cli("collect", output_directory, *options)
    assert result.exit_code == 0, result.output
    return result.stdout


def collect_csv_rows(output_directory, *options):
    return list(csv.DictReader(io.StringIO(run_collect(output_directory, "--format", "csv", *options))))


def start_sweep_process(*arguments, environment=None, **options):
    command = [sys.executable, "-m", "tta_bench.sweep", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(command, env=ENVIRONMENT | (environment or {}), **options)


def wait_for_exit(process, expected_status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == expected_status, errors
    return output, errors


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@cache
def build_confident_model(class_count=3, name="tiny", size=32):
    torch.manual_seed(0)
    return make_confident(build_network(name, class_count, size, pretrained=False).module, size)


def make_confident(network, size=32):
    """Give an untrained network BatchNorm statistics, and a head sharp enough for entropy filters to select samples."""
    with torch.no_grad():
        for seed in range(30):
            network(make_image_batch(16, 100 + seed, size))
        head = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)][-1]
        logits = network.eval()(make_image_batch(64, 99, size))
        scale = 3 / logits.std(dim=0).mean()
        head.bias.sub_(logits.mean(dim=0)).mul_(scale)
        head.weight.mul_(scale)
    return network


def make_image_batch(image_count, seed=0, size=32):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(image_count, 3, 4, 4, generator=generator) + torch.randn(
        image_count, 3, 1, 1, generator=generator
    )
    return torch.nn.functional.interpolate(coarse, size) + 0.3 * torch.randn(
        image_count, 3, size, size, generator=generator
    )
