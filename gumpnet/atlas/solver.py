"""Segment a scan from atlases: select, align and register them, then run the alternating updates."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
import torch

from gumpnet.atlas.joint import JointModel, RegistrationWeights, SegmentationWeights, register_atlases
from gumpnet.atlas.registration import Registration, Transforms
from gumpnet.atlas.scans import Atlas, WorkingScan
from gumpnet.errors import GumpError

MethodName = Literal["joint", "registration", "segmentation"]

FUSED_COUNT = 5
_AFFINE_ITERATIONS = 20
_CANDIDATES_PER_FUSED = 3
_RANKING_BATCH_SIZE = 32
# The finest level samples a third of the voxels, unblurred: still about twenty per control point.
_FINEST_FACTOR = 1.4
_ITERATIONS_BY_FACTOR = {16: 20, 8: 20, 4: 15, 2: 15, _FINEST_FACTOR: 10}
_MIN_LEVEL_SIZE = 10
_ROUND_COUNT = 3
MEMBERSHIP_STEPS = 2
_JOINT_ITERATIONS = 3
# A wrong unit changes a size by a factor of 1,000.
_MAX_SIZE_RATIO = 100


@dataclass(frozen=True)
class EnergyWeights:
    """All weights of the energy."""

    registration: RegistrationWeights
    segmentation: SegmentationWeights

    def __str__(self) -> str:
        values = asdict(self.segmentation) | asdict(self.registration)
        return ", ".join(f"{name} {value:g}" for name, value in values.items())


@dataclass(frozen=True)
class Solution:
    """The optimized joint model."""

    model: JointModel
    energies: list[tuple[str, float]]
    """The name of each update and the energy after it."""


def _get_pyramid_factors(scan: WorkingScan) -> list[float]:
    longest_mm = max(scan.grid.spacing_mm * scan.grid.shape)
    return [
        f for f in _ITERATIONS_BY_FACTOR if f == _FINEST_FACTOR or longest_mm / (f * scan.voxel_mm) >= _MIN_LEVEL_SIZE
    ]


def align_atlases(scan: WorkingScan, atlases: Sequence[Atlas], fused_count: int) -> tuple[Registration, Transforms]:
    """Return the `fused_count` `atlases` most similar to `scan` after affine alignment, best first."""
    factor = min(4, _get_pyramid_factors(scan)[0])
    if len(atlases) > _CANDIDATES_PER_FUSED * fused_count:
        batches = (
            Registration(scan, atlases[n : n + _RANKING_BATCH_SIZE])
            for n in range(0, len(atlases), _RANKING_BATCH_SIZE)
        )
        errors = torch.cat(
            [batch.get_level(factor).compute_squared_errors(batch.match_centres())[1] for batch in batches]
        )
        atlases = [
            atlases[index] for index in errors.argsort(stable=True)[: _CANDIDATES_PER_FUSED * fused_count].tolist()
        ]
    registration = Registration(scan, atlases)
    transforms = registration.optimize_affine(registration.match_centres(), factor, _AFFINE_ITERATIONS)
    best_indices = (
        registration.get_level(factor).compute_squared_errors(transforms)[1].argsort(stable=True)[:fused_count].tolist()
    )
    return Registration(scan, [atlases[index] for index in best_indices]), transforms.select_atlases(best_indices)


def deform_atlases(
    registration: Registration, initial: Transforms, weights: RegistrationWeights, levels: slice = slice(None)
) -> Transforms:
    """Register deformably from `initial`. `levels` selects from the pyramid levels, ordered coarse to fine."""
    return register_atlases(
        registration,
        initial,
        weights,
        [(f, _ITERATIONS_BY_FACTOR[f]) for f in _get_pyramid_factors(registration.scan)[levels]],
    )


def run_alternating_updates(
    model: JointModel, update_transforms: bool, record_energies: bool
) -> list[tuple[str, float]]:
    """Run the closed-form updates of `model`, and return the energies if `record_energies` is set.

    With `update_transforms`, one registration step runs once the memberships have converged to the image edges.
    """
    round_updates = [("Gaussians", model.update_gaussians), ("bias", model.update_bias)]
    round_updates += [("memberships", model.update_memberships)] * MEMBERSHIP_STEPS
    transform_updates = [
        ("transforms", lambda: model.update_transforms(_FINEST_FACTOR, _JOINT_ITERATIONS))
    ] * update_transforms
    energies = [("start", model.compute_energy())] if record_energies else []
    for name, update in round_updates * _ROUND_COUNT + transform_updates + round_updates * _ROUND_COUNT:
        update()
        if record_energies:
            energies.append((name, model.compute_energy()))
    return energies


def solve_joint_model(
    scan: WorkingScan,
    atlases: Sequence[Atlas],
    fused_count: int,
    method: MethodName,
    weights: EnergyWeights,
    has_bias: list[bool],
    record_energies: bool = False,
) -> Solution:
    """Segment `scan` by `method` from `fused_count` of the `atlases`. `has_bias` has one flag per channel."""
    if scan.is_flat != atlases[0].is_flat:
        raise GumpError("the scan and the atlases must all be single slices or all be volumes. Use matching atlases.")
    scan_mm, atlas_mm = scan.grid.diagonal_mm, float(np.median([atlas.grid.diagonal_mm for atlas in atlases]))
    if not 1 / _MAX_SIZE_RATIO < scan_mm / atlas_mm < _MAX_SIZE_RATIO:
        raise GumpError(
            f"it measures {scan_mm:.3g} mm, but the atlases {atlas_mm:.3g} mm. Correct the spacing or its unit in "
            "the header."
        )
    registration, transforms = align_atlases(scan, atlases, fused_count)
    if method != "segmentation":
        transforms = deform_atlases(registration, transforms, weights.registration)
    model = JointModel(registration, transforms, weights.registration, weights.segmentation, has_bias)
    return Solution(
        model, [] if method == "registration" else run_alternating_updates(model, method == "joint", record_energies)
    )
