"""Builds source models and adapters for the tests of algorithms and of the grid evaluator."""

import torch
from helpers import make_image_batch

from tta_bench.algorithms import SourceModel, algorithms
from tta_bench.evaluation.grid_evaluator import GridEvaluator
from tta_bench.models.classifier import Classifier
from tta_bench.models.device import DeviceConfig

BUILT_IN_NAMES = [name for name in algorithms if algorithms[name].__module__.startswith("tta_bench.")]


def make_source_model(network, dtype=torch.float32):
    source = SourceModel.from_classifier(Classifier(network, DeviceConfig(torch.device("cpu"), dtype)))
    source.examples = lambda: [source.make_batch(make_image_batch(8, 50))]
    return source


def create_adapter(network, name, **settings):
    """Return the adapter, and a function that calls it on a tensor of inputs."""
    source = make_source_model(network)
    adapter = algorithms[name](source, algorithms[name].Settings(**settings))
    return adapter, lambda inputs: adapter(source.make_batch(inputs))


def make_batches(source, image_count=32, batch_size=16, seed=0):
    return [source.make_batch(images) for images in make_image_batch(image_count, seed).split(batch_size)]


def evaluate_grid(algorithm, source, settings, image_count=32, seed=0):
    return GridEvaluator(algorithm, source, settings, seed).evaluate(make_batches(source, image_count))


def predict_stream(adapter, images, batch_size=16):
    return torch.cat([adapter(batch) for batch in images.split(batch_size)])
