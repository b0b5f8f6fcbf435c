"""Class colours, and the colour tables that pass class names and colours to viewers."""

import re

from gumpnet.data.labels import Labels

# Okabe and Ito's palette for colour-blind readers, starting with the three that contrast most with grey.
_PALETTE = ("F0E442", "56B4E9", "D55E00", "009E73", "CC79A7", "0072B2", "E69F00")
_SHADES = (0.0, 0.55, -0.4)


def get_class_rgb(class_index: int) -> tuple[int, ...]:
    """Return the RGB colour of `class_index`. The palette repeats, first lighter and then darker."""
    shade = _SHADES[class_index // len(_PALETTE) % len(_SHADES)]
    base = bytes.fromhex(_PALETTE[class_index % len(_PALETTE)])
    return tuple(round(value + shade * (255 - value if shade > 0 else value)) for value in base)


def get_class_hex(class_index: int) -> str:
    """Return the colour of `class_index` as #rrggbb."""
    return f"#{bytes(get_class_rgb(class_index)).hex()}"


def _build_rows(labels: Labels) -> list[tuple[int, str, str]]:
    return [(c.values[0], c.name, " ".join(map(str, get_class_rgb(n)))) for n, c in enumerate(labels.classes)]


def serialize_slicer_colour_table(labels: Labels) -> bytes:
    """Serialize `labels` as a 3D Slicer colour table.

    Columns are separated by whitespace, and Slicer displays an underscore as a space.
    """
    lines = [f"{value} {'_'.join(name.split())} {rgb} 255" for value, name, rgb in _build_rows(labels)]
    return "\n".join(["# Color table file", "0 background 0 0 0 0", *lines, ""]).encode()


def serialize_itk_snap_labels(labels: Labels) -> bytes:
    """Serialize `labels` as an ITK-SNAP label file, whose quoted names have no escape sequences."""
    quotable = {name: re.sub(r"\s", " ", name.replace('"', "'")) for name in labels.names}
    lines = [f'{value} {rgb} 1 1 1 "{quotable[name]}"' for value, name, rgb in _build_rows(labels)]
    return "\n".join(["# ITK-SnAP Label Description File", '0 0 0 0 0 0 0 "Clear Label"', *lines, ""]).encode()
