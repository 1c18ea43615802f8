"""The base class of every algorithm."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tta_bench.algorithms.parts.batch import Batch, PrivateBatch
from tta_bench.algorithms.parts.declarations import PredictionOrder, SourceData
from tta_bench.algorithms.parts.global_generators import SeedSequence, preserve_global_generators
from tta_bench.algorithms.parts.shared_results import SharedResults
from tta_bench.algorithms.parts.source_model import SourceModel
from tta_bench.algorithms.parts.state import Stateful
from tta_bench.algorithms.parts.trainable import Trains, has_batch_norm
from tta_bench.core.config import StrictModel
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import derive_seed
from tta_bench.models.transforms import PLAIN_VIEW


class Adapter(Stateful, ABC):
    """One algorithm with one set of settings, on one stream. A new instance is a full reset.

    Each instance has a private copy of the source model and of every batch, and its own seeds for the global random
    generators, so nothing that it does affects another instance.

    Args:
        source: The source model.
        settings: An instance of the class's `Settings`.
        seed: The seed of all random draws.
        shared: The objects of `share`, common to all settings of a grid.

    Raises:
        InputError: If the backbone lacks layers that the algorithm needs.
    """

    class Settings(StrictModel):
        pass

    display_name: ClassVar[str] = ""
    """The name in tables, if it differs from the registered name."""
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    version: ClassVar[int] = 1
    """Increment it when the results change, so that stored records are recomputed. See `migrate_state`."""
    previous_defaults: ClassVar[Mapping[int, Mapping[str, Any]]] = {}
    """For each older version, the default settings that have changed since."""
    needs_backbone: ClassVar[bool] = True
    """False declares that only cached features are used, so a sweep runs the algorithm on one CPU core."""
    views: ClassVar[Sequence[str]] = (PLAIN_VIEW,)
    """The views whose features a sweep caches for this algorithm."""
    returns_logits: ClassVar[bool] = True

    prediction_order: ClassVar[PredictionOrder | None] = None
    """None means undeclared."""
    trains: ClassVar[Trains | None] = None
    """The parameters of the source model that are trained. None means undeclared."""
    trained_extras: ClassVar[str] = ""
    """Describes trained modules that are not part of the source model."""
    backbone_passes: ClassVar[tuple[int, int] | None] = None
    """The most forward and backward passes for one image at the default settings.

    None means `(1, 1)`, or `(len(views), 0)` if `needs_backbone` is False.
    """
    needs_batch_norm: ClassVar[bool] = False
    source_data: ClassVar[SourceData] = SourceData.NONE
    matches_official_code: ClassVar[bool] = False
    """Whether tests compare the outputs with those of the authors' code. Subclasses do not inherit it."""
    no_update_form: ClassVar[str | None] = None
    """The registered algorithm that this one equals when it makes no update."""
    stackable_settings: ClassVar[Sequence[str]] = ()
    """The settings that can differ within a stack; see `parts/stack.py`. Subclasses do not inherit it."""
    stack_shape: tuple[int, ...] = ()
    """The leading dimensions of the logits: `(stack_size,)` if this instance runs a stack of settings."""
    export_limitation: ClassVar[str] = ""
    """Why the algorithm has no `export_model`."""

    transient_attributes: ClassVar[tuple[str, ...]] = ("settings", "seed", "_shared", "_is_output_type_checked")
    state_keys: ClassVar[Mapping[str, str]] = {"_seed_sequence": "global generators"}
    optional_state_keys = ("source", "global generators")  # absent in the first release's files
    _is_output_type_checked = False
    settings: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.matches_official_code = vars(cls).get("matches_official_code", False)
        cls.stackable_settings = vars(cls).get("stackable_settings", ())

    def __init__(self, source: SourceModel, settings: Any, seed: int = 0, shared: SharedResults | None = None) -> None:
        if self.needs_batch_norm and not has_batch_norm(source.classifier):
            backbone_name = type(source.classifier.backbone).__name__
            raise InputError(f"{type(self).__name__} requires BatchNorm layers, and {backbone_name} has none")
        self.source, self.settings, self.seed = source.make_private_copy(), settings, seed
        self._shared = shared or SharedResults()
        self._seed_sequence = SeedSequence(seed, source.device)
        self.counts: Counter[str] = Counter()
        with preserve_global_generators(source.device):
            self._seed_sequence.run_seeded(self.start)

    def start(self) -> None:
        """Create all state that changes along the stream."""

    @abstractmethod
    def step(self, batch: Batch) -> Tensor:
        """Adapt on `batch`. Gradients are disabled; enable them with `torch.enable_grad()`.

        Returns:
            Logits, or probabilities if `returns_logits` is False, shape [batch_size, class_count].
        """

    def export_model(self) -> nn.Module:
        """Return a copy of what has been learned, as a module from images to the logits of `step` without an update.

        A class that overrides `step` does not inherit this method, because its output may be another one.
        """
        raise NotImplementedError

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert a state that an older `version` saved. Without an override, such a state is refused.

        Args:
            state: Stored key to serialized entry. Entries can be renamed, removed, or set to `INITIAL_VALUE`.
            version: The version that saved the state.
        """
        raise NotImplementedError

    @classmethod
    def summarise(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        """Return statistics to save with a source model.

        Args:
            source: The source model. `source.examples()` yields its validation images.
            labels: The labels of those images, shape [example_count].
        """
        return {}

    @classmethod
    def compute_source_statistics(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        """Call `summarise` without gradients, on private copies of its arguments and with seeded global generators."""
        with preserve_global_generators(source.device), torch.no_grad():
            seed_sequence = SeedSequence(0, source.device)
            return seed_sequence.run_seeded(lambda: cls.summarise(source.make_private_copy(), labels.clone()))

    @classmethod
    def has_source_statistics(cls) -> bool:
        return any("summarise" in vars(base) for base in cls.__mro__ if base is not Adapter)

    def __call__(self, batch: Batch, *, preserve_generators: bool = True) -> Tensor:
        """Adapt on `batch`, and return class probabilities, shape [batch_size, class_count].

        Args:
            batch: The next batch of the stream.
            preserve_generators: False if the caller is inside `preserve_global_generators`.

        Raises:
            FloatingPointError: If the output is not finite.
        """
        with torch.no_grad():
            if self._may_use_global_generators:
                private_batch = PrivateBatch(batch, self._seed_sequence.make_shared_call)
                with preserve_global_generators(self.source.device) if preserve_generators else nullcontext():
                    output = self._seed_sequence.run_seeded(lambda: self.step(private_batch))
            else:
                output = self.step(PrivateBatch(batch))
        self._check_output(output, batch.image_count)
        return output.detach().softmax(dim=-1) if self.returns_logits else output.detach().clone()

    @property
    def _may_use_global_generators(self) -> bool:
        """False for built-in feature-only algorithms: their steps draw only from `generator`, and seeding is slow."""
        return self.needs_backbone or not type(self).__module__.startswith("tta_bench.")

    def _check_output(self, output: object, image_count: int) -> None:
        name, expected_shape = type(self).__name__, [*self.stack_shape, image_count, self.source.class_count]
        if not isinstance(output, Tensor):
            raise TypeError(
                f"{name}.step returned {type(output).__name__}; expected a tensor of shape {expected_shape}"
            )
        if list(output.shape) != expected_shape:
            raise ValueError(
                f"{name}.step returned shape {list(output.shape)}; expected {expected_shape} (batch size, class count)"
            )
        if not math.isfinite(output.detach().sum(dtype=torch.float64)):  # faster than isfinite().all()
            raise FloatingPointError("the output is not finite")
        if not self._is_output_type_checked:
            # An extra or a missing softmax leaves accuracy unchanged, so no score would reveal it.
            is_distribution = bool((output >= 0).all() and ((output.sum(dim=-1) - 1).abs() < 1e-5).all())
            if is_distribution == self.returns_logits:
                description = "probabilities" if is_distribution else "no probabilities"
                raise TypeError(f"{name}.step returns {description}; set returns_logits = {not is_distribution}")
            self._is_output_type_checked = True

    def share[Part](self, key: Hashable, create: Callable[[], Part]) -> Part:
        """Return one object for all settings that pass the same `key`. Update it inside `batch.once`."""
        return self._shared.get_or_compute(key, self._seed_sequence.make_shared_call(key, create))

    def generator(self, purpose: str) -> torch.Generator:
        """Return a CPU generator that depends only on `purpose` and the seed, so draws are equal on every device."""
        return torch.Generator().manual_seed(derive_seed(purpose, self.seed))
