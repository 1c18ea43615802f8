"""Screens a run's decoded images, and adapts on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tta_bench.algorithms import algorithms
from tta_bench.api import OnlineAdapter, adapt
from tta_bench.core.arrays import ImageArray, split_into_batches
from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.core.progress import track_progress
from tta_bench.evaluation.screening.frames import Flag
from tta_bench.evaluation.screening.screener import ImageScreener
from tta_bench.inference.history import ImageFile
from tta_bench.inference.site_summary import SiteSummary
from tta_bench.inference.table import AdaptationResult
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.device import DeviceConfig


class Predictor:
    """A checkpoint's `adapter` for one algorithm and its settings, and its `screener`."""

    def __init__(self, checkpoint: Checkpoint, algorithm: str, settings: Mapping[str, Any], batch_size: int) -> None:
        # Validated first, so that a key such as `seed` is refused and not taken for an argument of `adapt`.
        validate_config(algorithms[algorithm].Settings, dict(settings), "--set")
        metadata, device = checkpoint.metadata, DeviceConfig.select_device().device
        self._classes, self._algorithm, self._batch_size = metadata.classes, algorithm, batch_size
        self.screener = ImageScreener(checkpoint, device)
        self.adapter: OnlineAdapter = adapt(
            checkpoint.build_model().to(device),
            algorithm,
            statistics=checkpoint.statistics,
            pixel_mean=metadata.mean,
            pixel_std=metadata.std,
            **settings,
        )

    def predict(
        self, files: Sequence[ImageFile], pixel_hashes: Mapping[ImageFile, str], pixels: ImageArray
    ) -> AdaptationResult:
        """Adapt on `files`. `pixels` has one image for each key of `pixel_hashes`, which includes them.

        Copies of an image are adapted on once, and get the same row. Blank and noise frames would distort what the
        adapter learns, so they get the source model's probabilities.
        """
        cache_indices = {pixel_hash: index for index, pixel_hash in enumerate(pixel_hashes.values())}
        stream: dict[str, int] = {}
        rows = [stream.setdefault(pixel_hashes[file], len(stream)) for file in files]
        indices = np.array([cache_indices[pixel_hash] for pixel_hash in stream])
        screening = self.screener.screen(self.screener.measure(pixels, indices))
        is_empty = np.array([flag in {Flag.BLANK, Flag.NOISE} for flag in screening.flags])
        adapted, unadapted = probabilities = np.empty((2, len(indices), len(self._classes)), np.float32)
        for batch in split_into_batches(np.flatnonzero(is_empty), self._batch_size):
            logits = self.screener.classifier(self.screener.normalizer(pixels[indices[batch]]))
            probabilities[:, batch] = logits.softmax(dim=1).cpu().numpy()
        for batch in track_progress(split_into_batches(np.flatnonzero(~is_empty), self._batch_size), "adapt"):
            try:
                outputs = self.adapter.predict_with_baseline(self.screener.normalizer(pixels[indices[batch]]))
            except FloatingPointError as error:
                raise InputError(f"the algorithm {self._algorithm} diverged ({error}); nothing was written") from None
            probabilities[:, batch] = torch.stack(outputs).cpu().numpy()
        summary = SiteSummary.from_predictions(self._classes, adapted, unadapted, screening, self.screener.reference)
        names, flags = [file.name for file in files], [screening.flags[row] for row in rows]
        return AdaptationResult(names, self._classes, adapted[rows], unadapted[rows], flags, summary)
