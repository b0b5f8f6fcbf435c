"""Only completely labelled scans are atlases."""

import numpy as np
import pytest
from atlas_phantoms import LABELS, create_phantom
from helpers import compute_dice, read_csv_rows, read_voxels, run_gump

from gumpnet.data.dataset import write_dataset_metadata
from gumpnet.data.labels import LabelClass, Labels
from gumpnet.data.mask_metadata import Approval, MaskMetadata, save_labelled_mask
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import Grid, Volume

SHAPE = (24, 24, 10)
CLASSES = tuple(LabelClass(name=name, values=(value,)) for name, value in LABELS.items() if value)


@pytest.fixture
def dataset(tmp_path):
    """A dataset with an ignore label and the case `partial`, and a scan to segment."""
    directory = tmp_path / "raw/Dataset001_Legs"
    for name, volume in zip(("imagesTr/partial_0000", "labelsTr/partial"), create_phantom(SHAPE), strict=True):
        save_nifti(volume, directory / f"{name}.nii.gz")
    write_dataset_metadata(directory, ["T1"], LABELS | {"ignore": 4})
    save_nifti(create_phantom(SHAPE, 1)[0], tmp_path / "in/scan.nii.gz")
    return directory


@pytest.fixture
def run_atlas(tmp_path, dataset):
    def run_command(is_single, *options, expect=0):
        scan, mask = dataset / "imagesTr/partial_0000.nii.gz", dataset / "labelsTr/partial.nii.gz"
        atlases = ("--atlas", scan, "--atlas-labels", mask) if is_single else ("-d", 1)
        paths = ("-i", tmp_path / "in", "-o", tmp_path / "out")
        return run_gump(tmp_path, "atlas", *paths, *atlases, "--method", "registration", *options, expect=expect)

    return run_command


def write_partial_mask(dataset, kind):
    mask, file = create_phantom(SHAPE)[1], dataset / "labelsTr/partial.nii.gz"
    if kind == "ignore":
        save_nifti(Volume(np.where(np.arange(SHAPE[2]) == 5, mask.voxels, np.uint8(4)), mask.grid), file)
    elif kind == "approved slice":
        metadata = MaskMetadata(labels=Labels(classes=CLASSES), approval=Approval(slice_axis=2, slices=(5,)))
        save_labelled_mask(mask, file, metadata)
    else:
        metadata = MaskMetadata(labels=Labels(classes=CLASSES), unlabelled_classes=("core",))
        save_labelled_mask(Volume(mask.voxels * (mask.voxels != 3), mask.grid), file, metadata)


@pytest.mark.parametrize(
    ("kind", "is_single", "cause"),
    [
        ("ignore", False, "ignore label"),
        ("ignore", True, "ignore label"),
        ("approved slice", False, "only some of its slices are approved"),
        ("approved slice", True, "only some of its slices are approved"),
        ("unlabelled class", False, "does not label core"),
    ],
)
def test_partly_labelled_atlas_is_rejected(dataset, run_atlas, tmp_path, kind, is_single, cause):
    write_partial_mask(dataset, kind)
    text = run_atlas(is_single, expect=1)
    assert "partial.nii.gz: " in text
    assert cause in text
    assert not (tmp_path / "out").exists()


def test_partly_labelled_atlas_does_not_outvote_a_complete_one(dataset, run_atlas, mask):
    write_partial_mask(dataset, "ignore")
    scan, labels = create_phantom(SHAPE, 2, deformed=True)
    save_nifti(scan, dataset / "imagesTr/complete_0000.nii.gz")
    save_nifti(labels, dataset / "labelsTr/complete.nii.gz")
    text = run_atlas(False)
    assert "Not used as an atlas" in text
    assert "from 1 atlas:" in text
    assert compute_dice(mask() > 0, create_phantom(SHAPE)[1].voxels > 0) > 0.85


def test_single_atlas_keeps_its_class_names_and_omits_unlabelled_classes(dataset, run_atlas, tmp_path):
    write_partial_mask(dataset, "unlabelled class")
    for expected in ("1 written", "1 up to date"):
        assert expected in run_atlas(True, "-o", tmp_path / "seg.nii.gz")
    assert [row["class"] for row in read_csv_rows(tmp_path / "seg.measurements.csv")] == ["front", "back"]
    assert np.unique(read_voxels(tmp_path / "seg.nii.gz")).tolist() == [0, 1, 2]


def test_scan_with_wrong_unit_is_rejected(run_atlas, tmp_path):
    scan = create_phantom(SHAPE, 1)[0]
    affine = np.diag([1e-3, 1e-3, 1e-3, 1]) @ scan.grid.voxel_to_ras_mm
    save_nifti(Volume(scan.voxels, Grid(SHAPE, affine)), tmp_path / "in/scan.nii.gz")
    assert "Correct the spacing or its unit" in run_atlas(False, expect=1)
