"""Intensity operations, and their random application to a whole batch on the training device.

A data loader only samples the parameters, so each sample remains a function of the seed and its index.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLUR_RADIUS_PX = 3


def sample_intensity_parameters(channel_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Sample noise, blur or sharpening, and gamma and gain for `channel_count` channels. Context slices share them."""
    blur_weight = rng.choice([0, 1, -rng.uniform(0.3, 1.5)], p=(0.5, 0.325, 0.175))
    gammas = np.exp(rng.uniform(-0.25, 0.25, channel_count) * (rng.random(channel_count) < 0.3))
    return {
        "noise_seed": np.array(rng.integers(2**62)),
        "noise_std": np.array(rng.uniform(0, 0.03) * (rng.random() < 0.5), np.float32),
        "blur": np.array([blur_weight, rng.uniform(0.5, 1.3)], np.float32),
        "gammas": gammas.astype(np.float32),
        "gains": np.exp(rng.uniform(-0.2, 0.2, channel_count)).astype(np.float32),
    }


INTENSITY_PARAMETER_KEYS = frozenset(sample_intensity_parameters(1, np.random.default_rng(0)))


def add_gaussian_noise(image: Tensor, std: float, seed: int) -> Tensor:
    """Add noise with standard deviation `std` from `seed` to `image` in place, and return `image`."""
    generator = torch.Generator(image.device).manual_seed(seed)
    return image.add_(torch.randn(image.shape, generator=generator, device=image.device), alpha=std)


def blur_images(images: Tensor, sigmas_px: Tensor, radius_px: int) -> Tensor:
    """Blur `images` (sample, channel, row, column) with Gaussians of `sigmas_px`, truncated at `radius_px`."""
    taps = torch.exp(-((torch.arange(-radius_px, radius_px + 1) / sigmas_px[:, None]) ** 2) / 2)
    weights = (taps / taps.sum(dim=1, keepdim=True)).T[..., None, None, None].to(images.device)
    images = F.pad(images, [radius_px] * 4, "replicate")
    for axis in (2, 3):
        size = images.shape[axis] - 2 * radius_px
        total = images.narrow(axis, 0, size) * weights[0]
        for offset in range(1, len(weights)):
            total.addcmul_(images.narrow(axis, offset, size), weights[offset])
        images = total
    return images


def apply_intensity_augmentation(slices: Tensor, parameters: dict[str, Tensor]) -> None:
    """Augment `slices` in place. `parameters` stay on the CPU, so that reading them never synchronizes the device."""
    for image, std, seed in zip(
        slices, parameters["noise_std"].tolist(), parameters["noise_seed"].tolist(), strict=True
    ):
        if std:
            add_gaussian_noise(image, std, seed)
    if indices := parameters["blur"][:, 0].nonzero()[:, 0].tolist():
        (blur_weights, sigmas_px), images = parameters["blur"][indices].T, slices[indices]
        slices[indices] = images.lerp_(
            blur_images(images, sigmas_px, _BLUR_RADIUS_PX), blur_weights.to(slices.device)[:, None, None, None]
        )
    by_channel = slices.clamp_(min=0).unflatten(1, (-1, parameters["gains"].shape[1]))
    for sample, channel in (parameters["gammas"] != 1).nonzero().tolist():
        by_channel[sample, :, channel].add_(1e-12).log_().mul_(float(parameters["gammas"][sample, channel])).exp_()
    by_channel.mul_(parameters["gains"].to(slices.device)[:, None, :, None, None])
