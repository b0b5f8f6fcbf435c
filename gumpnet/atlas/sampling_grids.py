"""Regular grids in patient coordinates, and linear operators on them. A field is a tensor (..., i, j, k).

Each operator is one small matrix for each axis, so its cost does not depend on its width, and an axis of one
voxel, as in a 2D image, needs no special case.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft
from torch import Tensor

from gumpnet.imaging.volume import Geometry


@dataclass(frozen=True)
class SeparableOperator:
    """A linear operator with one matrix per axis."""

    matrices: tuple[Tensor, ...]

    @staticmethod
    def from_matrices(matrices: Sequence[np.ndarray], like: Tensor) -> SeparableOperator:
        """Convert `matrices` to the dtype and device of `like`."""
        return SeparableOperator(tuple(like.new_tensor(matrix) for matrix in matrices))

    def __call__(self, field: Tensor) -> Tensor:
        """Apply the operator to the last three axes of `field`."""
        along_i, along_j, along_k = self.matrices
        field = along_j @ (field @ along_k.T)
        return (along_i @ field.flatten(-2)).unflatten(-1, field.shape[-2:])


class SamplingGrid(Geometry):
    """A regular grid that creates related grids and operators between them."""

    def create_subgrid(self, shape: Sequence[int], origin: np.ndarray, step: np.ndarray) -> SamplingGrid:
        """Return a parallel grid of `shape`. `origin` and `step` are in this grid's indices."""
        to_indices = np.diag([*step, 1.0])
        to_indices[:3, 3] = origin
        return SamplingGrid(tuple(map(int, shape)), self.voxel_to_ras_mm @ to_indices)

    def coarsen_to(self, spacing_mm: float) -> SamplingGrid:
        """Return a grid of the same extent whose finer axes have about `spacing_mm`."""
        shape = np.rint(self.spacing_mm * self.shape / spacing_mm).clip(1, self.shape)
        step = np.divide(self.shape, shape)
        return self.create_subgrid(shape.tolist(), (step - 1) / 2, step)

    def create_control_grid(self, spacing_mm: float) -> SamplingGrid:
        """Return a grid of points about `spacing_mm` apart, from the first voxel to the last."""
        span = np.array(self.shape) - 1
        cells = np.minimum(np.rint(span * self.spacing_mm / spacing_mm).clip(min=1), span)
        return self.create_subgrid((cells + 1).tolist(), np.zeros(3), np.where(span, span / cells.clip(min=1), 1))

    def compute_points_mm(self, like: Tensor) -> Tensor:
        """Return the RAS coordinates as (3, i, j, k), with the dtype and device of `like`."""
        indices = np.concatenate([np.indices(self.shape), np.ones((1, *self.shape))])
        return like.new_tensor(np.tensordot(self.voxel_to_ras_mm[:3], indices, 1))

    def create_blur(self, sigma_mm: float, like: Tensor) -> SeparableOperator:
        """Return a Gaussian of `sigma_mm` with reflecting borders: self-adjoint, positive definite, and G*1 = 1."""
        matrices = []
        for size, mm in zip(self.shape, self.spacing_mm, strict=True):
            cosines = fft.dct(np.eye(size), axis=0, norm="ortho")
            gains = np.exp(-((sigma_mm / mm) ** 2) * (1 - np.cos(np.pi * np.arange(size) / size)))
            matrix = cosines.T * gains @ cosines
            matrices.append(np.where(matrix > 1e-10, matrix, 0))
        return SeparableOperator.from_matrices(matrices, like)

    def _locate_points(self, other: SamplingGrid) -> list[tuple[np.ndarray, float]]:
        """Return the positions and the step of the parallel grid `other` in this grid's indices, per axis."""
        to_indices = np.linalg.solve(self.voxel_to_ras_mm, other.voxel_to_ras_mm)
        return [
            (to_indices[n, 3] + to_indices[n, n] * np.arange(size), to_indices[n, n])
            for n, size in enumerate(other.shape)
        ]

    def create_interpolator(self, other: SamplingGrid, like: Tensor) -> SeparableOperator:
        """Return the linear interpolation to `other`, which replicates values beyond the border."""
        matrices = [
            (1 - np.abs(positions.clip(0, size - 1)[:, None] - np.arange(size))).clip(min=0)
            for (positions, _), size in zip(self._locate_points(other), self.shape, strict=True)
        ]
        return SeparableOperator.from_matrices(matrices, like)

    def create_averager(self, other: SamplingGrid, like: Tensor) -> SeparableOperator:
        """Return the operator that averages over each cell of `other`."""
        matrices = []
        for (positions, step), size in zip(self._locate_points(other), self.shape, strict=True):
            overlaps = ((step + 1) / 2 - np.abs(positions[:, None] - np.arange(size))).clip(0, 1)
            matrices.append(overlaps / overlaps.sum(axis=1, keepdims=True))
        return SeparableOperator.from_matrices(matrices, like)
