"""The units in which lengths and sizes on a grid are displayed."""

from collections.abc import Iterable
from typing import NamedTuple

from gumpnet.imaging.volume import Grid


class Units(NamedTuple):
    """The unit of lengths, and the name, the unit and the factor from millilitres of a structure's size."""

    length: str
    size_name: str
    size: str
    size_per_ml: float

    def get_size_decimals(self, volume_ml: float) -> int:
        """Return the number of decimals with which to display sizes of about `volume_ml`."""
        return 0 if self.size_per_ml > 1 else 1 if volume_ml >= 10 else 3


PHYSICAL_UNITS = Units("mm", "Volume", "mL", 1)
_PIXEL_UNITS = Units("px", "Area", "px", 1000)
_VOXEL_UNITS = Units("voxels", "Volume", "voxels", 1000)
_MIXED_UNITS = PHYSICAL_UNITS._replace(length="mm or px")
_ROUNDING_NOISE = 1e-13


def get_units(grid: Grid) -> Units:
    """Return the units of `grid`. A file without a spacing is read with no orientation and 1 mm for each pixel."""
    if grid.oriented or (grid.spacing_mm != 1).any():
        return PHYSICAL_UNITS
    return _PIXEL_UNITS if min(grid.shape) == 1 else _VOXEL_UNITS


def merge_units(units_of_cases: Iterable[Units]) -> Units:
    """Return the units of a mean over cases with `units_of_cases`."""
    first, *others = set(units_of_cases) or [PHYSICAL_UNITS]
    return _MIXED_UNITS if others else first


def format_measure(value: float, decimals: int) -> str:
    """Format a length or size with `decimals`, or with two significant digits if that would display it as zero."""
    return f"{value:.2g}" if _ROUNDING_NOISE < abs(value) < 10**-decimals else f"{value:z,.{decimals}f}"
