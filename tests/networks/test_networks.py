import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from gumpnet.data.labels import Labels
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.initialization.boxes import Box, apply_nms, jitter_box
from gumpnet.initialization.level_sets import compute_box_distance_px, compute_box_level_sets, compute_mask_distance_px
from gumpnet.networks.detector import Detector
from gumpnet.networks.level_sets import EdgeDetector, LevelSetNetwork, compute_gradient_norm
from gumpnet.networks.unet import AttentionGate
from gumpnet.training.losses import compute_anatomy_weighted_loss, compute_class_losses, compute_edge_loss

ROI, CENTRE = PixelRoi(0, 0, 40, 40), np.array([20, 20])


@given(st.integers(1, 15), st.integers(1, 15), st.integers(1, 20), st.integers(1, 20))
def test_the_distance_to_a_box_agrees_with_a_distance_transform(x, y, width, height):
    oversampled = np.zeros((360, 360), bool)  # Nine samples to a pixel, so that the transform is exact to 1/9.
    oversampled[9 * y : 9 * (y + height), 9 * x : 9 * (x + width)] = True
    expected = (ndimage.distance_transform_edt(~oversampled) - ndimage.distance_transform_edt(oversampled))[
        4::9, 4::9
    ] / 9
    np.testing.assert_allclose(
        compute_box_distance_px(np.array([x, y, x + width, y + height]), ROI), expected, atol=0.1
    )
    np.testing.assert_allclose(compute_mask_distance_px(oversampled[4::9, 4::9].copy()), expected, atol=0.3)


def test_box_level_sets_handle_absent_classes_and_multiple_boxes(plans):
    boxes = [Box(0, np.array([2, 2, 8, 8])), Box(0, np.array([30, 30, 38, 38]))]
    paper, auto = (plans.configurations[name].levelset for name in ("paper", "auto"))
    phi = compute_box_level_sets(boxes, range(2), ROI, CENTRE, paper) * paper.unit_px
    np.testing.assert_allclose(
        phi[0], np.minimum(*(compute_box_distance_px(box.corners, ROI) for box in boxes)), atol=1e-5
    )
    assert phi[1, 0, 10] == pytest.approx(np.hypot(19.5, 9.5))
    banded = compute_box_level_sets(boxes, range(2), ROI, CENTRE, auto)
    assert (banded[1] == 1).all()
    np.testing.assert_allclose(banded[0], np.clip(phi[0] / auto.unit_px, -1, 1), atol=1e-5)


def test_jitter_box_moves_centre_and_size_by_up_to_epsilon():
    rng = np.random.default_rng(0)
    corners = np.array([jitter_box(Box(0, np.array([0, 0, 60, 60])), 10, rng).corners for _ in range(500)])
    for change in ((corners[:, :2] + corners[:, 2:]) / 2 - 30, corners[:, 2:] - corners[:, :2] - 60):
        assert -10 <= change.min() < -9.5
        assert 9.5 < change.max() <= 10


def test_the_paper_configuration_has_the_published_size(plans):
    network = LevelSetNetwork(plans.configurations["paper"], 3)
    parameter_millions = [
        sum(p.numel() for p in module.parameters()) / 1e6 for module in (network.edge, *network.blocks)
    ]
    assert parameter_millions == pytest.approx([7.85, 1.94, 1.94, 1.94], abs=0.01)


def build_edge_detector(plans, channels=1, **changes):
    plan = plans.configurations["paper"].levelset.edge.model_copy(update={"widths": (4, 8), **changes})
    return EdgeDetector(channels, channels, 3, plan, 8).eval()


def test_equations_4_to_6_for_each_channel(plans):
    edge, image = build_edge_detector(plans, channels=2, gamma=0.7), torch.rand(1, 2, 16, 16)
    inputs = torch.cat([image, compute_gradient_norm(image)], dim=1)
    p = 1 / (1 + torch.exp((inputs + edge.cnn(inputs)).clamp(min=0)))
    torch.testing.assert_close(edge(image, None), p[:, :2] + 0.7 * p[:, 2:])
    ramp = torch.arange(16.0)[None, None, None] * 3 + torch.arange(16.0)[:, None] * 4
    assert compute_gradient_norm(ramp)[0, 0, 5, 5] == 5


def test_simple_edge_detector_is_the_sigmoid_of_its_cnn(plans):
    edge, image = build_edge_detector(plans, design="simple"), torch.rand(1, 1, 16, 16)
    torch.testing.assert_close(
        edge(image, None), edge.cnn(torch.cat([image, compute_gradient_norm(image)], dim=1)).sigmoid()
    )


@pytest.mark.parametrize("learn_gamma", [False, True])
def test_gamma_is_fixed_or_learned(plans, learn_gamma):
    edge = build_edge_detector(plans, learn_gamma=learn_gamma)
    edge(torch.rand(1, 1, 16, 16), None).sum().backward()
    assert (edge.gamma.grad is not None) == learn_gamma


def test_attention_gate_scales_all_channels_of_a_pixel_equally():
    phi = torch.rand(1, 3, 8, 8) + 1
    beta = AttentionGate(3, 1, 8)(phi, torch.rand(1, 1, 8, 8)) / phi
    torch.testing.assert_close(beta[:, 0], beta[:, 2])
    assert 0 < beta.min() <= beta.max() < 1


def test_equations_8_and_9_and_folding_batch_norm(plans):
    network = LevelSetNetwork(plans.configurations["paper"], 3)
    image, phi = torch.rand(2, 1, 32, 32), torch.randn(2, 3, 32, 32)
    for block in network.blocks:
        torch.nn.init.normal_(block.cnn.head.weight)
    network(image, phi)  # Updates the running statistics of batch normalization.
    evolution = network.eval()(image, phi)
    previous = phi
    for block, step in zip(network.blocks, evolution.steps, strict=True):
        torch.testing.assert_close(step, previous + block.cnn(block.gate(previous, evolution.g)), atol=1e-4, rtol=0)
        assert not torch.allclose(step, previous)
        previous = step
    network.fold_batch_norm()
    torch.testing.assert_close(network(image, phi).steps[-1], previous, atol=1e-3, rtol=0)


def test_anatomy_weighted_loss_matches_the_published_formula(plans):
    plan = plans.configurations["paper"].levelset.loss
    assert plan.class_weights == {"sacrum": 0.5, "left_hip": 0.25, "right_hip": 0.25}
    phi, target = torch.randn(2, 2, 3, 8, 8, generator=torch.manual_seed(0)) / 1000
    binary_masks, predicted = (target < 0).float(), torch.sigmoid(-1500 * phi)
    expected = 0
    for c, weight in enumerate((0.5, 0.25, 0.25)):
        p, s = predicted[:, c], binary_masks[:, c]
        dice_loss = 1 - (2 * (p * s).sum() + 1) / (p.sum() + s.sum() + 1)
        bce = -(s * p.log() + (1 - s) * (1 - p).log()).mean()
        expected += weight * (10 * bce + dice_loss + 0.01 * (phi - target)[:, c].abs().mean())
    batch = {"target_phi": target, "binary_masks": binary_masks, "valid_mask": torch.ones(2, 1, 8, 8)}
    torch.testing.assert_close(compute_anatomy_weighted_loss([-phi, phi], batch, [0.5, 0.25, 0.25], plan), expected)
    assert compute_class_losses(phi * 1e6, target, binary_masks, batch["valid_mask"], plan).isfinite().all()


def test_ignored_pixels_get_no_gradient(plans):
    phi, g = (torch.rand(1, channels, 8, 8).div(2).requires_grad_() for channels in (3, 3))
    valid_mask = torch.ones(1, 1, 8, 8)
    valid_mask[..., :4] = 0
    batch = {
        "target_phi": -torch.ones(1, 3, 8, 8),
        "binary_masks": valid_mask.expand(1, 3, 8, 8) > 0,
        "valid_mask": valid_mask,
    }
    plan = plans.configurations["auto"].levelset.loss
    (
        compute_anatomy_weighted_loss([phi], batch, [0.5, 0.25, 0.25], plan)
        + compute_edge_loss(g, batch, per_class=True)
    ).backward()
    for gradient in (phi.grad, g.grad):
        assert not gradient[..., :4].any()
        assert (gradient[..., 4:] > 0).all()


@pytest.mark.parametrize("architecture", ["yolov8n", "yolo11n", "yolo26n"])
def test_each_yolo_learns_and_decodes_as_ultralytics_does(plans, architecture):
    configuration = plans.configurations["paper"]
    plan = configuration.detector.model_copy(update={"architecture": architecture})
    torch.manual_seed(0)
    detector = Detector(configuration.model_copy(update={"detector": plan}), Labels.from_values([1, 2]))
    slices, targets = torch.zeros(2, 1, 64, 64), torch.tensor([[0, 1, 0.5, 0.5, 0.5, 0.25]])
    slices[0, :, 24:40, 16:48] = 1
    optimizer, losses = torch.optim.Adam(detector.parameters(), 2e-3), []
    for _ in range(40):
        loss = detector.compute_loss(detector(slices), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert min(losses[-5:]) < 0.7 * max(losses[:5])
    corners, confidences = detector.eval().decode_candidates(detector(slices))
    expected = detector.yolo(slices)[0].transpose(1, 2)
    torch.testing.assert_close((corners[..., :2] + corners[..., 2:]) / 2, expected[..., :2], atol=1e-2, rtol=1e-4)
    torch.testing.assert_close(confidences, expected[..., 4:])


def test_nms_keeps_distant_boxes_and_other_classes():
    corners = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [30, 0, 40, 10], [60, 0, 70, 10]])
    confidences = np.array([[0.8, 0], [0.9, 0.6], [0.7, 0], [0.1, 0]])
    assert [(b.class_index, b.corners[0]) for b in apply_nms(corners, confidences, 0.5)] == [(0, 1), (0, 30), (1, 1)]
