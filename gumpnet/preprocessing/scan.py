"""Intensity normalization and resampling of a scan's slices, shared by training and prediction."""

import math
from collections.abc import Sequence

import numpy as np

from gumpnet.config.plans import RGB_CHANNEL_NAME, RGB_WINDOW, Configuration, FramePlan
from gumpnet.imaging.dicom.volume import require_standardized_uptake
from gumpnet.imaging.intensity import apply_window, compute_percentile_window, require_8_bit_range
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.volume import Volume

_MAX_WINDOW_MULTIPLE = 1000
FULL_SCALE = 65535
"""Preprocessed slices are uint16: half the size of float32, with a quantization step far below one Hounsfield unit."""


class PreprocessedScan:
    """A scan whose slices are normalized and resampled on demand, as `plan` specifies."""

    def __init__(self, channels: Sequence[Volume], configuration: Configuration, plan: FramePlan) -> None:
        self.orientation = CanonicalOrientation.from_grid(channels[0].grid, configuration.plane)
        self.transform = plan.create_transform(self.orientation)
        self._stacks = [self.orientation.get_view(volume.voxels) for volume in channels]
        self._channels = configuration.channels
        for channel, volume in zip(configuration.channels, channels, strict=True):
            if (channel.name.strip().casefold(), channel.window) == (RGB_CHANNEL_NAME, RGB_WINDOW):
                require_8_bit_range(volume.voxels)
            elif channel.window:
                require_standardized_uptake(volume, channel.window)
        self._windows = [
            channel.window_hu or channel.window or compute_percentile_window(stack, channel.percentiles)
            for channel, stack in zip(configuration.channels, self._stacks, strict=True)
        ]

    def __len__(self) -> int:
        return self.orientation.shape[0]

    def get_preprocessed_slice(self, index: int) -> np.ndarray:
        """Return slice `index` as uint16 with the shape (channel, row, column)."""
        preprocessed = np.zeros((len(self._stacks), *self.transform.shape), np.uint16)
        for target, stack, window, channel in zip(
            preprocessed, self._stacks, self._windows, self._channels, strict=True
        ):
            normalize = apply_window if channel.highlights == "clip" else compress_highlights
            pixels = self.transform.resample_pixels(normalize(stack[index], window))
            pixels *= FULL_SCALE
            target[self.transform.content.index] = np.rint(pixels, out=pixels)
        return preprocessed


def compress_highlights(pixels: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Map `pixels` in `window` linearly to 0 to 0.5, and brighter ones to 0.5 to 1 so that they keep their order."""
    low, high = window
    values = apply_window(pixels, (low, low + _MAX_WINDOW_MULTIPLE * (high - low))) * np.float32(_MAX_WINDOW_MULTIPLE)
    return np.minimum(values, 1) / 2 + (0.5 - 0.5 / np.maximum(values, 1))


def to_unit_range(preprocessed: np.ndarray) -> np.ndarray:
    """Convert `preprocessed` uint16 pixels to float32 from 0 to 1."""
    return preprocessed * np.float32(1 / FULL_SCALE)


def get_context_slice_indices(
    index: int, neighbours_mm: Sequence[float], slice_mm: float, slice_count: int
) -> list[int]:
    """Return `index`, then the index of the slice nearest to each offset in `neighbours_mm`.

    A context slice differs from `index` unless the scan of `slice_count` slices ends there.
    """
    offsets = [int(math.copysign(max(1, round(abs(mm) / slice_mm)), mm)) for mm in neighbours_mm]
    return [min(max(index + offset, 0), slice_count - 1) for offset in (0, *offsets)]
