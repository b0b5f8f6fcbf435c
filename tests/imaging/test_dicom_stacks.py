"""Grouping of DICOM files into cases, and reporting of the remaining files."""

import shutil
import zipfile

import numpy as np
import pydicom
import pytest
from dicom_files import join_series, set_tags, write_multiframe, write_series
from pydicom import uid

from gumpnet.errors import GumpError
from gumpnet.imaging.io.cases import discover_cases

HU = np.random.default_rng(0).integers(-1000, 1500, (8, 12, 16), np.int16)
HEIGHTS_MM = np.arange(8) * 2


@pytest.fixture
def files(tmp_path):
    return set_tags(write_series(tmp_path / "in", HU, HEIGHTS_MM), AcquisitionNumber=1, EchoTime=2.3)


@pytest.fixture
def add_slices(files, tmp_path):
    """Return a function that adds slices to the series of `files`."""

    def write_slices(hu, heights_mm, name="more", **tags):
        new_files = set_tags(
            write_series(tmp_path / name, hu, heights_mm), **{"AcquisitionNumber": 1, "EchoTime": 2.3} | tags
        )
        return join_series(new_files, files)

    return write_slices


def read_stacks(directory):
    """Return the voxels of each case in `directory` by its name suffix after the hash, and the messages."""
    cases, inventory = discover_cases(directory, 1)
    assert not inventory.errors
    return {"_".join(case.name.split("_")[3:]): case.read_channels()[0].voxels.T for case in cases}, " ".join(
        inventory.messages
    )


def collect_errors(directory):
    cases, inventory = discover_cases(directory, 1)
    for case in cases:
        with pytest.raises(GumpError) as exc_info:
            case.read_channels()
        inventory.errors.append(str(exc_info.value))
    return " ".join(inventory.errors)


@pytest.mark.parametrize(
    ("tags", "offset_mm", "names"),
    [
        ({"AcquisitionNumber": 2}, 0, ["acq1", "acq2"]),
        ({"AcquisitionNumber": 2}, 1, ["acq1", "acq2"]),
        ({"AcquisitionNumber": 2}, 7, ["acq1", "acq2"]),
        ({"EchoTime": 4.6}, 0, ["te2.3", "te4.6"]),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "FAT"]}, 0, ["AXIAL", "FAT"]),
    ],
)
def test_overlapping_stacks_are_separate_cases(add_slices, tmp_path, tags, offset_mm, names):
    add_slices(HU + 20, HEIGHTS_MM + offset_mm, **tags)
    np.testing.assert_equal(read_stacks(tmp_path / "in")[0], dict(zip(names, (HU, HU + 20), strict=True)))


@pytest.mark.parametrize("overlap_count", [0, 1])
def test_consecutive_acquisitions_form_one_case(add_slices, tmp_path, overlap_count):
    add_slices(HU + 20, HEIGHTS_MM + 16 - 2 * overlap_count, AcquisitionNumber=2)
    stacks, messages = read_stacks(tmp_path / "in")
    np.testing.assert_equal(stacks, {"": np.concatenate([HU, HU[overlap_count:] + 20])})
    assert ("two acquisitions meet" in messages) == bool(overlap_count)


@pytest.mark.parametrize(("modality", "number"), [("MR", lambda n: n % 2), ("CT", lambda n: n * 3 % 8)])
def test_interleaved_mr_and_per_slice_acquisition_numbers_form_one_stack(files, tmp_path, modality, number):
    set_tags(files, Modality=modality, AcquisitionNumber=number)
    np.testing.assert_equal(read_stacks(tmp_path / "in")[0], {"": HU})


def test_echoes_of_enhanced_file_are_separate_cases(tmp_path):
    write_multiframe(tmp_path / "all.dcm", HU, [0, 0, 2, 2, 4, 4, 6, 6])
    dataset = pydicom.dcmread(tmp_path / "all.dcm")
    for frame, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        groups.MREchoSequence = [pydicom.Dataset()]
        groups.MREchoSequence[0].EffectiveEchoTime = 10.0 + frame % 2
    dataset.save_as(tmp_path / "all.dcm")
    cases, _ = discover_cases(tmp_path, 1)
    np.testing.assert_equal([case.read_channels()[0].voxels.T for case in cases], [HU[::2], HU[1::2]])


@pytest.mark.parametrize("extra_tags", [{}, {"SeriesNumber": int}, {"StudyInstanceUID": lambda _: uid.generate_uid()}])
def test_slices_with_individual_series_uids_form_one_stack(files, tmp_path, extra_tags):
    set_tags(files, SeriesInstanceUID=lambda _: uid.generate_uid(), **extra_tags)
    np.testing.assert_equal(read_stacks(tmp_path / "in")[0], {"": HU})


def test_two_patients_with_one_series_uid_are_separate_cases(add_slices, tmp_path):
    add_slices(HU, HEIGHTS_MM + 1, PatientID="another")
    np.testing.assert_equal(read_stacks(tmp_path / "in")[0], {"patient1": HU, "patient2": HU})


def test_single_slices_of_different_patients_are_not_stacked(files, tmp_path):
    set_tags(files, SeriesInstanceUID=lambda _: uid.generate_uid(), PatientID=str)
    assert len(discover_cases(tmp_path / "in", 1)[0]) == 8


@pytest.mark.parametrize(
    ("hu", "height_mm", "tags"),
    [
        (HU[3], 6, {}),
        (HU[3], 6, {"AcquisitionNumber": 7}),
        (HU[0], 0, {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}),
        (HU[0, :9], -50, {"ImageType": ["DERIVED", "SECONDARY"]}),
        (HU[0], 0, {"ImageType": ["DERIVED", "SECONDARY"], "ImagePositionPatient": None, "SliceThickness": None}),
    ],
    ids=["sent twice", "sent twice and renumbered", "coronal image", "parallel image", "screenshot"],
)
def test_extra_file_in_series_is_skipped_and_reported(add_slices, tmp_path, hu, height_mm, tags):
    (extra_file,) = add_slices(hu[None], [height_mm], **tags)
    stacks, messages = read_stacks(tmp_path / "in")
    np.testing.assert_equal(stacks, {"": HU})
    assert f"Skipped {extra_file}" in messages


def test_different_image_at_same_position_is_rejected(add_slices, tmp_path):
    add_slices(HU[:1], [6])
    assert "share one position" in collect_errors(tmp_path / "in")


@pytest.mark.usefixtures("files")
def test_non_dicom_files_are_skipped_and_reported(tmp_path):
    (tmp_path / "in/done_2024").touch()
    (tmp_path / "in/viewer.dat").write_bytes(b"\2\0\0\0" + bytes(range(200)))
    (tmp_path / "in/notes.txt").symlink_to("nowhere")
    stacks, messages = read_stacks(tmp_path / "in")
    np.testing.assert_equal(stacks, {"": HU})
    assert all(name in messages for name in ("done_2024", "viewer.dat", "notes.txt"))


def test_last_slice_with_non_dicom_content_is_rejected(files, tmp_path):
    files[-1].write_text("<html>The download failed.</html>")
    assert f"{files[-1].name} is truncated or damaged" in collect_errors(tmp_path / "in")


def test_broken_symlink_to_last_slice_is_rejected(files, tmp_path):
    files[-1].unlink()
    files[-1].symlink_to("nowhere")
    assert f"{files[-1].name} is a broken symbolic link" in collect_errors(tmp_path / "in")


@pytest.mark.parametrize("count", [1, 8], ids=["the last slice", "all slices"])
@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImagePositionPatient": None, "PixelSpacing": None}, "lacks ImagePositionPatient, PixelSpacing"),
        ({"ImageOrientationPatient": [0] * 6}, "no orientation"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"PhotometricInterpretation": "MONOCHROME1"}, "MONOCHROME1"),
        ({"NumberOfFrames": 2_000_000_000}, "no ImagePositionPatient for each"),
        ({"PixelSpacing": [0, 0]}, "not a valid number"),
    ],
)
def test_slices_with_invalid_geometry_or_pixel_format_are_rejected(files, tmp_path, tags, cause, count):
    set_tags(files[-count:], **tags)
    assert cause in collect_errors(tmp_path / "in")


def test_modality_lut_is_applied(files, tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3000, 100, 16])
    table.add_new("LUTData", "OW", (np.arange(3000, dtype="<u2") * 2).tobytes())
    set_tags(files, ModalityLUTSequence=[table], RescaleSlope=None, RescaleIntercept=None)
    np.testing.assert_equal(read_stacks(tmp_path / "in")[0], {"": 2 * (HU + 1200 - 100)})


@pytest.mark.usefixtures("files")
def test_zipped_dicom_is_read_without_extraction_and_damaged_zip_is_reported(tmp_path):
    archive = tmp_path / "zips/exam.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", tmp_path, "in")
    for source in (archive, archive.parent):
        np.testing.assert_equal(read_stacks(source)[0], {"": HU})
    with zipfile.ZipFile(archive, "a") as zip_file:
        zip_file.writestr("other.nii.gz", b"")
    assert "exam.zip/other.nii.gz: only DICOM is read" in discover_cases(archive, 1)[1].errors[0]
    archive.write_bytes(archive.read_bytes()[:999])
    assert "exam.zip: the zip archive is truncated" in collect_errors(archive.parent)
