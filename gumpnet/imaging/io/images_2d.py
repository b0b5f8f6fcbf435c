"""PNG, JPEG, BMP and TIFF files. They have no patient orientation, and are indexed (column, row, slice) as displayed.

A pixel of a 2D image counts as 1 mm. A TIFF may also be a stack with a spacing.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.files import write_atomically
from gumpnet.imaging.io.rasters import TOO_MANY_PIXELS_MESSAGE, Raster
from gumpnet.imaging.io.tiff import (
    TIFF_SUFFIXES,
    has_tiff_signature,
    is_colour_tiff,
    is_tiff,
    read_tiff,
    read_tiff_palette,
    read_tiff_text,
    save_tiff,
)
from gumpnet.imaging.volume import Volume

_PILLOW_FORMAT_BY_SUFFIX = {".png": "PNG", ".bmp": "BMP", ".jpg": "JPEG", ".jpeg": "JPEG"}
IMAGE_2D_SUFFIXES = (*_PILLOW_FORMAT_BY_SUFFIX, *TIFF_SUFFIXES)
MASK_2D_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
COLOUR_CHANNEL_COUNTS = (3, 4)
_EXIF_ORIENTATION_TAG = 0x0112
_PNG_TEXT_KEY = "gumpnet"


def is_image_2d(path: Path) -> bool:
    """Return whether `path` has the suffix of a 2D image format. A TIFF stack has one too."""
    return path.suffix.lower() in IMAGE_2D_SUFFIXES


def _open_image(path: Path) -> Any:
    from PIL import Image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            return Image.open(path, formats=sorted(set(_PILLOW_FORMAT_BY_SUFFIX.values())))
        except Image.DecompressionBombError:
            raise GumpError(TOO_MANY_PIXELS_MESSAGE) from None


def is_colour_image(path: Path) -> bool:
    """Return whether the header of `path` declares colour. Return False if the file cannot be opened."""
    with suppress(Exception):  # Reading the file reports the error.
        if has_tiff_signature(path):
            return is_colour_tiff(path)
        with _open_image(path) as image:
            return image.mode in ("RGB", "RGBA", "CMYK")
    return False


def _read_raster(path: Path) -> Raster:
    if has_tiff_signature(path):
        return read_tiff(path)
    with _open_image(path) as image:
        if image.format == "PNG" and image.n_frames > 1:
            raise GumpError(f"it is an animation of {image.n_frames} frames. Save each frame, or a TIFF stack.")
        has_16_bit_colour = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)
        image.load()
        orientation, palette = image.getexif().get(_EXIF_ORIENTATION_TAG, 1), None
        if has_16_bit_colour:
            import imagecodecs  # Pillow keeps 8 of the 16 bits.

            pixels = imagecodecs.png_decode(path.read_bytes())
        elif image.mode == "P":
            image.apply_transparency()
            pixels, palette = np.array(image), np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
        elif image.mode in ("L", "RGB") and "transparency" in image.info:
            pixels = np.array(image.convert(f"{image.mode}A"))
        else:
            pixels = np.array(image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image)
    pixels = pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)
    return Raster(np.moveaxis(np.atleast_3d(pixels), 2, 0)[:, None], palette=palette, orientation=orientation)


def read_image_2d(path: Path, channel_count: int | None = None, *, as_labels: bool = False) -> list[Volume]:
    """Read the channels of `path`. See `Raster.to_volumes` for `channel_count` and `as_labels`."""
    return _read_raster(path).to_volumes(channel_count, as_labels)


def _read_palette_bytes(path: Path) -> bytes | None:
    with suppress(Exception):  # Reading the file reports the error.
        if has_tiff_signature(path):
            return None if (palette := read_tiff_palette(path)) is None else palette.tobytes()
        with _open_image(path) as image:
            return bytes(image.palette.palette) if image.mode == "P" else None
    return None


def find_palette_conflicts(masks: Iterable[Path]) -> dict[Path, str]:
    """Return the cause for each of the indexed `masks` that gives a colour another index than most of them do.

    Image editors number the colours of each file anew, and the indices would then be different labels in each.
    """
    palettes = {file: palette for file in masks if is_image_2d(file) and (palette := _read_palette_bytes(file))}
    if len(set(palettes.values())) < 2:
        return {}
    colours_by_file: dict[Path, list[str]] = {}
    uses_by_colour: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for file in palettes:
        with suppress(Exception):
            raster = _read_raster(file)
            assert raster.palette is not None
            colours = [f"#{rgba[:3].tobytes().hex()}" if rgba[3] else "transparency" for rgba in raster.palette]
            colours_by_file[file] = colours
            for index in raster.list_used_indices().tolist():
                uses_by_colour[colours[index]].append((index, file))
    causes = {}
    for colour, uses in uses_by_colour.items():
        usual_index = Counter(index for index, _ in uses).most_common(1)[0][0]
        example = next(file for index, file in uses if index == usual_index)
        for index, file in uses:
            if colours_by_file[file][usual_index : usual_index + 1] != [colour]:
                causes[file] = (
                    f"its palette has {colour} at index {index}, but {example.name} has it at index {usual_index}. "
                    "Save all masks with one palette, or as greyscale images whose values are the labels."
                )
    return causes


def read_image_text(path: Path) -> str | None:
    """Return the `text` that `save_image_2d` stored in `path`, or None. The pixels are not read."""
    if has_tiff_signature(path):
        return read_tiff_text(path)
    with _open_image(path) as image:
        return str(image.info[_PNG_TEXT_KEY]) if _PNG_TEXT_KEY in image.info else None


def save_image_2d(mask: Volume, path: Path, text: str | None = None) -> None:
    """Write `mask` and `text` to `path`, in the format of its suffix. Only TIFF stores slices, and BMP no text."""
    if is_tiff(path):
        save_tiff(mask, path, text)
        return
    from PIL import Image, PngImagePlugin

    file_format = _PILLOW_FORMAT_BY_SUFFIX[path.suffix.lower()]
    if mask.grid.shape[2] > 1 or (file_format == "BMP" and mask.voxels.dtype != np.uint8):
        raise GumpError(f"{path}: this format cannot store the mask. Save it as .nii.gz.")
    chunks = PngImagePlugin.PngInfo()
    if text:
        chunks.add_itxt(_PNG_TEXT_KEY, text)
    with write_atomically(path) as stream:
        Image.fromarray(np.ascontiguousarray(mask.voxels[..., 0].T)).save(stream, file_format, pnginfo=chunks)
