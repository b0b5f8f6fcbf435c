"""Interpret the decoded pixels of PNG, JPEG, BMP and TIFF files: orientation, palette, transparency and colour."""

from dataclasses import dataclass

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume

MAX_2D_PIXELS = 178_956_970
"""The limit that Pillow applies, which holds for TIFF too."""
TOO_MANY_PIXELS_MESSAGE = "its size exceeds the limit for a 2D image. Split it into tiles."
# For each EXIF or TIFF orientation: whether the display transposes the stored pixels, then its column and row step.
_TRANSFORM_BY_ORIENTATION = {
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}
_MASK_REMEDY = "Save it as an opaque greyscale image whose values are the labels."


@dataclass(frozen=True)
class Raster:
    """The pixels of a 2D image or a TIFF stack as they are stored, with the fields that define their meaning."""

    bands: np.ndarray
    """Indexed (band, slice, row, column)."""
    has_channels: bool = False
    """Whether the bands are independent channels. Otherwise they are grey or RGB, with an optional alpha."""
    palette: np.ndarray | None = None
    """The 8-bit RGBA colour of each index, if the only band contains indices."""
    orientation: int = 1
    spacing_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    """Between columns, rows and slices."""

    def list_used_indices(self) -> np.ndarray:
        """Return the indices that occur in the pixels and have a colour in `palette`, in ascending order."""
        assert self.palette is not None
        indices = np.unique(self.bands)
        return indices[indices < len(self.palette)]

    def to_volumes(self, channel_count: int | None, as_labels: bool) -> list[Volume]:
        """Return a volume for each channel, indexed (column, row, slice) as the image is displayed.

        Grey counts as RGB if `channel_count` is 3, and alpha as a channel if it is 4. With `as_labels`, a palette
        image yields its indices, and transparent pixels are 0.
        """
        bands = list(self.bands)
        if self.palette is not None and as_labels:
            _validate_label_palette(self.palette, self.list_used_indices())
        elif self.palette is not None:
            bands = [colours.take(bands[0], mode="clip") for colours in self.palette.T[:3]]
        if not self.has_channels:
            bands = _select_colour_bands(bands, channel_count, as_labels)
        is_transposed, column_step, row_step = _TRANSFORM_BY_ORIENTATION.get(self.orientation, (False, 1, 1))
        axes = (1, 0, 2) if is_transposed else (0, 1, 2)
        arrays = [np.asfortranarray(band.T.transpose(axes)[::column_step, ::row_step]) for band in bands]
        grid = Grid(arrays[0].shape, LPS_TO_RAS @ np.diag([*np.take(self.spacing_mm, axes), 1]), oriented=False)
        return [Volume(array, grid) for array in arrays]


def _select_colour_bands(bands: list[np.ndarray], channel_count: int | None, as_labels: bool) -> list[np.ndarray]:
    if len(bands) in (2, 4) and channel_count != 4:
        bands = _clear_transparent_pixels(bands[:-1], bands[-1]) if as_labels else bands[:-1]
    if all(np.array_equal(band, bands[0]) for band in bands[1:]):
        return bands[:1] * (3 if channel_count == 3 else 1)
    if as_labels:
        raise GumpError("it is in colour, but a mask needs one value per pixel. Save it as greyscale or indexed.")
    if channel_count == 1:
        raise GumpError(
            "it is in colour, but one channel is expected. Save it as greyscale, or declare three channels."
        )
    return bands


def _clear_transparent_pixels(bands: list[np.ndarray], alpha: np.ndarray) -> list[np.ndarray]:
    """Return the `bands` of a mask with 0 where `alpha` is 0. Raise GumpError if that would lose its shapes."""
    is_visible, is_uniform = alpha > 0, not any(np.ptp(band) for band in bands)
    if not np.ptp(alpha) and not is_uniform:  # Some programs write an alpha of 0 that has no meaning.
        return bands
    if is_uniform and is_visible.any() and np.ptp(alpha[is_visible]):
        raise GumpError(f"its shapes are only in its alpha channel, which has several levels. {_MASK_REMEDY}")
    cleared = [band * is_visible for band in bands]
    if is_visible.any() and not is_visible.all() and not any(band.any() for band in cleared):
        raise GumpError(f"it is black on a transparent ground, so either could be the background. {_MASK_REMEDY}")
    return cleared


def _validate_label_palette(palette: np.ndarray, indices: np.ndarray) -> None:
    """Raise GumpError if the colours of the used `indices` in `palette` contradict reading them as labels."""
    colours = palette[indices].astype(int)
    if palette[0, 3] and len(transparent := indices[colours[:, 3] == 0]):
        raise GumpError(f"its palette makes index {transparent[0]} transparent, but not index 0. {_MASK_REMEDY}")
    if np.array_equal(palette[:, 0], np.arange(255, -1, -1)):  # ImageJ's inverting lookup table is for display only.
        return
    visible = colours[colours[:, 3] > 0, :3]
    if not np.ptp(visible, axis=1).any() and (np.diff(visible[:, 0]) < 0).any():
        cause = "a lighter grey before a darker one"
    elif palette[0, 3] and palette[0, :3].any() and not visible.any(axis=1).all():
        cause = "a colour at index 0 and black at another"
    else:
        return
    raise GumpError(f"its palette has {cause}, so its indices are not what it shows. {_MASK_REMEDY}")
