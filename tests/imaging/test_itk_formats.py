import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from gumpnet.errors import GumpError
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_labels, read_volume


@pytest.mark.parametrize("name", ["scan.nrrd", "scän 1.2.mha"])
def test_saved_nifti_preserves_source_geometry(tmp_path, name):
    image = sitk.GetImageFromArray(np.arange(120, dtype=np.int16).reshape(4, 5, 6))
    image.SetSpacing((0.7, 0.8, 3))
    image.SetOrigin((5, -7, 11))
    image.SetDirection(Rotation.from_rotvec([0.2, 1.4, -0.3]).as_matrix().ravel().tolist())
    sitk.WriteImage(image, tmp_path / name)
    save_nifti(read_volume(tmp_path / name), tmp_path / "copy.nii.gz")
    copy = sitk.ReadImage(tmp_path / "copy.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(copy), sitk.GetArrayFromImage(image))
    corners = [itk_image.TransformIndexToPhysicalPoint((5, 4, 3)) for itk_image in (image, copy)]
    np.testing.assert_allclose(*corners, atol=1e-3)


def write_segmentation(path, layers, segments):
    stacked = np.uint8(layers).T[None, None]
    image = sitk.GetImageFromArray(stacked if len(layers) > 1 else stacked[..., 0], isVector=len(layers) > 1)
    for index, (name, layer, value) in enumerate(segments):
        for key, text in (("Name", name), ("Layer", layer), ("LabelValue", value)):
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    sitk.WriteImage(image, path)
    return path


VALUES = {"left_hip": 77, "sacrum": 25}


def test_segments_are_matched_by_name_in_one_layer_or_several(tmp_path):
    single_layer = write_segmentation(tmp_path / "a.seg.nrrd", [[0, 1, 2]], [("Left Hip", 0, 1), ("sacrum", 0, 2)])
    multi_layer = write_segmentation(
        tmp_path / "b.seg.nrrd", [[0, 1, 0], [0, 0, 1]], [("left_hip", 0, 1), ("Sacrum", 1, 1)]
    )
    for file in (single_layer, multi_layer):
        assert read_labels(file, VALUES).voxels.ravel().tolist() == [0, 77, 25]


def test_overlapping_or_unknown_segments_are_reported(tmp_path):
    file = write_segmentation(tmp_path / "a.seg.nrrd", [[0, 1, 1], [0, 0, 1]], [("left_hip", 0, 1), ("sacrum", 1, 1)])
    with pytest.raises(GumpError, match='overlap: "left_hip" and "sacrum"'):
        read_labels(file, VALUES)
    with pytest.raises(GumpError, match='"femur" match no label'):
        read_labels(write_segmentation(file, [[0, 1, 1]], [("femur", 0, 1)]), VALUES)
