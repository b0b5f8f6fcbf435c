"""CSV output that spreadsheet applications parse correctly and safely."""

import csv
import io
import math
from collections.abc import Iterable, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
Cell = str | float | None


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):  # A spreadsheet would evaluate a name that starts like a formula.
        return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_PREFIXES) else cell
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, int):
        return str(cell)
    return "" if cell is None or math.isnan(cell) else f"{cell:.6g}"


def serialize_csv(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """Serialize `rows` under the header `columns` as UTF-8 with a byte order mark."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *(map(_format_cell, row) for row in rows)])
    return text.getvalue().encode("utf-8-sig", errors="replace")
