"""The result of `tta-bench adapt`, and its CSV table."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

from tta_bench.core.arrays import FloatArray
from tta_bench.core.escaping import escape_csv_formula
from tta_bench.evaluation.screening.frames import Flag
from tta_bench.inference.site_summary import SiteSummary

CLASS_COLUMNS = ("path", "class", "unadapted_class")


@dataclass(frozen=True)
class AdaptationResult:
    """The predictions of one run.

    Attributes:
        names: Each image's path relative to the image directory.
        classes: The class names.
        probabilities: Shape [image_count, class_count].
        unadapted_probabilities: Those of the source model, of the same shape.
        flags: Why each image's prediction should not be used, if it should not.
        summary: The signals of the site report.
    """

    names: Sequence[str]
    classes: Sequence[str]
    probabilities: FloatArray
    unadapted_probabilities: FloatArray
    flags: Sequence[Flag]
    summary: SiteSummary

    def format_csv(self, first_release: bool = False) -> str:
        """Return the table, or with `first_release` its leading columns, which version 0.1.0 wrote."""
        prefixes = ("probability", "unadapted_probability")
        rows = [[*CLASS_COLUMNS, *(f"{prefix}_{name}" for prefix in prefixes for name in self.classes), "flag"]]
        for name, adapted, unadapted, flag in zip(
            self.names, self.probabilities, self.unadapted_probabilities, self.flags, strict=True
        ):
            cells = map(escape_csv_formula, (name, self.classes[adapted.argmax()], self.classes[unadapted.argmax()]))
            rows.append([*cells, *(f"{probability:.6g}" for probability in (*adapted, *unadapted)), flag])
        column_count = len(CLASS_COLUMNS) + len(self.classes) if first_release else None
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(row[:column_count] for row in rows)
        return text.getvalue()
