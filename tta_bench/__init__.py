"""A benchmark suite for test-time adaptation in medical imaging."""

# The imports are lazy, so that `collect` and `--help` never import torch.
lazy from tta_bench.api import adapt
lazy from tta_bench.collect.predictions import load_predictions
lazy from tta_bench.collect.scores import load_scores
lazy from tta_bench.data.images.preprocess import preprocess_image
lazy from tta_bench.experiments.replay import load_experiment
lazy from tta_bench.experiments.running import run_sweep

__all__ = ["adapt", "load_experiment", "load_predictions", "load_scores", "preprocess_image", "run_sweep"]
__version__ = "0.2.0"
