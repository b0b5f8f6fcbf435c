"""Seeded comparisons of the scores with `surface-distance` and with a distance transform, in 2D and 3D."""

from pathlib import Path

import numpy as np
import pytest
import surface_distance
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.evaluation.metrics import DISTANCES, SCORES
from gumpnet.evaluation.statistics import compute_estimates
from gumpnet.evaluation.summary import Summary, score_case
from gumpnet.imaging.volume import Grid, Volume

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LABELS = Labels.from_values([1]).model_copy(update={"ignore": 9})
SINGLETON_AXES = [0, 1, 2, None]
"""The stored axis of length 1 in a 2D image, or None for a volume."""


def score_masks(reference, predicted, spacing_mm, singleton_axis=None, tolerance_mm=2, rotation=None):
    if singleton_axis is not None:
        reference, predicted = (np.expand_dims(mask, singleton_axis) for mask in (reference, predicted))
        spacing_mm = np.insert(spacing_mm, singleton_axis, 7)
    affine = np.diag([*spacing_mm, 1.0])
    if rotation is not None:
        affine[:3, :3] = rotation @ affine[:3, :3]
    volume = Volume(np.uint8(reference), Grid(reference.shape, affine))
    scores = score_case(volume, np.uint8(predicted), LABELS, Path(), Path(), tolerance_mm)
    return scores.get_all_metrics(LABELS.classes[0])


def sample_masks(seed, singleton_axis):
    """Return two overlapping masks of blobs that reach the border, and an anisotropic spacing."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(12, 24, 3) if singleton_axis is None else rng.integers(30, 70, 2)
    common, *noises = (ndimage.gaussian_filter(rng.normal(size=shape), 3) for _ in range(3))
    fields = [common + rng.uniform(0.3, 1) * noise for noise in noises]
    masks = [field > np.quantile(field, rng.uniform(0.4, 0.8)) for field in fields]
    return *masks, rng.uniform(0.4, 2.5, len(shape))


@pytest.mark.parametrize("singleton_axis", SINGLETON_AXES)
@pytest.mark.parametrize("seed", range(12))
def test_scores_match_surface_distance(seed, singleton_axis):
    reference, predicted, spacing_mm = sample_masks(seed, singleton_axis)
    tolerance_mm, rotation = seed % 4, Rotation.random(rng=seed).as_matrix() if seed % 3 else None
    actual = score_masks(reference, predicted, spacing_mm, singleton_axis, tolerance_mm, rotation)
    distances = surface_distance.compute_surface_distances(reference, predicted, spacing_mm)
    assert actual["Dice"] == pytest.approx(surface_distance.compute_dice_coefficient(reference, predicted))
    expected = surface_distance.compute_surface_dice_at_tolerance(distances, tolerance_mm)
    assert actual["surface_dice"] == pytest.approx(expected, abs=1e-6)
    # That package measures between voxel corners, each of which is half a diagonal from a surface voxel's centre.
    diagonal_mm = np.linalg.norm(spacing_mm)
    assert actual["HD"] == pytest.approx(surface_distance.compute_robust_hausdorff(distances, 100), abs=diagonal_mm)
    # It also weights by area, whereas each surface voxel counts once here.
    expected = surface_distance.compute_robust_hausdorff(distances, 95)
    assert actual["HD95"] == pytest.approx(expected, abs=diagonal_mm, rel=0.2)
    areas = [distances[f"surfel_areas_{name}"].sum() for name in ("gt", "pred")]
    expected = np.average(surface_distance.compute_average_surface_distance(distances), weights=areas)
    assert actual["ASSD"] == pytest.approx(expected, abs=diagonal_mm / 4, rel=0.15)


@pytest.mark.parametrize("singleton_axis", SINGLETON_AXES)
@pytest.mark.parametrize("seed", range(12))
def test_distances_equal_those_of_distance_transform(seed, singleton_axis):
    *masks, spacing_mm = sample_masks(seed, singleton_axis)
    surfaces = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
    directed = [ndimage.distance_transform_edt(~a, spacing_mm)[b] for a, b in (surfaces, surfaces[::-1])]
    pooled = np.concatenate(directed)
    expected = pooled.max(), max(np.percentile(each, 95) for each in directed), pooled.mean()
    actual = score_masks(*masks, spacing_mm, singleton_axis)
    assert [actual[key] for key in DISTANCES] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("singleton_axis", [0, 1, 2])
def test_empty_2d_mask_scores_diagonal_without_thickness(singleton_axis):
    full, empty = np.ones((30, 20)), np.zeros((30, 20))
    for masks in ((full, empty), (empty, full)):
        actual = score_masks(*masks, (1, 2), singleton_axis)
        assert [actual[key] for key in (*SCORES, "surface_dice")] == pytest.approx([0, 0, 50, 50, 50, 0])
    assert np.isnan([score_masks(empty, empty, (1, 2), singleton_axis)[key] for key in SCORES]).all()


def test_faces_towards_unlabelled_slices_are_not_surface():
    rows, columns = np.indices((80, 80))
    reference, predicted = (np.hypot(rows - 40, columns - centre) <= 30 for centre in (37, 42))
    sparse = np.full((80, 80, 5), IGNORED)
    sparse[..., 2] = reference
    actual = score_masks(sparse, np.dstack([predicted] * 5), (1, 1, 1))
    expected = score_masks(reference, predicted, (1, 1), 2)
    assert [actual[key] for key in SCORES] == pytest.approx([expected[key] for key in SCORES])
    assert actual["surface_dice"] == pytest.approx(expected["surface_dice"], abs=0.05)


def test_scribble_inside_unlabelled_voxels_is_scored_by_its_outline():
    reference = np.full((9, 9, 9), IGNORED)
    reference[2:7, 4, 4] = 1
    actual = score_masks(reference, np.ones((9, 9, 9)), (1, 1, 1))
    assert [actual[key] for key in (*SCORES, "surface_dice")] == [1, 1, 0, 0, 0, 1]


def test_false_lesions_are_averaged_over_cases_in_which_class_is_labelled():
    empty = Volume(np.zeros((3, 3, 3), np.uint8), Grid((3, 3, 3), np.eye(4)))
    cases = [
        score_case(empty, empty.voxels + value, LABELS, Path(), Path(), 2, unlabelled_classes)
        for value, unlabelled_classes in ((1, ()), (0, ()), (1, LABELS.classes))
    ]
    estimate = compute_estimates(Summary(LABELS, cases))["1"]["false_lesions"]
    assert (estimate.cases, estimate.value) == (2, 0.5)
