"""Normalization of class labels, and detection of labels that are not classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches

from tta_bench.data.readers.file_index import casefold_name

MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "-", "\u2013", "\u2014", "?"}
"""Lowercase cell contents that stand for no value."""

_INTEGER = re.compile(r"\+?0*(\d+?)(?:[.,]0{1,2}|\.0*[eE]\+?0+)?")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[+-]?\d{1,2})?")
_MAX_TYPO_COUNT = 2
_LIST_SEPARATORS = re.compile(r"[|;]")
_WORD_SEPARATORS = re.compile(r"[\s_:\\]|(?<=\w)-(?=\w)|(?<=[^\W\d])\.")
_POSSIBLE_SEPARATORS = re.compile(r"[|;,+/&\u3001]|\band\b")


def normalize_label(label: str) -> str:
    """Collapse whitespace, and write an integer in its plain form: `2.0`, `2,0` and `02` become `2`."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    match = _INTEGER.fullmatch(casefold_name(label))
    return match[1] if match else label


def parse_number(label: str) -> Decimal | None:
    """Return the value of a numeric label, with a decimal point or comma, or None for any other label."""
    text = casefold_name(label.strip()).replace("\u2212", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def get_class_key(label: str) -> str:
    """Return the form in which labels are compared: case is ignored, and numbers are compared by value."""
    number = parse_number(label)
    return casefold_name(normalize_label(label)) if number is None else f"{number.normalize() + 0:f}"


def get_label_template(label: str) -> str:
    """Return a label without its numbers, which is equal for `grade 3` and `grade 4`."""
    return re.sub(r"\d+(?:\.\d+)?", "0", label)


def find_probable_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each name that occurs once or twice, and resembles a more frequent name, to that name."""
    typos = {}
    for name in (name for name, count in counts.items() if count <= _MAX_TYPO_COUNT):
        # `grade 4` is no typo of `grade 3`, however rare it is.
        frequent_names = [
            other
            for other, count in counts.items()
            if count > _MAX_TYPO_COUNT and get_label_template(other) != get_label_template(name)
        ]
        substrings = [other for other in frequent_names if len(other) > 2 and other in name]
        if matches := substrings or get_close_matches(name, frequent_names, n=1, cutoff=0.75):
            typos[name] = matches[0]
    return typos


def find_multi_labels(labels: Iterable[str]) -> set[str]:
    """Return the labels that list several classes.

    `|` and `;` always separate classes. A comma, `+`, `/`, `&` or `and` can be part of one name, so it separates
    classes only if a part is a label too, or another label has the same parts. With any other separator, such as a
    space, `_` or `-`, every word must be a label, or another label must have the same words in another order. With a
    decimal comma, both parts must be labels.
    """
    texts = {label: re.sub(r"""[\[\](){}'"]""", "", casefold_name(normalize_label(label))) for label in set(labels)}
    parts = {label: _split_label(text, _POSSIBLE_SEPARATORS) for label, text in texts.items()}
    single_labels = {label_parts[0] for label_parts in parts.values() if len(label_parts) == 1}
    words = {label: _split_label(text, _WORD_SEPARATORS) for label, text in texts.items()}
    reordered_labels = _find_reordered_labels(parts) | _find_reordered_labels(words)

    def is_multi_label(label: str) -> bool:
        text, label_parts = texts[label], parts[label]
        if len(_split_label(text, _LIST_SEPARATORS)) > 1:
            return True
        if parse_number(text) is not None:
            return len(label_parts) > 1 and set(label_parts) <= single_labels
        if label in reordered_labels:
            return True
        if len(label_parts) == 1:
            return len(set(words[label])) > 1 and set(words[label]) <= single_labels
        return not single_labels.isdisjoint(label_parts)

    return set(filter(is_multi_label, texts))


def _find_reordered_labels(parts: Mapping[str, tuple[str, ...]]) -> set[str]:
    """Return the labels whose `parts` another label has in a different order."""
    orders = defaultdict(set)
    for label_parts in parts.values():
        orders[tuple(sorted(label_parts))].add(label_parts)
    return {label for label, label_parts in parts.items() if len(orders[tuple(sorted(label_parts))]) > 1}


def _split_label(text: str, separators: re.Pattern[str]) -> tuple[str, ...]:
    return tuple(get_class_key(part) for part in separators.split(text) if part.strip())
