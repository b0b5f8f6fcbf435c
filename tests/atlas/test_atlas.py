"""`gump atlas`, and the classical contours of `gump predict`."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from atlas_phantoms import LABELS, create_phantom
from helpers import change_voxels, compute_dice, make_dataset, plan_short_training, read_voxels, run_gump, write_scan

from gumpnet.data.dataset import write_dataset_metadata
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.inference import classical
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.level_sets import compute_box_distance_px

SHAPE = (32, 32, 12)


@pytest.fixture
def run_atlas(tmp_path):
    """Runs the command on one deformed and biased phantom, from the atlas in `tmp_path`."""
    for name, volume in zip(("atlas", "labels"), create_phantom(SHAPE), strict=True):
        save_nifti(volume, tmp_path / f"{name}.nii.gz")
    for name, volume in zip(("in/scan", "truth"), create_phantom(SHAPE, 1, deformed=True, biased=True), strict=True):
        save_nifti(volume, tmp_path / f"{name}.nii.gz")

    def run_command(*arguments, expect=0):
        atlas_arguments = ("--atlas", tmp_path / "atlas.nii.gz", "--atlas-labels", tmp_path / "labels.nii.gz")
        call = ("atlas", "-i", tmp_path / "in", "-o", tmp_path / "out", *(() if "-d" in arguments else atlas_arguments))
        return run_gump(tmp_path, *call, *arguments, expect=expect)

    return run_command


def compute_mean_dice(predicted, truth, values=(1, 2, 3)):
    return np.mean(
        [compute_dice(predicted == value, truth == label_index) for label_index, value in enumerate(values, 1)]
    )


def test_each_method_segments_and_stale_masks_are_recomputed(run_atlas, mask, tmp_path):
    scores = {}
    for method in ("segmentation", "registration", "joint"):
        assert "1 written" in run_atlas("--method", method)
        scores[method] = compute_mean_dice(mask(), read_voxels(tmp_path / "truth.nii.gz"))
    assert scores["joint"] > scores["registration"] > 0.88
    assert scores["joint"] != scores["segmentation"] > 0.88
    assert "1 up to date" in run_atlas()
    change_voxels(tmp_path / "labels.nii.gz", lambda voxels: voxels * 50)
    assert "1 written" in run_atlas()
    assert np.unique(mask()).tolist() == [0, 50, 100, 150]
    change_voxels(tmp_path / "out/scan.nii.gz", lambda voxels: voxels * 0)
    assert "was edited" in run_atlas(expect=1)


def test_unaligned_scan_is_registered_and_saved_transform_maps_to_atlas(run_atlas, mask, tmp_path):
    rigid_transform = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(z=0.3) * 1.1, [200, -90, 500])
    for name in ("in/scan", "truth"):
        image = nibabel.load(tmp_path / f"{name}.nii.gz").as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
        nibabel.save(
            nibabel.Nifti1Image(np.asarray(image.dataobj), rigid_transform @ image.affine), tmp_path / f"{name}.nii.gz"
        )
    run_atlas("--save-transform", "--save-bias", "--save-energy")
    truth, fields = read_voxels(tmp_path / "truth.nii.gz"), tmp_path / "out/scan.fields"
    assert compute_mean_dice(mask(), truth) > 0.85
    labels, scan = sitk.ReadImage(tmp_path / "labels.nii.gz"), sitk.ReadImage(tmp_path / "in/scan.nii.gz")
    warped = sitk.Resample(labels, scan, sitk.ReadTransform(fields / "to_labels.h5"), sitk.sitkNearestNeighbor)
    assert compute_mean_dice(sitk.GetArrayFromImage(warped).T, truth) > 0.8
    bias, corrected = (read_voxels(fields / f"{name}_0000.nii.gz") for name in ("bias", "corrected"))
    np.testing.assert_allclose(bias * corrected, read_voxels(tmp_path / "in/scan.nii.gz"), rtol=1e-5)
    assert corrected[truth == 1].std() < 0.7 * (bias * corrected)[truth == 1].std()
    assert (tmp_path / "out/scan.energy.png").read_bytes().startswith(b"\x89PNG")


def test_fusion_selects_most_similar_atlases_and_excludes_input_scan(run_atlas, mask, tmp_path):
    raw = tmp_path / "raw/Dataset005_Legs"
    for seed in range(8):
        scan, labels = create_phantom(SHAPE, seed, deformed=seed in (1, 4), biased=True)
        save_nifti(scan, raw / f"imagesTr/a{seed}_0000.nii.gz")
        save_nifti(labels, raw / f"labelsTr/a{seed}.nii.gz")
    write_dataset_metadata(raw, ["T1"], LABELS)
    text = run_atlas("-d", 5, "--fuse", 1, "--save-transform")
    assert "it is the atlas a1, which was left out" in text
    assert [file.name for file in (tmp_path / "out/scan.fields").iterdir()] == ["to_a4.h5"]
    assert compute_mean_dice(mask(), read_voxels(tmp_path / "truth.nii.gz")) > 0.93


def test_atlas_drafts_from_one_labelled_ct_train_a_model(tmp_path):
    """The workflow of docs/atlas.md. A mirrored atlas must swap the hips, also in its transform."""
    make_dataset(tmp_path, 1, {"sacrum": 25, "hip_left": 77, "hip_right": 78}, (0, 25, 77, 78))
    references = [write_scan(tmp_path / f"in/scan{seed}.nii.gz", seed) for seed in (100, 101)]
    run_gump(
        tmp_path, "atlas", "-d", 1, "-i", tmp_path / "in", "-o", tmp_path / "out", "--save-transform", "--save-bias"
    )
    assert compute_mean_dice(read_voxels(tmp_path / "out/scan100.nii.gz"), references[0].voxels, (25, 77, 78)) > 0.8
    np.testing.assert_allclose(read_voxels(tmp_path / "out/scan100.fields/bias_0000.nii.gz"), 1, atol=1e-4)
    labels = sitk.ReadImage(tmp_path / "raw/Dataset001_Phantoms/labelsTr/case0.nii.gz")
    transform = sitk.ReadTransform(tmp_path / "out/scan100.fields/to_case0.mirrored.h5")
    warped = sitk.GetArrayFromImage(sitk.Resample(labels, labels, transform, sitk.sitkNearestNeighbor)).T
    assert compute_mean_dice(warped, references[0].voxels, (25, 78, 77)) > 0.7
    root, names = tmp_path / "next", "sacrum=25,hip_left=77,hip_right=78"
    run_gump(
        root,
        "import",
        tmp_path / "in",
        "--masks",
        tmp_path / "out",
        "-d",
        1,
        "--name",
        "Phantoms",
        "--labels",
        names,
        "--drafts",
    )
    plan_short_training(root)
    assert "finished" in run_gump(root, "train", "-d", 1, "-f", "all")


def test_invalid_scans_are_reported_and_valid_scans_finish(run_atlas, tmp_path):
    scan = create_phantom(SHAPE, 1)[0]
    save_nifti(Volume(scan.voxels * 0, scan.grid), tmp_path / "in/blank.nii.gz")
    save_nifti(create_phantom((32, 32, 1))[0], tmp_path / "in/flat.nii.gz")
    save_nifti(Volume(scan.voxels, Grid(SHAPE, scan.grid.voxel_to_ras_mm, oriented=False)), tmp_path / "in/lost.nii.gz")
    save_nifti(Volume(np.where(scan.voxels < 40, np.nan, scan.voxels), scan.grid), tmp_path / "in/nan.nii.gz")
    (tmp_path / "in/half.nii.gz").write_bytes((tmp_path / "in/scan.nii.gz").read_bytes()[:3000])
    text = run_atlas(expect=1)
    for cause in (
        "blank.nii.gz: the scan is blank",
        "single slice",
        "no orientation",
        "half.nii.gz: the file is truncated",
    ):
        assert cause in text
    assert sorted(file.name for file in (tmp_path / "out").glob("*.gz")) == ["nan.nii.gz", "scan.nii.gz"]
    assert compute_mean_dice(read_voxels(tmp_path / "out/nan.nii.gz"), create_phantom(SHAPE)[1].voxels) > 0.9


def test_invalid_atlases_and_arguments_are_rejected(run_atlas, tmp_path):
    assert "no bias field" in run_atlas("--method", "registration", "--save-bias", expect=2)
    assert "holds the input" in run_atlas("-o", tmp_path, expect=2)
    save_nifti(create_phantom((30, 30, 12))[1], tmp_path / "labels.nii.gz")
    assert "is not aligned with its image" in run_atlas(expect=1)
    change_voxels(tmp_path / "labels.nii.gz", lambda voxels: voxels * 0)
    assert "labels nothing" in run_atlas(expect=1)
    shutil.copy(tmp_path / "atlas.nii.gz", tmp_path / "labels.nii.gz")
    assert "not an integer" in run_atlas(expect=1)
    assert not list(tmp_path.glob("out/*.gz"))


def test_geodesic_step_shrinks_circle_by_equation_7():
    radius_px = np.hypot(*np.ogrid[-40:41, -40:41]).astype(np.float32)
    change = classical.apply_geodesic_step(radius_px - 20, np.ones_like(radius_px)) - (radius_px - 20)
    assert change[radius_px == 20].mean() == pytest.approx(classical._STEP * (1 / 20 + classical._ALPHA), rel=0.01)


def test_gac_stops_at_any_edge_and_fi_gac_at_bone():
    radius_px = np.hypot(*np.ogrid[-40:40, -40:40])
    image = np.select([radius_px < 15, radius_px < 30], [0.6, 0.17], 0.05).astype(np.float32)
    box = Box(0, np.array([4.0, 4, 76, 76]))
    phi_0 = compute_box_distance_px(box.corners, PixelRoi(0, 0, 80, 80))
    for g, radius in (
        (classical.compute_gac_edge_function(image), 31),
        (classical.compute_fi_gac_edge_function(image, [box]), 16),
    ):
        assert compute_dice(classical.shrink_to_edges(phi_0, g) < 0, radius_px < radius) > 0.9


@pytest.mark.parametrize("options", [("gac",), ("fi-gac",), ("gac", "--learned-edges")])
def test_classical_evolution_replaces_learned_steps(predict, mask, truth, options):
    predict()
    learned = mask()
    assert "1 written" in predict("--evolution", *options, "--mesh")
    assert (mask() != learned).any()
    assert compute_mean_dice(mask(), truth.voxels, (25, 77, 78)) > 0.45
