"""The order of classes: by severity where their names determine it, with the positive class last."""

import re
from collections.abc import Iterable, Sequence

from tta_bench.data.labels import get_class_key, get_label_template, normalize_label, parse_number

# These two patterns order classes whose severity is unknown. Stored job keys depend on that order.
_HEALTHY_PREFIX = re.compile(r"(normal|healthy|negative|neg|benign|control|absent|false|none|no)(\b|_)")
_NEGATION_PREFIX = re.compile(r"(non|not)(\b|_)|non[a-z]{4}|un[a-z]+ed$")

_HEALTHY_NAME = re.compile(
    r"(normal|healthy|negative|neg|control|absent|false|none|no|uninfected|unaffected|unremarkable)s?"
    r"( (control|case|eye|fundus|retina|skin|tissue|image|scan|subject|patient)s?)?|no .+"
)
_NEGATIONS = ("no", "non", "not", "without", "un", "ab")
# The negation of one of these is the finding, so it is the positive class.
_FAVORABLE_NAME = re.compile(r"benign|well|ok|okay|good|fine|clear|intact|stable|controlled|viable|healed|safe")
_MALIGNANT_NAME = re.compile(r"(?<!non )(?<!not )(?<!no )\b(malign\w*|cancer\w*|(?!non?)\w*(carcin|melan|sarc)oma)")
_SEVERITY_SCALES = (
    ("mild", "moderate", "severe", "(proliferat(e|ive)|pdr)"),
    ("early", "intermediate", "(late|advanced)"),
    ("low", "(medium|intermediate|moderate)", "high"),
    ("benign", "malignant"),
)


def sort_class_names(labels: Iterable[str]) -> list[str]:
    """Return the distinct classes: numbers by value, and words alphabetically after `normal` and similar names."""
    names = {get_class_key(label): normalize_label(label) for label in sorted(set(labels))}.values()
    if all(parse_number(name) is not None for name in names):
        return sorted(names, key=lambda name: parse_number(name) or 0)

    def get_sort_key(name: str) -> tuple[bool, bool, list[str]]:
        words = _split_camel_case(name)
        return not _HEALTHY_PREFIX.match(words), not _NEGATION_PREFIX.match(words), _get_natural_key(name)

    return sorted(names, key=get_sort_key)


def infer_severity_order(classes: Sequence[str]) -> list[str] | None:
    """Return `classes` from the least to the most severe, or None if their names do not determine that order."""
    if all(parse_number(name) is not None for name in classes):
        return sorted(classes, key=lambda name: parse_number(name) or 0)
    if len(classes) == 2 and (negative_class := _find_negative_class(classes)):
        return sorted(classes, key=lambda name: name != negative_class)
    healthy_classes = [name for name in classes if is_healthy_class(name)]
    if len(healthy_classes) > 1:
        return None
    other_classes = [name for name in classes if name not in healthy_classes]
    order = _order_by_scale(other_classes) or _order_by_number(other_classes)
    return order and healthy_classes + order


def is_healthy_class(name: str) -> bool:
    """Return whether a class name means the absence of disease."""
    return bool(_HEALTHY_NAME.fullmatch(_get_words(name)))


def _find_negative_class(classes: Sequence[str]) -> str | None:
    """Return the one of two classes that is certainly the negative class, or None."""
    words = [_get_words(name) for name in classes]
    for name, other_name, text, other_text in zip(classes, classes[::-1], words, words[::-1], strict=True):
        if text.replace(" ", "") in {negation + other_text.replace(" ", "") for negation in _NEGATIONS}:
            return other_name if is_healthy_class(other_name) or _FAVORABLE_NAME.fullmatch(other_text) else name
    # `covid negative` and `covid positive` are compared without their common words.
    common_words = set(words[0].split()) & set(words[1].split())
    distinct_words = [" ".join(word for word in text.split() if word not in common_words) for text in words]
    for texts in (words, distinct_words):
        if "benign" in texts:  # it is the negative class beside `malignant`, but may be the positive one beside `clear`
            benign_index = texts.index("benign")
            return classes[benign_index] if _MALIGNANT_NAME.search(texts[1 - benign_index]) else None
        if negative_classes := [
            name for name, text in zip(classes, texts, strict=True) if _HEALTHY_NAME.fullmatch(text)
        ]:
            return negative_classes[0] if len(negative_classes) == 1 else None
    return None


def _order_by_scale(classes: Sequence[str]) -> list[str] | None:
    """Order names such as `Severe NPDR` and `Mild NPDR` by the first word of each that is on one severity scale."""
    for scale in _SEVERITY_SCALES:
        ranks = {name: _find_rank(_get_words(name), scale) for name in classes}
        if -1 not in ranks.values() and len(set(ranks.values())) == len(classes) > 1:
            # The other words must agree: `mild glaucoma` and `severe cataract` are not on one scale.
            remainders = {
                re.sub(rf"\b({'|'.join(scale)}|non ?proliferative|npdr|dr)\b| ", "", _get_words(name))
                for name in classes
            }
            if len(remainders - {""}) <= 1:
                return sorted(classes, key=ranks.__getitem__)
    return None


def _find_rank(words: str, scale: Sequence[str]) -> int:
    return next((rank for rank, term in enumerate(scale) if re.search(rf"(?<!non )\b{term}\b", words)), -1)


def _order_by_number(classes: Sequence[str]) -> list[str] | None:
    """Order names such as `grade 2` and `grade 10`, or the two classes `0_cat` and `1_dog`, by their numbers."""
    if len(classes) < 2:
        return None
    templates = {get_label_template(get_class_key(name)) for name in classes}
    is_graded = len(templates) == 1 and bool(re.search(r"grade|stage|level", min(templates)))
    is_numbered_pair = len(classes) == 2 and (
        len(templates) == 1 or {re.split(r"\D", name)[0] for name in classes} == {"0", "1"}
    )
    return sorted(classes, key=_get_natural_key) if is_graded or is_numbered_pair else None


def _split_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _get_words(name: str) -> str:
    """Return the lowercase words of a name, without a leading number: `0_NoDR` becomes `no dr`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"^\d+[\W_]+", "", _split_camel_case(name))))


def _get_natural_key(name: str) -> list[str]:
    """Return a key that compares the numbers within a name by value."""
    parts = re.split(r"(\d+(?:\.\d+)?)", get_class_key(name))
    for index in range(1, len(parts), 2):
        integer, point, fraction = parts[index].partition(".")
        parts[index] = integer.zfill(12) + point + fraction
    return parts
