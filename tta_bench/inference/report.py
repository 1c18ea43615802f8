"""The site report: one self-contained HTML page."""

import base64
import io
from collections.abc import Mapping, Sequence

from PIL import Image

from tta_bench.data.images.decode import decode_image
from tta_bench.inference.history import ImageFile
from tta_bench.inference.site_summary import FLAG_DESCRIPTIONS, Status
from tta_bench.inference.table import AdaptationResult
from tta_bench.resources.rendering import render_template

NOTICE = "This is research software, not a medical device. Do not use its output to diagnose or treat anyone."
REPORT_HEADER = "<!doctype html>\n<!-- tta_bench site report -->"

_THUMBNAIL_SIZE = 128
_MAX_THUMBNAIL_COUNT = 60


def render_report(
    result: AdaptationResult, files: Sequence[ImageFile], errors: Mapping[str, str], details: Mapping[str, str]
) -> str:
    """Return the page of one run.

    Args:
        result: The predictions and signals.
        files: The file of each row of `result`.
        errors: The cause for each skipped file, by its relative path.
        details: The run's inputs, by their labels.
    """
    flagged = [(file, FLAG_DESCRIPTIONS[flag]) for file, flag in zip(files, result.flags, strict=True) if flag]
    findings = result.summary.list_findings()
    return render_template(
        "site_report.html",
        notice=NOTICE,
        details=details,
        summary=result.summary,
        findings=findings,
        warning_count=sum(finding.status is Status.WARNING for finding in findings),
        unavailable_count=sum(finding.status is Status.UNAVAILABLE for finding in findings),
        flagged=flagged,
        thumbnails=[_encode_thumbnail(file.path) for file, _ in flagged[:_MAX_THUMBNAIL_COUNT]],
        errors=sorted(errors.items()),
    )


def _encode_thumbnail(path: str) -> str:
    """Return a small JPEG in base64, without the file's metadata."""
    image, _ = decode_image(path, _THUMBNAIL_SIZE)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(buffer, "JPEG")
    return base64.b64encode(buffer.getvalue()).decode()
