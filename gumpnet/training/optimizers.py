"""The optimizers and the learning rate schedule."""

import math

import torch
from torch import Tensor, nn

from gumpnet.config.plans import OptimizerPlan
from gumpnet.networks.device import Device
from gumpnet.networks.weights import StateDict, filter_by_prefix

# Heads and gates have too few rows or columns to gain from orthogonal updates.
_MIN_MATRIX_SIZE = 8
# Muon's constants, from Jordan and others (2024): kellerjordan.github.io/posts/muon
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS, _MOMENTUM = (3.4445, -4.7750, 2.0315), 5, 0.95
# Updates as large as AdamW's let both use the same learning rate (Liu and others, arXiv:2502.16982).
_ADAMW_RMS = 0.2


def compute_learning_rate(plan: OptimizerPlan, fraction_done: float) -> float:
    """Return the learning rate of `plan` at `fraction_done`: warm-up, a plateau, then nnU-Net's polynomial decay."""
    warm_up = min(1, (fraction_done + 1e-3) / plan.warm_up_fraction) if plan.warm_up_fraction else 1
    decay = min(1, (1 - fraction_done) / plan.decay_fraction) ** 0.9 if plan.decay_fraction else 1
    return float(plan.learning_rate * warm_up * decay)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values near 1 and the same singular vectors, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.Optimizer):
    """Muon for convolution kernels.

    torch.optim.Muon accepts only matrices and requires bfloat16, which is 13 times slower on a CPU that lacks it.
    """

    def __init__(self, kernels: list[nn.Parameter], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each kernel with its orthogonalized Nesterov momentum."""
        (group,) = self.param_groups
        for kernel in group["params"]:
            if kernel.grad is None:
                continue
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
            momentum = self.state[kernel]["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
            nesterov_gradient = kernel.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)
            update = orthogonalize_matrix(nesterov_gradient.flatten(1).to(self._dtype))
            step_size = group["lr"] * _ADAMW_RMS * math.sqrt(max(update.shape))
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.movedim(1, -1).sub_(update.reshape(nesterov_gradient.shape), alpha=step_size)


class CombinedOptimizer:
    """AdamW, with Muon for the convolution kernels if `plan.method` is "muon"."""

    def __init__(self, network: nn.Module, plan: OptimizerPlan, device: Device) -> None:
        self._plan = plan
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        kernels, decayed, undecayed = [], [], []
        for parameter in self._parameters:
            if parameter.ndim <= 1:
                undecayed.append(parameter)
            elif plan.method == "muon" and min(len(parameter), parameter[0].numel()) >= _MIN_MATRIX_SIZE:
                kernels.append(parameter)
            else:
                decayed.append(parameter)
        groups = [{"params": decayed, "weight_decay": plan.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
        self._optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, fused=True)]
        if kernels:
            dtype = torch.bfloat16 if device.bfloat16 else torch.float32
            self._optimizers.append(Muon(kernels, plan.weight_decay, dtype))

    def step(self, loss: Tensor, fraction_done: float) -> float:
        """Backpropagate `loss`, update the weights at the learning rate for `fraction_done`, and return the loss.

        If the loss or a gradient is not finite, return NaN and leave the weights unchanged.
        """
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, self._plan.max_gradient_norm or math.inf)
        if not torch.isfinite(loss + norm):
            return math.nan
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = compute_learning_rate(self._plan, fraction_done)
            optimizer.step()
        return loss.item()

    def _list_parameters(self) -> list[tuple[Tensor, torch.optim.Optimizer]]:
        return [(p, o) for o in self._optimizers for group in o.param_groups for p in group["params"]]

    def get_state(self) -> StateDict:
        """Return the state of all optimizers, keyed by parameter index and name."""
        return {
            f"{index}.{key}": value
            for index, (parameter, optimizer) in enumerate(self._list_parameters())
            for key, value in optimizer.state[parameter].items()
        }

    def load_state(self, state: StateDict) -> None:
        """Restore a `state` from `get_state`."""
        for index, (parameter, optimizer) in enumerate(self._list_parameters()):
            for key, value in filter_by_prefix(str(index), state).items():
                # The fused optimizer iterates over raw memory, so moments need the layout of their parameter.
                is_moment = key != "step"
                restored = torch.empty_like(parameter).copy_(value) if is_moment else value.to(parameter.device)
                optimizer.state[parameter][key] = restored
