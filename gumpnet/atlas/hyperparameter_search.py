"""Select the weights of the energy by segmenting held-out atlases from the others."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gumpnet.atlas.joint import (
    JointModel,
    RegistrationWeights,
    SegmentationWeights,
    compute_atlas_votes,
    compute_fused_prior,
)
from gumpnet.atlas.registration import Registration, Transforms
from gumpnet.atlas.scans import WORKING_VOXELS, Atlas
from gumpnet.atlas.solver import MEMBERSHIP_STEPS, EnergyWeights, MethodName, align_atlases, deform_atlases
from gumpnet.imaging.overlap import compute_dice_from_counts

# The first entry of each is the default if there is no atlas to hold out.
REGISTRATION_CHOICES = (RegistrationWeights(zeta=5, kappa=6, eta=0.6), RegistrationWeights(zeta=100, kappa=1, eta=0.4))
SEGMENTATION_CHOICES = tuple(
    SegmentationWeights(epsilon=0.7 * xi, length=length, xi=xi, rho=rho)
    for xi, length, rho in ((2, 4, 0), (1.2, 3, 0), (2, 2, 0.6), (4, 4, 0), (4, 4, 1.2), (8, 4, 1.2))
)
DEFAULT_WEIGHTS = EnergyWeights(REGISTRATION_CHOICES[0], SEGMENTATION_CHOICES[0])
_MAX_HOLDOUT_COUNT = 3
_HOLDOUT_VOXEL_BUDGET = WORKING_VOXELS * 3 // 2


def _compute_mean_dice(u: Tensor, reference: Atlas) -> float:
    predicted, fractions = (u[1:] == u.amax(dim=0)).flatten(1), reference.classes.flatten(1).to(u.device)
    counts = torch.stack([mask.sum(dim=1) for mask in (predicted * fractions, predicted, fractions)], dim=-1)
    return float(torch.from_numpy(compute_dice_from_counts(counts.cpu().numpy())).nanmean().nan_to_num())


def _score_registration(registration: Registration, transforms: Transforms, reference: Atlas) -> float:
    return _compute_mean_dice(
        compute_fused_prior(registration.get_level(1), transforms, compute_atlas_votes(registration, transforms)),
        reference,
    )


def _score_segmentation_choices(model: JointModel, reference: Atlas) -> list[float]:
    """Return the Dice of each choice. The Gaussians and the bias hardly depend on it, so they are fitted once."""
    for update in (model.update_gaussians, model.update_bias, model.update_gaussians):
        update()
    scores = []
    for choice in SEGMENTATION_CHOICES:
        candidate = copy.copy(model)
        candidate.segmentation_weights = choice
        for _ in range(2 * MEMBERSHIP_STEPS):
            candidate.update_memberships()
        scores.append(_compute_mean_dice(candidate.u, reference))
    return scores


def select_energy_weights(
    atlases: Sequence[Atlas], fused_count: int, method: MethodName, has_bias: list[bool], device: torch.device
) -> EnergyWeights:
    """Return the weights with the best hold-out Dice on `atlases`, for `method` with `fused_count` fused atlases.

    An atlas is held out together with its mirror image.
    """
    originals = [atlas for atlas in atlases if not atlas.is_mirrored]
    if len(originals) < 2:
        return DEFAULT_WEIGHTS
    holdout_count = min(_MAX_HOLDOUT_COUNT, _HOLDOUT_VOXEL_BUDGET // originals[0].image[0].numel(), len(originals))
    holdouts = originals[:: len(originals) // holdout_count][:holdout_count]
    alignments = [
        align_atlases(a.to(device), [other for other in atlases if other.name != a.name], fused_count) for a in holdouts
    ]
    registrations, transforms = zip(*alignments, strict=True)
    best_weights = DEFAULT_WEIGHTS.registration
    if method != "segmentation":
        # The finest level is the slowest, so it only runs for the best choice of the coarser levels.
        deformed = {
            c: [deform_atlases(registration, initial, c, slice(-1)) for registration, initial in alignments]
            for c in REGISTRATION_CHOICES
        }
        best_weights = max(
            deformed,
            key=lambda choice: sum(map(_score_registration, registrations, deformed[choice], holdouts, strict=True)),
        )
        if method == "registration":
            return EnergyWeights(best_weights, DEFAULT_WEIGHTS.segmentation)
        transforms = tuple(
            deform_atlases(*arguments, best_weights, slice(-1, None))
            for arguments in zip(registrations, deformed[best_weights], strict=True)
        )
    scores = [
        _score_segmentation_choices(JointModel(*state, best_weights, DEFAULT_WEIGHTS.segmentation, has_bias), atlas)
        for atlas, state in zip(holdouts, zip(registrations, transforms, strict=True), strict=True)
    ]
    return EnergyWeights(best_weights, SEGMENTATION_CHOICES[np.sum(scores, axis=0).argmax()])
