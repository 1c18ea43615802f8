"""The registry of algorithms, each in its own module, and the base classes for new ones."""

from tta_bench.algorithms.parts.adapter import Adapter
from tta_bench.algorithms.parts.batch import Batch
from tta_bench.algorithms.parts.declarations import PredictionOrder, SourceData
from tta_bench.algorithms.parts.gradient import GradientAdapter
from tta_bench.algorithms.parts.source_model import SourceModel
from tta_bench.core.registry import Registry

__all__ = ["Adapter", "Batch", "GradientAdapter", "PredictionOrder", "SourceData", "SourceModel", "algorithms"]

algorithms: Registry[type[Adapter]] = Registry("algorithm", __name__)
