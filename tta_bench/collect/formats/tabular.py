"""CSV and JSON, for other programs."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tta_bench.core.escaping import escape_csv_formula

_CSV_DECIMALS = 6


def _format_csv_value(value: object) -> object:
    match value:
        case dict():
            return json.dumps(value)
        case str():
            return escape_csv_formula(value)
        case float():
            return round(value, _CSV_DECIMALS) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return value


def render_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return a row for each record. None and NaN are empty, and a mapping is JSON."""
    rows = [{name: _format_csv_value(value) for name, value in record.items()} for record in records]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def render_json(records: Sequence[Mapping[str, Any]]) -> str:
    """Return an array of the records, unrounded. A field that is NaN is null."""
    content = [
        {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in record.items()}
        for record in records
    ]
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"
