"""The U-Net behind both CNNs of the paper, and the attention gate of section 2.2."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gumpnet.config.plans import UNetPlan


class AttentionGate(nn.Module):
    """AG(phi, g) = beta phi, with beta = Sigmoid(psi ReLU(A1 phi + A2 g + b1) + b2)."""

    def __init__(self, phi_channels: int, g_channels: int, features: int) -> None:
        super().__init__()
        self.a1_and_a2 = nn.Conv2d(phi_channels + g_channels, features, 1)
        self.psi = nn.Conv2d(features, 1, 1)

    def forward(self, phi: Tensor, g: Tensor) -> Tensor:
        """Return `phi` scaled by the attention coefficients of `phi` and `g`."""
        return (
            phi
            * _apply_pointwise_convolution(
                self.psi, _apply_pointwise_convolution(self.a1_and_a2, torch.cat([phi, g], dim=1)).relu_()
            ).sigmoid()
        )


def _apply_pointwise_convolution(convolution: nn.Conv2d, maps: Tensor) -> Tensor:
    """Apply a 1 x 1 `convolution`. On a few contiguous `maps`, a matrix product is much faster."""
    if not maps.is_contiguous():
        return convolution(maps)
    assert convolution.bias is not None
    # Flatten in the weight's channels-last layout, which its gradient must have too.
    matrix = convolution.weight.movedim(1, -1).flatten(1).expand(maps.shape[0], -1, -1)
    return torch.baddbmm(convolution.bias[:, None], matrix, maps.flatten(2)).view(maps.shape[0], -1, *maps.shape[2:])


def _build_convolution(input_channels: int, output_channels: int, stride: int = 1) -> list[nn.Module]:
    kernel, padding = (3, 1) if stride == 1 else (2 * stride, stride // 2)
    convolution = nn.Conv2d(input_channels, output_channels, kernel, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True)]


def _build_block(input_channels: int, output_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        *_build_convolution(input_channels, output_channels, stride),
        *_build_convolution(output_channels, output_channels),
    )


class UNet(nn.Module):
    """A U-Net. With a stem stride over 1 the features are downsampled, but the output has the input's resolution."""

    def __init__(self, input_channels: int, output_channels: int, plan: UNetPlan, *, attention: bool) -> None:
        super().__init__()
        widths, stride = plan.widths, plan.stem_stride
        levels = list(itertools.pairwise(widths))
        self.stem = _build_block(input_channels, widths[0], stride)
        self.down = nn.ModuleList(_build_block(fine, coarse) for fine, coarse in levels)
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in levels)
        self.gates = nn.ModuleList(AttentionGate(fine, fine, -(-fine // 2)) for fine, _ in levels if attention)
        self.merge = nn.ModuleList(_build_block(2 * fine, fine) for fine, _ in levels)
        self.head = nn.ConvTranspose2d(widths[0], output_channels, stride, stride)

    def forward(self, image: Tensor) -> Tensor:
        """Return the output maps for `image`."""
        skips = [self.stem(image)]
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for level in reversed(range(len(skips))):
            features = self.up[level](features)
            skip = self.gates[level](skips[level], features) if self.gates else skips[level]
            features = self.merge[level](torch.cat([skip, features], dim=1))
        return self.head(features)

    def zero_output_layer(self) -> None:
        """Set the parameters of the output layer to zero, so that the initial output is zero."""
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def fold_batch_norm(self) -> None:
        """Fuse each batch normalization into its convolution, for inference only. This saves passes over memory."""
        for block in (self.stem, *self.down, *self.merge):
            assert isinstance(block, nn.Sequential)
            for index, (convolution, norm) in enumerate(itertools.pairwise(list(block))):
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    block[index] = nn.utils.fuse_conv_bn_eval(convolution, norm)
                    block[index + 1] = nn.Identity()
