"""`tta_bench.adapt`: any algorithm on a user's model, one batch at a time."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, inference_mode, nn, no_grad

from tta_bench.algorithms import Adapter, SourceModel, algorithms
from tta_bench.algorithms.parts.adapter_state import restore_adapter
from tta_bench.algorithms.parts.source_model import select_statistics
from tta_bench.algorithms.parts.state import serialize_state
from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.core.plugins import get_algorithm_version
from tta_bench.models.checkpoints import hash_weights
from tta_bench.models.classifier import Classifier, require_linear_head
from tta_bench.models.device import DeviceConfig, Precision
from tta_bench.models.safetensors_io import load_tensors, read_metadata, save_tensors

STATE_KIND = "adapter state"


class OnlineAdapter:
    """An algorithm that adapts as it is called on batches. Create one with `adapt`."""

    def __init__(
        self, model: nn.Module, source: SourceModel, algorithm: type[Adapter], settings: Mapping[str, Any], seed: int
    ) -> None:
        self._unchecked_model: nn.Module | None = copy.deepcopy(model)
        self._output_device = next(model.parameters()).device
        self._source, self._algorithm, self._seed = source, algorithm, seed
        self._name = _get_algorithm_name(algorithm)
        self.settings = validate_config(algorithm.Settings, dict(settings), f"the algorithm {self._name}")
        self.reset()

    @inference_mode(False)
    def reset(self) -> None:
        """Return to the source model, as if no batch had been seen."""
        self._adapter = self._create_adapter()
        self._notes: dict[str, Any] = {}

    def __call__(self, images: Tensor) -> Tensor:
        """Adapt on normalized images, [batch, 3, height, width], and return probabilities, [batch, class_count]."""
        return self._predict(images, with_baseline=False)[0]

    def predict_with_baseline(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Like calling the adapter, but return the source model's probabilities too, as the second value."""
        adapted, unadapted = self._predict(images, with_baseline=True)
        return adapted, unadapted

    @inference_mode(False)
    def export_model(self) -> nn.Module:
        """Return a copy of the adapted model that no longer learns, in evaluation mode.

        It maps normalized images, [batch, 3, height, width], to logits, [batch, class_count], whose softmax is what
        the adapter would return without an update. A method that uses each batch's statistics still does.

        Raises:
            InputError: The algorithm cannot be frozen into a module. The message gives the reason.
        """
        try:
            _require_export_method(self._algorithm)
            with no_grad():
                model = self._adapter.export_model()
        except InputError as error:
            raise InputError(f"the algorithm {self._name} cannot be exported: {error}") from None
        model.eval().requires_grad_(False).zero_grad()
        return model.to(self._output_device)

    def save_state(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Write everything that the algorithm has learned, atomically.

        Args:
            path: The state file.
            notes: JSON data that `load_state` returns. By default, the notes of the state that was loaded.
        """
        tensors: dict[str, Tensor] = {}
        metadata = {
            "made_by": {
                **self._get_identity(),
                "algorithm version": get_algorithm_version(self._algorithm, prefer_files=True),
                "setting": self.settings.model_dump(mode="json"),
            },
            "state": serialize_state(self._adapter, tensors),
            "notes": self._notes if notes is None else notes,
        }
        save_tensors(Path(path), STATE_KIND, tensors, metadata)

    @inference_mode(False)
    def load_state(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Continue from a file of `save_state`, and return its notes.

        Raises:
            InputError: The file belongs to another model, algorithm or settings. The adapter is then unchanged.
        """
        metadata = read_metadata(Path(path), STATE_KIND)
        made_by = metadata["made_by"]
        for key, expected in self._get_identity().items():
            if made_by[key] != expected:
                raise InputError(f"{path} was saved with another {key}: {made_by[key]}; expected {expected}")
        adapter, tensors = self._create_adapter(), load_tensors(Path(path))
        try:
            restore_adapter(
                adapter, metadata["state"], tensors, version=made_by["algorithm version"], settings=made_by["setting"]
            )
        except InputError as error:
            raise InputError(f"{path} {error}") from None
        self._adapter, self._notes = adapter, metadata["notes"]
        return dict(self._notes)

    @inference_mode(False)
    def _predict(self, images: Tensor, with_baseline: bool) -> list[Tensor]:
        _validate_images(images)
        batch = self._source.make_batch(images.detach().to(self._source.head.weight, copy=images.is_inference()))
        if self._unchecked_model is not None:  # the check needs an input of the right size
            require_linear_head(self._unchecked_model, batch.images[:1])
            self._unchecked_model = None
        outputs = [self._adapter(batch)]
        if with_baseline:
            outputs.append(self._source.head(batch.features).softmax(dim=1))
        return [output.to(self._output_device) for output in outputs]

    def _create_adapter(self) -> Adapter:
        return self._algorithm(self._source, self.settings, self._seed)

    def _get_identity(self) -> dict[str, str]:
        return {"algorithm": self._name, "model": hash_weights(self._source.classifier)}


@inference_mode(False)
def adapt(
    model: nn.Module,
    algorithm: str | type[Adapter],
    *,
    seed: int = 0,
    precision: Precision = "float32",
    statistics: Mapping[str, Tensor] | None = None,
    source_images: Iterable[Tensor] | None = None,
    source_labels: Tensor | None = None,
    pixel_mean: Sequence[float] | None = None,
    pixel_std: Sequence[float] | None = None,
    **settings: Any,
) -> OnlineAdapter:
    """Return an adapter for a copy of `model`, on the model's device.

    Args:
        model: Maps normalized images, [batch, 3, height, width], to the logits of a last linear layer.
        algorithm: A registered name, or a subclass of `Adapter`, which need not be registered.
        seed: Seeds the algorithm's random numbers.
        precision: The precision of the backbone. `auto` is bfloat16 where the hardware has it, as in sweeps.
        statistics: The source statistics of a checkpoint.
        source_images: Batches of normalized source images that the model was not trained on.
        source_labels: Their class indices, shape [image_count]. With these, the algorithm computes its own statistics.
        pixel_mean: The mean of each channel that the images were normalized with, for algorithms that augment pixels.
            By default, that of timm's `model.pretrained_cfg`, or else ImageNet's.
        pixel_std: The standard deviation, likewise.
        **settings: The algorithm's settings.
    """
    algorithm_class = _resolve_algorithm(algorithm)
    device_config = DeviceConfig.select_device(precision, next(model.parameters()).device)
    source = SourceModel.from_classifier(Classifier(model, device_config))
    timm_config = getattr(model, "pretrained_cfg", {})
    source.pixel_mean = tuple(timm_config.get("mean", source.pixel_mean) if pixel_mean is None else pixel_mean)
    source.pixel_std = tuple(timm_config.get("std", source.pixel_std) if pixel_std is None else pixel_std)
    selected_statistics = select_statistics(_get_algorithm_name(algorithm_class), statistics or {})
    source.statistics = {name: tensor.to(device_config.device) for name, tensor in selected_statistics.items()}
    source_batches = () if source_images is None else source_images
    if not isinstance(source_batches, Sequence):  # a sequence may load its batches lazily
        source_batches = list(source_batches)
    if source_batches:
        source.examples = lambda: (source.make_batch(images.to(source.head.weight)) for images in source_batches)
    if source_labels is not None:
        image_count = sum(map(len, source_batches))
        if len(source_labels) != image_count:
            raise InputError(
                f"len(source_labels) is {len(source_labels)}; expected {image_count}, the number of source_images"
            )
        source.statistics |= algorithm_class.compute_source_statistics(source, source_labels.to(device_config.device))
    return OnlineAdapter(model, source, algorithm_class, settings, seed)


def _resolve_algorithm(algorithm: object) -> type[Adapter]:
    if isinstance(algorithm, str):
        return algorithms[algorithm]
    if not (isinstance(algorithm, type) and issubclass(algorithm, Adapter)):
        raise InputError(f"algorithm is {algorithm!r}; expected a registered name or a subclass of Adapter")
    return algorithm


def _get_algorithm_name(algorithm: type[Adapter]) -> str:
    return next((name for name in algorithms if algorithms[name] is algorithm), algorithm.__name__)


def _require_export_method(algorithm: type[Adapter]) -> None:
    """An `export_model` describes the `step` of its own class or of a base class, and not that of a subclass."""
    owner = next(base for base in algorithm.__mro__ if vars(base).keys() & {"step", "export_model"})
    if "export_model" not in vars(owner):
        raise InputError(algorithm.export_limitation or f"{owner.__name__} defines `step` and no `export_model`")


def _validate_images(images: object) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and len(images)):
        actual = f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images is {actual}; expected a floating-point tensor of shape [batch, 3, height, width]")
    if not images.isfinite().all():
        raise InputError("images has NaN or infinite values, which would corrupt the adapter's state")
