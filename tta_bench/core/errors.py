"""The error for invalid input, and the formatting of its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is invalid. The command line prints the message and exits with status 2."""


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the message for an unknown `name`, which suggests the closest of `known_names` or lists them."""
    choices = {choice.lower(): choice for choice in known_names}
    matches = get_close_matches(name.lower(), choices, n=1)
    if matches:
        return f"unknown {kind} {name!r}; did you mean {choices[matches[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(list(choices.values())[:30]) or 'nothing'}"


def format_error_list(headline: str, items: Iterable[object]) -> str:
    """Return `headline`, followed by one indented line for each item."""
    return "\n  ".join([f"{headline}:", *map(str, items)])
