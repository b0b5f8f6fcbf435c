"""An MRI-like phantom, 80 mm across, whose bias field and deformation are known."""

import numpy as np

from gumpnet.atlas.scans import create_atlas
from gumpnet.imaging.volume import Grid, Volume

LABELS = {"background": 0, "front": 1, "back": 2, "core": 3}


def compute_true_bias(points_mm):
    return np.exp(points_mm[..., 0] / 90)


def compute_true_displacement_mm(points_mm, shape):
    x, y, _ = np.moveaxis(points_mm, -1, 0)
    return np.stack([4 * np.sin(y / 14), 3 + 4 * np.cos(x / 14), 0 * x + (shape[2] > 1)], axis=-1)


def create_phantom(shape, seed=0, deformed=False, biased=False, textured=False):
    """Classes 1 and 2 touch and are equally bright; class 3 lies on one side."""
    affine = np.diag([*(np.array([80, 80, 48]) / shape), 1])
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    grid = Grid(shape, affine)
    points_mm = grid.to_ras_mm(np.moveaxis(np.indices(shape), 0, -1))
    x, y, z = np.moveaxis(points_mm + deformed * compute_true_displacement_mm(points_mm, shape), -1, 0)
    muscle = (x / 22) ** 2 + (y / 18) ** 2 + (z / 30) ** 2 < 1
    label_indices = (muscle * np.where(y > 0, 1, 2)).astype(np.uint8)
    label_indices[(x - 9) ** 2 + y**2 < 49] = 3
    values = np.array([900.0, 450, 450, 150])[label_indices] * ((x / 33) ** 2 + (y / 29) ** 2 < 1)
    values = values + textured * (values > 0) * 100 * np.sin(x / 2.5) * np.sin(y / 2.5) * np.cos(z / 4)
    values = values * (compute_true_bias(points_mm) if biased else 1) + np.random.default_rng(seed).normal(0, 25, shape)
    return Volume(np.abs(values).astype(np.float32), grid), Volume(label_indices, grid)


def create_phantom_atlas(shape, seed=0, textured=False):
    scan, mask = create_phantom(shape, seed, textured=textured)
    return create_atlas(f"atlas{seed}", [scan], mask.voxels, [False], 3)
