import copy

import pytest
import torch
from torch import nn

from gumpnet.config.plans import OptimizerPlan
from gumpnet.networks.device import Device
from gumpnet.training.optimizers import CombinedOptimizer, Muon, compute_learning_rate, orthogonalize_matrix

CPU = Device(torch.device("cpu"), bfloat16=False)
PLAN = {"learning_rate": 0.01, "weight_decay": 0.1, "warm_up_fraction": 0, "decay_fraction": 0, "max_gradient_norm": 1}


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalize_matrix_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = left.T @ orthogonalize_matrix(left * torch.logspace(0, -2, 8) @ right) @ right.T
    assert ((singular_values.diag() > 0.6) & (singular_values.diag() < 1.3)).all()
    assert torch.allclose(singular_values, singular_values.diag().diag(), atol=1e-3)
    assert not orthogonalize_matrix(torch.zeros(shape)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_kernel_update_matches_torch_matrix_update(layout):
    torch.manual_seed(0)
    initial_kernel = torch.randn(16, 8, 3, 3) / 100
    kernel, matrix = (
        nn.Parameter(initial_kernel.clone(memory_format=layout)),
        nn.Parameter(initial_kernel.flatten(1).clone()),
    )
    muon = Muon([kernel], 0.1, torch.float32)
    muon.param_groups[0]["lr"] = 0.01
    reference_muon = torch.optim.Muon([matrix], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(5, *initial_kernel.shape):
        kernel.grad, matrix.grad = gradient.clone(memory_format=layout), gradient.flatten(1)
        muon.step()
        reference_muon.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (kernel - initial_kernel).norm()


@pytest.mark.parametrize("method", ["adamw", "muon"])
def test_restored_optimizer_takes_identical_steps(method):
    torch.manual_seed(0)
    plan, images = OptimizerPlan(method=method, **PLAN), torch.randn(2, 8, 6, 6)
    network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 3))
    CPU.move_to_device(network)
    optimizer = CombinedOptimizer(network, plan, CPU)
    first_loss = optimizer.step(network(images).square().mean(), 0)
    assert any(key.endswith("momentum") for key in optimizer.get_state()) == (method == "muon")
    network_copy = copy.deepcopy(network)
    restored = CombinedOptimizer(network_copy, plan, CPU)
    restored.load_state({key: value.contiguous().clone() for key, value in optimizer.get_state().items()})
    for _ in range(5):
        loss = optimizer.step(network(images).square().mean(), 0)
        assert restored.step(network_copy(images).square().mean(), 0) == loss
    assert loss < first_loss


def test_paper_learning_rate_decays_in_last_25_epochs(plans):
    plan = plans.configurations["paper"].levelset.optimiser
    rates = [compute_learning_rate(plan, epoch / 150) for epoch in (0, 125, 137.5, 150)]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-4 * 0.5**0.9, 0])
