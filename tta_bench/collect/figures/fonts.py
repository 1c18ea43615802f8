"""Font fallback for characters that Matplotlib's default font lacks, such as CJK site names."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.text import Text

logger = logging.getLogger(__name__)


def _find_missing_characters(characters: frozenset[str], font_path: str) -> frozenset[str]:
    font = font_manager.get_font(font_path)
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))


@cache
def find_fallback_families(characters: frozenset[str]) -> list[str]:
    """Return installed font families that together contain as many of `characters` as possible."""
    manager = font_manager.fontManager
    # Matplotlib caches its font list on disk, so the list lacks the fonts that were installed later.
    for path in set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # unreadable, or a bitmap font
            manager.addfont(path)
    families = []
    regular_fonts = {(entry.name, entry.fname) for entry in manager.ttflist if entry.style == "normal"}
    for family, path in sorted(regular_fonts, key=lambda font: ("Sans" not in font[0], font)):
        if not characters or family.startswith("Last Resort"):  # that font has a placeholder for every character
            continue
        with suppress(OSError, RuntimeError):  # removed since the list was cached
            if (missing := _find_missing_characters(characters, path)) != characters:
                families.append(family)
                characters = missing
    if characters:
        logger.warning(
            "no installed font has the characters %r; figures show placeholders", "".join(sorted(characters))
        )
    return families


def set_fallback_fonts(texts: Sequence[Text]) -> None:
    """Give `texts` the fallback families that they need."""
    default_font = font_manager.FontProperties()
    characters = frozenset(character for text in texts for character in text.get_text() if character.isprintable())
    if missing := _find_missing_characters(characters, font_manager.findfont(default_font)):
        families = [*default_font.get_family(), *find_fallback_families(missing)]
        for text in texts:
            text.set_fontfamily(families)


@contextmanager
def ignore_missing_glyphs() -> Iterator[None]:
    """Silence Matplotlib's warning for each missing glyph. `find_fallback_families` logs one warning for all."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield
