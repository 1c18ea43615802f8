"""The summary and the HTML report of `sweep`. Each is rendered again only when its records or the code have changed."""

from collections.abc import Callable
from pathlib import Path

from tta_bench.collect.results import SweepResults
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_json
from tta_bench.core.source_hashing import hash_package_source


def hash_report_inputs(results: SweepResults) -> str:
    """Return a hash of the code, the plan and the records, which hold the hashes of their predictions."""
    return hash_json(
        hash_package_source(),
        [index.model_dump_json(exclude={"planned_at"}) for index in results.indexes],
        {key: record.model_dump_json() for key, record in results.records.items()},
        results.exclusion_reasons,
    )


def read_or_render(path: Path, inputs_key: str, render: Callable[[], str]) -> str:
    """Return the text at `path` if it was stored under `inputs_key`. Otherwise store and return that of `render`."""
    trailer = f"<!-- inputs {inputs_key} -->\n"
    if path.exists() and (content := path.read_bytes()).endswith(trailer.encode()):
        return content.decode().removesuffix(trailer)
    text = render()
    write_atomic(path, text + trailer)
    return text
