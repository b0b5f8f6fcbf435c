import numpy as np
import pytest
import torch
from helpers import edit_json, get_plans_file, make_dataset, run_gump
from scipy import ndimage

from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import open_prepared_dataset
from gumpnet.training.augmentation import appearance, intensity
from gumpnet.training.augmentation.spatial import WarpSampler
from gumpnet.training.sampling import detector as detector_sampling
from gumpnet.training.sampling.detector import DetectorSampler
from gumpnet.training.sampling.level_sets import LevelSetSampler

NO_INTENSITY_AUGMENTATION = {"scanner": False, "ct_anatomy": False}


def create_batch_function(root, sampler_class, augmentation=None, **levelset):
    with edit_json(get_plans_file(root)) as plans:
        plans["configurations"]["auto"]["levelset"].update(levelset)
        plans["configurations"]["auto"]["augmentation"].update(augmentation or {})
    prepared = open_prepared_dataset(DataDirectories.from_root(root), "1", "auto")
    sampler = sampler_class(list(prepared.cached.values()), prepared.configuration, prepared.raw.labels)
    return lambda seed, indices: sampler.prepare_batch(sampler.sample_batch(seed, indices), torch.device("cpu"))


def get_corners(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max(), rows.max()]


def test_boxes_match_warped_masks_and_mirroring_preserves_laterality(planned):
    batch = create_batch_function(planned, LevelSetSampler, patch_px=None, box_shift_px=0, wrong_box_rate=0)(
        0, range(60)
    )
    errors_px = []
    for binary_masks, phi_0 in zip(batch["binary_masks"].numpy(), batch["phi_0"].numpy(), strict=True):
        errors_px += [
            np.subtract(get_corners(m), get_corners(phi < 0))
            for m, phi in zip(binary_masks, phi_0, strict=True)
            if m.sum() > 20
        ]
        assert not binary_masks[1][:, :28].any()
        assert not binary_masks[2][:, 36:].any()
    assert len(errors_px) > 60
    assert np.abs(errors_px).max() <= 2
    assert np.abs(np.mean(errors_px, axis=0)).max() < 0.4


def test_detector_sampler_oversamples_small_boxes(planned, monkeypatch):
    def compute_mean_width(probability):
        monkeypatch.setattr(detector_sampling, "_SMALL_BOX_PROBABILITY", probability)
        monkeypatch.setattr(detector_sampling, "_FOREGROUND_PROBABILITY", 0)
        return create_batch_function(planned, DetectorSampler, NO_INTENSITY_AUGMENTATION)(0, range(200))[
            "target_boxes"
        ][:, 4].mean()

    assert compute_mean_width(1) < 0.97 * compute_mean_width(0)


def test_detector_boxes_enclose_bone_with_correct_laterality(planned):
    batch = create_batch_function(planned, DetectorSampler, NO_INTENSITY_AUGMENTATION)(0, range(40))
    targets = batch["target_boxes"].numpy()
    assert (np.diff(targets[:, 0]) >= 0).all()
    assert targets[targets[:, 1] == 1, 2].mean() > 0.6 > 0.4 > targets[targets[:, 1] == 2, 2].mean()
    max_intensities = []
    for index, _, x, y, width, height in targets * [1, 1, 64, 64, 64, 64]:
        rows, columns = (slice(int(c - s / 2), int(c + s / 2) + 1) for c, s in ((y, height), (x, width)))
        max_intensities.append(batch["slices"][int(index), 0, rows, columns].max())
    assert np.percentile(max_intensities, 10) > 0.35  # Soft tissue is near 0.2.


def test_sample_depends_only_on_seed_and_index(planned):
    sample_batch = create_batch_function(planned, LevelSetSampler)
    full_batch, shard, other = sample_batch(1, range(6)), sample_batch(1, range(3, 6)), sample_batch(2, range(6))
    for key in full_batch:
        torch.testing.assert_close(full_batch[key][3:], shard[key])
    assert not torch.equal(full_batch["slices"], other["slices"])


def test_false_boxes_initialize_absent_classes(planned):
    batch = create_batch_function(planned, LevelSetSampler, wrong_box_rate=1)(0, range(20))
    is_false_box = (batch["phi_0"].amin(dim=(2, 3)) < 0.5) & ~batch["binary_masks"].any(dim=(2, 3))
    assert is_false_box.any(dim=1).all()


def test_valid_mask_excludes_ignored_voxels(tmp_path):
    make_dataset(tmp_path, 2, {"ignore": 9, "left_hip": 2, "right_hip": 3}, (0, 9, 2, 3))
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1)
    batch = create_batch_function(tmp_path, LevelSetSampler)(0, range(20))
    assert batch["binary_masks"].shape[1] == 2
    assert batch["valid_mask"].float().mean() == pytest.approx(0.99, abs=0.009)


def test_distractors_preserve_foreground_and_density_preserves_soft_tissue():
    foreground_mask = np.zeros((64, 64), bool)
    foreground_mask[20:40, 20:40] = True
    image = np.where(foreground_mask, 0.6, 0.12).astype(np.float32)[None]
    for seed in range(10):
        distracted = image.copy()
        appearance.add_distractors(distracted, foreground_mask, np.random.default_rng(seed))
        np.testing.assert_array_equal(distracted[0, foreground_mask], image[0, foreground_mask])
        assert distracted.sum() > image.sum()
        changed = image.copy()
        appearance.change_density(changed, foreground_mask, np.random.default_rng(seed))
        assert changed[0, 20, 30] != image[0, 20, 30]
        np.testing.assert_allclose(changed[0, :10], 0.12, atol=0.03)


def test_simulated_anatomy_has_no_boxes(planned, monkeypatch):
    monkeypatch.setattr("gumpnet.training.sampling.detector._OTHER_ANATOMY_PROBABILITY", 1)
    batch = create_batch_function(planned, DetectorSampler)(0, range(20))
    assert not len(batch["target_boxes"])
    assert batch["slices"].amax(dim=(1, 2, 3)).median() > 0.5


def test_metal_is_brighter_than_bone_and_low_resolution_preserves_position():
    for seed in range(10):
        image = np.full((2, 64, 64), 0.2, np.float32)
        appearance.add_metal(image, np.zeros((64, 64), bool), 2.0, np.random.default_rng(seed))
        assert image.max() > 1 > 0.3 > np.median(image)
    image = np.zeros((1, 60, 60), np.float32)
    image[0, 19:31, 10:41] = 1
    appearance.simulate_low_resolution(image, 3)
    np.testing.assert_allclose(get_corners(image[0] > 0.5), [10, 19, 40, 30], atol=1)
    assert 0.1 < image[0, 18, 20] < 0.9


def test_intensity_augmentation_applies_given_parameters():
    before = torch.rand(3, 4, 32, 32) / 2 + 0.25
    parameters = {
        "noise_seed": torch.tensor([1, 2, 3]),
        "noise_std": torch.tensor([0.02, 0, 0]),
        "blur": torch.tensor([[0, 1], [1, 0.8], [0, 1]]),
        "gammas": torch.tensor([[1, 1], [1, 1], [1, 2.0]]),
        "gains": torch.tensor([[1, 1], [1, 1], [1.1, 1]]),
    }
    intensity.apply_intensity_augmentation(after := before.clone(), parameters)
    assert (after - before)[0].std() == pytest.approx(0.02, rel=0.05)
    np.testing.assert_allclose(after[1], ndimage.gaussian_filter(before[1], (0, 0.8, 0.8), mode="nearest"), atol=1e-3)
    torch.testing.assert_close(after[2, ::2], before[2, ::2] * 1.1)
    torch.testing.assert_close(after[2, 1::2], before[2, 1::2] ** 2)


def test_dense_head_labels_align_with_warped_image(planned):
    batch = create_batch_function(
        planned, DetectorSampler, NO_INTENSITY_AUGMENTATION | {"elastic": 0.1, "metal_rate": 0}
    )(0, range(30))
    image, foreground_mask = batch["slices"][:, 0].numpy(), batch["label_indices"].numpy() > 0
    intensity_by_shift = {shift: np.roll(image, shift, (1, 2))[foreground_mask].mean() for shift in np.ndindex(2, 2)}
    intensity_by_shift |= {
        (-y, -x): np.roll(image, (-y, -x), (1, 2))[foreground_mask].mean() for y, x in intensity_by_shift
    }
    assert max(intensity_by_shift, key=intensity_by_shift.get) == (0, 0)


def test_elastic_warp_bends_lines_and_transforms_points(plans):
    def measure_curvature_px(elastic):
        np.random.seed(0)
        warp_sampler = WarpSampler(
            plans.configurations["auto"].augmentation.model_copy(update={"elastic": elastic}), 64
        )
        warps = [warp_sampler.sample(np.array([50.0, 40]), flipped) for flipped in (False, True) * 5]
        for warp in warps:
            np.testing.assert_allclose(
                warp.transform_points(warp.coordinates[[10, 40], [50, 20]]), [[50.5, 10.5], [20.5, 40.5]], atol=0.5
            )
        return max(np.abs(w.coordinates[0] + w.coordinates[60] - 2 * w.coordinates[30]).max() for w in warps)

    assert measure_curvature_px(0) < 0.01 < 1 < measure_curvature_px(0.05)


def test_bias_field_is_smooth_and_equal_across_slices():
    image = np.ones((2, 64, 64), np.float32)
    appearance.add_bias_field(image, 0.15, np.random.default_rng(0))
    assert np.ptp(image) > 0.1 > 3 * np.abs(np.diff(image)).max()
    np.testing.assert_array_equal(*image)
