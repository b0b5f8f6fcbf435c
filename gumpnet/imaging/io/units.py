"""The units of length that image headers state."""

from gumpnet.errors import GumpError

# "μ" is the Greek letter, to which `casefold` also maps the micro sign.
_MM_PER_METRIC_UNIT = {
    name: mm
    for mm, symbols, prefix in (
        (1000.0, ("m",), ""),
        (100.0, ("dm",), "deci"),
        (10.0, ("cm",), "centi"),
        (1.0, ("mm",), "milli"),
        (1e-3, ("um", "μm", "μ", "micron"), "micro"),
        (1e-6, ("nm",), "nano"),
    )
    for name in (*symbols, f"{prefix}meter", f"{prefix}metre")
}
_MM_PER_UNIT = _MM_PER_METRIC_UNIT | {"in": 25.4, "inch": 25.4, "inches": 25.4, "å": 1e-7, "angstrom": 1e-7}
_UNSPECIFIED_UNITS = ("", "pixel", "px", "voxel", "none", "unknown", "?", "???")


def get_mm_per_unit(unit: str) -> float:
    """Return the length of `unit` in mm. An unspecified unit counts as 1 mm, and an unknown one raises GumpError."""
    name = unit.strip().casefold()
    for candidate in (name, name.removesuffix("s")) if len(name) > 3 else (name,):
        if candidate in _MM_PER_UNIT or candidate in _UNSPECIFIED_UNITS:
            return _MM_PER_UNIT.get(candidate, 1.0)
    raise GumpError(f'its spacing has the unknown unit "{unit}". Save it with a unit such as mm, um or nm.')
