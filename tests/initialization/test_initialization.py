from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.slice_transform import SliceTransform
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.inference.assembly import paint_labels
from gumpnet.inference.evolution import Evolver
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.coarse_masks import initialize_from_logits
from gumpnet.initialization.loose_boxes import LooseBoxInitializer
from gumpnet.initialization.user_boxes import UserInitializer
from gumpnet.networks import ensembles
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.level_sets import LevelSetNetwork
from gumpnet.preprocessing.hulls import compute_component_hulls
from gumpnet.training.atlas_selection import select_atlas_classes
from gumpnet.training.losses import compute_coarse_mask_loss

COARSE, FINE = (
    SliceTransform.from_native_shape((128, 128), (6, 6), size_px, mm) for size_px, mm in ((96, 12), (128, 6))
)
REGIONS = Labels(classes=[{"name": "a", "values": (1, 3)}, {"name": "b", "values": (2, 3)}])


@pytest.fixture
def configuration(plans):
    return plans.configurations["auto"]


@pytest.fixture
def two_components(configuration):
    """A ring and a block of class 0, at half the native resolution."""
    margins = np.full((2, 64, 64), -20, np.float32)
    margins[0, 5:15, 5:15] = margins[0, 40:50, 44:60] = 20
    margins[0, 8:12, 8:12] = -20
    detected = [Box(0, np.array([8.0, 8, 32, 32]), 0.9), Box(1, np.array([60.0, 10, 80, 30]), 0.9)]
    return initialize_from_logits(margins, detected, COARSE, configuration)


def rasterize_masks(initialization, configuration):
    return initialization.compute_level_sets(FINE, FINE.full_roi, range(2), configuration.levelset) < 0


def test_initialize_from_logits_uses_components_and_detected_boxes_independently(two_components, configuration):
    assert sorted((box.class_index, box.has_mask, *box.corners) for box in two_components.boxes) == [
        (0, True, 10, 10, 30, 30),
        (0, True, 88, 80, 120, 100),
        (1, False, 60, 10, 80, 30),
    ]
    expected = np.zeros((2, 128, 128), bool)
    expected[0, 10:30, 10:30] = expected[0, 80:100, 88:120] = expected[1, 10:30, 60:80] = True
    expected[0, 16:24, 16:24] = False
    np.testing.assert_array_equal(rasterize_masks(two_components, configuration), expected)


def test_apply_user_boxes_retains_only_confirmed_components(two_components, configuration):
    before = rasterize_masks(two_components, configuration)
    confirmed = rasterize_masks(
        two_components.apply_user_boxes(0, [Box(0, np.array([9.0, 10, 31, 30]))]), configuration
    )
    np.testing.assert_array_equal(confirmed[:, :64], before[:, :64])
    assert not confirmed[0, 64:].any()
    assert (
        rasterize_masks(two_components.apply_user_boxes(0, [Box(0, np.array([10.0, 10, 50, 30]))]), configuration)[
            0
        ].sum()
        == 40 * 20
    )
    assert rasterize_masks(two_components.apply_user_boxes(0, []), configuration).sum(axis=(1, 2)).tolist() == [0, 400]


def test_user_initializer_overrides_only_listed_classes_of_previous_initializer(configuration):
    grid = Grid((128, 128, 3), np.diag([*[configuration.levelset.frame.spacing_mm] * 3, 1]))
    channels, initializations = [Volume(np.zeros(grid.shape), grid)], [Initialization()] * 3
    user = UserInitializer({(1, 0): [Box(0, np.array([1.0, 2, 3, 4]))], (2, 1): []})
    for initializer in (LooseBoxInitializer(configuration, np.array([[-4, -4, 4, 4], [0, 0, 8, 8]])), user):
        initializations = initializer.initialize(channels, initializations)
    assert [{box.class_index: box.corners.tolist() for box in item.boxes} for item in initializations] == [
        {0: [60, 60, 68, 68], 1: [64, 64, 72, 72]},
        {0: [1, 2, 3, 4], 1: [64, 64, 72, 72]},
        {0: [60, 60, 68, 68]},
    ]
    protected = user.compute_protected_slices(CanonicalOrientation.from_grid(grid, "axial"))
    assert {index: np.flatnonzero(mask).tolist() for index, mask in protected.items()} == {0: [1], 1: [2]}


def test_class_margins_are_positive_only_for_top_label_combination(plans):
    logits = np.float32([0, 3, 2.5, -1]).reshape(1, 4, 1, 1)
    assert ensembles.compute_class_margins(logits, plans.labels).ravel().tolist() == [0.5, -0.5, -4]
    # The label combinations are a alone, both, and b alone.
    assert ensembles.compute_class_margins(logits, REGIONS).ravel().tolist() == [3, -0.5]


def test_partially_overlapping_regions_round_trip():
    values = np.arange(4, dtype=np.uint8).reshape(1, 1, 4)
    label_indices = REGIONS.to_label_indices(values)
    assert [REGIONS.get_class_mask(label_indices, index).ravel().tolist() for index in (0, 1)] == [
        [0, 1, 0, 1],
        [0, 0, 1, 1],
    ]
    np.testing.assert_array_equal(REGIONS.to_values(label_indices), values)


def test_coarse_mask_loss_has_no_gradient_at_ignored_pixels():
    logits, label_indices = torch.randn(1, 3, 2, 2, requires_grad=True), torch.tensor([[[0, 1], [2, IGNORED]]]).byte()
    compute_coarse_mask_loss(logits, label_indices).backward()
    assert logits.grad.abs().sum(dim=1).bool().tolist() == [[[True, True], [True, False]]]
    perfect = 30.0 * (label_indices[:, None] == torch.arange(3)[:, None, None])
    assert compute_coarse_mask_loss(perfect, label_indices) < 1e-6


def test_tiled_evolution_matches_untiled_evolution(plans, configuration, monkeypatch):
    network = LevelSetNetwork(configuration, 3)
    torch.nn.init.normal_(network.edge.cnn.head.weight)
    ensemble = ensembles.LevelSetEnsemble(
        [network.state_dict()], configuration, plans.labels, TorchBackend(Device(torch.device("cpu"), False))
    )
    rng = np.random.default_rng(0)
    inputs = [
        rng.random((1, count, 64, 480), np.float32) for count in (configuration.count_input_channels("levelset"), 3)
    ]
    untiled = ensemble(*inputs)
    monkeypatch.setattr(ensembles, "_MAX_TILE_PIXELS", 64 * 256)
    np.testing.assert_allclose(ensemble(*inputs), untiled, atol=1e-4)


def test_select_atlas_classes_requires_min_dice_and_margin():
    atlas, detector = np.array([[0.7, 0.6, 0.6, 0.05, np.nan], [0.4, 0.4, 0.65, 0.6, np.nan]])
    assert select_atlas_classes(atlas, detector) == [0, 1, 4]
    assert select_atlas_classes(np.array([0.7, 0.8, 0.9]), np.array([0.9, 0.9, 0.88])) == []
    assert select_atlas_classes(np.array([0.2]), np.array([0.0])) == []
    # Only the atlas invents the last class, which the hold-out case lacks.
    assert select_atlas_classes(np.array([0.9, 0.9, 0]), np.array([0.5, 0.5, np.nan])) == [0, 1]


def test_shared_level_set_is_split_by_nearest_initialization(plans, configuration):
    """The network dilates every initialization by 4 pixels, so the two hips merge into one component."""
    levelset = configuration.levelset.model_copy(
        update={"shared_by": (("sacrum",), ("left_hip", "right_hip")), "unit_px": 8}
    )
    backend = SimpleNamespace(
        supports_dynamic_shapes=True,
        load_network=lambda *_: lambda output_names, slices, phi_0: [phi_0 - 0.5 * (phi_0 < 1) for _ in output_names],
    )
    ensemble = ensembles.LevelSetEnsemble(
        [None], configuration.model_copy(update={"levelset": levelset}), plans.labels, backend
    )
    orientation = CanonicalOrientation.from_grid(
        Grid((128, 128, 1), np.diag([*[levelset.frame.spacing_mm] * 3, 1])), "axial"
    )
    evolver = Evolver(ensemble, lambda _: np.zeros((1, 128, 128), np.uint16), orientation)
    corners = np.array([[20.0, 20, 40, 30], [20, 60, 40, 80], [44, 60, 60, 80]])
    label_indices = np.zeros((128, 128), np.uint8)
    paint_labels(
        evolver.evolve({0: Initialization(list(map(Box, range(3), corners, strict=True)))})[0],
        label_indices,
        plans.labels,
    )
    assert label_indices[70, 15:65].tolist() == [0] + [2] * 26 + [3] * 22 + [0]
    assert label_indices[25, 15:45].tolist() == [0] + [1] * 28 + [0]


def test_shared_by_must_name_each_class_once(plans, configuration):
    levelset = configuration.levelset.model_copy(update={"shared_by": (("sacrum",), ("left_hip", "sacrum"))})
    with pytest.raises(ValueError, match="each of the classes"):
        configuration.model_copy(update={"levelset": levelset}).validate_classes(plans.labels)


def test_chain_of_nearby_components_has_one_hull():
    binary_mask = np.zeros((40, 200), bool)
    binary_mask[5, 10:150:4] = binary_mask[8, 150] = binary_mask[12, 154] = binary_mask[30, 3] = True
    boxes = sorted(hull.box.tolist() for hull in compute_component_hulls(binary_mask, 0, (1, 1), 5, (0, 0)))
    assert boxes == [[3, 30, 4, 31], [10, 5, 151, 9], [154, 12, 155, 13]]
