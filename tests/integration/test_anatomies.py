"""Types of anatomy that boxes alone cannot segment. The plans are the planner's, with shorter schedules."""

import json

import numpy as np
import pytest
from helpers import (
    compute_dice,
    edit_json,
    get_fold_directory,
    get_plans_file,
    load_json,
    make_volume,
    read_voxels,
    run_gump,
)
from scipy import ndimage

from gumpnet.api import load_model
from gumpnet.imaging.io.nifti import save_nifti

pytestmark = pytest.mark.slow
SPACING_MM = (3, 3, 6)


def compute_radius_mm(shape, centre_mm):
    axes = np.ogrid[tuple(map(slice, shape))]
    return np.sqrt(sum((axis * mm - centre) ** 2 for axis, mm, centre in zip(axes, SPACING_MM, centre_mm, strict=True)))


def create_body(shape, rng):
    return (compute_radius_mm((*shape[:2], 1), (96, 96, 0)) < 88) * rng.normal(100, 6, shape)


def create_scattered_lesions(rng):
    """Create eight lesions of 18 mm, spread over 300 mm."""
    image = create_body((64, 64, 50), rng)
    mask = sum(compute_radius_mm(image.shape, (*rng.uniform(50, 140, 2), z)) < 9 for z in np.arange(8) * 36 + 24)
    return image - 45 * mask, mask


def create_nested_rings(rng):
    """The core is as bright as the tissue around the rings."""
    image = create_body((64, 64, 10), rng)
    mask = np.searchsorted([-42, -30, -18], -compute_radius_mm(image.shape, (*rng.uniform(75, 115, 2), 27)))
    return image + np.array([0, 60, -50, 0])[mask], mask


def create_bright_target(rng):
    """A hot spot, beside unlabelled spots that are as far above the 99.5th percentile for a window that clips."""
    image = create_body((64, 64, 16), rng)
    centres_mm = rng.permutation([(60, 70), (130, 70), (95, 135)]) + rng.uniform(-12, 12, (3, 2))
    mask, *others = (compute_radius_mm(image.shape, (*centre_mm, rng.uniform(20, 70))) < 9 for centre_mm in centres_mm)
    assert (mask + sum(others)).mean() < 0.005
    return image + 1500 * mask + 150 * sum(others), mask


def create_many_cells(rng):
    """Create 36 adjacent tiles."""
    image, rows, columns = create_body((64, 64, 6), rng), *np.indices((64, 64)) - rng.integers(12, 17, (2, 1, 1))
    mask = ((rows // 6) * 6 + columns // 6 + 1) * (np.maximum(rows, columns) < 36) * (np.minimum(rows, columns) >= 0)
    mask = np.repeat(mask[..., None], 6, axis=2)
    return image + np.r_[0, 60 + np.arange(36) * 11 % 36 * 15][mask], mask


def write_dataset(root, create_phantom, labels, count=4, **metadata):
    raw = root / "raw/Dataset001_Phantoms"
    for seed in range(count):
        image, mask = create_phantom(np.random.default_rng(seed))
        save_nifti(make_volume(image.astype(np.float32), SPACING_MM), raw / f"imagesTr/case{seed}_0000.nii.gz")
        save_nifti(make_volume(mask.astype(np.uint8), SPACING_MM), raw / f"labelsTr/case{seed}.nii.gz")
    (raw / "dataset.json").write_text(json.dumps({"channel_names": {"0": "MRI"}, "labels": labels, **metadata}))
    return raw


def train_and_predict(root, create_phantom, labels, detector_steps=190, **metadata):
    """Return the reference and the predicted mask of a held-out phantom."""
    write_dataset(root, create_phantom, labels, **metadata)
    run_gump(root, "plan_and_preprocess", "-d", 1)
    with edit_json(get_plans_file(root)) as plans:
        auto = plans["configurations"]["auto"]
        auto["detector"]["cpu"].update(epochs=1, steps_per_epoch=detector_steps, batch_size=4)
        auto["levelset"]["cpu"].update(epochs=1, steps_per_epoch=40, batch_size=4)
        auto["atlases"] = None
    run_gump(root, "train", "-d", 1, "-device", "cpu")
    image, truth = create_phantom(np.random.default_rng(100))
    save_nifti(make_volume(image.astype(np.float32), SPACING_MM), root / "in/scan.nii.gz")
    run_gump(root, "predict", "-i", root / "in", "-o", root / "out", "--save_probabilities", "--preview", "--mesh")
    return truth, read_voxels(root / "out/scan.nii.gz")


def test_segments_scattered_lesions(tmp_path):
    truth, predicted = train_and_predict(tmp_path, create_scattered_lesions, {"lesion": 1})
    components, count = ndimage.label(truth)
    assert count == 8
    assert min(ndimage.mean(predicted, components, range(1, 9))) > 0.5
    assert compute_dice(truth > 0, predicted > 0) > 0.8
    assert load_json(get_plans_file(tmp_path))["configurations"]["auto"]["clean_up"] == {}
    assert (
        not load_model(get_fold_directory(tmp_path))
        .segment(tmp_path / "in/scan.nii.gz")
        .segmentation.removed_components
    )


def test_segments_nested_rings(tmp_path):
    truth, predicted = train_and_predict(tmp_path, create_nested_rings, {"outer": 1, "inner": 2, "cavity": 3})
    assert min(compute_dice(truth == value, predicted == value) for value in (1, 2, 3)) > 0.85


def test_segments_bright_target(tmp_path):
    truth, predicted = train_and_predict(tmp_path, create_bright_target, {"hot": 1}, detector_steps=400)
    assert compute_dice(truth > 0, predicted > 0) > 0.8


def test_many_classes_share_a_few_level_sets(tmp_path):
    truth, predicted = train_and_predict(
        tmp_path, create_many_cells, {f"cell{n}": n for n in range(1, 37)}, detector_steps=300
    )
    assert min(compute_dice(truth == value, predicted == value) for value in range(1, 37)) > 0.8
    shared_by = load_json(get_plans_file(tmp_path))["configurations"]["auto"]["levelset"]["shared_by"]
    assert len(shared_by) == 8
    for names in shared_by:
        group_mask = np.isin(truth, [int(name.removeprefix("cell")) for name in names])
        assert ndimage.label(group_mask)[1] == len(names)


def test_segments_overlapping_regions(tmp_path):
    regions = {"whole": [1, 2, 3], "core": [2, 3], "centre": 3}
    truth, predicted = train_and_predict(tmp_path, create_nested_rings, regions, regions_class_order=[1, 2, 3])
    assert min(compute_dice(truth == value, predicted == value) for value in (1, 2, 3)) > 0.85
    summary = load_json(get_fold_directory(tmp_path) / "validation/summary.json")["mean"]
    assert list(summary) == ["(1, 2, 3)", "(2, 3)", "3"]
    assert summary["(1, 2, 3)"]["n_ref"] > summary["(2, 3)"]["n_ref"] > summary["3"]["n_ref"]
    probabilities = np.load(tmp_path / "out/scan.npz")["probabilities"].T
    for index, min_value in enumerate((1, 2, 3)):
        assert compute_dice(probabilities[..., index] > 0.5, truth >= min_value) > 0.85
    whole = load_model(get_fold_directory(tmp_path)).segment(tmp_path / "in/scan.nii.gz").measurements[0]
    assert whole.volume_ml == pytest.approx(np.count_nonzero(predicted) * np.prod(SPACING_MM) / 1000)


def test_atlases_initialize_selected_classes_and_are_not_exported_by_default(tmp_path):
    raw = write_dataset(tmp_path, create_nested_rings, {"outer": 1, "inner": 2, "cavity": 3}, count=3)
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1)
    with edit_json(get_plans_file(tmp_path)) as plans:
        for stage in ("detector", "levelset"):
            plans["configurations"]["auto"][stage]["cpu"].update(epochs=1, steps_per_epoch=5, batch_size=2)
    assert "initialized from atlases: outer, inner, cavity" in run_gump(tmp_path, "train", "-d", 1, "-f", "all")
    run_gump(tmp_path, "train", "-d", 1, "-f", "all", "--stage", "levelset", "--seed", 1, "--overwrite")
    (weights,) = get_fold_directory(tmp_path, "all").glob("weights-*")
    assert b"case0" not in weights.read_bytes()
    image, truth = create_nested_rings(np.random.default_rng(100))
    save_nifti(make_volume(image.astype(np.float32), SPACING_MM), tmp_path / "in/scan.nii.gz")
    run_gump(tmp_path, "atlas", "-d", 1, "-i", tmp_path / "in", "-o", tmp_path / "atlas")
    raw.rename(tmp_path / "gone")
    run_gump(tmp_path, "predict", "-i", tmp_path / "in", "-o", tmp_path / "out")
    trained, atlas = (
        np.mean([compute_dice(truth == n, read_voxels(tmp_path / directory / "scan.nii.gz") == n) for n in (1, 2, 3)])
        for directory in ("out", "atlas")
    )
    assert trained > max(0.6, atlas - 0.005)
    assert "--with-scans" in run_gump(tmp_path, "export", "-d", 1, "-o", tmp_path / "model.zip", expect=1)
    assert not (tmp_path / "model.zip").exists()
    run_gump(tmp_path, "export", "-d", 1, "-o", tmp_path / "model.zip", "--with-scans")
