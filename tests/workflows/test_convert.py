"""The outputs that `convert` derives from existing masks."""

import base64
import io
import re

import nibabel
import numpy as np
import pytest
import trimesh
from dicom_files import PATIENT, write_series
from helpers import change_voxels, make_dataset, make_volume, read_csv_rows, read_voxels, run_gump
from PIL import Image
from reviewing import ReviewClient
from scipy import ndimage

from gumpnet.export.colours import get_class_rgb
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.predictor import Result

EMPTY_MASK = np.zeros((40, 40, 40), np.uint8)


def make_sphere(centre, radius_mm, spacing_mm=(1, 1, 1), shape=EMPTY_MASK.shape):
    return radius_mm > np.linalg.norm(np.indices(shape).T * spacing_mm - centre, axis=-1).T


@pytest.fixture
def convert(tmp_path):
    def run_convert(mask, *options, spacing_mm=(1, 1, 1), expect=0):
        save_nifti(make_volume(np.int16(mask) * 100 - 50, spacing_mm), tmp_path / "scans/a_0000.nii.gz")
        save_nifti(make_volume(np.uint8(mask), spacing_mm), tmp_path / "masks/a_seg.nii.gz")
        path_options = ("-i", tmp_path / "scans", "--masks", tmp_path / "masks", "-o", tmp_path / "out")
        return run_gump(tmp_path, "convert", *path_options, *options, expect=expect)

    return run_convert


def load_output_mesh(tmp_path, name):
    return trimesh.load_mesh(tmp_path / f"out/a.{name}.stl")


def test_each_component_gets_value_mesh_and_row(convert, tmp_path):
    mask = EMPTY_MASK.copy()
    mask[:2, :2, :2], mask[10:20, 10:20, 10:20], mask[30:34, 30:34, 30:34] = 7, 7, 9
    convert(mask, "--labels", "=bone=7,lesion=9", "--pieces")
    rows = [list(row.values()) for row in read_csv_rows(tmp_path / "out/pieces.csv")]
    assert rows == [
        ["a", "'=bone", "1", "1", "650", "-14.5", "-14.5", "14.5", "no"],
        ["a", "'=bone", "2", "0.008", "650", "-0.5", "-0.5", "0.5", "yes"],
        ["a", "lesion", "3", "0.064", "850", "-31.5", "-31.5", "31.5", "no"],
    ]
    values = read_voxels(tmp_path / "out/a.pieces/mask.nii.gz")
    assert np.bincount(values.ravel())[1:].tolist() == [1000, 8, 64]
    meshes = [load_output_mesh(tmp_path, f"pieces/{name}") for name in ("1__bone", "2__bone", "3_lesion")]
    assert [mesh.volume for mesh in meshes] == pytest.approx([1000, 8, 64], rel=0.02)
    np.testing.assert_allclose(meshes[0].center_mass, (-14.5, -14.5, 14.5), atol=0.05)
    convert(mask, "--labels", "=bone=7,lesion=9", "--preview")
    assert len(read_csv_rows(tmp_path / "out/pieces.csv")) == 3
    convert(mask * (mask == 9))
    assert not read_csv_rows(tmp_path / "out/pieces.csv")
    assert not list((tmp_path / "out").rglob("*.stl"))


def test_printable_mesh_drops_cavities_and_small_shells_but_keeps_fragment(convert, tmp_path):
    solid = make_sphere((15, 15, 15), 12) | make_sphere((33, 33, 33), 4)
    mask = solid & ~make_sphere((15, 15, 15), 8) | make_sphere((15, 15, 15), 4) | make_sphere((35, 5, 5), 1.5)
    convert(mask, "--mesh")
    assert load_output_mesh(tmp_path, "1_1").body_count == 5
    convert(mask, "--printable", "--max-triangles", 600)
    mesh = load_output_mesh(tmp_path, "1_1")
    assert (mesh.body_count, mesh.is_volume) == (2, True)
    assert 200 < len(mesh.faces) <= 600
    assert mesh.volume == pytest.approx(solid.sum(), rel=0.03)
    assert "1 written" in convert(mask, "--mesh")
    assert load_output_mesh(tmp_path, "1_1").body_count == 5


@pytest.mark.parametrize("axis", [0, 2])
def test_printable_mesh_has_no_staircase_artifacts(convert, tmp_path, axis):
    spacing_mm, shape = np.roll((5, 0.5, 0.5), axis), np.roll((12, 120, 120), axis)
    mask, tilts_deg = make_sphere((29, 29, 29), 24, spacing_mm, shape), []
    for option in ("--mesh", "--printable"):
        convert(mask, option, spacing_mm=spacing_mm)
        mesh = load_output_mesh(tmp_path, "1_1")
        outward = trimesh.unitize(mesh.triangles_center - (-29, -29, 29))
        angles_deg = np.degrees(np.arccos(np.sum(outward * mesh.face_normals, axis=1).clip(-1, 1)))
        tilts_deg.append(np.average(angles_deg, weights=mesh.area_faces))
    assert tilts_deg[1] < min(9, tilts_deg[0] / 2)  # The remaining error is mostly the flat cap at each pole.
    np.testing.assert_allclose(mesh.center_mass, (-29, -29, 29), atol=0.3)
    assert mesh.volume == pytest.approx(mask.sum() * 1.25, rel=0.03)


def test_mirrored_mesh_registers_to_fractured_side(convert, tmp_path):
    intact = np.zeros((80, 40, 40), bool)
    intact[8:14, 5:35, 10:18] = intact[8:30, 5:11, 10:18] = intact[8:14, 29:35, 10:32] = True
    contralateral = np.roll(ndimage.rotate(intact[::-1], 6, (1, 2), reshape=False, order=0), (-4, 2), (0, 2))
    fractured = contralateral.copy()
    fractured[:, 18:22] = False
    assert "none of 1, 2 has left" in convert(intact + 2 * fractured, "--mirror", "left", expect=1)
    convert(intact + 2 * fractured, "--labels", "left_hip=1,right_hip=2", "--mirror", "left")
    template = load_output_mesh(tmp_path, "1_left_hip.mirrored")
    assert template.is_volume
    voxels = np.rint(template.vertices * (-1, -1, 1)).astype(int)
    assert ndimage.distance_transform_edt(~contralateral)[tuple(voxels.T)].max() < 2.1
    assert not list((tmp_path / "out").glob("*right_hip.mirrored.stl"))


def test_report_is_self_contained_with_correct_laterality_and_no_patient_data(tmp_path):
    mask = np.zeros((40, 30, 20), np.uint8)
    mask[28:36, 10:20, 5:15], mask[4:12, 10:20, 5:15] = 1, 2  # DICOM's columns run to the patient's left.
    write_series(tmp_path / "ct", mask.T.astype(int) * 100, range(0, 40, 2))
    lps = make_volume(mask, (-1, -1, 2))
    save_nifti(lps, tmp_path / "m.nii.gz")
    labels = "left <script>x</script>=1,right=2,{{ 7 }}=3"
    arguments = ("-i", tmp_path / "ct", "--masks", tmp_path / "m.nii.gz", "-o", tmp_path / "out", "--labels", labels)
    run_gump(tmp_path, "convert", *arguments, "--report")
    page = next((tmp_path / "out").glob("*.html")).read_text("utf-8")
    assert all(text in page for text in ("left &lt;script&gt;", "{{ 7 }}", "1.600", "Not found", "not approved"))
    assert not any(text in page for text in ("<script", PATIENT[:5], str(tmp_path), "http:", "https:"))
    images = [Image.open(io.BytesIO(base64.b64decode(png))) for png in re.findall(r'base64,([^"]+)', page)]
    assert len(images) == 7
    for image, expected_x in zip(images, (0.9, 0.1, 0.5, 0.1), strict=False):  # Front, behind, left, above.
        hues = np.asarray(image.convert("HSV"), int)
        class_hue = Image.new("RGB", (1, 1), get_class_rgb(0)).convert("HSV").getpixel((0, 0))[0]
        columns = np.nonzero((np.abs(hues[..., 0] - class_hue) < 4) & (hues[..., 1] > 100))[1]
        assert columns.mean() / image.width == pytest.approx(expected_x, abs=0.05)


def test_converted_mask_keeps_model_warnings_and_approval(predict, tmp_path, monkeypatch):
    def convert(masks=tmp_path / "out"):
        run_gump(tmp_path, "convert", "-i", tmp_path / "in", "--masks", masks, "-o", tmp_path / "sent", "--report")
        return read_csv_rows(tmp_path / "sent/measurements.csv")[0], (tmp_path / "sent/scan.html").read_text("utf-8")

    compute_measurements, estimate = Result.measurements.func, {"predicted_dice": 0.42, "warning": "Looks <odd>."}
    monkeypatch.setattr(
        Result, "measurements", property(lambda r: [m.model_copy(update=estimate) for m in compute_measurements(r)])
    )
    text, mask = predict(), tmp_path / "out/scan.nii.gz"
    assert "(predicted Dice 0.42)" in text
    assert "\nWarning: scan: Looks <odd>.\n" in text
    row, page = convert()
    assert row == read_csv_rows(tmp_path / "out/measurements.csv")[0]
    assert (row["class"], row["warning"], row["status"]) == ("sacrum", "Looks <odd>.", "draft")
    assert all(text in page for text in ("Dataset001_Phantoms/auto, fold 0", "Looks &lt;odd&gt;.", "0.42", "Draft"))

    ReviewClient(tmp_path, labels="sacrum=25,hip_left=77,hip_right=78").open_tab().post_action("approve")
    assert "was approved in gump review" in predict("--mesh", expect=1)
    row, page = convert()
    assert (row["status"], "<b>Approved." in page) == ("approved", True)

    nibabel.save(nibabel.load(mask), same_stem_file := mask.with_name("scan.nii"))
    assert convert(same_stem_file)[0]["status"] == "approved"  # The voxels and the header are the same.
    same_stem_file.unlink()
    change_voxels(mask, lambda voxels: voxels * (voxels != 25))
    row, page = convert()
    assert (row["status"], row["volume_ml"], row["warning"], "<b>Edited" in page) == ("edited", "0", "", True)


def test_invalid_input_is_reported_without_data_loss(convert, tmp_path):
    mask = make_sphere((20, 20, 20), 5)
    assert "undeclared label values: 1" in convert(mask, "--labels", "bone=2", expect=1)
    assert "no structure names" in convert(mask, "--structures", "bone", expect=1)
    assert "Give one of" in convert(mask, "--labels", "bone=1", "-m", "pelvis", expect=2)
    assert "holds the input" in convert(mask, "-o", tmp_path / "masks", expect=2)
    for file in ("masks/stray", "scans/bare"):
        save_nifti(make_volume(EMPTY_MASK), tmp_path / f"{file}.nii.gz")
    text = convert(mask, "--rtstruct", "--report", expect=1)
    assert all(cause in text for cause in ("stray.nii.gz is the mask of no scan", "have no mask: bare", "DICOM series"))
    (tmp_path / "out/a.html").write_text("my notes")
    assert "a.html was edited" in convert(mask, "--report", expect=1)
    assert (tmp_path / "out/a.html").read_text() == "my notes"


def test_masks_may_share_scan_directory_but_must_match_one_scan(tmp_path):
    def convert(scans, masks, expect=0):
        return run_gump(tmp_path, "convert", "-i", scans, "--masks", masks, "-o", tmp_path / "out", expect=expect)

    for name in ("flat/a", "flat/a_seg", "nested/b", "nested/masks/b", "named/patient1"):
        save_nifti(make_volume(np.ones((4, 4, 4), np.uint8)), tmp_path / f"{name}.nii.gz")
    convert(tmp_path / "flat", tmp_path / "flat")
    convert(tmp_path / "nested", tmp_path / "nested/masks")
    assert [row["case"] for row in read_csv_rows(tmp_path / "out/measurements.csv")] == ["a", "b"]
    for number in (2, 3):
        write_series(tmp_path / "dicom/patient1", np.zeros((4, 4, 4)), range(4), number=number)
    assert "patient1.nii.gz matches the scans patient1_2" in convert(tmp_path / "dicom", tmp_path / "named", expect=1)


def test_atlas_supports_same_outputs(tmp_path):
    raw = make_dataset(tmp_path, 1, shape=(32, 32, 12))
    arguments = ("-d", 1, "-i", raw / "imagesTr", "-o", tmp_path / "out", "--method", "registration")
    run_gump(tmp_path, "atlas", *arguments, "--mesh", "--report")
    assert len(list((tmp_path / "out").glob("case0.*.stl"))) == 3
    assert "method registration, from 1 atlas" in (tmp_path / "out/case0.html").read_text("utf-8")
