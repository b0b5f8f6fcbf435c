import math

import numpy as np
import pytest
import torch
from helpers import load_json, make_dataset, make_volume, run_gump
from scipy import ndimage

from gumpnet.imaging.io.nifti import save_nifti


@pytest.fixture
def evaluate(tmp_path):
    def run_evaluate(*pairs, spacing_mm=(1, 1, 1), options=()):
        for index, masks in enumerate(pairs):
            for directory, mask in zip(("reference", "predicted"), masks, strict=True):
                save_nifti(make_volume(np.uint8(mask), spacing_mm), tmp_path / directory / f"{index}.nii.gz")
        run_evaluate.text = run_gump(
            tmp_path, "evaluate", "-r", tmp_path / "reference", "-p", tmp_path / "predicted", *options
        )
        return load_json(tmp_path / "predicted/summary.json")

    return run_evaluate


def make_mask(*regions, value=1):
    mask = np.zeros((12, 12, 12), np.uint8)
    for region in regions:
        mask[region] = value
    return mask


def get_scores(metrics):
    return [metrics[key] for key in ("Dice", "IoU", "HD", "HD95", "ASSD")]


def test_surface_distances_use_voxel_spacing(evaluate):
    summary = evaluate((make_mask((0, 0, 0)), make_mask((6, 0, 2))), spacing_mm=(0.5, 1, 2))
    assert get_scores(summary["mean"]["1"]) == pytest.approx([0, 0, 5, 5, 5])


def test_metrics_of_line_with_one_outlier(evaluate):
    summary = evaluate((make_mask(np.s_[0:4, 0, 0]), make_mask(np.s_[0:4, 0, 0], (9, 0, 0))))
    # One of five distances is 6, and all four the other way are 0.
    assert get_scores(summary["mean"]["1"]) == pytest.approx([8 / 9, 4 / 5, 6, 0.8 * 6, 6 / 9])
    assert get_scores(summary["slice_mean"]["1"]) == pytest.approx(get_scores(summary["mean"]["1"]))
    counts = {
        key: summary["metric_per_case"][0]["metrics"]["1"][key] for key in ("TP", "FP", "FN", "TN", "n_pred", "n_ref")
    }
    assert counts == {"TP": 4, "FP": 1, "FN": 0, "TN": 12**3 - 5, "n_pred": 5, "n_ref": 4}
    assert summary["foreground_mean"]["Dice"] == pytest.approx(8 / 9)
    assert "0.8889" in evaluate.text


def test_slice_means_include_slices_where_either_mask_has_class(evaluate):
    summary = evaluate((make_mask((1, 1, 2), (1, 1, 5), (1, 1, 8)), make_mask((1, 1, 2), (1, 4, 5))))
    distance = (0 + 3 + math.hypot(12, 12)) / 3
    assert get_scores(summary["slice_mean"]["1"]) == pytest.approx([1 / 3, 1 / 3, distance, distance, distance])


def test_empty_masks_score_zero_or_nan(evaluate):
    summary = evaluate(
        (make_mask((1, 1, 1)), make_mask()), (make_mask(), make_mask()), (make_mask(), make_mask((1, 1, 1), value=7))
    )
    diagonal = 12 * math.sqrt(3)
    assert (
        get_scores(summary["mean"]["1"]) == get_scores(summary["mean"]["7"]) == pytest.approx([0, 0, *[diagonal] * 3])
    )
    assert np.isnan(get_scores(summary["metric_per_case"][1]["metrics"]["1"])).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_monai(evaluate, seed, monkeypatch):
    # MONAI 1.6 uses this decorator, which torch has removed.
    monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    from monai import metrics as monai

    rng, spacing_mm = np.random.default_rng(seed), (0.7, 0.9, 2.5)
    common_noise = ndimage.gaussian_filter(rng.normal(size=(40, 36, 8)), 2)
    masks = [common_noise + 0.5 * ndimage.gaussian_filter(rng.normal(size=common_noise.shape), 2) > 0 for _ in range(2)]
    summary = evaluate(masks, spacing_mm=spacing_mm)
    volumes = [torch.from_numpy(mask)[None, None] for mask in masks]
    slices = [tensor[0].permute(3, 0, 1, 2) for tensor in volumes]
    for key, pair, spacing in (("mean", volumes, spacing_mm), ("slice_mean", slices, spacing_mm[:2])):
        expected = [
            monai.compute_dice(*pair),
            monai.compute_iou(*pair),
            monai.compute_hausdorff_distance(*pair, True, spacing=spacing),
            monai.compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing),
            monai.compute_average_surface_distance(*pair, True, symmetric=True, spacing=spacing),
        ]
        assert get_scores(summary[key]["1"]) == pytest.approx([value.mean().item() for value in expected], rel=1e-4)


def test_evaluate_handles_regions_ignore_label_and_markup_in_names(evaluate, tmp_path):
    name = "=1+1 [bold]<b>x\x1b[2J"
    make_dataset(tmp_path, 1, {name: [25, 26], "ignore": 9})
    reference = make_mask(np.s_[:2], value=25) + make_mask(np.s_[2:4], value=26) + make_mask(np.s_[4:6], value=9)
    summary = evaluate((reference, make_mask(np.s_[:6], value=25)), options=("-d", 1))
    assert get_scores(summary["mean"]["(25, 26)"]) == [1, 1, 0, 0, 0]
    assert summary["mean"]["(25, 26)"]["TN"] == 6 * 144
    assert summary["names"] == {"(25, 26)": name}
    assert r"=1+1 [bold]<b>x\x1b[2J" in evaluate.text


def test_evaluate_rejects_missing_or_misaligned_prediction(tmp_path):
    arguments = ("evaluate", "-r", tmp_path / "reference", "-p", tmp_path / "predicted")
    for file in ("reference/a", "reference/b", "predicted/a"):
        save_nifti(make_volume(make_mask((1, 1, 1))), tmp_path / f"{file}.nii.gz")
    assert "b.nii.gz has no prediction" in run_gump(tmp_path, *arguments, expect=1)
    save_nifti(make_volume(make_mask((1, 1, 1)), (1, 1, 2)), tmp_path / "predicted/b.nii.gz")
    assert "is not aligned with" in run_gump(tmp_path, *arguments, expect=1)
    assert not (tmp_path / "predicted/summary.json").exists()
