"""The edge detector module and the iteration module: equations 4 to 9 of the paper."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gumpnet.config.plans import Configuration, EdgePlan, IterationPlan
from gumpnet.networks.unet import AttentionGate, UNet

_GATE_FEATURES = 8
# phi_0 has far more contrast than tissue. Unless it is attenuated, the CNN relies on it and ignores the image.
_INITIALIZATION_CONTRAST = 0.1
_INITIAL_RELAXATION = 0.6


def compute_gradient_norm(image: Tensor) -> Tensor:
    """Compute |grad I| of `image` by central differences."""
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    difference_x = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    difference_y = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return (difference_x * difference_x + difference_y * difference_y).sqrt() / 2


class EdgeDetector(nn.Module):
    """The edge detector module, which predicts the edge function g (equations 4 to 6)."""

    gamma: Tensor

    def __init__(self, image_channels: int, input_channels: int, class_count: int, plan: EdgePlan, k: float) -> None:
        super().__init__()
        self.plan, self._image_channels, self._k = plan, image_channels, k
        self.g_channels = class_count if plan.per_class else image_channels
        inputs = input_channels + image_channels + class_count * plan.per_class
        self.cnn = UNet(inputs, self.g_channels * (2 if plan.design == "elaborate" else 1), plan, attention=True)
        if plan.per_class:
            self.cnn.zero_output_layer()
        is_learned = plan.learn_gamma and plan.design == "elaborate"
        self.gamma = nn.Parameter(torch.tensor(float(plan.gamma)), requires_grad=is_learned)

    def forward(self, slices: Tensor, phi_0: Tensor) -> Tensor:
        """Return one g per image channel or class. `slices` holds the slice itself first, then its context slices."""
        image = slices[:, : self._image_channels]
        gradient = compute_gradient_norm(image)
        inputs = [slices, gradient, phi_0 * _INITIALIZATION_CONTRAST] if self.plan.per_class else [slices, gradient]
        r = self.cnn(_concatenate_channels_last(*inputs)).contiguous()  # equation 4
        if self.plan.design == "simple":
            return (r + self._k * phi_0 if self.plan.per_class else r).sigmoid()  # figure 3b
        r1, r2 = r.split(self.g_channels, dim=1)
        if self.plan.per_class:  # The thresholds are offset by phi_0, so the CNN only learns a correction.
            initial_logits = self._k * phi_0
            z1, z2 = r1 + image[:, :1] - initial_logits, r2 + gradient[:, :1] - initial_logits
        else:
            z1, z2 = _concatenate(image) + r1, _concatenate(gradient) + r2
        return self._apply_threshold(z1) + self.gamma * self._apply_threshold(z2)  # equation 6

    def _apply_threshold(self, z: Tensor) -> Tensor:
        """Apply p of equation 5 to `z`. The second form equals Sigmoid(-Softplus(z)), at a tenth of its cost."""
        return torch.sigmoid(-F.relu(z)) if self.plan.rectifier == "relu" else torch.sigmoid(math.log(2) - z) / 2

    @property
    def max_g(self) -> Tensor | float:
        """The upper bound of g."""
        return 1.0 if self.plan.design == "simple" else (1 + self.gamma) / 2


class IterationBlock(nn.Module):
    """One step of the iteration module (equations 8 and 9)."""

    def __init__(self, class_count: int, g_channels: int, plan: IterationPlan) -> None:
        super().__init__()
        self.sees_phi_and_g = plan.sees_phi_and_g
        self.gate = AttentionGate(class_count, g_channels, _GATE_FEATURES)
        inputs = class_count + (class_count + g_channels) * plan.sees_phi_and_g
        self.cnn = UNet(inputs, class_count, plan, attention=False)
        self.cnn.zero_output_layer()  # The residual is zero at the start of training.
        self.relaxation = nn.Parameter(torch.tensor(_INITIAL_RELAXATION)) if plan.relaxation else None

    def forward(self, phi: Tensor, g: Tensor, equilibrium_phi: Tensor | None) -> Tensor:
        """Return the next `phi`, guided by `g` and, with relaxation, moved towards `equilibrium_phi`."""
        cast_phi = _concatenate(phi)
        gated = self.gate(cast_phi, g)
        residual = self.cnn(_concatenate_channels_last(gated, *[cast_phi, g] * self.sees_phi_and_g))  # equation 9
        if self.relaxation is not None and equilibrium_phi is not None:
            phi = phi + self.relaxation * (equilibrium_phi - phi)
        return phi + residual.contiguous()  # equation 8, in float32


class Evolution(NamedTuple):
    """The output of `LevelSetNetwork`."""

    g: Tensor
    steps: list[Tensor]
    """phi_1 to phi_N, each (batch, class, row, column)."""


class LevelSetNetwork(nn.Module):
    """The edge detector module followed by the iteration module."""

    def __init__(self, configuration: Configuration, class_count: int) -> None:
        super().__init__()
        plan = configuration.levelset
        inputs = configuration.count_input_channels("levelset")
        self._k, self._has_relaxation = plan.loss.k, plan.iteration.relaxation
        self.edge = EdgeDetector(len(configuration.channels), inputs, class_count, plan.edge, plan.loss.k)
        self.blocks = nn.ModuleList(
            IterationBlock(class_count, self.edge.g_channels, plan.iteration) for _ in range(plan.iteration.steps)
        )

    def forward(self, slices: Tensor, phi_0: Tensor) -> Evolution:
        """Predict g from `slices`, and evolve `phi_0` through every iteration block."""
        g = self.edge(slices, phi_0)
        # The level set whose zero contour lies where g is half its maximum.
        equilibrium_phi = (
            (g / self.edge.max_g).clamp(1e-5, 1 - 1e-5).logit() / self._k if self._has_relaxation else None
        )
        phi, steps = phi_0, []
        for block in self.blocks:
            phi = block(phi, g, equilibrium_phi)
            steps.append(phi)
        return Evolution(g, steps)

    def fold_batch_norm(self) -> None:
        """Fuse each batch normalization into its convolution, for inference only."""
        for module in list(self.modules()):
            if isinstance(module, UNet):
                module.fold_batch_norm()


def _concatenate(*maps: Tensor) -> Tensor:
    """Concatenate `maps` along the channel axis, in the dtype of the convolutions."""
    device = maps[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else maps[0].dtype
    return torch.cat([tensor.to(dtype) for tensor in maps], dim=1) if maps[1:] else maps[0].to(dtype)


def _concatenate_channels_last(*maps: Tensor) -> Tensor:
    """Concatenate `maps` as a U-Net input. U-Nets are fastest with channels last, the maps between them without."""
    return _concatenate(*maps).contiguous(memory_format=torch.channels_last)
