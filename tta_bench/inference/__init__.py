"""`tta-bench adapt`: adapts a checkpoint on a directory of unlabeled images, and tabulates the probabilities."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tta_bench.api import OnlineAdapter
from tta_bench.core.errors import InputError
from tta_bench.core.locking import hold_lock
from tta_bench.inference.history import ImageHistory, read_state_algorithm, read_state_crop
from tta_bench.inference.images import ImageDirectory
from tta_bench.inference.model_loading import ModelOptions, load_model
from tta_bench.inference.output_files import OutputFile
from tta_bench.inference.prediction import Predictor
from tta_bench.inference.report import NOTICE, REPORT_HEADER, render_report
from tta_bench.inference.table import CLASS_COLUMNS, AdaptationResult
from tta_bench.metrics.classification import is_collapsed
from tta_bench.models.checkpoints import CheckpointMetadata

__all__ = ["NOTICE", "AdaptOptions", "AdaptationResult", "ModelOptions", "adapt_directory"]

logger = logging.getLogger(__name__)

_MIN_IMAGES_FOR_COLLAPSE = 20

DEFAULT_ALGORITHM = "views"
"""Of the methods that gain over half a point of mean AUC on the leaderboard, it has the smallest worst loss."""


@dataclass(frozen=True)
class AdaptOptions:
    """The inputs and outputs of one run.

    Attributes:
        checkpoint_path: A native checkpoint, or another program's.
        image_directory: Its images are adapted on in the order of their paths.
        model: What another program's checkpoint does not say about its model.
        algorithm: A registered name. By default that of the existing state, or else `DEFAULT_ALGORITHM`.
        settings: The algorithm's settings.
        batch_size: The number of images in a batch.
        state_path: The adapter state that the run continues, if it exists, and writes.
        output_path: The CSV file.
        force: Whether to replace `output_path` and `report_path` whatever they hold.
        report_path: The HTML site report.
        skip_unreadable: Whether to continue without the files that cannot be read.
    """

    checkpoint_path: Path
    image_directory: Path
    model: ModelOptions = field(default_factory=ModelOptions)
    algorithm: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    batch_size: int = 32
    state_path: Path | None = None
    output_path: Path | None = None
    force: bool = False
    report_path: Path | None = None
    skip_unreadable: bool = False


def adapt_directory(options: AdaptOptions, emit_table: Callable[[str], None] = lambda table: None) -> AdaptationResult:
    """Adapt on the images that the state has not seen, write the table and the report, and then write the state.

    The state is locked from its reading to its writing, which commits the run. A run that stops before that has not
    counted its images, and can be repeated.

    Args:
        options: The inputs and outputs.
        emit_table: Receives the CSV text if there is no `output_path`, before the state is written.
    """
    state_path = options.state_path.resolve() if options.state_path else None
    input_paths = {path.resolve() for path in (options.state_path, options.checkpoint_path) if path}
    directory = ImageDirectory(options.image_directory, input_paths)
    _require_distinct_paths(options, directory.paths)
    checkpoint = load_model(options.checkpoint_path, options.model, read_state_crop(state_path))
    algorithm = options.algorithm or read_state_algorithm(state_path) or DEFAULT_ALGORITHM
    predictor = Predictor(checkpoint, algorithm, options.settings, options.batch_size)
    metadata, adapter = checkpoint.metadata, predictor.adapter
    table_file, report_file = (
        OutputFile(option, path, header, state_path, options.force) if path else None
        for option, path, header in [
            ("--out", options.output_path, ",".join(CLASS_COLUMNS)),
            ("--report", options.report_path, REPORT_HEADER),
        ]
    )
    history = _load_state(adapter, state_path, metadata)
    files = history.select_new_files(directory.files) if directory.files else []
    for output_file in filter(None, (table_file, report_file)):
        output_file.require_replaceable(files)

    with tempfile.TemporaryDirectory() as temporary_directory:  # every file is decoded before the state is locked
        pixel_hashes, pixels = directory.decode(files, metadata.preprocessing, Path(temporary_directory) / "pixels")
        _check_unreadable_files(options, directory)
        readable_files = [file for file in directory.files if file.name not in directory.errors]

        with hold_lock(state_path.with_name(f".{state_path.name}.lock")) if state_path else nullcontext():
            history = _load_state(adapter, state_path, metadata)  # another run may have written it since
            files = history.select_new_files(list(pixel_hashes), pixel_hashes)
            _log_start(options, history, len(readable_files) - len(files))
            result = predictor.predict(files, pixel_hashes, pixels)
            outputs = {}
            if report_file:
                details = _describe_run(options, algorithm, adapter, history, len(files))
                outputs[report_file] = [render_report(result, files, directory.errors, details)]
            if table_file:
                outputs[table_file] = [result.format_csv(), result.format_csv(first_release=True)]
            for output_file, contents in outputs.items():  # neither is written if one is refused
                output_file.require_replaceable(files, contents)
            for output_file, contents in outputs.items():
                output_file.write(files, contents)
            if not table_file:
                emit_table(result.format_csv())
            if state_path:
                history.add_images(readable_files, [pixel_hashes[file] for file in files])
                adapter.save_state(state_path, history.to_notes())
    _warn_of_collapse(result)
    return result


def _require_distinct_paths(options: AdaptOptions, image_paths: Sequence[str]) -> None:
    inputs = [("the checkpoint", options.checkpoint_path), ("--state", options.state_path)]
    inputs += [("an image", Path(path)) for path in image_paths]
    descriptions = {path.resolve(): description for description, path in inputs if path}
    for option, path in {"--out": options.output_path, "--report": options.report_path}.items():
        if path and (description := descriptions.setdefault(path.resolve(), option)) != option:
            raise InputError(f"{option} and {description} are the same file, {path}; choose another name")


def _check_unreadable_files(options: AdaptOptions, directory: ImageDirectory) -> None:
    if directory.errors and not options.skip_unreadable:
        raise InputError(directory.format_errors("cannot be read; --skip-unreadable continues without them"))
    if directory.errors:
        logger.warning("%s", directory.format_errors("cannot be read, and are skipped"))


def _load_state(adapter: OnlineAdapter, state_path: Path | None, metadata: CheckpointMetadata) -> ImageHistory:
    if state_path and state_path.exists():
        return ImageHistory(state_path, metadata, adapter.load_state(state_path))
    adapter.reset()
    return ImageHistory(state_path, metadata, {})


def _log_start(options: AdaptOptions, history: ImageHistory, skipped_count: int) -> None:
    if not options.algorithm and not history.image_count:
        logger.info("The default method only averages views of each image; to adapt, give --algorithm steady.")
    if history.image_count:
        logger.info("Continuing %s after %d images.", options.state_path, history.image_count)
    elif options.state_path:
        logger.info("Starting %s.", options.state_path)
    if skipped_count:
        logger.info("Leaving out %d images that %s has already adapted on.", skipped_count, options.state_path)


def _describe_run(
    options: AdaptOptions, algorithm: str, adapter: OnlineAdapter, history: ImageHistory, file_count: int
) -> dict[str, str]:
    settings = [f"{key}={value}" for key, value in adapter.settings.model_dump(mode="json").items()]
    return {
        "Images": f"{file_count} in {options.image_directory.resolve().name}",
        "Images of earlier runs": f"{history.image_count}, which the model has adapted on and this report omits"
        if history.image_count
        else "none",
        "Model": options.checkpoint_path.name,
        "Method": ", ".join([algorithm, *settings]),
        "Batch size": str(options.batch_size),
    }


def _warn_of_collapse(result: AdaptationResult) -> None:
    class_counts, image_count = np.bincount(result.probabilities.argmax(axis=1)), len(result.names)
    if image_count >= _MIN_IMAGES_FOR_COLLAPSE and is_collapsed(class_counts.max() / image_count):
        logger.warning(
            "The predictions have collapsed: %d of %d images have the class %r (%d without adaptation). "
            "They are valid only if nearly all of these images are of that class.",
            class_counts.max(),
            image_count,
            result.classes[int(class_counts.argmax())],
            (result.unadapted_probabilities.argmax(axis=1) == class_counts.argmax()).sum(),
        )
