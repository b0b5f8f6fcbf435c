"""Users' names in PNG figures: fonts that have their characters, and line breaks that fit the figure."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.textpath import text_to_path

DEFAULT_FAMILY = "DejaVu Sans"
_FONT_SIZE_PT = 10


class FontSelection(NamedTuple):
    """The font families for a figure, in order of precedence, and the characters that none of them has."""

    families: list[str]
    missing: set[str]

    @staticmethod
    def from_texts(texts: Iterable[str]) -> FontSelection:
        """Add installed fonts to the default one until they cover `texts`."""
        families = [DEFAULT_FAMILY]
        missing = _find_missing({*"".join(" ".join(texts).split())}, font_manager.findfont(DEFAULT_FAMILY))
        # matplotlib's own list is cached, so it lacks the fonts that were installed after its first run.
        for file in sorted(font_manager.findSystemFonts()) if missing else ():
            with suppress(OSError, RuntimeError, ValueError):  # A damaged font, or one without outlines.
                remaining, family = _find_missing(missing, file), font_manager.get_font(file).family_name
                if remaining != missing and "lastresort" not in family.lower().replace(" ", ""):
                    font_manager.fontManager.addfont(file)
                    families, missing = [*families, family], remaining
            if not missing:
                break
        return FontSelection(families, missing)

    def get_drawable(self, text: str, substitute: str | None = None) -> str:
        """Return `text` on one line. If a character is missing, return `substitute` or else replace it with "?"."""
        if substitute and not self.missing.isdisjoint(text):
            return substitute
        return "".join("?" if character in self.missing else character for character in " ".join(text.split()))

    def measure_inches(self, lines: Sequence[str]) -> float:
        """Return the width of the longest of `lines`."""
        font = font_manager.FontProperties(family=self.families, size=_FONT_SIZE_PT)
        return max((text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines), default=0) / 72

    def wrap_text(self, text: str, width_inches: float) -> str:
        """Break `text` into lines that are at most `width_inches` wide."""
        lines, column_count = [text], len(text)
        while column_count > 1 and (ratio := self.measure_inches(lines) / width_inches) > 1:
            column_count = max(math.floor(column_count / ratio), 1)
            lines = textwrap.wrap(text, column_count)
        return "\n".join(lines)


def _find_missing(characters: set[str], font_file: str) -> set[str]:
    font = font_manager.get_font(font_file)
    return {character for character in characters if not font.get_char_index(ord(character))}
