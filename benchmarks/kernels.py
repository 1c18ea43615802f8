"""Decoding, backbones, training, the Python API and the methods that run on features."""

import copy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import tta_bench
from benchmarks import plain
from benchmarks.measure import measure_median_seconds, print_result_row
from tta_bench.algorithms import SourceModel, algorithms
from tta_bench.core.arrays import split_into_batches
from tta_bench.data.images.cache import decode_images
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus
from tta_bench.evaluation.grid_evaluator import GridEvaluator
from tta_bench.models.backbones import build_network
from tta_bench.models.classifier import Classifier, make_frozen_linear
from tta_bench.models.device import DeviceConfig, configure_process
from tta_bench.models.frozen import FrozenBackbone
from tta_bench.models.training import LabeledImages, Trainer, get_inference_batch_size
from tta_bench.models.training_config import TrainingConfig
from tta_bench.models.transforms import ImageNormalizer
from tta_bench.sweep.grid import expand_grid
from tta_bench.sweep.search_config import AlgorithmConfig

GIGAFLOPS = {"resnet18": 3.63, "resnet50": 8.18}
CLASSIFIER_ONLY_NAMES = ("tent-clf", "pl-clf", "shot-clf", "eata-clf", "sar-clf", "deyo-clf")
FUNDUS = Preprocessing(recipe="fundus-dr")


def write_synthetic_images(directory: Path, image_size: int, count: int) -> list[str]:
    directory.mkdir(parents=True, exist_ok=True)
    paths = [str(directory / f"{image_size}-{index}.jpg") for index in range(count)]
    for index, path in enumerate(paths):
        draw_fundus(1, CAMERAS[3], image_size, np.random.default_rng(index)).save(path, quality=92)
    return paths


def benchmark_decoding(temporary_directory: Path) -> None:
    for image_size, count in ((400, 32), (2800, 4)):
        paths = write_synthetic_images(temporary_directory, image_size, count)
        seconds = measure_median_seconds(lambda paths=paths: list(decode_images(paths, FUNDUS, thread_count=1)))
        baseline_seconds = measure_median_seconds(lambda paths=paths: list(map(plain.preprocess_image, paths)), 1)
        print_result_row(
            f"Decode and preprocess a JPEG {image_size} pixels high, one core",
            1e3 * seconds / count,
            "ms",
            1e3 * baseline_seconds / count,
        )


def benchmark_backbones(temporary_directory: Path) -> None:
    """The baselines run first, since `configure_process` would speed them up too."""
    device_config, paths = DeviceConfig.select_device(), write_synthetic_images(temporary_directory, 400, 32)
    networks = {name: build_network(name, 5, 224, False).module.to(device_config.device) for name in GIGAFLOPS}
    resnet, inputs = networks["resnet18"], torch.randn(32, 3, 224, 224, device=device_config.device)

    def measure_throughput(step: object, size: int) -> float:
        return size / measure_median_seconds(lambda: step(inputs[:size]), 2 if size > 1 else 15)

    forward = {name: measure_throughput(plain.make_inference_step(network), 32) for name, network in networks.items()}
    training = 32 / measure_median_seconds(plain.make_training_step(copy.deepcopy(resnet), paths), 2)
    for size in (1, 32):
        inference, tent = (
            measure_throughput(plain.make_inference_step(resnet), size),
            measure_throughput(plain.make_tent_step(resnet), size),
        )
        for name, baseline in {"source": inference, "funotta": inference, "tent": tent}.items():
            for precision in ("float32", "auto"):
                throughput = measure_throughput(tta_bench.adapt(resnet, name, precision=precision), size)
                print_result_row(
                    f"`adapt`, {name}, batch {size}, precision {precision}", throughput, "images/s", baseline
                )

    configure_process()
    square = torch.randn(2048, 2048, device=device_config.device).to(device_config.dtype)
    peak_gigaflops = 2 * 2048**3 / measure_median_seconds(lambda: square @ square, 15) / 1e9
    print_result_row(f"A large {device_config.precision} matrix product", peak_gigaflops, "GFLOP/s")
    pixels, normalizer = (
        np.stack(list(map(FUNDUS, paths))),
        ImageNormalizer((0.5,) * 3, (0.25,) * 3, device_config.device),
    )
    data = LabeledImages(lambda indices: normalizer(pixels[indices % 32]), np.arange(32) % 5)
    batches = split_into_batches(
        np.arange(4 * get_inference_batch_size(device_config)), get_inference_batch_size(device_config)
    )
    for name, network in networks.items():
        frozen = FrozenBackbone(Classifier(network, device_config))
        throughput = (
            4
            * get_inference_batch_size(device_config)
            / measure_median_seconds(lambda frozen=frozen: [frozen(data.load_images(indices)) for indices in batches])
        )
        print_result_row(
            f"Features, {name} ({throughput * GIGAFLOPS[name] / peak_gigaflops:.0%} of that)",
            throughput,
            "images/s",
            forward[name],
        )
    trainer = Trainer(resnet, data, TrainingConfig(), 0, device_config)
    print_result_row(
        "Source training, resnet18",
        32 / measure_median_seconds(lambda: trainer.step(0, np.arange(32), 1e-4), 5),
        "images/s",
        training,
    )


def measure_grid_seconds(name: str, count: int, feature_count: int, search: bool = True) -> float:
    """Return the seconds that an algorithm's settings take on clustered, non-negative random features.

    An image is its features in another shape, so DeYO's time includes no backbone pass.
    """
    generator = torch.Generator().manual_seed(count)
    centers = torch.randn(5, feature_count, generator=generator)
    mixture_weights = (2 * torch.randn(count, 5, generator=generator)).softmax(dim=1)
    features = (mixture_weights @ centers + torch.randn(count, feature_count, generator=generator)).relu()
    source = SourceModel(make_frozen_linear(centers * 20 / feature_count, torch.zeros(5)), build=None)
    source.frozen = lambda images: images.flatten(1)
    settings = expand_grid(AlgorithmConfig(name=name), search).settings

    def evaluate_grid() -> None:
        batches = (source.make_batch(images) for images in features.view(count, -1, 16, 16).split(32))
        GridEvaluator(algorithms[name], source, settings, 0).evaluate(batches)

    return measure_median_seconds(evaluate_grid, 1, warm_up=False)


def measure_grid_peak_bytes(settings_count: int) -> int:
    """Return the peak resident memory of this process after SHOT has trained a ResNet-50 with each setting."""
    configure_process()
    classifier = Classifier(build_network("resnet50", 5, 64, False).module, DeviceConfig(torch.device("cpu")))
    source = SourceModel.from_classifier(classifier)
    settings = [{"lr": 1e-6 * (index + 1)} for index in range(settings_count)]
    GridEvaluator(algorithms["shot"], source, settings, 0).evaluate([source.make_batch(torch.randn(2, 3, 64, 64))])
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def benchmark_grid_memory(temporary_directory: Path) -> None:
    """The batch is small, so the models dominate, which is the worst case for the ratio."""
    for settings_count in (4, 30):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            peak_bytes = executor.submit(measure_grid_peak_bytes, settings_count).result()
        print_result_row(f"Peak memory of shot on ResNet-50, {settings_count} settings", peak_bytes / 2**20, "MiB")


def benchmark_feature_algorithms(temporary_directory: Path) -> None:
    benchmark_grid_memory(temporary_directory)
    configure_process()
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as a sweep runs them
    measure_grid_seconds("funotta", 64, 512)
    cases = [(name, 3500, 512) for name in (*CLASSIFIER_ONLY_NAMES, "t3a", "tnn", "tast", "funotta")]
    for name, count, feature_count in [*cases, ("funotta", 12500, 2048), ("tast", 12500, 2048)]:
        seconds = measure_grid_seconds(name, count, feature_count)
        print_result_row(f"The grid of {name}, {count:,} features of {feature_count:,}, one core", seconds, "s")
    for name in ("t3a", "tast", "funotta"):
        short, long = (measure_grid_seconds(name, count, 512, search=False) for count in (3200, 32000))
        print_result_row(f"Ten times the stream (3,200 to 32,000), {name}, bounded bank", long / short, "times as long")
    torch.set_num_threads(thread_count)
