"""Fit the weights of the features that propagate a scribble, on four types of task.

They are a model's validation masks against the reference, and against its morphological closing; perturbed copies of
the reference; and empty masks.

python benchmarks/stroke_cues.py RAW/DATASET FOLD/validation [RAW/DATASET FOLD/validation ...]
"""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage, optimize, special
from true_strokes import simulate_stroke

from gumpnet.data.dataset import open_dataset
from gumpnet.imaging.io.reader import read_labels
from gumpnet.imaging.orientation import PLANE_ACROSS_AXIS, CanonicalOrientation
from gumpnet.imaging.overlap import compute_dice
from gumpnet.imaging.volume import Grid, find_nonzero_extent
from gumpnet.review.scribbles import WEIGHT_BY_FEATURE, Scribble, ScribbleRegion, propagate_scribble
from gumpnet.review.shapes import rasterize_brush

CASE_COUNT, CLASS_COUNT, STROKE_COUNT, SAMPLE_COUNT, MAX_SIZE_VOXELS = 3, 2, 4, 3000, 160


def perturb_mask(reference, spacing_mm, rng):
    """Add and remove blobs of about a third of the size of the structure in `reference`."""
    voxel_mm3 = np.prod(spacing_mm)
    size_mm = (reference.sum() * voxel_mm3) ** (1 / 3)
    coarse = rng.normal(size=np.ceil(reference.shape * spacing_mm / (size_mm / 3)).astype(int) + 1)
    noise = ndimage.zoom(coarse, np.divide(reference.shape, coarse.shape), order=1)
    smooth = ndimage.gaussian_filter(reference.astype(np.float32), size_mm / 12 / spacing_mm)
    return np.where(np.abs(noise) > 0.5, smooth > 0.4 * smooth.max() * np.exp(1.5 * noise), reference)


def close_mask(reference, spacing_mm):
    """Fill the concavities of `reference`, as another labelling convention might."""
    radius_mm = (reference.sum() * np.prod(spacing_mm)) ** (1 / 3) / 4
    dilated = ndimage.distance_transform_edt(~reference, spacing_mm) <= radius_mm
    return reference | (ndimage.distance_transform_edt(dilated, spacing_mm) > radius_mm)


def generate_tasks(dataset: Path, drafts: Path, rng):
    """Yield the channels, grid, draft and reference, cropped around one class."""
    raw = open_dataset(dataset)
    for case in [case for case in raw.cases if (drafts / f"{case.name}{case.mask_suffix}").is_file()][:CASE_COUNT]:
        channels, label_indices = raw.load_case(case)
        draft = raw.labels.to_label_indices(read_labels(drafts / f"{case.name}{case.mask_suffix}").voxels)
        for label_index in rng.permutation(np.unique(label_indices)[1:])[:CLASS_COUNT]:
            roi = tuple(
                slice(max(s.start - 24, 0), s.stop + 24) for s in find_nonzero_extent(label_indices == label_index)
            )
            steps = [-(-size // MAX_SIZE_VOXELS) for size in label_indices[roi].shape]
            roi = tuple(slice(span.start, span.stop, step) for span, step in zip(roi, steps, strict=True))
            reference = label_indices[roi] == label_index
            grid = Grid(reference.shape, channels[0].grid.voxel_to_ras_mm @ np.diag([*steps, 1]))
            predicted, images = draft[roi] == label_index, [volume.voxels[roi].copy() for volume in channels]
            yield images, grid, predicted, reference
            yield images, grid, predicted, close_mask(reference, grid.spacing_mm)
            yield images, grid, perturb_mask(reference, grid.spacing_mm, rng), reference
            yield images, grid, np.zeros_like(reference), reference


def apply_strokes(channels, grid, predicted, reference, rng, samples):
    """Return Dice before and after the strokes. Each adds its features, targets and weights to `samples`."""
    predicted, before = predicted.copy(), compute_dice(predicted, reference)
    planes = PLANE_ACROSS_AXIS if grid.spacing_mm.max() < 4 * grid.spacing_mm.min() else ["axial"]
    for _ in range(STROKE_COUNT):
        if not (stroke := simulate_stroke(predicted, reference, grid, planes, rng.uniform(0.3, 0.7))):
            break
        orientation = CanonicalOrientation.from_grid(grid, stroke.plane)
        brush_mask = rasterize_brush(stroke.points, stroke.radius_mm, orientation.shape[1:], orientation.spacing_mm[1:])
        scribble = Scribble(stroke.index, brush_mask, stroke.radius_mm, orientation.spacing_mm)
        region = ScribbleRegion(scribble, [orientation.get_view(voxels) for voxels in channels])
        is_correct, target = (
            orientation.get_view(mask)[region.sampling_grid] != stroke.erase for mask in (predicted, reference)
        )
        features = np.stack(np.broadcast_arrays(*region.compute_features(is_correct).values()), axis=-1)[~is_correct]
        if len(features):
            sample_indices, is_wrong = rng.integers(len(features), size=SAMPLE_COUNT), target[~is_correct]
            samples.append(
                (
                    features[sample_indices],
                    is_wrong[sample_indices],
                    np.full(SAMPLE_COUNT, 1 / max(is_wrong.mean(), 0.01)),
                )
            )
        roi, binary_mask = propagate_scribble(region, is_correct, ~is_correct)
        orientation.get_view(predicted)[roi][binary_mask] = not stroke.erase
        orientation.get_view(predicted)[stroke.index][brush_mask] = not stroke.erase
    return before, compute_dice(predicted, reference)


def fit_logistic_regression(samples) -> list[float]:
    features, is_wrong, weights = (np.concatenate(part).astype(float) for part in zip(*samples, strict=True))

    def compute_loss(coefficients):
        log_odds, fractions = features @ coefficients, weights / weights.sum()
        return fractions @ (np.logaddexp(0, log_odds) - is_wrong * log_odds), (
            fractions * (special.expit(log_odds) - is_wrong)
        ) @ features

    return optimize.minimize(compute_loss, np.zeros(features.shape[1]), jac=True).x.round(2).tolist()


def fit_weights(all_tasks, round_count=2):
    for _ in range(round_count):
        samples, rng = [], np.random.default_rng(0)
        scores = np.reshape([apply_strokes(*task, rng, samples) for task in all_tasks], (-1, 4, 2)).mean(axis=0)
        print(f"{WEIGHT_BY_FEATURE}\nDice before and after, for each kind of task: {scores.round(3).tolist()}")
        WEIGHT_BY_FEATURE.update(zip(WEIGHT_BY_FEATURE, fit_logistic_regression(samples), strict=True))


if __name__ == "__main__":
    directories, rng = list(map(Path, sys.argv[1:])), np.random.default_rng(0)
    fit_weights(
        [task for pair in zip(directories[::2], directories[1::2], strict=True) for task in generate_tasks(*pair, rng)]
    )
