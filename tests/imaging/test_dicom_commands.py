"""Commands on DICOM exports with extra files, skipped slices and mixed PET units."""

import json

import numpy as np
import pytest
from dicom_files import set_tags, write_series
from dicom_masks import create_rectangle, create_structure_set, save_dataset
from helpers import read_voxels, run_gump
from PIL import Image

from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_volume
from gumpnet.imaging.volume import Volume

HU = np.pad(np.full((7, 20, 20), 40), ((0, 0), (6, 6), (6, 6)), constant_values=-1000)


@pytest.fixture
def export_directory(tmp_path):
    """A series with a structure of 8 x 8 x 5 voxels that is contoured on every second slice."""
    files = write_series(tmp_path / "export/dicom", HU, 2 * np.arange(7))
    contours = [create_rectangle(8, 8, 16, 16, 2 * index) for index in (1, 3, 5)]
    save_dataset(create_structure_set(files, [("bladder", contours)]), tmp_path / "export/dicom/rs.dcm")
    return tmp_path / "export"


@pytest.mark.parametrize("name", ["view.jpg", "dicom/view.png", "screenshots/view.png"])
def test_screenshot_is_skipped_and_interpolation_is_reported(export_directory, tmp_path, name):
    (export_directory / name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (9, 9), "red").save(export_directory / name)
    for arguments, pattern in (
        (("convert", "-i", export_directory, "--masks", export_directory, "-o", tmp_path / "out"), "out/*.nii.gz"),
        (("import", export_directory, "-d", 1), "raw/*/labelsTr/*"),
    ):
        text = run_gump(tmp_path, *arguments)
        assert f"Skipped {export_directory / name}" in text
        assert "(index 2, 4), and is interpolated" in text
        (mask_file,) = tmp_path.glob(pattern)
        assert read_voxels(mask_file).sum() == 8 * 8 * 5


def test_preprocessing_names_the_pet_series_whose_units_cannot_be_converted(tmp_path):
    dataset = tmp_path / "raw/Dataset001_Pet"
    for name, units in (("first", "GML"), ("second", "CNTS")):
        directory = dataset / f"imagesTr/{name}_0000"
        set_tags(write_series(directory, (HU > 0) * 5, 2 * np.arange(7), modality="PT"), Units=units)
        save_nifti(Volume(np.uint8(HU.T > 0), read_volume(directory).grid), dataset / f"labelsTr/{name}.nii.gz")
    metadata = {"channel_names": {"0": "noNorm"}, "labels": {"background": 0, "lesion": 1}}
    (dataset / "dataset.json").write_text(json.dumps(metadata))
    text = run_gump(tmp_path, "plan_and_preprocess", "-d", 1, expect=1)
    assert "second_0000" in text
    assert "its Units are CNTS" in text
    assert "first_0000" not in text
