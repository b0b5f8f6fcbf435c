"""Corrupted copies of a validation case, which give the calibration examples of failure."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch

from gumpnet.data.labels import IGNORED
from gumpnet.imaging.intensity import compute_percentile_window
from gumpnet.imaging.orientation import CanonicalOrientation, Plane
from gumpnet.imaging.volume import Volume, find_nonzero_extent
from gumpnet.training.augmentation.intensity import add_gaussian_noise, blur_images

CORRUPTION_TYPES = ("noise", "rotation", "blur", "contrast", "rotation_180", "downscale")
_SliceFunction = Callable[[np.ndarray], np.ndarray]
_BLUR_RADIUS_SIGMAS = 4


def corrupt_case(
    channels: Sequence[Volume], label_indices: np.ndarray, plane: Plane, corruption_type: str, rng: np.random.Generator
) -> tuple[list[Volume], np.ndarray]:
    """Apply `corruption_type` to copies of `channels` and `label_indices`, slice by slice in `plane`.

    The strength scales with the size and contrast of the foreground, so that it is comparable for any anatomy.
    """
    orientation, strength = CanonicalOrientation.from_grid(channels[0].grid, plane), rng.uniform(0.3, 1)
    foreground_mask = orientation.get_view((label_indices > 0) & (label_indices != IGNORED))
    extent = find_nonzero_extent(foreground_mask) or tuple(map(slice, (0, 0, 0), orientation.shape, strict=True))
    width_px, size = max(axis.stop - axis.start for axis in extent[1:]), orientation.shape[:0:-1]
    angle_deg = {"rotation": rng.choice([-90, 90]) * strength, "rotation_180": 180}.get(corruption_type, 0)
    matrix = cv2.getRotationMatrix2D(
        [(length - 1) / 2 for length in size], angle_deg, 1 - 0.55 * strength * (corruption_type == "downscale")
    )

    def map_slices(voxels: np.ndarray, function: _SliceFunction, dtype: type) -> np.ndarray:
        result: np.ndarray = np.empty(voxels.shape, dtype, order="F")
        for target, pixels in zip(orientation.get_view(result), orientation.get_view(voxels), strict=True):
            target[:] = function(np.array(pixels, dtype, order="C"))
        return result

    def corrupt_channel(channel: Volume) -> Volume:
        low, high = compute_percentile_window(orientation.get_view(channel.voxels)[extent], (1, 99))

        def corrupt_slice(pixels: np.ndarray) -> np.ndarray:
            if corruption_type == "noise":
                std = float(0.25 * strength * (high - low))
                return add_gaussian_noise(torch.from_numpy(pixels), std, int(rng.integers(2**62))).numpy()
            if corruption_type == "blur":
                images, sigma_px = torch.from_numpy(pixels)[None, None], float(strength * width_px / 30)
                radius_px = max(1, round(_BLUR_RADIUS_SIGMAS * sigma_px))
                return blur_images(images, torch.tensor([sigma_px]), radius_px)[0, 0].numpy()
            if corruption_type == "contrast":
                return np.minimum(pixels, high - 0.7 * strength * (high - low))
            return cv2.warpAffine(pixels, matrix, size, borderValue=low)

        return Volume(map_slices(channel.voxels, corrupt_slice, np.float32), channel.grid)

    transformed_labels = map_slices(
        label_indices, lambda pixels: cv2.warpAffine(pixels, matrix, size, flags=cv2.INTER_NEAREST), np.uint8
    )
    return list(map(corrupt_channel, channels)), transformed_labels
