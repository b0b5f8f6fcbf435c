"""Masks of DICOM series, as dcmqi and ITK read them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import set_tags, write_multiframe, write_series
from helpers import run_gump
from pydicom import uid

from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import MaskMetadata
from gumpnet.export.dicom_seg import build_dicom_seg
from gumpnet.export.provenance import Provenance
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.imaging.volume import Volume
from gumpnet.workflows.case_results import CaseResult, collect_case_files

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR")
EVEN_MM, UNEVEN_MM = np.arange(8) * 3.0, np.cumsum([0, 2, 2, 2, 2, 5, 5, 5])
HU = np.full((8, 24, 20), -1000)
HU[:, 4:20, 3:17] = 40
for _index in range(8):
    HU[_index, 8:13, 4 + _index : 7 + _index] = 1000


def threshold_series(directory):
    case = find_single_case(directory, 1)
    scan = case.read_channels()[0]
    return case, Volume((scan.voxels > 520).astype(np.uint8), scan.grid)


def read_with_dcmqi(seg, directory):
    seg.save_as(directory / "seg.dcm")
    reader = Path(sys.executable).with_name("segimage2itkimage")
    subprocess.run(
        [reader, "--inputDICOM", directory / "seg.dcm", "--outputDirectory", directory, "-t", "nrrd"], check=True
    )
    return sitk.ReadImage(directory / "1.nrrd")


def assert_aligned_with_slices(image, heights_mm, tilt_deg):
    """Sample `image` in patient coordinates, inside and next to the bright patch of each slice."""
    tilt = np.deg2rad(tilt_deg)
    for index, height_mm in enumerate(heights_mm):
        for row, expected in ((6, 0), (9, 1), (11, 1), (14, 0)):
            point = (5.0 + index, row * np.cos(tilt), height_mm - row * np.sin(tilt))
            assert bool(image[image.TransformPhysicalPointToIndex(point)]) == expected, (index, row)


@pytest.mark.parametrize(
    ("heights_mm", "tilt_deg", "tags"),
    [
        (EVEN_MM, 0, {"SpacingBetweenSlices": -3}),
        (EVEN_MM[::-1], 0, {"SpacingBetweenSlices": 5, "SliceThickness": 5}),
        (EVEN_MM, 0, {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyTime": "12:00:00", "PatientID": None}),
        (EVEN_MM, 0, {"ImageOrientationPatient": lambda index: [1, index % 2 * 1e-6, 0, 0, 1, 0]}),
        (EVEN_MM, 0, {"SeriesInstanceUID": lambda _: uid.generate_uid()}),
        (EVEN_MM, 18.5, {}),
        (UNEVEN_MM, 0, {}),
        (UNEVEN_MM, -12, {}),
    ],
)
def test_dcmqi_aligns_seg_with_source_slices(tmp_path, heights_mm, tilt_deg, tags):
    set_tags(write_series(tmp_path / "ct", HU, heights_mm, tilt_deg=tilt_deg), **tags)
    case, mask = threshold_series(tmp_path / "ct")
    seg = build_dicom_seg(case.channels[0], mask, Labels.from_values([1]), Provenance())
    assert seg.StudyTime == ("120000" if "StudyTime" in tags else None)
    image = read_with_dcmqi(seg, tmp_path)
    step_mm = np.ptp(heights_mm) / (mask.grid.shape[2] - 1) * np.cos(np.deg2rad(tilt_deg))
    assert image.GetSpacing()[2] == pytest.approx(step_mm, rel=1e-3)
    assert_aligned_with_slices(image, heights_mm, tilt_deg)


def test_seg_of_frame_subset_aligns_with_those_frames(tmp_path):
    write_multiframe(tmp_path / "all.dcm", HU[[*range(8), 0]], [*EVEN_MM.tolist(), 0])
    case, mask = threshold_series(tmp_path / "all.dcm")
    seg = build_dicom_seg(case.channels[0], mask, Labels.from_values([1]), Provenance())
    assert_aligned_with_slices(read_with_dcmqi(seg, tmp_path), EVEN_MM, 0)


@pytest.mark.parametrize(("heights_mm", "tilt_deg"), [(EVEN_MM, 18.5), (UNEVEN_MM, 0), (UNEVEN_MM, -12)])
def test_itk_reads_masks_of_irregular_series(tmp_path, heights_mm, tilt_deg):
    slices = write_series(tmp_path / "ct", HU, heights_mm, tilt_deg=tilt_deg)
    case, mask = threshold_series(tmp_path / "ct")
    files, (message,) = collect_case_files(case, CaseResult(mask, MaskMetadata(), Labels.from_values([1]), {}, []))
    for suffix, write in {**files.required, **files.optional}.items():
        write(tmp_path / f"case{suffix}")
    assert ("tilted" in message, "unevenly spaced" in message) == (tilt_deg != 0, heights_mm is UNEVEN_MM)
    assert sitk.ReadImage(tmp_path / "case.nii.gz").GetSize() == mask.grid.shape
    assert_aligned_with_slices(sitk.ReadImage(tmp_path / "case.viewers/slicer.nii.gz"), heights_mm, tilt_deg)
    series = sitk.ReadImage(list(map(str, slices)))
    for name in ("case.viewers/itk_snap.nii.gz", "case.nii.gz")[: 1 + (heights_mm is EVEN_MM)]:
        image = sitk.ReadImage(tmp_path / name)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), HU > 520)
        for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
            np.testing.assert_allclose(getattr(image, getter)(), getattr(series, getter)(), atol=1e-3)


def test_import_pairs_dicom_directories_with_predicted_masks(tmp_path):
    for name, tilt_deg in (("patient1/study/ct", 0), ("patient2", 15)):
        write_series(tmp_path / "scans" / name, HU, EVEN_MM, (6, 6), tilt_deg)
    run_gump(
        tmp_path,
        "predict",
        "-m",
        "pelvis",
        "-i",
        tmp_path / "scans",
        "-o",
        tmp_path / "out",
        "--dicom-seg",
        "--preview",
    )
    for file in (tmp_path / "out").glob("*.nii.gz"):
        corrected = sitk.GetImageFromArray(np.uint8(HU > 520))
        corrected.CopyInformation(sitk.ReadImage(file))
        sitk.WriteImage(corrected, file)
    run_gump(tmp_path, "import", tmp_path / "scans", "--masks", tmp_path / "out", "-d", 1, "--labels", "bone=1")
    masks = [sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in tmp_path.glob("raw/*/labelsTr/*")]
    np.testing.assert_array_equal(masks, [HU > 520] * 2)


def test_overlapping_regions_are_complete_segments(tmp_path):
    write_series(tmp_path / "ct", HU, EVEN_MM, (1, 1))
    case, bright = threshold_series(tmp_path / "ct")
    labels = Labels(classes=[{"name": "body", "values": (1, 2)}, {"name": "bone", "values": (2,)}])
    label_indices = Volume(bright.voxels + (case.read_channels()[0].voxels > 0).astype(np.uint8), bright.grid)
    seg = build_dicom_seg(case.channels[0], label_indices, labels, Provenance())
    assert seg.SegmentsOverlap == "YES"
    assert np.count_nonzero(seg.pixel_array) == np.count_nonzero(HU > 0) + np.count_nonzero(HU > 520)
