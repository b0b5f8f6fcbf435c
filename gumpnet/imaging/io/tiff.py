"""TIFF images and stacks through tifffile, with the spacing of ImageJ, OME and nnU-Net's CASE.json."""

import logging
import math
import re
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from gumpnet.errors import GumpError
from gumpnet.files import read_json, write_atomically
from gumpnet.imaging.io.rasters import MAX_2D_PIXELS, TOO_MANY_PIXELS_MESSAGE, Raster
from gumpnet.imaging.io.units import get_mm_per_unit
from gumpnet.imaging.volume import MAX_VOXELS, Volume

TIFF_SUFFIXES = (".ome.tif", ".ome.tiff", ".tif", ".tiff")
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TEXT_TAG = 65117  # In the range for private use. ImageJ needs ImageDescription for the spacing.
_SLICE_AXES = "ZIQ"  # tifffile's codes for depth, for a sequence of pages, and for an axis without a name.
_LOGGED_ERRORS: ContextVar[list[str] | None] = ContextVar("logged_errors", default=None)


class _SpacingFile(BaseModel):
    spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Between slices, rows and columns."""


def is_tiff(path: Path) -> bool:
    """Return whether `path` has the suffix of a TIFF file."""
    return path.name.lower().endswith(TIFF_SUFFIXES)


def has_tiff_signature(path: Path) -> bool:
    """Return whether the content of `path` is TIFF, whatever its suffix."""
    with path.open("rb") as stream:
        return stream.read(4) in _SIGNATURES


def _capture_log_record(record: logging.LogRecord) -> bool:
    """Collect tifffile's errors and drop its warnings within `_open_tiff`. Other callers' records pass."""
    errors = _LOGGED_ERRORS.get()
    if errors is not None and record.levelno >= logging.ERROR:
        errors.append(re.sub(r"^<.*?> ", "", record.getMessage()))
    return errors is None


@contextmanager
def _open_tiff(path: Path) -> Generator[Any]:
    """Yield the TiffFile of `path`. tifffile fills in missing data and only logs an error, which is raised here."""
    import tifffile

    tifffile.logger().addFilter(_capture_log_record)
    errors: list[str] = []
    with _LOGGED_ERRORS.set(errors), tifffile.TiffFile(path) as tiff:
        yield tiff
    if errors:
        raise GumpError(f"the file is truncated or damaged ({errors[0]}). Copy or export it again.")


def find_spacing_file(path: Path) -> Path | None:
    """Return nnU-Net's CASE.json if `path` is a TIFF stack named CASE or CASE_0000 that has one."""
    if not is_tiff(path):
        return None
    stem = re.sub(r"(?i)(\.ome)?\.tiff?$", "", path.name)
    candidates = (path.with_name(f"{name}.json") for name in (stem, re.sub(r"_\d{4}$", "", stem)))
    if not (file := next((file for file in candidates if file.is_file()), None)) or not has_tiff_signature(path):
        return None
    with _open_tiff(path) as tiff:
        is_stack = len(tiff.pages) > 1 or tiff.series[0].size > tiff.pages.first.size or tiff.pages.first.is_volumetric
    return file if is_stack else None


def _select_series(tiff: Any) -> list[Any]:
    """Return the only series of `tiff` apart from thumbnails, or one series for each slice of a stack."""
    series = [entry for entry in tiff.series if not entry.keyframe.is_reduced] or tiff.series
    if not series:
        raise GumpError("it contains no image. Copy or export it again.")
    first, page = series[0], series[0].keyframe
    # A stack that was written slice by slice has a series for each. In OME-TIFF, series are unrelated images.
    are_slices = not tiff.is_ome and all((s.shape, s.dtype) == (page.shape, page.dtype) for s in series)
    if series[1:] and not are_slices:
        raise GumpError(f"it contains {len(series)} separate images. Save each as a file.")
    if first.is_multifile:
        raise GumpError("its image is spread over several files. Save it as one file.")
    # ImageJ gives a large stack only one page, so tifffile reads a truncated one as its first slice.
    has_trailing_pixels = page.offset < page.dataoffsets[0] < tiff.filehandle.size - first.nbytes
    if tiff.is_imagej and first.kind != "imagej" and len(tiff.pages) == 1 and has_trailing_pixels:
        raise GumpError("the file is truncated or damaged (it has fewer slices than it states). Copy it again.")
    if len(series) * first.size > MAX_VOXELS:
        raise GumpError(f"its size exceeds the limit of {MAX_VOXELS:,} voxels. Crop or resample it.")
    if page.imagelength * page.imagewidth > MAX_2D_PIXELS:
        raise GumpError(TOO_MANY_PIXELS_MESSAGE)
    return series


def _arrange_axes(pixels: np.ndarray, axes: str, has_spacing_file: bool) -> np.ndarray:
    """Return `pixels`, whose axes have tifffile's codes `axes`, as (band, slice, row, column)."""
    outer = [index for index, axis in enumerate(axes) if axis not in "YXS" and pixels.shape[index] > 1]
    # nnU-Net takes the pages for slices, whatever the file calls them.
    depth = [index for index in outer if axes[index] in _SLICE_AXES or (has_spacing_file and len(outer) == 1)]
    if depth[1:] or any(axes[index] != "C" for index in outer if index not in depth):
        raise GumpError(
            f"it has the axes {axes} of sizes {pixels.shape}, so it is not one volume. Save each time point "
            "separately. If the pages are slices, declare them so in ImageJ's Image > Properties."
        )
    inner = [*depth, axes.index("Y"), axes.index("X")]
    ordered = np.moveaxis(pixels, inner, range(-len(inner), 0))
    return ordered.reshape(-1, pixels.shape[depth[0]] if depth else 1, *ordered.shape[-2:])


def _read_tagged_spacing_mm(tiff: Any, series: Any) -> list[float] | None:
    """Return the spacing along X, Y and Z that a microscopy format states. A resolution for printing is none."""
    if series.kind == "imagej":
        fields, page = tiff.imagej_metadata, series.keyframe
        if "unit" not in fields and "spacing" not in fields:
            return None
        sizes = [*(1 / (resolution or 1) for resolution in page.get_resolution()), fields.get("spacing") or 1]
        units = [fields.get(key, fields.get("unit", "")) for key in ("unit", "yunit", "zunit")]
    elif "X" in series.coord_scales and (series.kind == "ome" or "Z" in series.coord_scales):
        axes = [axis if axis in series.coord_scales else "X" for axis in "XYZ"]
        sizes = [series.coord_scales[axis] for axis in axes]
        units = [series.coord_units.get(axis, "") for axis in axes]
    else:
        return None
    return [abs(size) * get_mm_per_unit(str(unit)) for size, unit in zip(sizes, units, strict=True)]


def _resolve_spacing_mm(tagged_mm: list[float] | None, listed: tuple[float, ...] | None) -> tuple[float, ...]:
    """Return the spacing `listed` in CASE.json, or else `tagged_mm`, or else 1 mm.

    CASE.json has no unit. It is in mm, unless it repeats the tagged pixel size in micrometres or nanometres.
    """
    if listed is None:
        return tuple(tagged_mm or (1.0, 1.0, 1.0))
    factors = (f for f in (1e-3, 1e-6) if tagged_mm and math.isclose(listed[2] * f, tagged_mm[0], rel_tol=0.05))
    mm_per_unit = next(factors, 1.0)
    return tuple(size * mm_per_unit for size in listed[::-1])


def _get_palette(tiff: Any) -> np.ndarray | None:
    """Return the RGBA palette of `tiff`. In ImageJ's files it is a lookup table for display, and is ignored."""
    page = tiff.pages.first
    if tiff.is_imagej or page.photometric != 3 or page.colormap is None:
        return None
    colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # Some programs write 8 of the 16 bits.
    return np.pad(colours.astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)


def _convert_to_rgb(bands: np.ndarray, mode: str) -> np.ndarray:
    """Convert `bands` from the Pillow `mode` CMYK or YCbCr."""
    from PIL import Image

    if bands.dtype != np.uint8 or len(bands) != Image.getmodebands(mode):
        raise GumpError(f"it is in {mode}, with extra channels or without 8 bits. Save it as RGB.")
    image = Image.merge(mode, [Image.fromarray(band.reshape(-1, band.shape[-1])) for band in bands])
    return np.moveaxis(np.asarray(image.convert("RGB")), 2, 0).reshape(3, *bands.shape[1:])


def read_tiff(path: Path) -> Raster:
    """Read the stored values of `path`, also if it is displayed inverted. Only a stack has a spacing."""
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    spacing_file = find_spacing_file(path)
    listed_spacing = read_json(spacing_file, _SpacingFile).spacing if spacing_file else None
    with _open_tiff(path) as tiff:
        series = _select_series(tiff)
        page, axes = series[0].keyframe, "Z" * (len(series) > 1) + series[0].axes
        pixels = np.stack([entry.asarray() for entry in series]) if series[1:] else series[0].asarray()
        if pixels.dtype.kind not in "biuf":
            raise GumpError("its pixels are complex numbers. Save one real value for each pixel.")
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        bands = _arrange_axes(pixels, axes, listed_spacing is not None)
        is_stack = bands.shape[1] > 1
        spacing_mm = (
            _resolve_spacing_mm(_read_tagged_spacing_mm(tiff, series[0]), listed_spacing) if is_stack else (1, 1, 1)
        )
        palette, orientation = _get_palette(tiff), int(page.tags.valueof("Orientation", 1))
    is_decoded_as_rgb = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    has_channels = len(bands) > page.samplesperpixel
    if page.photometric == PHOTOMETRIC.SEPARATED:
        bands = _convert_to_rgb(bands, "CMYK")
    elif page.photometric == PHOTOMETRIC.YCBCR and not is_decoded_as_rgb:
        bands = _convert_to_rgb(bands, "YCbCr")
    elif page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE) and len(bands) > 1:
        has_channels |= page.extrasamples not in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    return Raster(bands, has_channels or len(bands) > 4, palette if len(bands) == 1 else None, orientation, spacing_mm)


def is_colour_tiff(path: Path) -> bool:
    """Return whether the first page of `path` is in colour."""
    from tifffile import PHOTOMETRIC

    with _open_tiff(path) as tiff:
        return tiff.pages.first.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR)


def read_tiff_palette(path: Path) -> np.ndarray | None:
    """Return the RGBA palette of `path` without reading its pixels, or None if it has none."""
    with _open_tiff(path) as tiff:
        return _get_palette(tiff)


def read_tiff_text(path: Path) -> str | None:
    """Return the `text` that `save_tiff` stored in `path`, or None."""
    with _open_tiff(path) as tiff:
        content = tiff.pages.first.tags.valueof(_TEXT_TAG)
    return content.decode() if isinstance(content, bytes) else None


def save_tiff(volume: Volume, path: Path, text: str | None = None) -> None:
    """Write `volume` and `text` to `path`. A stack gets its spacing in ImageJ's tags."""
    import tifffile

    pixels, (column_mm, row_mm, slice_mm) = volume.voxels.T, volume.grid.spacing_mm.tolist()
    options: dict[str, Any] = {}
    if len(pixels) > 1:
        has_spacing = (column_mm, row_mm, slice_mm) != (1, 1, 1)
        fields: dict[str, Any] = {"spacing": slice_mm, "unit": "mm"} if has_spacing else {}
        options = {
            "description": tifffile.imagej_description(pixels.shape, "ZYX", **fields),
            "resolution": (1 / column_mm, 1 / row_mm),
            "resolutionunit": "NONE",
        }
    with write_atomically(path) as stream:
        tifffile.imwrite(
            stream,
            pixels if len(pixels) > 1 else pixels[0],
            bigtiff=pixels.nbytes > 2**32 - 2**28,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            metadata=None,
            extratags=[(_TEXT_TAG, "B", None, text.encode(), True)] if text else [],
            **options,
        )
