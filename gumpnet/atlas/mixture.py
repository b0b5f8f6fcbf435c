"""The local Gaussian mixture with a multiplicative bias field, and its updates in closed form.

Each class has several Gaussians, since a background or a diseased muscle contains several tissues. Their weights sum
to 1 within the class: the atlas provides the prior of the class. Voxels are flattened to the last axis.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gumpnet.atlas.sampling_grids import SeparableOperator

GAUSSIANS_PER_CLASS = 2
# Exact zeros outside the body would collapse a variance.
MIN_VARIANCE = 1e-3
_MIN_MASS = 1e-6
_MIN_LOG_RESPONSIBILITY = -30.0


@dataclass(frozen=True)
class Gaussians:
    """The parameters of the mixtures of all classes."""

    weights: Tensor
    """(class, Gaussian)"""
    means: Tensor
    variances: Tensor
    """Both (class, Gaussian, channel)."""


@dataclass(frozen=True)
class CorrectedImage:
    """The terms of the energy that depend on the image I and on b = 1 / bias. Each is (channel, voxel)."""

    image: Tensor
    """I G*b"""
    square: Tensor
    """I^2 G*(b^2)"""
    log_gain: Tensor
    """G*log b"""

    @staticmethod
    def from_gain(image: Tensor, b: Tensor, wide_blur: SeparableOperator) -> CorrectedImage:
        """Compute the terms for `image` and the gain `b`, with `wide_blur` as G."""
        mean, mean_square, mean_log = wide_blur(torch.stack([b, b * b, b.log()]))
        return CorrectedImage((image * mean).flatten(1), (image * image * mean_square).flatten(1), mean_log.flatten(1))


def compute_gaussian_costs(gaussians: Gaussians, corrected: CorrectedImage) -> Tensor:
    """Return D for all `gaussians` on `corrected` as (class, Gaussian, voxel), without the common term G*log b."""
    precisions = 1 / gaussians.variances
    constants = (gaussians.means**2 * precisions + (2 * math.pi * gaussians.variances).log()).sum(dim=-1) / 2
    factors = torch.cat([precisions / 2, -gaussians.means * precisions], dim=-1)
    offsets = (constants - gaussians.weights.log()).reshape(-1, 1)
    costs = torch.addmm(offsets, factors.flatten(0, 1), torch.cat([corrected.square, corrected.image]))
    return costs.unflatten(0, factors.shape[:2])


def compute_class_costs(gaussians: Gaussians, corrected: CorrectedImage) -> tuple[Tensor, Tensor]:
    """Return the negative log-likelihood of `corrected` per class, and the responsibilities of the `gaussians`."""
    costs = compute_gaussian_costs(gaussians, corrected)
    min_costs = costs.amin(dim=1, keepdim=True)
    odds = (min_costs - costs).clamp_(min=_MIN_LOG_RESPONSIBILITY).exp_()
    total = odds.sum(dim=1, keepdim=True)
    return (min_costs - total.log())[:, 0] - corrected.log_gain.sum(dim=0), odds.div_(total)


def fit_gaussians(memberships: Tensor, corrected: CorrectedImage) -> Gaussians:
    """Fit the Gaussians to `corrected` (step 1). `memberships` is (class, Gaussian, voxel)."""
    mass = memberships.sum(dim=-1, keepdim=True).clamp(min=_MIN_MASS)
    means, squares = (memberships @ torch.cat([corrected.image, corrected.square]).T / mass).chunk(2, dim=-1)
    variances = (squares - means**2).clamp(min=MIN_VARIANCE)
    return Gaussians((mass / mass.sum(dim=1, keepdim=True))[..., 0], means, variances)


def initialize_gaussians(u: Tensor, corrected: CorrectedImage) -> Gaussians:
    """Spread the Gaussians of each class in `u` along the principal axis of its intensities in `corrected`."""
    pooled = fit_gaussians(u[:, None], corrected)
    offsets = corrected.image - pooled.means.transpose(1, 2)
    covariances = (offsets * u[:, None]) @ offsets.transpose(1, 2) / u.sum(dim=1)[:, None, None].clamp(min=_MIN_MASS)
    eigenvalues, eigenvectors = (tensor.to(u.device) for tensor in torch.linalg.eigh(covariances.cpu()))
    principal_axis = eigenvectors[..., -1] * eigenvalues[:, -1:].clamp(min=0).sqrt()
    means = (
        pooled.means + torch.linspace(-1, 1, GAUSSIANS_PER_CLASS, device=u.device)[:, None] * principal_axis[:, None]
    )
    weights = u.new_full(means.shape[:2], 1 / GAUSSIANS_PER_CLASS)
    return Gaussians(weights, means, (pooled.variances / 3).clamp(min=MIN_VARIANCE).expand_as(means))


def fit_gain(
    memberships: Tensor,
    gaussians: Gaussians,
    image: Tensor,
    atlas_image: Tensor,
    zeta: float,
    wide_blur: SeparableOperator,
) -> Tensor:
    """Return the gain b of `image` (step 2), the positive root of A b^2 - B b - 1."""
    factors = torch.cat([1 / gaussians.variances, gaussians.means / gaussians.variances], dim=-1).flatten(0, 1)
    precision, weighted_mean = (factors.T @ memberships.flatten(0, 1)).reshape(2, *image.shape)
    a, b = wide_blur(torch.stack([image * image * (precision + zeta), image * (weighted_mean + zeta * atlas_image)]))
    a = a.clamp(min=1e-3)
    return (b + (b * b + 4 * a).sqrt()) / (2 * a)
