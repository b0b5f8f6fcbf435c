"""Random changes to anatomy and imaging artifacts. Images have shape (plane, row, column) and range from 0 to 1."""

import cv2
import numpy as np


def change_density(image: np.ndarray, foreground_mask: np.ndarray, rng: np.random.Generator) -> None:
    """Change the contrast of `image` separately inside and outside `foreground_mask`, as age and disease do.

    Otherwise a network can distinguish a structure from its neighbours by intensity alone.
    """
    gain_inside, gain_outside = np.exp(rng.uniform(-0.45, 0.3, 2)).astype(np.float32)
    pivot = np.float32(rng.uniform(0.05, 0.15))
    # Dilated and blurred, so that the change does not leak the label into the image.
    weight = np.minimum(cv2.blur(foreground_mask.astype(np.float32), (9, 9)) * 3, 1)
    image += np.maximum(image - pivot, 0) * (gain_outside - 1 + weight * (gain_inside - gain_outside))
    if rng.random() < 0.5:  # Darken only the core, as in fatty marrow.
        core = cv2.blur(cv2.erode(foreground_mask.astype(np.float32), np.ones((5, 5), np.uint8)), (5, 5))
        image -= np.maximum(image - np.float32(rng.uniform(0.04, 0.12)), 0) * (core * np.float32(rng.uniform(0, 0.8)))


def add_distractors(image: np.ndarray, foreground_mask: np.ndarray, rng: np.random.Generator) -> None:
    """Brighten blobs of `image` outside `foreground_mask`, as contrast agent does in bowel and vessels."""
    field = _sample_smooth_field(foreground_mask.shape, int(rng.integers(5, 16)), rng)
    is_background = cv2.blur(foreground_mask.astype(np.float32), (9, 9)) < 1e-3
    blobs = cv2.blur(((field > rng.uniform(0.8, 1.6)) & is_background).astype(np.float32), (3, 3))
    # Restricted to tissue, so that the blobs have anatomical shapes.
    image += np.clip((image - 0.07) * 20, 0, 1) * (blobs * np.float32(rng.uniform(0.08, 0.45)))


def _sample_smooth_field(shape: tuple[int, ...], grid_size: int, rng: np.random.Generator) -> np.ndarray:
    return cv2.resize(
        rng.standard_normal((grid_size, grid_size), np.float32), shape[::-1], interpolation=cv2.INTER_CUBIC
    )


def add_bias_field(image: np.ndarray, std: float, rng: np.random.Generator) -> None:
    """Multiply `image` by a smooth field whose logarithm has the scale `std`, as MRI coil sensitivity does."""
    image *= np.exp(std * _sample_smooth_field(image.shape[1:], 3, rng))


def add_metal(image: np.ndarray, foreground_mask: np.ndarray, pixel_mm: float, rng: np.random.Generator) -> None:
    """Add to `image` a screw through `foreground_mask` or a prosthesis beside it, with streak artifacts."""
    size = image.shape[-1]
    centre, metal = rng.uniform(0.2, 0.8, 2) * size, np.zeros((size, size), np.float32)
    is_screw = rng.random() < 0.65
    if is_screw and len(coordinates := np.argwhere(foreground_mask)):
        centre = rng.choice(coordinates)[::-1] + rng.normal(0, 5 / pixel_mm, 2)
    rows, columns = np.ogrid[:size, :size]
    x_mm, y_mm = (columns - centre[0]) * pixel_mm, (rows - centre[1]) * pixel_mm
    rays = np.interp(np.arctan2(y_mm, x_mm), np.linspace(0, np.pi, 40), rng.standard_normal(40), period=np.pi)
    streaks = rays * rng.uniform(0, 0.2) / (1 + np.hypot(x_mm, y_mm) / 25)
    if is_screw:
        angle, width_mm, length_mm = rng.uniform(0, np.pi), rng.uniform(3, 9), rng.uniform(-50, 180)
        along_mm, across_mm = x_mm * np.cos(angle) + y_mm * np.sin(angle), y_mm * np.cos(angle) - x_mm * np.sin(angle)
        beyond_mm = np.maximum(np.abs(along_mm) - max(length_mm, 0) / 2, 0)
        metal[:] = (width_mm / 2 - np.hypot(beyond_mm, across_mm)).clip(-pixel_mm / 2, pixel_mm / 2) / pixel_mm + 0.5
        # Rays along a screw lose nearly all their photons, and rays across it give noise all over the slice.
        severity, noise = rng.uniform(0, max(length_mm, 0) / 180), rng.standard_normal((size, size), np.float32)
        cv2.GaussianBlur(noise, (0, 0), 1 / pixel_mm, noise)
        streaks += severity * (0.4 * noise / noise.std() / (1 + np.hypot(beyond_mm, across_mm) / 30))
        streaks += severity * np.exp(-np.square(across_mm / 12)) * np.where(np.abs(across_mm) < width_mm, -0.5, 0.5)
    else:
        cv2.circle(metal, centre.astype(int).tolist(), max(1, round(rng.uniform(8, 28) / pixel_mm)), 1, cv2.FILLED)
        metal[:] = cv2.GaussianBlur(metal * ~foreground_mask, (0, 0), 0.6)
    is_affected = rng.random(len(image)) < 0.6  # A screw lies in few slices.
    image[is_affected | (not is_screw)] += (streaks + 2 * metal).astype(np.float32)


def simulate_low_resolution(image: np.ndarray, factor: float) -> None:
    """Downsample `image` by `factor` and upsample it again, in place."""
    coarse_shape = [max(1, round(size / factor)) for size in image.shape[:0:-1]]
    for plane in image:
        cv2.resize(cv2.resize(plane, coarse_shape, interpolation=cv2.INTER_AREA), plane.shape[::-1], dst=plane)


def simulate_other_anatomy(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn an `image` without any class into a hard negative that resembles another body part.

    Datasets rarely extend far beyond their anatomy. So the slice is rotated and scaled, and gets dark cavities
    and bright arcs and spots that resemble lungs, ribs and a skull.
    """
    size = image.shape[-1]
    angle_deg = rng.choice([0, 0, 180, rng.uniform(0, 360)])
    matrix = cv2.getRotationMatrix2D((size / 2, size / 2), angle_deg, rng.uniform(0.7, 1.3))
    image = np.stack([cv2.warpAffine(plane, matrix, (size, size)) for plane in image])
    for _ in range(rng.integers(1, 5)):
        cavity, rim = _sample_ellipse(size, rng)
        if rng.random() < 0.5:
            image += cavity * (np.float32(rng.choice([0, 0, rng.uniform(0.1, 0.2)])) - image)
        image += cv2.GaussianBlur(rim, (0, 0), 0.7) * np.float32(rng.uniform(0.15, 0.8))
    return image


def _sample_ellipse(size_px: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of an ellipse and of its full or dashed outline. Most are mirrored, as body parts are."""
    centre = size_px * (0.5 + rng.uniform(-1, 1, 2) * (0.3, 0.2))
    radii = size_px * rng.uniform(0.04, 0.22) * np.array([rng.uniform(0.1, 1.3), rng.uniform(0.7, 1.3)])
    shape = centre.astype(int).tolist(), radii.astype(int).tolist(), rng.uniform(0, 360)
    masks = np.zeros((2, size_px, size_px), np.float32)
    cv2.ellipse(masks[0], *shape, 0, 360, 1, cv2.FILLED)
    arc_count, arc_fraction = rng.choice([1, int(rng.integers(2, 14))]), rng.uniform(0.2, 1.3)
    for start_deg in np.arange(arc_count) * 360 / arc_count:
        cv2.ellipse(masks[1], *shape, start_deg, start_deg + arc_fraction * 360 / arc_count, 1, int(rng.integers(1, 4)))
    if rng.random() < 0.6:
        masks = np.maximum(masks, masks[..., ::-1])
    return masks[0], masks[1]
