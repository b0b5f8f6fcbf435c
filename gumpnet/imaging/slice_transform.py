"""Resampling and padding of a slice to the network input, by a transform with an exact inverse.

Coordinates are (x, y) = (column, row) and count from the corner of the first pixel, so pixel n spans n to n + 1.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from gumpnet.errors import GumpError

SIZE_STEP_PX = 32
MAX_SIZE_PX = 8192
# A slice that has few pixels only because it is reduced this much has the wrong unit, or is not what the model knows.
_MIN_SIZE_PX, _MAX_TINY_SLICE_REDUCTION = 16, 200


@dataclass(frozen=True)
class PixelRoi:
    """A rectangle with integer pixel coordinates; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def shape(self) -> tuple[int, int]:
        """The size as (rows, columns)."""
        return self.bottom - self.top, self.right - self.left

    @property
    def index(self) -> tuple[slice, slice]:
        """The row and column slices that select this region from an array."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def origin(self) -> np.ndarray:
        """The top left corner as (x, y)."""
        return np.array([self.left, self.top])

    @property
    def corners(self) -> tuple[int, int, int, int]:
        """The coordinates (left, top, right, bottom)."""
        return self.left, self.top, self.right, self.bottom

    def translate_by(self, offset: np.ndarray) -> PixelRoi:
        """Return this region translated by `offset`, which is (x, y)."""
        x, y = offset.tolist()
        return PixelRoi(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def expand_by(self, margin_px: int, image_shape: tuple[int, ...]) -> PixelRoi:
        """Return this region expanded by `margin_px` on every side and clipped to `image_shape`."""
        right, bottom = min(self.right + margin_px, image_shape[1]), min(self.bottom + margin_px, image_shape[0])
        return PixelRoi(max(self.left - margin_px, 0), max(self.top - margin_px, 0), right, bottom)

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Copy this region from the last two axes of `pixels`, with zeros where it is out of bounds."""
        rows, columns = pixels.shape[-2:]
        left, top = max(self.left, 0), max(self.top, 0)
        right, bottom = min(self.right, columns), min(self.bottom, rows)
        crop = np.zeros((*pixels.shape[:-2], *self.shape), pixels.dtype)
        if left < right and top < bottom:
            overlap = PixelRoi(left - self.left, top - self.top, right - self.left, bottom - self.top)
            crop[(..., *overlap.index)] = pixels[..., top:bottom, left:right]
        return crop


@dataclass(frozen=True)
class SliceTransform:
    """The transform from a slice of `native_shape` to a network input of `shape`."""

    native_shape: tuple[int, ...]
    shape: tuple[int, int]
    content: PixelRoi
    """The region of the resampled slice; the rest is padding."""

    @staticmethod
    def from_native_shape(
        native_shape: tuple[int, ...], native_spacing_mm: tuple[float, ...], size_px: int, spacing_mm: float | None
    ) -> SliceTransform:
        """Resample to `spacing_mm` and pad to at least `size_px`. If `spacing_mm` is None, resize to `size_px`."""
        if spacing_mm is None:
            return SliceTransform(native_shape, (size_px, size_px), PixelRoi(0, 0, size_px, size_px))
        rows, columns = (
            max(1, round(count * mm / spacing_mm)) for count, mm in zip(native_shape, native_spacing_mm, strict=True)
        )
        if max(rows, columns) > MAX_SIZE_PX:
            raise GumpError(
                f"its slices would be {rows} x {columns} pixels at the planned {spacing_mm:g} mm, above the "
                f"limit of {MAX_SIZE_PX}. Check the spacing in its header, or crop it."
            )
        if max(rows, columns) < _MIN_SIZE_PX and spacing_mm > _MAX_TINY_SLICE_REDUCTION * min(native_spacing_mm):
            raise GumpError(
                f"its pixels of {min(native_spacing_mm):g} mm would give slices of only {rows} x {columns} pixels at "
                f"the planned {spacing_mm:g} mm. Correct the spacing or its unit in the header."
            )
        height, width = (max(size_px, round_up(count, SIZE_STEP_PX)) for count in (rows, columns))
        top, left = (height - rows) // 2, (width - columns) // 2
        return SliceTransform(native_shape, (height, width), PixelRoi(left, top, left + columns, top + rows))

    @cached_property
    def scale(self) -> np.ndarray:
        """The number of network pixels per native pixel, as (x, y)."""
        return np.array(self.content.shape[::-1]) / self.native_shape[::-1]

    @property
    def centre(self) -> np.ndarray:
        """The centre of the network input, as (x, y)."""
        return np.array(self.shape[::-1]) / 2

    @property
    def full_roi(self) -> PixelRoi:
        """The region of the entire network input, including padding."""
        return PixelRoi(0, 0, *self.shape[::-1])

    def from_native(self, points: np.ndarray) -> np.ndarray:
        """Convert native `points`, (x, y) or (x0, y0, x1, y1) on the last axis, to network coordinates."""
        scale, origin = self._box_scale_and_origin[:, : points.shape[-1]]
        return points * scale + origin

    def to_native(self, points: np.ndarray) -> np.ndarray:
        """Convert `points`, (x, y) or (x0, y0, x1, y1) on the last axis, to native coordinates."""
        scale, origin = self._box_scale_and_origin[:, : points.shape[-1]]
        return (points - origin) / scale

    @cached_property
    def _box_scale_and_origin(self) -> np.ndarray:
        return np.tile([self.scale, self.content.origin], 2)

    def resample_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Resample the native slice `pixels` to the shape of `content`, without padding."""
        if pixels.shape == self.content.shape:
            return pixels
        # Area averaging avoids aliasing in strong downsampling; otherwise it only blurs.
        interpolation = cv2.INTER_AREA if self.scale.max() < 2 / 3 else cv2.INTER_LINEAR
        return cv2.resize(pixels, self.content.shape[::-1], interpolation=interpolation)

    def resample_labels(self, labels: np.ndarray) -> np.ndarray:
        """Resample and pad native `labels`. Each pixel gets the label that covers most of it, for smooth borders."""
        resampled = np.zeros(self.shape, np.uint8)
        if not labels.any():
            return resampled
        labels = np.ascontiguousarray(labels)
        best_labels, best_coverage = resampled[self.content.index], np.zeros(self.content.shape, np.uint8)
        x, y, width, height = cv2.boundingRect(labels)
        label_indices = np.flatnonzero(np.bincount(labels[y : y + height, x : x + width].ravel())[1:]) + 1
        for value in (0, *label_indices.tolist()):
            coverage = self.resample_pixels((labels == value).view(np.uint8) * np.uint8(255))
            np.copyto(best_labels, value, where=coverage > best_coverage)
            np.maximum(best_coverage, coverage, out=best_coverage)
        return resampled

    def to_native_roi(self, roi: PixelRoi) -> PixelRoi:
        """Return the region of native pixels whose centres are in `roi`."""
        corners = self.to_native(np.array(roi.corners))
        return PixelRoi(*np.clip(np.ceil(corners - 0.5), 0, self.native_shape[::-1] * 2).astype(int).tolist())

    def resample_to_native(self, values: np.ndarray, roi: PixelRoi) -> np.ndarray:
        """Resample the float32 `values`, which cover `roi`, to `to_native_roi(roi)`."""
        target = self.to_native_roi(roi)
        shift = self.from_native(target.origin + 0.5) - roi.origin - 0.5
        native_to_roi = np.column_stack([np.diag(self.scale), shift])
        return cv2.warpAffine(
            values,
            native_to_roi,
            target.shape[::-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )


def round_up(value: float, step: int) -> int:
    """Round `value` up to a multiple of `step`."""
    return int(-(-value // step) * step)
