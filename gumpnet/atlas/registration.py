"""Transforms from a scan to several atlases at once: a displacement on control points, then an affine map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gumpnet.atlas.scans import Atlas, WorkingScan

CONTROL_SPACING_VOXELS = 4
PRIOR_BLUR_VOXELS = 0.7
_LBFGS_HISTORY_SIZE = 8
# Penalizes strain. Without it, extreme scaling could minimize the error by moving all content out of view.
_AFFINE_STIFFNESS = 0.01


@dataclass(frozen=True)
class Transforms:
    """A point x of the scan lies at `matrices @ (x + displacement(x)) + offsets_mm` in each atlas, in RAS."""

    matrices: Tensor
    offsets_mm: Tensor
    displacements_mm: Tensor
    """(atlas, 3, control grid)"""

    def select_atlases(self, indices: Sequence[int]) -> Transforms:
        """Return the transforms of the atlases at `indices`."""
        return Transforms(
            *(tensor[list(indices)] for tensor in (self.matrices, self.offsets_mm, self.displacements_mm))
        )

    def with_displacements(self, displacements_mm: Tensor) -> Transforms:
        """Return a copy with other `displacements_mm`."""
        return Transforms(self.matrices, self.offsets_mm, displacements_mm)


class _LightweightLbfgs(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Skip torch's implementation, whose import of the compiler takes longer than registering a small scan."""
        self.param_groups.append(self.defaults | param_group)


def minimize_energy(initial: Tensor, energy: Callable[[Tensor], Tensor], iterations: int) -> Tensor:
    """Minimize `energy` with `iterations` of L-BFGS, beginning at `initial`."""
    values = initial.clone().requires_grad_()
    optimizer = _LightweightLbfgs(
        [values],
        max_iter=iterations,
        history_size=_LBFGS_HISTORY_SIZE,
        tolerance_grad=0,
        tolerance_change=1e-9,
        line_search_fn="strong_wolfe",
    )

    def evaluate_energy() -> Tensor:
        result = energy(values)
        (gradient,) = torch.autograd.grad(result, values)
        values.grad = gradient.contiguous()
        return result.detach()

    with torch.enable_grad():
        optimizer.step(evaluate_energy)
    return values.detach()


def _pad_and_stack(fields: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack `fields` after padding them to one shape by replication, which matches sampling beyond a border."""
    shape = np.max([field.shape[1:] for field in fields], axis=0)
    pads = [[pad for missing in (shape - field.shape[1:])[::-1] for pad in (0, int(missing))] for field in fields]
    return torch.stack([F.pad(field, pad, "replicate") for field, pad in zip(fields, pads, strict=True)]).to(device)


class PyramidLevel:
    """A scan and its atlases at one level of the Gaussian pyramid."""

    def __init__(self, registration: Registration, factor: float) -> None:
        scan, like = registration.scan, registration.scan.image
        self._registration, self.voxel_mm = registration, factor * scan.voxel_mm
        self.grid = scan.grid.coarsen_to(self.voxel_mm) if factor > 1 else scan.grid
        self._blur_mm = self.voxel_mm / 2 * (factor >= 2)
        self._smoothing = scan.grid.create_blur(self._blur_mm, like)
        self._sampling = scan.grid.create_interpolator(self.grid, like)
        self._from_controls = registration.controls.create_interpolator(self.grid, like)

    def _blur_fields(self, fields: Sequence[Tensor], sigma_mm: float) -> Tensor:
        if sigma_mm:
            fields = [
                a.grid.create_blur(sigma_mm, f)(f) for a, f in zip(self._registration.atlases, fields, strict=True)
            ]
        return _pad_and_stack(fields, self._registration.scan.image.device)

    @cached_property
    def features(self) -> Tensor:
        """The scan's image channels, followed by its contrast channels."""
        return self.downsample_field(torch.cat([self._registration.scan.image, self._registration.scan.contrast]))

    @cached_property
    def atlas_features(self) -> Tensor:
        """The image and contrast channels of each atlas, blurred for this level."""
        return self._blur_fields(
            [torch.cat([atlas.image, atlas.contrast]) for atlas in self._registration.atlases], self._blur_mm
        )

    @cached_property
    def atlas_classes(self) -> Tensor:
        """The class fractions of each atlas, blurred so that log p has a gradient."""
        sigma_mm = float(np.hypot(self._blur_mm, PRIOR_BLUR_VOXELS * self._registration.scan.voxel_mm))
        return self._blur_fields([atlas.classes for atlas in self._registration.atlases], sigma_mm)

    def downsample_field(self, field: Tensor) -> Tensor:
        """Resample `field` from the scan's grid to the grid of this level."""
        return field if self.grid is self._registration.scan.grid else self._sampling(self._smoothing(field))

    def warp_fields(self, fields: Tensor, transforms: Transforms) -> Tensor:
        """Sample the atlas `fields` on the grid of this level through `transforms`."""
        sizes = fields.new_tensor(fields.shape[2:]).reshape(3, 1, 1, 1)
        coordinates = self._from_controls(
            ((2 * self._registration.compute_control_indices(transforms) + 1) / sizes - 1).flip(1)
        )
        return F.grid_sample(fields, coordinates.movedim(1, -1), padding_mode="border", align_corners=False)

    def compute_squared_errors(self, transforms: Transforms, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the image and contrast errors of each atlas under `transforms`, against `features` or the scan.

        Both are averaged over voxels and summed over channels.
        """
        differences = self.warp_fields(self.atlas_features, transforms) - (
            self.features if features is None else features
        )
        image, contrast = differences.square().flatten(2).mean(dim=2).chunk(2, dim=1)
        return image.sum(dim=1), contrast.sum(dim=1)


class Registration:
    """The registration of `scan` with `atlases`: its control grid and its pyramid."""

    def __init__(self, scan: WorkingScan, atlases: Sequence[Atlas]) -> None:
        self.scan, self.atlases = scan, atlases
        self.controls = scan.grid.create_control_grid(CONTROL_SPACING_VOXELS * scan.voxel_mm)
        self._control_points_mm = self.controls.compute_points_mm(scan.image)
        self._to_indices = scan.image.new_tensor(np.linalg.inv([a.grid.voxel_to_ras_mm for a in atlases])[:, :3])
        self._levels: dict[float, PyramidLevel] = {}

    def get_level(self, factor: float) -> PyramidLevel:
        """Return the cached pyramid level that is coarser by `factor`."""
        if factor not in self._levels:
            self._levels[factor] = PyramidLevel(self, factor)
        return self._levels[factor]

    def compute_control_indices(self, transforms: Transforms) -> Tensor:
        """Return the control points in each atlas's voxel indices under `transforms`."""
        points_mm = (self._control_points_mm + transforms.displacements_mm).flatten(2)
        in_atlas_mm = transforms.matrices @ points_mm + transforms.offsets_mm[..., None]
        return (self._to_indices[..., :3] @ in_atlas_mm + self._to_indices[..., 3:]).unflatten(2, self.controls.shape)

    def match_centres(self) -> Transforms:
        """Return translations that align the centres of mass. The headers provide the rotation."""
        like, atlas_count = self.scan.image, len(self.atlases)
        offsets_mm = torch.stack([a.centre_of_mass_mm for a in self.atlases]).to(like) - self.scan.centre_of_mass_mm
        return Transforms(
            torch.eye(3).to(like).repeat(atlas_count, 1, 1),
            offsets_mm,
            like.new_zeros(atlas_count, 3, *self.controls.shape),
        )

    def optimize_affine(self, initial: Transforms, factor: float, iterations: int) -> Transforms:
        """Minimize the squared error over the affine maps of `initial`, on the pyramid level `factor`."""
        level, centre_mm = self.get_level(factor), self.scan.centre_of_mass_mm
        identity = torch.eye(3).to(centre_mm)
        radius_mm = (self._control_points_mm.flatten(1) - centre_mm[:, None]).norm(dim=0).mean() / 2

        def apply_change(change: Tensor) -> Transforms:
            # Relative to the centre and radius, so that all twelve parameters cause similar displacements.
            offsets_mm = initial.offsets_mm + radius_mm * change[..., 3] - change[..., :3] @ centre_mm
            return Transforms(initial.matrices + change[..., :3], offsets_mm, initial.displacements_mm)

        def compute_energy(change: Tensor) -> Tensor:
            transforms = apply_change(change)
            strain = transforms.matrices.transpose(1, 2) @ transforms.matrices - identity
            return (level.compute_squared_errors(transforms)[0].sum() + _AFFINE_STIFFNESS * strain.square().sum()) * 10

        return apply_change(minimize_energy(centre_mm.new_zeros(len(self.atlases), 3, 4), compute_energy, iterations))

    def compute_roughness(self, displacements_mm: Tensor) -> Tensor:
        """Return |grad T|^2 of `displacements_mm`, averaged over control points and atlases."""
        gradients = [
            displacements_mm.diff(dim=2 + axis).square().mean() * (3 / mm**2)
            for axis, mm in enumerate(self.controls.spacing_mm)
            if self.controls.shape[axis] > 1
        ]
        return torch.stack(gradients).sum()

    def optimize_deformation(
        self, initial: Transforms, energy: Callable[[Transforms], Tensor], factor: float, iterations: int
    ) -> Transforms:
        """Minimize `energy` over the displacements of `initial`.

        The update is parameterized on knots that are coarser by `factor`, so L-BFGS converges in far fewer iterations.
        """
        like = self.scan.image
        knots = self.controls.create_control_grid(CONTROL_SPACING_VOXELS * int(factor) * self.scan.voxel_mm)
        to_controls = knots.create_interpolator(self.controls, like)
        zero = like.new_zeros(len(self.atlases), 3, *knots.shape)
        # L-BFGS starts with a step of total length 1; this makes that a small fraction of a voxel at each knot.
        unit_mm = 0.1 * factor * self.scan.voxel_mm * zero.numel()

        def apply_change(change: Tensor) -> Transforms:
            return initial.with_displacements(initial.displacements_mm + to_controls(change * unit_mm))

        return apply_change(minimize_energy(zero, lambda change: energy(apply_change(change)), iterations))
