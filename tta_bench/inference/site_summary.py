"""The label-free signals of one run, and the sentences in which the terminal and the report state them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from tta_bench.core.arrays import FloatArray
from tta_bench.evaluation.screening.frames import Flag
from tta_bench.evaluation.screening.reference import MIN_IMAGE_COUNT, SourceReference
from tta_bench.evaluation.screening.screener import ScreeningResult

SITE_DISTANCE_LIMIT = 0.3
CHANGED_SHARE_LIMIT = 0.2
CLASS_MIX_CHANGE_LIMIT = 0.15

FLAG_DESCRIPTIONS = {Flag.BLANK: "blank", Flag.NOISE: "noise", Flag.UNLIKE_SOURCE: "unlike any source image"}
_MAX_LISTED_CLASSES = 8
_NO_REFERENCE = "the checkpoint has no summary of its source images"
_REFERENCE_ADVICE = (
    f"A sweep adds that summary to its checkpoints if the source has at least {MIN_IMAGE_COUNT} images. "
    "Run the sweep again, or start one from this file."
)
_TOO_FEW_IMAGES = f"This signal needs at least {MIN_IMAGE_COUNT} different images that are not flagged."


class Status(StrEnum):
    NORMAL = "normal"
    WARNING = "warning"
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class Finding:
    """One signal in words: its `title`, its short `value`, and an `explanation` of what follows from it."""

    title: str
    status: Status
    value: str
    explanation: str


@dataclass(frozen=True, eq=False)
class SiteSummary:
    """The signals of one run. Copies of an image count once, and all but `flag_counts` omit the flagged images.

    Attributes:
        classes: The class names.
        flag_counts: The number of images with each flag, including `Flag.NONE`.
        unadapted_counts: The number of images that the source model assigns to each class.
        adapted_counts: The same after adaptation.
        changed_count: The number of images whose class adaptation changed.
        site_distance: See `SourceReference.compute_site_distance`. None if it is unavailable.
        source_counts: The number of source images of each class, or None if the checkpoint has no reference.
    """

    classes: Sequence[str]
    flag_counts: Counter[Flag]
    unadapted_counts: Sequence[int]
    adapted_counts: Sequence[int]
    changed_count: int
    site_distance: float | None
    source_counts: Sequence[int] | None

    @classmethod
    def from_predictions(
        cls,
        classes: Sequence[str],
        adapted: FloatArray,
        unadapted: FloatArray,
        screening: ScreeningResult,
        reference: SourceReference | None,
    ) -> SiteSummary:
        """Summarize the probabilities `adapted` and `unadapted`, both of shape [image_count, len(classes)]."""
        flags, site_distance = screening
        is_usable = np.array([not flag for flag in flags])
        before, after = unadapted[is_usable].argmax(axis=1), adapted[is_usable].argmax(axis=1)
        before_counts, after_counts = (np.bincount(each, minlength=len(classes)).tolist() for each in (before, after))
        changed_count = int((before != after).sum())
        source_counts = reference.class_counts.tolist() if reference else None
        return cls(classes, Counter(flags), before_counts, after_counts, changed_count, site_distance, source_counts)

    @property
    def usable_count(self) -> int:
        return self.flag_counts[Flag.NONE]

    @property
    def changed_share(self) -> float:
        return self.changed_count / max(self.usable_count, 1)

    @property
    def class_mix_change(self) -> float:
        """The total variation distance between the class shares before and after adaptation."""
        differences = np.subtract(self.adapted_counts, self.unadapted_counts)
        return float(np.abs(differences).sum() / 2 / max(self.usable_count, 1))

    def list_findings(self) -> list[Finding]:
        return [self._describe_flags(), self._describe_distance(), self._describe_changes(), self._describe_class_mix()]

    def format_text(self) -> str:
        """Return one line for each signal, and one for the class mix."""
        lines = [
            f"{finding.title}: {finding.value}{' (warning)' if finding.status is Status.WARNING else ''}"
            for finding in self.list_findings()
        ]
        if self.usable_count:
            largest_first = np.argsort(-np.maximum(self.adapted_counts, self.unadapted_counts), kind="stable")
            shares = [
                f"{self.classes[index]}: {self.unadapted_counts[index] / self.usable_count:.0%} -> "
                f"{self.adapted_counts[index] / self.usable_count:.0%}"
                for index in sorted(largest_first[:_MAX_LISTED_CLASSES])
            ]
            omission = ["..."] if len(self.classes) > _MAX_LISTED_CLASSES else []
            lines.append(f"Class mix, before -> after: {', '.join(shares + omission)}")
        return "\n".join(lines)

    def _describe_flags(self) -> Finding:
        title, image_count = "Flagged images", self.flag_counts.total()
        value, status = f"{image_count - self.usable_count} of {image_count}", Status.NORMAL
        explanation = "No image is blank, noise or unlike the source. This is not a check of image quality."
        if kinds := [
            f"{self.flag_counts[flag]} {text}" for flag, text in FLAG_DESCRIPTIONS.items() if self.flag_counts[flag]
        ]:
            value, status = f"{value} ({', '.join(kinds)})", Status.WARNING
            explanation = (
                "Look at each of these images, and do not use the prediction of one that is not the kind of image that "
                "the model was trained on. Adaptation left out the blank and noise frames, and used the other images."
            )
        if self.source_counts is None:
            value += "; checked for blank and noise frames only"
            limitation = f"Charts and images of another modality cannot be detected, because {_NO_REFERENCE}."
            explanation = f"{explanation} {limitation}" if kinds else limitation
            status = Status.WARNING if kinds else Status.UNAVAILABLE
        return Finding(title, status, value, explanation)

    def _describe_distance(self) -> Finding:
        title = "Distance from the source"
        if self.source_counts is None:
            return Finding(title, Status.UNAVAILABLE, f"unavailable, because {_NO_REFERENCE}", _REFERENCE_ADVICE)
        if self.site_distance is None:
            return Finding(title, Status.UNAVAILABLE, "unavailable, because there are too few images", _TOO_FEW_IMAGES)
        return self._compare_with_limit(
            title,
            f"{self.site_distance:.2f}, where the limit is {SITE_DISTANCE_LIMIT:.2f}",
            self.site_distance > SITE_DISTANCE_LIMIT,
            "As a group, these images look like the source images.",
            "As a group, these images differ from the source images, as those of another device or other patients do. "
            "The accuracy that was measured at the source may not hold here.",
        )

    def _describe_changes(self) -> Finding:
        return self._compare_with_limit(
            "Predictions changed by adaptation",
            f"{self.changed_count} of {self.usable_count} ({self.changed_share:.0%})",
            self.changed_share > CHANGED_SHARE_LIMIT,
            f"The adapted and the original model disagree on at most {CHANGED_SHARE_LIMIT:.0%} of the images.",
            f"The adapted and the original model disagree on more than {CHANGED_SHARE_LIMIT:.0%} of the images. "
            "Only labels can show which of them is right.",
        )

    def _describe_class_mix(self) -> Finding:
        return self._compare_with_limit(
            "Change of the class mix",
            f"{100 * self.class_mix_change:.0f} percentage points",
            self.class_mix_change > CLASS_MIX_CHANGE_LIMIT,
            f"Adaptation moved at most {100 * CLASS_MIX_CHANGE_LIMIT:.0f} points between the classes.",
            f"Adaptation moved more than {100 * CLASS_MIX_CHANGE_LIMIT:.0f} points between the classes. "
            "Compare both mixes with the one that you expect among your patients.",
        )

    def _compare_with_limit(self, title: str, value: str, is_exceeded: bool, normal: str, warning: str) -> Finding:
        if self.usable_count < MIN_IMAGE_COUNT:
            return Finding(title, Status.UNAVAILABLE, value, _TOO_FEW_IMAGES)
        return (
            Finding(title, Status.WARNING, value, warning)
            if is_exceeded
            else Finding(title, Status.NORMAL, value, normal)
        )
