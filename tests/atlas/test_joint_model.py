"""The joint model's mathematics, on a phantom with noise and two touching classes of equal intensity."""

import numpy as np
import pytest
import torch
from atlas_phantoms import compute_true_bias, compute_true_displacement_mm, create_phantom, create_phantom_atlas
from helpers import compute_dice

from gumpnet.atlas import artifacts, mixture
from gumpnet.atlas.hyperparameter_search import DEFAULT_WEIGHTS, REGISTRATION_CHOICES, SEGMENTATION_CHOICES
from gumpnet.atlas.joint import JointModel
from gumpnet.atlas.sampling_grids import SamplingGrid
from gumpnet.atlas.scans import Atlas, WorkingScan, create_working_scan
from gumpnet.atlas.solver import EnergyWeights, align_atlases, solve_joint_model

SHAPES = {"3d": (40, 40, 24), "2d": (80, 80, 1), "thick": (64, 64, 5)}


@pytest.fixture
def model():
    """In float64, so that a gradient of zero is distinguishable from rounding error."""
    scan, atlas = (
        create_working_scan([create_phantom((20, 20, 12), 1, deformed=True, biased=True)[0]], [False]),
        create_phantom_atlas((20, 20, 12)),
    )
    scan = WorkingScan(scan.grid, scan.image.double())
    atlas = Atlas(atlas.grid, atlas.image.double(), "atlas", atlas.classes.double())
    return JointModel(*align_atlases(scan, [atlas], 1), REGISTRATION_CHOICES[1], SEGMENTATION_CHOICES[2], [True])


def test_blur_is_self_adjoint_preserves_constants_and_has_sigma_in_mm():
    blur = SamplingGrid((41, 21, 1), np.diag([1, 2, 5, 1.0])).create_blur(3, torch.zeros(1, dtype=torch.float64))
    a, b, point = *torch.rand(2, 41, 21, 1).double(), torch.zeros(41, 21, 1).double()
    assert (blur(a) * b).sum() == pytest.approx((a * blur(b)).sum())
    torch.testing.assert_close(blur(torch.ones_like(a)), torch.ones_like(a))
    point[20, 10] = 1
    assert (blur(point).sum(dim=(0, 2)) * (2 * torch.arange(-10, 11)) ** 2).sum() == pytest.approx(9, rel=1e-3)


def test_fitted_gaussians_have_zero_gradient(model, monkeypatch):
    monkeypatch.setattr(mixture, "MIN_VARIANCE", 1e-12)
    fitted = mixture.fit_gaussians(model.memberships, model.corrected)
    logits, means, variances = (
        tensor.clone().requires_grad_() for tensor in (fitted.weights.log(), fitted.means, fitted.variances)
    )
    costs = mixture.compute_gaussian_costs(mixture.Gaussians(logits.softmax(dim=1), means, variances), model.corrected)
    for gradient in torch.autograd.grad((model.memberships * costs).mean(), (logits, means, variances)):
        assert gradient.abs().max() < 1e-8


def test_fitted_gain_has_zero_gradient(model):
    memberships, zeta, atlas = model.memberships, model.registration_weights.zeta, model.atlas_images[0].flatten(1)

    def compute_max_gradient(gain):
        corrected = mixture.CorrectedImage.from_gain(model.image, gain.requires_grad_(), model.wide_blur)
        energy = (
            memberships * mixture.compute_gaussian_costs(model.gaussians, corrected)
        ).sum() - corrected.log_gain.sum()
        energy = energy + zeta / 2 * (corrected.square - 2 * corrected.image * atlas).sum()
        return torch.autograd.grad(energy, gain)[0].abs().max()

    before = compute_max_gradient(model.gain.clone())
    model.update_bias()
    assert compute_max_gradient(model.gain.clone()) < 1e-6 < 1 < before


def test_converged_memberships_have_zero_gradient(model):
    for _ in range(500):
        model.update_memberships()
    logits = model.u.log().requires_grad_()
    (gradient,) = torch.autograd.grad(model.compute_energy_at(logits.softmax(dim=0)) * model.u[0].numel(), logits)
    assert gradient.abs().max() < 1e-4
    assert ((model.u > 0.1) & (model.u < 0.9)).any()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("registration", REGISTRATION_CHOICES)
def test_energy_decreases_monotonically_and_classes_are_segmented(shape, registration):
    scan, reference = create_phantom(shape, 1, deformed=True, biased=True)
    weights = EnergyWeights(registration, DEFAULT_WEIGHTS.segmentation)
    atlases = [create_phantom_atlas(shape), create_phantom_atlas(shape, 2)]
    solution = solve_joint_model(
        create_working_scan([scan], [False]), atlases, 5, "joint", weights, [True], record_energies=True
    )
    names, energies = zip(*solution.energies, strict=True)
    assert {"Gaussians", "bias", "memberships", "transforms"} <= set(names)
    assert np.diff(energies).max() < 1e-5
    assert np.diff(energies)[names.index("transforms") - 1] < 0
    predicted = artifacts.compute_label_indices(solution.model, scan.grid)
    assert (
        min(compute_dice(predicted == label_index, reference.voxels == label_index) for label_index in (1, 2, 3)) > 0.85
    )


def test_update_transforms_reverts_step_that_increases_energy(model, monkeypatch):
    before, transforms = model.compute_energy(), model.transforms
    monkeypatch.setattr(
        model.registration,
        "optimize_deformation",
        lambda initial, *_: initial.with_displacements(initial.displacements_mm + 9),
    )
    model.update_transforms(2, 5)
    assert (model.compute_energy(), model.transforms) == (before, transforms)


@pytest.mark.parametrize("shape", [SHAPES["3d"], SHAPES["2d"]], ids=["3d", "2d"])
def test_known_bias_and_deformation_are_recovered(shape, tmp_path):
    import SimpleITK as sitk

    # Without texture, no method could detect a displacement along a border.
    scan, reference = create_phantom(shape, 1, deformed=True, biased=True, textured=True)
    model = solve_joint_model(
        create_working_scan([scan], [False]),
        [create_phantom_atlas(shape, textured=True)],
        1,
        "joint",
        DEFAULT_WEIGHTS,
        [True],
    ).model
    points_mm = scan.grid.to_ras_mm(np.argwhere(reference.voxels > 0))
    predicted, expected = (
        artifacts.compute_bias_field(model, 0, scan.grid).voxels[reference.voxels > 0],
        compute_true_bias(points_mm),
    )
    assert np.std(np.log(predicted / expected)) < 0.4 * np.std(np.log(expected))
    artifacts.write_transform(model, 0, tmp_path / "transform.h5")
    transform, to_lps = sitk.ReadTransform(tmp_path / "transform.h5"), np.array([-1, -1, 1])
    displacement_mm = (
        np.array([transform.TransformPoint((point * to_lps).tolist()) for point in points_mm]) * to_lps - points_mm
    )
    expected_mm = compute_true_displacement_mm(points_mm, shape)
    assert (
        np.linalg.norm(displacement_mm - expected_mm, axis=1).mean() < 0.3 * np.linalg.norm(expected_mm, axis=1).mean()
    )
