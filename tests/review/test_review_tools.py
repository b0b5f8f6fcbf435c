"""The effect of each editing tool on a mask, without a model."""

import nibabel
import numpy as np
import pytest
from helpers import change_voxels, compute_dice, read_voxels, write_scan
from PIL import Image
from reviewing import ReviewClient, make_square, write_cases

from gumpnet.imaging.io.nifti import save_nifti


@pytest.fixture
def reference(tmp_path):
    """The reference mask, indexed (slice, row, column). It is also the draft."""
    return write_cases(tmp_path, ["a"], ["a"])["a"].T


@pytest.fixture
def fine_reference(tmp_path):
    """A phantom of 3 mm voxels, and its mask as (slice, row, column)."""
    reference = write_scan(tmp_path / "in/a.nii.gz", 1, (128, 128, 80))
    save_nifti(reference, tmp_path / "out/a.nii.gz")
    return reference.voxels.T


def find_middle_line(binary_mask):
    """Return a line along the fullest row of `binary_mask`, inset from its ends."""
    row = int(binary_mask.sum(axis=1).argmax())
    columns = np.flatnonzero(binary_mask[row])
    return [[float(columns[3]) + 0.5, row + 0.5], [float(columns[-4]) + 0.5, row + 0.5]]


@pytest.mark.parametrize("erase", [False, True])
def test_scribble_corrects_neighbouring_slices_and_brush_does_not(fine_reference, tmp_path, erase):
    index = int((fine_reference == 1).sum(axis=(1, 2)).argmax())
    error_mask = np.zeros(fine_reference.shape, bool)
    error_mask[index - 4 : index + 5] = fine_reference[index - 4 : index + 5] == 1
    if erase:  # A false positive in the soft tissue anterior to the sacrum.
        error_mask = np.roll(error_mask, -12, axis=1) & (fine_reference == 0)
    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: np.where(error_mask.T, np.uint8(erase), voxels))
    tab, corrected_fraction = ReviewClient(tmp_path).open_tab(), {}
    for tool in ("stroke", "brush"):
        message = tab.post_edit(
            tool, index, label="sacrum", erase=erase, points=find_middle_line(error_mask[index]), radius_mm=7
        )
        assert message.startswith(
            "Changed sacrum on axial slices" if tool == "stroke" else f"Changed sacrum on axial slice {index} of a."
        )
        label_indices = tab.get_label_indices()
        corrected_fraction[tool] = 1 - np.count_nonzero(label_indices != fine_reference) / error_mask.sum()
        assert np.array_equal(label_indices > 1, fine_reference > 1)
        tab.post_action("undo")
    assert corrected_fraction["brush"] < 0.1
    assert corrected_fraction["stroke"] > 0.4


def test_painted_voxels_and_approved_slices_are_protected(fine_reference, tmp_path):
    (tmp_path / "out/a.nii.gz").unlink()
    index, tab = int((fine_reference == 1).sum(axis=(1, 2)).argmax()), ReviewClient(tmp_path).open_tab()
    scribble = {"label": "sacrum", "points": find_middle_line(fine_reference[index] == 1), "radius_mm": 7}
    tab.post_edit("stroke", index, **scribble)
    assert all(tab.get_label_indices()[index + step].any() for step in (-1, 1))
    tab.post_action("undo")
    tab.post_action("approve", index=index - 1)
    tab.post_edit("lasso", index + 1, label="sacrum", erase=True, points=make_square(0, 0, 128, 128))
    tab.post_edit("stroke", index, **scribble)
    assert [tab.get_label_indices()[index + step].any() for step in (-1, 0, 1)] == [False, True, False]
    assert tab.status["approved"] == [index - 1]
    tab.post_edit("lasso", index, label="sacrum", points=make_square(50, 70, 80, 95))
    tab.post_edit("stroke", index + 2, **scribble, erase=True)
    assert (tab.get_label_indices()[index, 70:95, 50:80] == 1).all()


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[1, -1], [2, -1], [0, -1]]])
@pytest.mark.parametrize(
    ("plane", "expected_roi"),
    [("axial", np.s_[4:9, 2:5, 3]), ("coronal", np.s_[4:9, 3, 19:22]), ("sagittal", np.s_[3, 4:9, 19:22])],
)
def test_lasso_sets_expected_voxels_in_any_plane_and_orientation(tmp_path, orientation, plane, expected_roi):
    write_cases(tmp_path, ["a"])
    scan_file = tmp_path / "in/a.nii.gz"
    nibabel.save(nibabel.load(scan_file).as_reoriented(np.array(orientation)), scan_file)
    tab = ReviewClient(tmp_path, labels="a=7,b=300").open_tab()
    tab.post_edit("lasso", 3, plane, label="b", points=make_square(4, 2, 9, 5))
    tab.post_action("save")
    expected = np.zeros((64, 64, 24), int)
    expected[expected_roi] = 300
    saved = nibabel.as_closest_canonical(nibabel.load(tmp_path / "out/a.nii.gz"))
    np.testing.assert_array_equal(np.asarray(saved.dataobj)[::-1, ::-1], expected)


def test_brush_is_round_in_mm_and_eraser_preserves_other_classes(reference, tmp_path):
    tab = ReviewClient(tmp_path).open_tab()
    tab.post_edit("brush", 0, "coronal", label="sacrum", points=[[10.5, 10.5]], radius_mm=13)
    assert tab.get_label_indices("coronal")[0, 8:13, 7:14].sum(axis=1).tolist() == [0, 3, 5, 3, 0]
    tab.post_edit("brush", 14, label="sacrum", erase=True, points=[[-5, 32], [70, 32]], radius_mm=500)
    np.testing.assert_array_equal(tab.get_label_indices()[14], np.where(reference[14] == 1, 0, reference[14]))
    assert tab.post_edit("brush", 14, label="sacrum", points=[[-50, -50]]) == "Nothing changed."


def test_remove_component_clear_range_and_revert(reference, tmp_path):
    tab = ReviewClient(tmp_path).open_tab()
    tab.post_edit("lasso", 0, label="left_hip", points=make_square(1, 1, 4, 4))
    y, x = np.argwhere(reference[14] == 2)[0].tolist()
    assert "left_hip on axial slices" in tab.post_edit("remove_piece", 14, point=[x + 0.5, y + 0.5])
    assert np.count_nonzero(tab.get_label_indices() == 2) == 9
    assert "no connected component" in tab.post_edit("remove_piece", 14, point=[0, 0], expected_status=409)
    assert tab.post_edit("clear", 12, last=14, label="sacrum") == "Changed sacrum on axial slices 12 to 14 of a."
    assert [(plane == 1).any() for plane in tab.get_label_indices()[11:16]] == [True, False, False, False, True]
    tab.post_edit("give_back", 13, last=13)
    assert [np.array_equal(tab.get_label_indices()[n], reference[n]) for n in (12, 13)] == [False, True]
    tab.post_action("approve", index=12)
    tab.post_edit("give_back", 0, last=23)
    assert np.flatnonzero((tab.get_label_indices() != reference).any(axis=(1, 2))).tolist() == [12]


def test_interpolation_follows_moving_shape_and_preserves_other_classes(tmp_path):
    write_cases(tmp_path, ["a"])
    tab = ReviewClient(tmp_path).open_tab()
    tab.post_edit("lasso", 2, label="sacrum", points=make_square(4, 4, 12, 12))
    assert "at least two" in tab.post_edit("fill", 0, last=23, label="sacrum", expected_status=409)
    tab.post_edit("lasso", 6, label="sacrum", points=make_square(24, 24, 40, 40))
    tab.post_edit("lasso", 4, label="left_hip", points=make_square(19, 19, 21, 21))
    assert tab.post_edit("fill", 0, last=23, label="sacrum") == "Changed sacrum on axial slices 3 to 5 of a."
    expected = np.zeros((64, 64), bool)
    expected[14:26, 14:26] = True
    assert compute_dice(tab.get_label_indices()[4] > 0, expected) > 0.9
    assert np.count_nonzero(tab.get_label_indices() == 2) == 4


def test_rgb_image_has_one_plane_and_three_channels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 30, (60, 80, 3), dtype=np.uint8)
    pixels[20:36, 30:50, 1] += 150
    (tmp_path / "in").mkdir()
    Image.fromarray(pixels).save(tmp_path / "in/p.png")
    tab = ReviewClient(tmp_path, labels="cell=1").open_tab()
    assert (list(tab.overview["planes"]), len(tab.overview["channels"])) == (["axial"], 3)
    tab.post_edit("stroke", 0, label="cell", points=[[35, 28], [45, 28]], radius_mm=4)
    tab.post_action("approve")
    assert compute_dice(np.asarray(Image.open(tmp_path / "out/p.png")) == 1, pixels[..., 1] > 100) > 0.85


def test_invalid_edits_change_nothing(reference, tmp_path):
    tab = ReviewClient(tmp_path).open_tab()
    brush = {"tool": "brush", "index": 3, "label": "sacrum", "points": [[1, 1]]}
    for overrides in ({"index": 24}, {"label": "femur"}, {"points": []}, {"radius_mm": 0}, {"tool": "wand"}):
        tab.post_edit(**brush | overrides, expected_status=409)
    tab.post_edit("clear", 5, last=4, label="sacrum", expected_status=409)
    assert "need a model" in tab.post_edit("boxes", 5, label="sacrum", boxes=[], expected_status=409)
    assert not tab.reload()["canUndo"]
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/a.nii.gz").T, reference)
