"""Self-contained HTML pages. All template variables are escaped."""

import base64
import math
import re
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

import gumpnet
from gumpnet.export.colours import get_class_hex
from gumpnet.imaging.units import format_measure

_MISSING = "\N{EN DASH}"


def _to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _format_fixed(number: float | None, digits: int) -> str:
    return _MISSING if number is None or math.isnan(number) else f"{number:z,.{digits}f}"


def _format_measure(number: float | None, digits: int) -> str:
    return _MISSING if number is None or math.isnan(number) else format_measure(number, digits)


def _add_word_breaks(name: str, max_unbroken_length: int = 20) -> Markup:
    """Let a long `name` wrap after its underscores and slashes. A browser would break it in the middle of a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_/])", name) if len(name) > max_unbroken_length else [name])


def render_page(template: str, **context: Any) -> bytes:
    """Render `template` with the variables in `context` as UTF-8."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gumpnet.export"),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        png=_to_data_url,
        fixed=_format_fixed,
        measure=_format_measure,
        breakable=_add_word_breaks,
        colour=get_class_hex,
    )
    created = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    page = environment.get_template(template).render(version=gumpnet.__version__, created=created, **context)
    return page.encode(errors="replace")
