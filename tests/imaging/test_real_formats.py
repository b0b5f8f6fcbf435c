"""Files from real scanners and tools. Skipped unless GUMP_TEST_DATA is set."""

import nibabel
import numpy as np
import pytest
from helpers import compute_dice, load_json, read_voxels, run_gump

from gumpnet.errors import GumpError
from gumpnet.imaging.intensity import require_hounsfield_units, require_unclipped_window
from gumpnet.imaging.io.cases import discover_cases
from gumpnet.imaging.io.reader import read_labels, read_volume


@pytest.fixture
def formats(test_data):
    return test_data / "formats"


@pytest.mark.parametrize(
    "name", ["qform_only", "units_meter", "big_endian", "4d_singleton", "nifti2", "sibling/case", "UPPER"]
)
def test_nifti_variants_equal_the_base(formats, name):
    base = read_volume(formats / "nifti/base.nii.gz")
    variant = read_volume(formats / "nifti" / (name + (".NII.GZ" if name.isupper() else ".nii.gz")))
    np.testing.assert_array_equal(variant.voxels, base.voxels)
    np.testing.assert_allclose(variant.grid.voxel_to_ras_mm, base.grid.voxel_to_ras_mm, atol=1e-4)


def test_nifti_geometry_and_values_match_nibabel(formats):
    patterns = ("oblique*", "shear*", "sform_shifted*", "scl_slope*", "single_slice*", "nan_inf*")
    files = [file for pattern in patterns for file in (formats / "nifti").glob(pattern)]
    assert len(files) == 8
    for file in files:
        np.testing.assert_array_equal(read_volume(file).grid.voxel_to_ras_mm, nibabel.load(file).affine)
        np.testing.assert_array_equal(read_volume(file).voxels, nibabel.load(file).get_fdata())
    assert not read_volume(formats / "nifti/codes_both_0.nii.gz").grid.oriented
    assert np.unique(read_labels(formats / "nifti/float_labels_inexact.nii.gz").voxels).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["nifti/truncated_half.nii.gz", "nifti/empty.nii.gz", "dicom/tiny_ct_gap"])
def test_broken_files_are_rejected(formats, name):
    with pytest.raises(GumpError, match=name):
        read_volume(formats / name)


@pytest.mark.parametrize("name", ["philips_axial", "philips_tilt", "philips_localizer_plus_axial", "ge_tilt_uneven"])
def test_dicom_slice_positions_match_scanner_positions(formats, name):
    scan = read_volume(formats / "dicom" / name)
    slices = [entry for entry in load_json(formats / "dicom/expected.json")[name] if "LOCALIZER" not in entry["type"]]
    assert slices
    for entry in slices:
        index = np.linalg.solve(scan.grid.voxel_to_ras_mm, [-entry["ipp"][0], -entry["ipp"][1], entry["ipp"][2], 1])[:3]
        is_resampled = name == "ge_tilt_uneven"
        assert (
            np.abs((index - [0, 0, index[2] if is_resampled else round(index[2])]) * scan.grid.spacing_mm).max() < 0.1
        )
        total = scan.voxels[:, :, round(index[2])].sum(dtype=float)
        assert total == pytest.approx(entry["hu_sum"], rel=0.005 if is_resampled else 0)


def test_multiframe_and_mixed_directories_are_read(formats):
    assert read_volume(formats / "dicom/enhanced_multiframe").grid.shape[2] > 1
    (case,), inventory = discover_cases(formats / "dicom/tiny_two_series", 1)
    assert not inventory.errors
    assert case.read_channels()[0].grid.shape[2] == 5


def test_slicer_segments_are_matched_by_name(formats):
    from gumpnet.imaging.io.itk_formats import read_layers

    file = formats / "nrrd/Segmentation.seg.nrrd"
    (layer,), segments = read_layers(file)
    values = {segment.name: 100 - segment.value for segment in segments}
    np.testing.assert_array_equal(read_labels(file, values).voxels, np.where(layer.voxels, 100 - layer.voxels, 0))
    with pytest.raises(GumpError, match=r'segments overlap: .*"overlapping sphere"'):
        read_labels(formats / "nrrd/SegmentationOverlapping.seg.nrrd", values)


def test_pelvis_model_segments_hips_and_predicts_empty_masks_for_chest_and_head(test_data, formats, tmp_path):
    scan, reference = (
        nibabel.load(test_data / f"pelvis/real/ref2{suffix}.nii.gz").slicer[::3, ::3] for suffix in ("", "_label")
    )
    (tmp_path / "in").mkdir()
    nibabel.save(scan, tmp_path / "in/pelvis.nii")
    for name in ("nrrd/CTChest4.nrrd", "dicom/ge_tilt_uneven"):
        (tmp_path / "in" / (formats / name).name).symlink_to(formats / name)
    text = run_gump(tmp_path, "predict", "-m", "pelvis", "-i", tmp_path / "in", "-o", tmp_path / "out")
    chest, head, pelvis = map(read_voxels, sorted((tmp_path / "out").glob("*.nii.gz")))
    assert min(compute_dice(pelvis == hip, np.asarray(reference.dataobj) == hip) for hip in (2, 3)) > 0.85
    assert text.count("nothing was found") == 2
    assert not chest.any()
    assert not head.any()


@pytest.mark.parametrize(
    "name", ["pelvis/bones/frac1.nii.gz", "pelvis/bones/frac2.nii.gz", "formats/dicom/philips_axial"]
)
def test_real_cts_with_or_without_air_are_accepted(test_data, name):
    voxels = read_volume(test_data / name).voxels
    require_hounsfield_units(voxels)
    require_unclipped_window(voxels, (-189, 1356))
    with pytest.raises(GumpError, match="not in Hounsfield units"):
        require_hounsfield_units(voxels + 1024)
