"""Joint segmentation and registration: alternating minimization of one energy. See docs/atlas.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gumpnet.atlas import mixture
from gumpnet.atlas.registration import PyramidLevel, Registration, Transforms

_PRIOR_FLOOR = 1e-3
_BIAS_BLUR_VOXELS = 7
_BOUNDARY_BLUR_VOXELS = 1.0
_VOTE_BLUR_VOXELS = 2.5
_VOTE_POWER = 3
_VOTE_FLOOR = 0.05


@dataclass(frozen=True)
class RegistrationWeights:
    """The weights of the registration terms of the energy."""

    zeta: float
    """The weight of the squared difference between the atlas and the bias-corrected image."""
    kappa: float
    """The weight of the squared difference between their local contrasts."""
    eta: float
    """The weight of |grad T|^2."""


@dataclass(frozen=True)
class SegmentationWeights:
    """The weights of the segmentation terms of the energy."""

    epsilon: float
    """The weight of the entropy."""
    length: float
    """lambda, the weight of the boundary length."""
    xi: float
    """The weight of the cross entropy with the warped atlas."""
    rho: float
    """The weight of the background's area, which offsets the shrinkage from the length term."""


def compute_atlas_votes(registration: Registration, transforms: Transforms) -> Tensor:
    """Return fusion weights (atlas, 1, i, j, k), which are higher where the local contrast matches the scan's."""
    level, channels = registration.get_level(1), len(registration.scan.image)
    differences = level.warp_fields(level.atlas_features[:, channels:], transforms) - registration.scan.contrast
    blur = level.grid.create_blur(_VOTE_BLUR_VOXELS * registration.scan.voxel_mm, differences)
    votes = (blur(differences.square().sum(dim=1, keepdim=True)) + _VOTE_FLOOR) ** -_VOTE_POWER
    return votes / votes.sum(dim=0)


def compute_fused_prior(level: PyramidLevel, transforms: Transforms, votes: Tensor) -> Tensor:
    """Return the prior p on `level` as (background and classes, i, j, k), from `transforms` and `votes`."""
    classes = (level.warp_fields(level.atlas_classes, transforms) * votes).sum(dim=0)
    probabilities = torch.cat([1 - classes.sum(dim=0, keepdim=True), classes])
    return (probabilities + _PRIOR_FLOOR) / (1 + len(probabilities) * _PRIOR_FLOOR)


def _compute_registration_energy(
    registration: Registration,
    level: PyramidLevel,
    weights: RegistrationWeights,
    features: Tensor,
    transforms: Transforms,
) -> Tensor:
    image, contrast = level.compute_squared_errors(transforms, features)
    roughness = registration.compute_roughness(transforms.displacements_mm)
    return (weights.zeta * image.mean() + weights.kappa * contrast.mean() + weights.eta * roughness) / 2


def register_atlases(
    registration: Registration, initial: Transforms, weights: RegistrationWeights, schedule: Sequence[tuple[float, int]]
) -> Transforms:
    """Optimize `initial` without the mixture. `schedule` has the factor and iteration count of each pyramid level."""
    transforms = initial
    for factor, iterations in schedule:
        energy = partial(
            _compute_registration_energy,
            registration,
            registration.get_level(factor),
            weights,
            registration.get_level(factor).features,
        )
        transforms = registration.optimize_deformation(transforms, energy, factor, iterations)
    return transforms


class JointModel:
    """The unknowns are the memberships u, the Gaussians, the gain b = 1 / bias, and the transforms."""

    def __init__(
        self,
        registration: Registration,
        transforms: Transforms,
        registration_weights: RegistrationWeights,
        segmentation_weights: SegmentationWeights,
        has_bias: Sequence[bool],
    ) -> None:
        self.registration, self.image = registration, registration.scan.image
        self.registration_weights, self.segmentation_weights = registration_weights, segmentation_weights
        self._has_bias = torch.tensor(has_bias, device=self.image.device).reshape(-1, 1, 1, 1)
        self.wide_blur = registration.scan.grid.create_blur(_BIAS_BLUR_VOXELS * registration.scan.voxel_mm, self.image)
        self._narrow_blur = registration.scan.grid.create_blur(
            _BOUNDARY_BLUR_VOXELS * registration.scan.voxel_mm, self.image
        )
        self.votes = compute_atlas_votes(registration, transforms)
        self.set_transforms(transforms)
        self.u, self.gain = self.log_prior.exp(), torch.ones_like(self.image)
        self.corrected = mixture.CorrectedImage.from_gain(self.image, self.gain, self.wide_blur)
        self.gaussians = mixture.initialize_gaussians(self.u.flatten(1), self.corrected)
        self._update_costs()

    def set_transforms(self, transforms: Transforms) -> None:
        """Set `transforms`, and recompute the warped atlases and the prior."""
        level = self.registration.get_level(1)
        self.transforms = transforms
        self.atlas_images, contrasts = level.warp_fields(level.atlas_features, transforms).chunk(2, dim=1)
        self._contrast_error = (contrasts - self.registration.scan.contrast).square().sum(dim=1).mean()
        self.log_prior = compute_fused_prior(level, transforms, self.votes).log()

    def _update_costs(self) -> None:
        costs, self._responsibilities = mixture.compute_class_costs(self.gaussians, self.corrected)
        self.costs = costs.reshape(self.u.shape)

    @property
    def memberships(self) -> Tensor:
        """The memberships of the Gaussians, as (class, Gaussian, voxel)."""
        return self.u.flatten(1)[:, None] * self._responsibilities

    def _compute_linear_terms(self) -> Tensor:
        terms = torch.add(self.costs, self.log_prior, alpha=-self.segmentation_weights.xi)
        terms[0] += self.segmentation_weights.rho
        return terms

    def compute_energy_at(self, u: Tensor) -> Tensor:
        """Return the energy E for the memberships `u`, as a mean over the voxels."""
        potentials = self._compute_linear_terms() + self.segmentation_weights.length * (1 - self._narrow_blur(u))
        segmentation_energy = (u * (potentials + self.segmentation_weights.epsilon * u.log())).sum(dim=0).mean()
        warped, weights = self.atlas_images.flatten(2), self.registration_weights
        image_error = (self.corrected.square - 2 * self.corrected.image * warped + warped**2).sum(dim=1).mean()
        roughness = self.registration.compute_roughness(self.transforms.displacements_mm)
        return (
            segmentation_energy
            + (weights.zeta * image_error + weights.kappa * self._contrast_error + weights.eta * roughness) / 2
        )

    def compute_energy(self) -> float:
        """Return the energy of the current state."""
        return float(self.compute_energy_at(self.u))

    def update_gaussians(self) -> None:
        """Fit the Gaussians to the current memberships."""
        self.gaussians = mixture.fit_gaussians(self.memberships, self.corrected)
        self._update_costs()

    def update_bias(self) -> None:
        """Fit the gain of the channels that have a bias field."""
        arguments = self.image, self.atlas_images.mean(dim=0), self.registration_weights.zeta, self.wide_blur
        self.gain = mixture.fit_gain(self.memberships, self.gaussians, *arguments).where(self._has_bias, 1)
        self.corrected = mixture.CorrectedImage.from_gain(self.image, self.gain, self.wide_blur)
        self._update_costs()

    def update_memberships(self) -> None:
        """Update u in closed form. The length term is concave, so its tangent at the current u is an upper bound."""
        potentials = self._compute_linear_terms().sub_(
            self._narrow_blur(self.u), alpha=2 * self.segmentation_weights.length
        )
        odds = potentials.sub_(potentials.amin(dim=0)).div_(-self.segmentation_weights.epsilon).clamp_(min=-30).exp_()
        self.u = odds.div_(odds.sum(dim=0))

    def update_transforms(self, factor: float, iterations: int) -> None:
        """Run `iterations` of L-BFGS on the pyramid level `factor`, and revert them if the full energy increases."""
        level, previous_state, previous_energy = (
            self.registration.get_level(factor),
            dict(vars(self)),
            self.compute_energy(),
        )
        features = torch.cat([self.corrected.image.reshape(self.image.shape), self.registration.scan.contrast])
        features, u, votes = map(level.downsample_field, (features, self.u, self.votes))

        def compute_energy(candidate: Transforms) -> Tensor:
            cross_entropy = -(u * compute_fused_prior(level, candidate, votes).log()).sum(dim=0).mean()
            registration_energy = _compute_registration_energy(
                self.registration, level, self.registration_weights, features, candidate
            )
            return self.segmentation_weights.xi * cross_entropy + registration_energy

        self.set_transforms(self.registration.optimize_deformation(self.transforms, compute_energy, factor, iterations))
        if not self.compute_energy() <= previous_energy:
            vars(self).update(previous_state)
