import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import load_json, read_voxels, run_gump, write_scan

from gumpnet.files import write_json
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import Volume


def write_pair(scan_file, mask_file, to_source_values, seed=0):
    """Write a phantom, and its mask transformed by `to_source_values`. Return the original mask."""
    reference = write_scan(scan_file, seed)
    save_nifti(Volume(np.uint8(to_source_values(reference.voxels)), reference.grid), mask_file)
    return reference.voxels


@pytest.fixture
def source(tmp_path):
    return tmp_path / "my data"


@pytest.fixture
def import_and_plan(tmp_path, source):
    def run_import(*options):
        run_gump(tmp_path, "import", source, "-d", 2, *options)
        run_gump(tmp_path, "plan_and_preprocess", "-d", 2)
        (directory,) = (tmp_path / "raw").iterdir()
        return directory, load_json(directory / "dataset.json")

    return run_import


def test_import_pairs_image_and_mask_directories(tmp_path, source, import_and_plan):
    reference = write_pair(source / "Images/a 1.nii.gz", source / "Masks/a 1_seg.nii.gz", lambda mask: mask * 10)
    write_scan(source / "Images/unlabelled.nii.gz")
    assert "--labels" in run_gump(tmp_path, "import", source, "-d", 2, expect=2)
    directory, metadata = import_and_plan("--labels", "sacrum=10, left hip=20, right hip=30")
    assert directory.name == "Dataset002_my_data"
    assert metadata["channel_names"] == {"0": "CT"}
    assert metadata["labels"] == {"background": 0, "sacrum": 10, "left hip": 20, "right hip": 30}
    np.testing.assert_array_equal(read_voxels(directory / "labelsTr/a 1.nii.gz"), reference * 10)
    np.testing.assert_array_equal(
        read_voxels(directory / "imagesTr/a 1_0000.nii.gz"), read_voxels(source / "Images/a 1.nii.gz")
    )
    for choice in (("-d", 2, "--name", "Other"), ("-d", 3)):
        assert "already" in run_gump(tmp_path, "import", source, *choice, "--labels", "a=10-30", expect=1)


def test_import_reads_separate_masks_directory(tmp_path, source, import_and_plan):
    reference = write_pair(source / "a_0000.nii.gz", tmp_path / "masks/a.nii.gz", lambda mask: mask)
    directory, _ = import_and_plan(
        "--masks", tmp_path / "masks", "--labels", "hips=2+3,background=1", "--channel", "T1"
    )
    np.testing.assert_array_equal(read_voxels(directory / "labelsTr/a.nii.gz"), reference > 1)


def test_import_splits_decathlon_channels_on_fourth_axis(source, import_and_plan):
    scan_file = source / "imagesTr/x_001.nii.gz"
    write_pair(scan_file, source / "labelsTr/x_001.nii.gz", lambda mask: mask > 0)
    voxels = read_voxels(scan_file)
    nibabel.save(nibabel.Nifti1Image(np.stack([voxels, -voxels], -1), nibabel.load(scan_file).affine), scan_file)
    training = [{"image": "./imagesTr/x_001.nii.gz", "label": "./labelsTr/x_001.nii.gz"}]
    labels = {"0": "background", "1": "bone"}
    write_json(
        source / "dataset.json",
        {"name": "X", "modality": {"0": "T2", "1": "ADC"}, "labels": labels, "training": training},
    )
    directory, metadata = import_and_plan()
    assert (directory.name, metadata["labels"]) == ("Dataset002_X", {"background": 0, "bone": 1})
    np.testing.assert_array_equal(read_voxels(directory / "imagesTr/x_001_0001.nii.gz"), -voxels)


def test_import_ctpelvic1k_keeps_hip_values_and_drops_spine(source, import_and_plan):
    def to_published_values(mask):
        values = np.array([0, 1, 3, 2])[mask]
        values[30:34, 38:42, 22:] = 4
        return values

    files = "data/dataset6_CLINIC_0001_data.nii.gz", "ipcai/dataset6_CLINIC_0001_mask_4label.nii.gz"
    reference = write_pair(*(source / file for file in files), to_published_values)
    directory, metadata = import_and_plan()
    assert metadata["labels"] == {"background": 0, "sacrum": 1, "right_hip": 2, "left_hip": 3}
    np.testing.assert_array_equal(
        read_voxels(directory / "labelsTr/CLINIC_0001.nii.gz"), np.array([0, 1, 3, 2])[reference]
    )


def test_import_merges_pengwin_fragments(source, import_and_plan):
    files = source / "PENGWIN_CT_train_images_part1/001.nii.gz", source / "PENGWIN_CT_train_labels/001.nii.gz"
    reference = write_pair(*files, lambda mask: np.where(mask, (mask - 1) * 10 + 1 + np.arange(24) // 8, 0))
    for file in files:
        sitk.WriteImage(sitk.ReadImage(file), file.with_name("001.mha"))
        file.unlink()
    directory, metadata = import_and_plan()
    assert metadata["labels"] == {"background": 0, "sacrum": 1, "left_hip": 2, "right_hip": 3}
    np.testing.assert_array_equal(read_voxels(directory / "labelsTr/001.nii.gz"), reference)


@pytest.mark.parametrize("structures", [None, "hip_right"])
def test_import_merges_totalsegmentator_structures(tmp_path, source, import_and_plan, structures):
    upper = np.arange(24) > 15
    masks = {
        "sacrum": lambda mask: (mask == 1) & ~upper,
        "vertebrae_S1": lambda mask: (mask == 1) & upper,
        "hip_left": lambda mask: mask == 2,
        "hip_right": lambda mask: mask == 3,
        "liver": lambda mask: mask == 0,
    }
    for name, select_voxels in masks.items():
        reference = write_pair(source / "s0001/ct.nii.gz", source / f"s0001/segmentations/{name}.nii.gz", select_voxels)
    assert "It has: hip_left" in run_gump(tmp_path, "import", source, "-d", 2, "--structures", "hip", expect=1)
    directory, _ = import_and_plan(*(("--structures", structures) if structures else ()))
    np.testing.assert_array_equal(
        read_voxels(directory / "labelsTr/s0001.nii.gz"), reference == 3 if structures else reference
    )


@pytest.mark.parametrize(
    ("labels", "code", "message"),
    [
        ("sacrum=1,right_hip=2,left_hip=3", 1, "on the patient's right"),
        ("sacrum=1,left_hip=2", 1, "undeclared label values: 3"),
        ("sacrum=1,hips=1-3", 1, "belongs to both"),
        ("sacrum,hips", 2, "cannot parse"),
    ],
)
def test_rejected_import_writes_nothing(tmp_path, source, labels, code, message):
    write_pair(source / "images/a.nii.gz", source / "labels/a.nii.gz", lambda mask: mask)
    assert message in run_gump(tmp_path, "import", source, "-d", 2, "--labels", labels, expect=code)
    assert not list(tmp_path.glob("raw/*"))


def test_import_real_decathlon_hippocampus(tmp_path, test_data):
    assert "260 cases of MRI" in run_gump(tmp_path, "import", test_data / "Task04_Hippocampus", "-d", 4)
    assert len(list(tmp_path.glob("raw/Dataset004_Hippocampus/labelsTr/*"))) == 260
