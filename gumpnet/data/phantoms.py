"""Pelvis-like CT phantoms with exact labels, for the demo and the tests."""

import numpy as np
from scipy import ndimage

from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume

PELVIS_LABELS = {"background": 0, "sacrum": 1, "left_hip": 2, "right_hip": 3}
_EXTENT_MM = np.array([384.0, 384.0, 256.0])


def create_pelvis_phantom(seed: int, shape: tuple[int, int, int] = (96, 96, 40)) -> tuple[Volume, Volume]:
    """Return a scan of `shape` and its mask, generated from `seed`.

    The femurs, a vertebra and bowel contrast are as bright as the labelled bones.
    """
    rng = np.random.default_rng(seed)
    spacing_mm = _EXTENT_MM / shape
    left, posterior, superior = np.meshgrid(
        *((np.arange(n, dtype=np.float32) - n / 2) * np.float32(mm) for n, mm in zip(shape, spacing_mm, strict=True)),
        indexing="ij",
        sparse=True,
    )
    angle, scales, shifts_mm = rng.uniform(-0.12, 0.12), rng.uniform(0.9, 1.1, 3), rng.uniform(-12, 12, 3)
    x = (left * np.cos(angle) + posterior * np.sin(angle) - shifts_mm[0]) / scales[0]
    y = (posterior * np.cos(angle) - left * np.sin(angle) - shifts_mm[1]) / scales[1]
    z = (superior - shifts_mm[2]) / scales[2]

    def sample_ellipsoid(centre_mm: tuple[float, ...], radii_mm: tuple[float, ...], slant: float = 0) -> np.ndarray:
        cx, cy, cz = np.add(centre_mm, rng.uniform(-2, 2, 3))
        rx, ry, rz = np.multiply(radii_mm, rng.uniform(0.93, 1.07, 3))
        return ((x - cx + slant * (y - cy)) / rx) ** 2 + ((y - cy) / ry) ** 2 + ((z - cz) / rz) ** 2 < 1

    hu = np.full(shape, -1000.0, np.float32)
    hu[sample_ellipsoid((0, 0, 0), (172, 125, 1e4))] = -90
    hu[sample_ellipsoid((0, 5, 0), (150, 105, 1e4))] = 45
    for _ in range(3):
        hu[sample_ellipsoid(tuple(rng.uniform((-30, -60, -20), (30, -10, 90))), (12, 12, 20))] = rng.choice([-900, 300])
    labels = np.zeros(shape, np.uint8, order="F")
    labels[sample_ellipsoid((0, 58, 22), (40, 24, 52)) & ~sample_ellipsoid((0, 66, 22), (7, 6, 1e4))] = PELVIS_LABELS[
        "sacrum"
    ]
    other_bones = sample_ellipsoid((0, 45, 100), (24, 20, 18))
    for side, name in ((1, "left_hip"), (-1, "right_hip")):
        wing = sample_ellipsoid((side * 84, 22, 32), (21, 58, 58), slant=side * 0.55)
        socket = sample_ellipsoid((side * 80, 0, -38), (30, 42, 52)) & ~sample_ellipsoid(
            (side * 104, -4, -50), (27, 27, 27)
        )
        labels[wing | socket] = PELVIS_LABELS[name]
        other_bones |= sample_ellipsoid((side * 106, -4, -50), (19, 19, 19)) | sample_ellipsoid(
            (side * 124, 0, -110), (15, 15, 55)
        )
    for bone in (other_bones, *(labels == value for value in (1, 2, 3))):
        hu[bone] = rng.uniform(550, 850)
        hu[ndimage.binary_erosion(bone)] = rng.uniform(180, 320)
    hu = ndimage.gaussian_filter(hu, (0.5, 0.5, 0)) + rng.normal(0, rng.uniform(10, 25), shape)
    grid = Grid(shape, LPS_TO_RAS @ np.diag([*spacing_mm, 1]))
    return Volume(hu.round().astype(np.int16, order="F"), grid), Volume(labels, grid)
