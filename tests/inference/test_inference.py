from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_volume

from gumpnet.config.plans import PostprocessingPlan, Tracking
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.inference.assembly import LevelSet, extract_contours, paint_labels
from gumpnet.inference.crops import plan_crops
from gumpnet.inference.evolution import Evolver
from gumpnet.inference.postprocessing import remove_small_components
from gumpnet.inference.uncertain_slices import ContourStatistics, find_uncertain_slices
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.tracking import track_boxes

TRACKING = Tracking(slice_step_mm=0, weakest_confidence=0.1, longest_gap_mm=3, shortest_track_mm=5, fewest_sure_boxes=3)


def make_box(x, confidence=0.9, class_index=0, size=20):
    return Box(class_index, np.array([x, 0, x + size, size], float), confidence)


def test_tracking_fills_gaps_retains_track_ends_and_drops_short_or_low_confidence_tracks():
    detections = {index: [] for index in range(40)}
    for index in (5, 6, 7, 10, 11):
        detections[index].append(make_box(index))
    detections[12].append(make_box(12, 0.2))
    detections[8].append(make_box(200))
    for index in range(20, 30):
        detections[index].append(make_box(0, 0.9 if index < 22 else 0.3))
    boxes = track_boxes(detections, 1, 0.5, TRACKING)
    assert {n: [b.corners[0] for b in slice_boxes] for n, slice_boxes in enumerate(boxes) if slice_boxes} == {
        index: [pytest.approx(index)] for index in range(5, 13)
    }
    assert [n for n, slice_boxes in enumerate(boxes) if any(b.bridges_gap for b in slice_boxes)] == [8, 9]


def test_tracking_covers_skipped_slices_and_two_limbs():
    detections = {index: [make_box(0), make_box(100)] if 6 <= index <= 15 else [] for index in range(0, 31, 3)}
    assert [len(slice_boxes) for slice_boxes in track_boxes(detections, 1, 0.5, TRACKING)] == [0] * 4 + [2] * 14 + [
        0
    ] * 13
    assert len(track_boxes({0: [make_box(0)]}, 1, 0.5, TRACKING)[0]) == 1


@pytest.mark.parametrize(
    ("slices", "confidence", "class_index", "is_retained"),
    [
        (range(80, 90), 0.7, 0, False),
        (range(80, 90), 0.95, 0, True),
        (range(80, 90), 0.7, 1, True),
        (range(45, 55), 0.7, 0, True),
        (range(30, 70), 0.7, 0, True),
    ],
    ids=["distant, low confidence", "distant, high confidence", "only track", "near", "a second limb"],
)
def test_tracking_drops_distant_low_confidence_tracks(slices, confidence, class_index, is_retained):
    detections = {index: [make_box(0)] if index < 40 else [] for index in range(100)}
    for index in slices:
        detections[index].append(make_box(100, confidence, class_index))
    boxes = track_boxes(detections, 2, 0.5, TRACKING.model_copy(update={"longest_span_mm": 120}))
    assert sum(map(len, boxes)) == 40 + is_retained * len(slices)


def test_plan_crops_merges_only_nearby_boxes(plans):
    plan = plans.configurations["auto"].levelset
    crops = plan_crops([make_box(10), make_box(25, class_index=1), make_box(400, class_index=2)], (512, 512), plan)
    assert [(crop.class_indices, crop.roi.shape) for crop in crops] == [((0, 1), (64, 64)), ((2,), (64, 64))]


def test_plan_crops_merges_all_boxes_above_limit(plans):
    boxes = [make_box(x % 480, class_index=x % 2, size=5) for x in range(2000)]
    (crop,) = plan_crops(boxes, (512, 512), plans.configurations["auto"].levelset)
    assert (crop.class_indices, crop.roi) == ((0, 1), PixelRoi(0, 0, 512, 64))


def test_find_uncertain_slices_ignores_gap_longer_than_adjacent_runs():
    contours = [[ContourStatistics(0, 100, 0)] if index in (0, 1, 8, 10, 11) else [] for index in range(12)]
    assert [entry.slice_index for entry in find_uncertain_slices([[]] * 12, contours)] == [9]


def test_crop_expands_until_it_contains_contour(plans):
    class ThresholdEnsemble:
        configuration, labels, pixels_per_batch = plans.configurations["auto"], plans.labels, 1 << 17
        size_multiple_px = 32

        def __call__(self, slices, phi_0, step_count):
            return [phi_0, 1 - 2 * slices[:, :1]]

    orientation = CanonicalOrientation((2, 1, 0), (False,) * 3, (2, 256, 256), (6, 6, 6))
    image = np.zeros((1, 256, 256), np.uint16)
    image[0, 5:15, 0:200] = 65535
    level_sets = Evolver(ThresholdEnsemble(), lambda _: image, orientation).evolve(
        {0: Initialization([make_box(0)]), 1: Initialization()}
    )
    label_indices = np.zeros((256, 256), np.uint8)
    paint_labels(level_sets[0], label_indices, plans.labels)
    np.testing.assert_array_equal(label_indices, image[0] > 0)
    assert level_sets[0][0].roi == PixelRoi(0, 3, 202, 17)  # Only the region near the contour is stored.
    assert level_sets[0][0].changed_fraction == pytest.approx(2000 / 2200)
    assert level_sets[1] == []


def test_paint_labels_selects_minimum_level_set(plans):
    roi, label_indices = PixelRoi(0, 0, 4, 1), np.zeros((1, 4), np.uint8)
    phis = np.float32([[[-0.9, -0.2, 0.1, 0.3]], [[-0.1, -0.5, -0.1, 0.2]]])
    paint_labels([LevelSet(index, roi, phi) for index, phi in enumerate(phis)], label_indices, plans.labels)
    assert label_indices.tolist() == [[1, 2, 2, 0]]


def test_postprocessing_retains_fragments_second_limbs_and_protected_components(plans):
    voxels = np.zeros((120, 20, 20), np.uint8)
    voxels[0:10, :10, :10] = voxels[60:70, :10, :10] = 1  # Two limbs of 8 mL.
    voxels[18:20, :2, :2] = 1  # A fragment, displaced by 18 mm.
    voxels[110:112, :2, :2] = voxels[100:102, 10:12, 15:17] = 1  # Two isolated components.
    voxels[14:16, 12:14, 5] = voxels[14:16, 12:14, 19] = 1  # A thin component, and a truncated one.
    voxels[115, 15, 15] = 2  # A class without post-processing.
    mask, rules = (
        make_volume(voxels.copy(), (2, 2, 2)),
        {"sacrum": PostprocessingPlan(smaller_than_ml=1, farther_than_mm=30, thinner_than_mm=3)},
    )
    components = remove_small_components(mask, plans.labels, rules, "axial", {0: np.arange(20)[None, None] == 15})
    voxels[110:112] = voxels[14:16, 12:14, 5] = 0
    _, component = sorted(components, key=lambda component: component.volume_ml)
    np.testing.assert_array_equal(mask.voxels, voxels)
    assert (component.class_name, component.volume_ml, component.centre_voxel[0]) == (
        "sacrum",
        pytest.approx(0.064),
        110,
    )


@pytest.mark.parametrize(
    ("offset", "size", "is_protected", "is_retained"),
    [(5, 3, False, False), (5, 9, False, True), (0, 3, False, True), (5, 3, True, True)],
    ids=["small", "large", "truncated", "protected"],
)
def test_postprocessing_removes_class_below_min_volume(plans, offset, size, is_protected, is_retained):
    voxels = np.zeros((20, 20, 20), np.uint8)
    voxels[offset : offset + size, 5 : 5 + size, 5 : 5 + size] = 1
    rules = {"sacrum": PostprocessingPlan(smaller_than_ml=9, farther_than_mm=30, thinner_than_mm=3, alone_under_ml=1)}
    mask = make_volume(voxels, (2, 2, 2))
    removed = remove_small_components(mask, plans.labels, rules, "axial", {0: np.array(is_protected)})
    assert (mask.voxels.any(), len(removed)) == (is_retained, not is_retained)


@pytest.mark.parametrize(
    ("outlier_label", "is_in_reference", "names", "expected"),
    [
        (1, False, "ab", ("sacrum",)),
        (1, True, "ab", ()),
        (1, False, "a", ("sacrum",)),
        (2, False, "ab", ("left_hip", "right_hip")),
    ],
)
def test_postprocessing_is_enabled_only_where_it_improves_validation_dice(
    plans, tmp_path, monkeypatch, outlier_label, is_in_reference, names, expected
):
    from helpers import read_voxels

    from gumpnet.reporting import NULL_REPORTER
    from gumpnet.training import validation

    predicted = np.zeros((60, 20, 20), np.uint8)
    predicted[:10, :10, :10], predicted[:10, 10:, 10:], predicted[58, 1, 1] = 1, 2, outlier_label
    reference = predicted.copy()
    reference[58, 1, 1] = is_in_reference
    mask = make_volume(predicted, (6, 6, 6))
    monkeypatch.setattr(
        validation,
        "Segmenter",
        lambda *_: SimpleNamespace(segment=lambda _: SimpleNamespace(label_indices=mask, uncertainty_features={})),
    )
    monkeypatch.setattr(validation, "collect_corrupted_samples", lambda *_: [])
    cases = [
        SimpleNamespace(name=name, channels=[tmp_path], label_file=tmp_path, unlabelled_classes=()) for name in names
    ]
    raw = SimpleNamespace(labels=plans.labels, cases=cases, load_case=lambda _: (None, reference))
    model = SimpleNamespace(metadata=SimpleNamespace(configuration=plans.configurations["auto"]))
    summary, cleaned, _ = validation.validate_model(model, raw, list(names), tmp_path, None, NULL_REPORTER)
    assert cleaned == expected
    # A single case selected the post-processing, so it is scored without it.
    assert (summary.compute_mean(plans.labels.classes[0])["Dice"] == 1) == (names == "ab")
    np.testing.assert_array_equal(read_voxels(tmp_path / "a.nii.gz"), reference if names == "ab" else predicted)


def test_extract_contours_follows_pixel_borders():
    (line,) = extract_contours(LevelSet(0, PixelRoi(10, 20, 14, 22), np.float32([[1, -1, -1, 1]] * 2)))
    assert [*line.min(axis=0), *line.max(axis=0)] == [11, 20, 13, 22]


def test_uncertain_slices_rank_gaps_then_unconverged_contours_then_low_confidence():
    boxes = [
        [make_box(0)],
        [make_box(0, 0.4)],
        [make_box(0)],
        [make_box(0)],
        [Box(0, make_box(0).corners, 0.9, True)],
        [make_box(0)],
        [make_box(0)],
        [],
    ]
    statistics = [(100, 0), (100, 0), (100, 0.3), (0, 0), (100, 0), (100, 0.05), (2, 0.9)]
    contours = [*([ContourStatistics(0, *state)] for state in statistics), []]
    assert [(entry.slice_index, entry.reason) for entry in find_uncertain_slices(boxes, contours)] == [
        (3, "gap in the track"),
        (4, "gap in the track"),
        (2, "contour still moving"),
        (1, "low confidence"),
    ]
