"""Intensity windows, and checks that a CT is in Hounsfield units and not clipped."""

import numpy as np

from gumpnet.errors import GumpError

AIR_HU = -1000.0
BELOW_FAT_HU = -250.0
_SAMPLE_VOXEL_COUNT = 500_000
_MAX_BONE_HU = 2000.0
# A planned window extends past the labelled tissue, so clipping this close to its limits loses little.
_MIN_WINDOW_MARGIN_HU = 100.0
_WINDOW_MARGIN_FRACTION = 0.25
_TAIL_HU = 30.0
# Fat is the least dense soft tissue. Its histogram peak is above this in a calibrated CT, and that of lung is below.
_MIN_FAT_PEAK_HU, _MAX_LUNG_PEAK_HU = -140, -550


def rescale_intensities(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Return `stored * slope + intercept`, possibly overwriting `stored`.

    The result is int16 if the values fit, which halves the memory of a CT, and float32 otherwise.
    """
    fits_int16 = stored.dtype.kind in "iu" and all(
        float(value).is_integer() and -(2**15) <= value < 2**15
        for value in (slope, intercept, *(int(extreme) * slope + intercept for extreme in (stored.min(), stored.max())))
    )
    # An intermediate value may wrap around, which does not change a result that fits in int16.
    values: np.ndarray = stored.astype(np.int16 if fits_int16 else np.float32, copy=False)
    values *= values.dtype.type(slope)
    values += values.dtype.type(intercept)
    return values


def sample_voxels(voxels: np.ndarray) -> np.ndarray:
    """Return the finite values of `voxels` on a regular subgrid, to estimate percentiles at a constant cost."""
    stride = max(1, round((voxels.size / _SAMPLE_VOXEL_COUNT) ** (1 / 3)))
    sample = voxels[tuple(slice(min(stride, size) // 2, None, stride) for size in voxels.shape)]
    sample = sample.astype(np.float32).ravel("K")
    return sample[np.isfinite(sample)]


def _compute_fraction_between(sample: np.ndarray, low: float, high: float) -> float:
    return np.count_nonzero((sample > low) & (sample < high)) / max(len(sample), 1)


def _is_tissue_only(sample: np.ndarray, voxels: np.ndarray) -> bool:
    """Detect a CT that is masked or cropped to the inside of the body. Its noise still has values below 0 HU.

    So does the ringing of a resampled MRI, but that has a background near 0. A shifted CT has a peak at +1024.
    """
    tissue = sample[sample != 0]
    return bool(
        len(tissue)
        and np.nanmin(voxels) < -10
        and _compute_fraction_between(tissue, -10, 10) < 0.25
        and _compute_fraction_between(tissue, -np.inf, _MAX_BONE_HU) > 0.98
        and _compute_fraction_between(tissue, 870, 1130) <= 2 * _compute_fraction_between(tissue, 300, 560) + 0.01
    )


def _is_shifted_down(sample: np.ndarray) -> bool:
    """Detect values below air, tissue near -1024, and the tail of bone instead of a soft-tissue peak at 0."""
    return (
        _compute_fraction_between(sample, -np.inf, -1070) > 0.02
        and _compute_fraction_between(sample, -1170, -1070) + _compute_fraction_between(sample, -970, -870) > 0.01
        and _compute_fraction_between(sample, -150, 150) <= 2 * _compute_fraction_between(sample, -450, -150)
    )


def _find_tissue_peak_below_fat(sample: np.ndarray) -> float | None:
    """Return the position of the main peak of `sample` if it is between lung and fat, and almost nothing is muscle.

    Scatter lowers the values of an uncalibrated cone-beam CT in this way, and those of bone even more.
    """
    min_peak_fraction = max(5 * _compute_fraction_between(sample, 0, 150), 0.01)
    if _compute_fraction_between(sample, _MAX_LUNG_PEAK_HU - 50, _MIN_FAT_PEAK_HU + 50) < min_peak_fraction:
        return None
    counts, edges = np.histogram(sample, bins=100, range=(-800, 200))
    fractions, centres = np.convolve(counts, np.ones(10), "valid") / len(sample), edges[5:-5]  # Windows of 100 HU.
    peak = int(np.argmax(fractions * (centres >= _MAX_LUNG_PEAK_HU)))
    # Neither the slope of the peak of lung or air, nor the value at which the scan was clipped, is a peak of tissue.
    is_distinct = fractions[peak - 20] < fractions[peak] / 2 and centres[peak] - 150 > sample.min()
    is_too_low = centres[peak] <= _MIN_FAT_PEAK_HU and fractions[peak] >= min_peak_fraction
    return float(centres[peak]) if is_distinct and is_too_low else None


def require_hounsfield_units(voxels: np.ndarray, subject: str = "the scan") -> None:
    """Raise GumpError, naming `subject`, unless `voxels` have fat or air below -30 HU and soft tissue near 0 HU."""
    sample = sample_voxels(voxels)
    if not len(sample):
        cause = "it contains no finite value"
    elif _compute_fraction_between(sample, -np.inf, -30) < 0.005 and not _is_tissue_only(sample, voxels):
        cause = f"it has neither air nor fat (its values range from {sample.min():g} to {sample.max():g})"
    elif _compute_fraction_between(sample[sample > -500], 870, 1130) > 0.15 and np.median(sample) > -500:
        cause = "it is shifted, with its soft tissue near +1024"
    elif (peak_hu := _find_tissue_peak_below_fat(sample)) is not None:
        cause = f"its grey values peak at {peak_hu:g}, below fat, and lack muscle, as in an uncalibrated cone-beam CT"
    elif _is_shifted_down(sample):
        cause = "it is shifted, with its soft tissue near -1024, as when the intercept is applied twice"
    else:
        return
    raise GumpError(
        f"{subject} is not in Hounsfield units: {cause}. The channel is named CT, so use calibrated intensities, "
        "without scaling or shifting. To train on others, such as PET, rename the channel to noNorm in dataset.json."
    )


def require_unclipped_window(voxels: np.ndarray, window_hu: tuple[float, float]) -> None:
    """Raise GumpError if `voxels` are clipped inside `window_hu`, which removes contrast that the model needs."""
    sample, (low, high) = sample_voxels(voxels), window_hu
    margin_hu = max(_MIN_WINDOW_MARGIN_HU, _WINDOW_MARGIN_FRACTION * (high - low)) + 1
    for sign, limit_hu in ((1, high), (-1, max(low, AIR_HU))):
        values = sign * sample
        extreme_hu = values.max(initial=-np.inf)
        if sign * limit_hu - extreme_hu <= margin_hu:
            continue
        # Clipping gives a histogram peak at the extreme value, after a tail; constant padding has no tail.
        peak_count = np.count_nonzero(values > extreme_hu - 0.5)
        tail = values[(values <= extreme_hu - 0.5) & (values > extreme_hu - _TAIL_HU)]
        if peak_count > max(len(tail), 20) and len(np.unique(tail)) > 1:
            require_hounsfield_units(voxels)  # A scaled scan also appears clipped; report the scaling first.
            raise GumpError(
                f"its values are clipped at {sign * extreme_hu:g} HU, inside the model's window of "
                f"{low:g} to {high:g} HU. Use the original intensities, without a display window applied."
            )


def require_8_bit_range(voxels: np.ndarray) -> None:
    """Raise GumpError if `voxels`, of a channel named rgb_to_0_1, are outside the range that it scales."""
    if voxels.dtype == np.uint8 or not len(extremes := _find_finite_extremes(voxels)):
        return
    low, high = extremes
    if low < 0 or high > 255:
        raise GumpError(
            f"its values range from {low:g} to {high:g}, but a channel named rgb_to_0_1 must be from 0 to 255. "
            "Save it with 8 bits, or rename the channel to noNorm in dataset.json."
        )


def is_in_hounsfield_units(voxels: np.ndarray) -> bool:
    """Return whether `voxels` pass `require_hounsfield_units`."""
    try:
        require_hounsfield_units(voxels)
    except GumpError:
        return False
    return True


def _find_finite_extremes(voxels: np.ndarray) -> np.ndarray:
    finite = voxels[np.isfinite(voxels)] if voxels.dtype.kind == "f" else voxels
    return np.array([finite.min(), finite.max()] if finite.size else [])


def compute_percentile_window(voxels: np.ndarray, percentiles: tuple[float, float]) -> tuple[float, float]:
    """Return the intensities of `voxels` at the two `percentiles`, widened if they are equal."""
    # A subgrid would miss the extremes.
    sample = sample_voxels(_find_finite_extremes(voxels) if percentiles == (0, 100) else voxels)
    if not len(sample):
        raise GumpError("the scan contains no finite value. Export the scan again.")
    sample.sort()  # numpy sorts with vector instructions, three times as fast as np.percentile.
    ranks = np.divide(percentiles, 100) * (len(sample) - 1)
    below, above = (sample[round_rank(ranks).astype(int)].astype(float) for round_rank in (np.floor, np.ceil))
    low, high = (below + ranks % 1 * (above - below)).tolist()
    if high <= low:
        high = float(sample.max())
    return low, high if high > low else low + max(1.0, abs(low))


def compute_display_window(voxels: np.ndarray, min_class_mean: float) -> tuple[float, float]:
    """Return a display window for `voxels`, for use when no model supplies one.

    For a CT it excludes air, unless `min_class_mean`, the lowest mean intensity of a class, is as low as lung.
    """
    low, high = compute_percentile_window(voxels, (0.5, 99.8))
    if low < BELOW_FAT_HU < min(min_class_mean, high) and is_in_hounsfield_units(voxels):
        return BELOW_FAT_HU, high
    return low, high


def apply_window(pixels: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Map `pixels` from `window` to contiguous float32 in [0, 1]. NaN becomes 0, like air and padding."""
    low, high = window
    values = np.array(pixels, np.float32, order="C")
    if pixels.dtype.kind == "f":
        np.nan_to_num(values, copy=False, nan=low)
    np.clip(values, low, high, out=values)
    values -= low
    values *= 1 / (high - low)
    return values
