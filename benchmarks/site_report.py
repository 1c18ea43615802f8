"""The detection and false-alarm rates of the site report's signals.

python -m benchmarks.site_report images CHECKPOINT --source SITE --targets SITE ... --other DIRECTORY ...
python -m benchmarks.site_report records OUTPUT_DIRECTORY

`images` measures every signal for one checkpoint. A SITE is a directory of one site's images, and each
DIRECTORY holds images of another modality. The reference is computed from the source's training images, so its
validation images are a site without a shift. `records` measures the signals that need only a sweep's predictions.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import tta_bench
from benchmarks.invalid_frames import FRAME_KINDS, write_frames
from tta_bench.algorithms import algorithms
from tta_bench.core.arrays import ImageArray, IntArray, split_into_batches
from tta_bench.core.hashing import hash_file
from tta_bench.data.readers.file_index import is_image_candidate, walk_files
from tta_bench.evaluation.screening.frames import Flag
from tta_bench.evaluation.screening.screener import ImageScreener, Measurements, ScreeningResult
from tta_bench.inference.site_summary import SiteSummary, Status
from tta_bench.models.checkpoints import Checkpoint
from tta_bench.models.device import DeviceConfig, configure_process
from tta_bench.records import read_predictions, read_record

SEED = 1
REFERENCE_COUNT, INVALID_COUNT = 150, 15
RUN_SIZE = 30
"""The number of images in one run of the command, such as a day's."""

type Outcomes = dict[tuple[str, str], list[bool]]


class Study:
    """Counts the alarms of one checkpoint in `outcomes`: a list of booleans for each signal and kind of input."""

    def __init__(self, checkpoint: Checkpoint, training_paths: Sequence[str]) -> None:
        self.checkpoint, self.device = checkpoint, DeviceConfig.select_device().device
        self.outcomes: Outcomes = defaultdict(list)
        paths = sample_paths(training_paths, REFERENCE_COUNT)
        labels = np.zeros(len(paths), dtype=np.int64)  # they give only the source's class mix, which no signal uses
        reference = ImageScreener(checkpoint, self.device).compute_reference(self.load(paths), labels)
        self.screener = ImageScreener(replace(checkpoint, reference=reference), self.device)

    def load(self, paths: Sequence[str]) -> ImageArray:
        return np.stack(list(map(self.checkpoint.metadata.preprocessing, paths)))

    def measure(self, paths: Sequence[str]) -> Measurements:
        return self.screener.measure(self.load(paths), np.arange(len(paths)))

    def count_flags(self, kind: str, measurements: Measurements, start: int = 0) -> None:
        self.outcomes["Flagged images", kind] += map(bool, self.screener.screen(measurements).flags[start:])

    def count_invalid_flags(self, kind: str, invalid: Measurements, sites: Sequence[Measurements]) -> None:
        """Screen `invalid` as a directory of its own, and as a tenth of each of `sites`."""
        self.count_flags(f"{kind}, alone", invalid)
        for site in sites:
            site_size = len(site.frame_flags)
            for indices in split_into_batches(np.arange(len(invalid.frame_flags)), max(site_size // 9, 1)):
                added = select_measurements(invalid, indices)
                descriptors = torch.cat([site.descriptors, added.descriptors])
                self.count_flags(
                    f"{kind}, in a target",
                    Measurements([*site.frame_flags, *added.frame_flags], descriptors),
                    site_size,
                )

    def count_warnings(self, kind: str, paths: Sequence[str], measurements: Measurements, algorithm: str) -> None:
        """Adapt on consecutive runs of `RUN_SIZE` images with one state, and count the warnings of each run."""
        checkpoint, metadata = self.checkpoint, self.checkpoint.metadata
        normalization = {"pixel_mean": metadata.mean, "pixel_std": metadata.std}
        model = checkpoint.build_model().to(self.device)
        adapter = tta_bench.adapt(model, algorithm, statistics=checkpoint.statistics, **normalization)
        for indices in split_into_runs(len(paths)):
            run_paths = [paths[index] for index in indices]
            outputs = adapter.predict_with_baseline(self.screener.normalizer(self.load(run_paths)))
            adapted, unadapted = (output.cpu().numpy() for output in outputs)
            screening = self.screener.screen(select_measurements(measurements, indices))
            summary = SiteSummary.from_predictions(
                metadata.classes, adapted, unadapted, screening, self.screener.reference
            )
            for finding in summary.list_findings()[1:]:
                self.outcomes[finding.title, kind].append(finding.status is Status.WARNING)


def measure_records(options: argparse.Namespace) -> None:
    """Count the warnings about predictions in consecutive runs of each target, apart by the effect on its accuracy."""
    outcomes: Outcomes = defaultdict(list)
    defaults = algorithms[options.algorithm].Settings().model_dump(mode="json")
    for path in sorted((options.output_directory / "records").glob("*.json")):
        record = read_record(path)
        if (record.algorithm, record.stream, record.runs[0].settings) != (options.algorithm, "shuffled", defaults):
            continue
        predictions = read_predictions(path, record)
        adapted, unadapted, labels = predictions.probabilities[0], predictions.unadapted, predictions.labels
        is_lowered = (adapted.argmax(axis=1) == labels).mean() < (unadapted.argmax(axis=1) == labels).mean()
        for indices in split_into_runs(len(labels)):
            screening = ScreeningResult([Flag.NONE] * RUN_SIZE, None)
            summary = SiteSummary.from_predictions(
                record.classes, adapted[indices], unadapted[indices], screening, None
            )
            for finding in summary.list_findings()[2:]:
                for kind in (record.dataset, f"accuracy {'lowered' if is_lowered else 'not lowered'}"):
                    outcomes[finding.title, kind].append(finding.status is Status.WARNING)
    print_outcomes(outcomes)


def split_into_runs(image_count: int) -> list[IntArray]:
    return split_into_batches(np.arange(image_count - image_count % RUN_SIZE), RUN_SIZE)


def print_outcomes(outcomes: Outcomes) -> None:
    print("| Signal | Input | Alarms | Rate |\n|---|---|--:|--:|")
    for (signal, kind), alarms in sorted(outcomes.items()):
        print(f"| {signal} | {kind} | {sum(alarms)} of {len(alarms)} | {np.mean(alarms):.1%} |")


def select_measurements(measurements: Measurements, indices: IntArray) -> Measurements:
    return Measurements([measurements.frame_flags[index] for index in indices], measurements.descriptors[indices])


def list_images(directory: Path) -> list[str]:
    return list(filter(is_image_candidate, walk_files(directory)))


def sample_paths(paths: Sequence[str], count: int) -> list[str]:
    return [paths[index] for index in np.random.default_rng(SEED).permutation(len(paths))[:count]]


def split_source(checkpoint: Checkpoint, directory: Path) -> tuple[list[str], list[str]]:
    """Return the paths of the checkpoint's training images and of its validation images."""
    images = checkpoint.source_images
    if images is None:
        raise SystemExit("the checkpoint does not record its source images; train it with a sweep of this version")
    is_validation = dict(zip(images.file_hashes.astype(str), images.is_validation.tolist(), strict=True))
    roles = {path: is_validation.get(hash_file(Path(path))) for path in list_images(directory)}
    return [path for path, role in roles.items() if role is False], [path for path, role in roles.items() if role]


def measure_images(options: argparse.Namespace) -> None:
    checkpoint = Checkpoint.load(options.checkpoint)
    training_paths, validation_paths = split_source(checkpoint, options.source)
    study, targets = Study(checkpoint, training_paths), []
    sites = [("source validation", validation_paths), *((site.name, list_images(site)) for site in options.targets)]
    for index, (name, all_paths) in enumerate(sites):
        paths = sample_paths(all_paths, options.images)
        measurements = study.measure(paths)
        study.count_flags(name, measurements)
        if index:
            study.count_flags("targets", measurements)
            targets.append(measurements)
        study.count_warnings("targets" if index else name, paths, measurements, options.algorithm)
    with tempfile.TemporaryDirectory() as temporary_directory:
        groups = {kind: write_frames(Path(temporary_directory), kind, INVALID_COUNT, SEED) for kind in FRAME_KINDS}
        groups |= {directory.name: sample_paths(list_images(directory), INVALID_COUNT) for directory in options.other}
        for kind, paths in groups.items():
            study.count_invalid_flags(kind, study.measure(paths), targets)
    print_outcomes(study.outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algorithm", default="steady")
    commands = parser.add_subparsers(required=True)
    images_parser, records_parser = commands.add_parser("images"), commands.add_parser("records")
    images_parser.set_defaults(measure=measure_images)
    images_parser.add_argument("checkpoint", type=Path)
    images_parser.add_argument("--source", type=Path, required=True)
    images_parser.add_argument("--targets", type=Path, nargs="*", default=[])
    images_parser.add_argument("--other", type=Path, nargs="*", default=[])
    images_parser.add_argument("--images", type=int, default=60, help="the most images of each site")
    records_parser.set_defaults(measure=measure_records)
    records_parser.add_argument("output_directory", type=Path)
    configure_process()
    arguments = parser.parse_args()
    arguments.measure(arguments)
