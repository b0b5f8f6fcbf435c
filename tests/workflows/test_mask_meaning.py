"""A mask keeps its classes, origin and approval from command to command, and stale outputs never pass for current."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import change_voxels, load_json, make_volume, read_csv_rows, read_voxels, run_gump, write_scan
from PIL import Image
from reviewing import ReviewClient, make_square

from gumpnet.data.label_maps import LabelMap
from gumpnet.data.mask_metadata import Approval, MaskMetadata, Origin, read_mask_metadata, save_labelled_mask
from gumpnet.errors import GumpError
from gumpnet.export.options import Outputs
from gumpnet.files import hash_file, write_json
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import read_labels
from gumpnet.imaging.volume import Grid, Volume

LABELS = "bladder=1,rectum=2"
DRAFT = Origin(source="automatic", made_by="model M")
MASK = np.zeros((12, 10, 6), np.uint8)
MASK[1:4, 2:6], MASK[7:11, 2:6] = 1, 2


def write_case(root, labels=LABELS, directory="out", name="a", **metadata):
    """Write a scan to `root / "in"`, and `MASK` with `metadata` to `directory`. Return the mask's path."""
    save_nifti(make_volume(np.int16(MASK) * 100 + ord(name)), root / f"in/{name}.nii.gz")
    file = root / directory / f"{name}.nii.gz"
    save_labelled_mask(make_volume(MASK), file, MaskMetadata(labels=LabelMap.parse(labels).source, **metadata))
    return file


def run_convert(root, *options, masks="out", output="sent", expect=0):
    arguments = ("-i", root / "in", "--masks", root / masks, "-o", root / output)
    return run_gump(root, "convert", *arguments, *options, expect=expect)


def import_mask(root, masks, *options, scans="in"):
    """Import into a new dataset, and return its metadata and the mask of case a."""
    shutil.rmtree(root / "raw", ignore_errors=True)
    run_gump(root, "import", root / scans, "--masks", root / masks, "-d", 1, *options)
    (dataset,) = root.glob("raw/Dataset*")
    return load_json(dataset / "dataset.json"), read_voxels(dataset / "labelsTr/a.nii.gz")


def read_statuses(directory):
    return {row["case"]: row["status"] for row in read_csv_rows(directory / "measurements.csv")}


def change_voxel_keeping_header(file):
    image = nibabel.load(file)
    voxels = np.asarray(image.dataobj).copy()
    voxels[0, 0, 0] = 1
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine, image.header), file)


@pytest.fixture
def open_tab(tmp_path):
    return lambda **options: ReviewClient(tmp_path, **{"labels": LABELS} | options).open_tab()


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".png", ".tif", ".bmp"])
def test_metadata_round_trips_and_other_programs_read_the_mask(tmp_path, suffix):
    voxels = MASK[..., :1]
    volume = make_volume(voxels) if "nii" in suffix else Volume(voxels, Grid(voxels.shape, np.eye(4), oriented=False))
    approval = Approval(slice_axis=2, slices=None)
    metadata = MaskMetadata(labels=LabelMap.parse("膀胱=1,rectum=2").source, origin=DRAFT, approval=approval)
    save_labelled_mask(volume, file := tmp_path / f"a{suffix}", metadata)
    assert read_mask_metadata(file) == metadata
    pixels = sitk.GetArrayFromImage(sitk.ReadImage(file))[0] if "nii" in suffix else np.asarray(Image.open(file))
    np.testing.assert_array_equal(pixels, voxels[..., 0].T)


@pytest.mark.parametrize("change", ["voxel", "position", "type"])
def test_metadata_is_bound_to_voxels_and_position(tmp_path, change):
    file = write_case(tmp_path, origin=DRAFT, approval=Approval(slice_axis=2, slices=None))
    image = nibabel.load(file)
    if change == "voxel":
        change_voxel_keeping_header(file)
    else:
        affine = np.diag([-1, 1, 1, 1]) if change == "position" else image.affine
        image.header.set_data_dtype(np.float32)
        nibabel.save(nibabel.Nifti1Image(np.float32(MASK), affine, image.header), file)
    assert nibabel.load(file).header.extensions
    metadata = read_mask_metadata(file)
    expected = ("approved", True) if change == "type" else ("edited", False)
    assert (metadata.status, bool(metadata.labels), metadata.origin.made_by) == (*expected, "model M")


@pytest.mark.parametrize("route", ["copy", "convert", "reoriented"])
def test_only_approved_slice_becomes_label_after_copy_or_conversion(tmp_path, open_tab, route):
    file = write_case(tmp_path, origin=DRAFT)
    open_tab().post_action("approve", index=1)
    expected = np.where(np.arange(6) == 1, MASK, 3)
    if route == "reoriented":
        orientation = np.array([[1, 1], [2, 1], [0, -1]])
        nibabel.save(nibabel.load(tmp_path / "in/a.nii.gz").as_reoriented(orientation), tmp_path / "in/a.nii.gz")
        expected = nibabel.orientations.apply_orientation(expected, orientation)
    if route == "copy":
        (tmp_path / "sent").mkdir()
        shutil.copy(file, tmp_path / "sent/a_seg.nii.gz")
    else:
        run_convert(tmp_path)
        assert np.count_nonzero(read_voxels(tmp_path / "sent/a.nii.gz")) == np.count_nonzero(MASK)
    metadata, mask = import_mask(tmp_path, "sent")
    assert metadata["labels"] == {"background": 0, "bladder": 1, "rectum": 2, "ignore": 3}
    np.testing.assert_array_equal(mask, expected)


def test_names_in_stale_header_are_not_used(tmp_path):
    change_voxel_keeping_header(write_case(tmp_path, approval=Approval(slice_axis=2, slices=None)))
    run_convert(tmp_path)
    rows = read_csv_rows(tmp_path / "sent/measurements.csv")
    assert [(row["class"], row["status"]) for row in rows] == [("1", "edited"), ("2", "edited")]


def test_copied_draft_is_not_imported(tmp_path):
    write_case(tmp_path, origin=DRAFT)
    run_convert(tmp_path)
    shutil.rmtree(tmp_path / "sent/.gump")
    arguments = ("import", tmp_path / "in", "--masks", tmp_path / "sent", "-d", 1)
    assert "none of its masks has been checked" in run_gump(tmp_path, *arguments, expect=1)


def test_approval_of_previous_release_travels_and_can_be_withdrawn(tmp_path, open_tab):
    save_nifti(make_volume(MASK), file := write_case(tmp_path))
    approval = {"format_version": 1, "mask_hash": hash_file(file), "slice_axis": 2, "slices": [4]}
    write_json(tmp_path / "out/.gump/approvals/a.json", approval)
    run_convert(tmp_path, "--labels", LABELS)
    np.testing.assert_array_equal(import_mask(tmp_path, "sent")[1], np.where(np.arange(6) == 4, MASK, 3))
    open_tab().post_action("approve", index=4, is_approved=False)
    assert read_mask_metadata(file).approval is None


def test_names_win_over_values(tmp_path):
    write_case(tmp_path)
    np.testing.assert_array_equal(import_mask(tmp_path, "out", "--labels", "Rectum=1,Bladder=2")[1], (3 - MASK) % 3)
    np.testing.assert_array_equal(import_mask(tmp_path, "out", "--structures", "gut=rectum")[1], MASK == 2)
    assert "bladder is read as vescica" in run_convert(tmp_path, "--labels", "vescica=1,rectum=2")
    assert 'value 1 "bladder", which is none' in run_convert(tmp_path, "--labels", "rectum=1,vescica=2", expect=1)
    assert 'value 1 "bladder", which is none' in run_convert(tmp_path, "-m", "pelvis", expect=1)


def test_class_that_mask_does_not_name_stays_unlabelled(tmp_path):
    write_case(tmp_path)
    assert "not measured: prostate" in run_convert(tmp_path, "--labels", f"{LABELS},prostate=3")
    write_case(tmp_path, "bladder=1,prostate=2", "sent", "b")
    assert import_mask(tmp_path, "sent")[0]["unlabelled_classes"] == {"a": ["prostate"], "b": ["rectum"]}


def test_review_rejects_exchanged_values(tmp_path, open_tab):
    save_nifti(make_volume(MASK), write_case(tmp_path))
    open_tab().post_action("approve")
    with pytest.raises(GumpError, match=r"a\.nii\.gz: in this mask bladder has the value 1, not 2"):
        open_tab(labels="bladder=2,rectum=1")
    assert open_tab(labels=None).status["state"] == "approved"
    assert open_tab(labels=f"{LABELS},prostate=3").status["state"] == "approved"


@pytest.mark.parametrize(
    ("origin", "expected"), [(DRAFT, "model M, then corrected"), (None, "a person, who drew it in gump review")]
)
def test_report_states_true_origin_also_after_conversion(tmp_path, open_tab, origin, expected):
    file = write_case(tmp_path, origin=origin or Origin())
    if not origin:
        file.unlink()
    tab = open_tab(outputs=Outputs(report=True))
    tab.post_edit("lasso", 0, label="bladder", points=make_square(4, 7, 7, 9))
    tab.post_action("approve")
    run_convert(tmp_path, "--report")
    for directory in ("out", "sent"):
        assert expected in (tmp_path / directory / "a.html").read_text("utf-8")
        assert read_statuses(tmp_path / directory) == {"a": "approved"}


@pytest.mark.parametrize("change", ["undeclared value", "truncation", "removal"])
def test_outputs_of_rejected_source_mask_are_archived(tmp_path, change):
    file = write_case(tmp_path, approval=Approval(slice_axis=2, slices=None))
    write_case(tmp_path, name="b")
    run_convert(tmp_path, "--labels", LABELS, "--mesh")
    assert "moved to" not in run_convert(tmp_path, "--labels", "bladder=1", expect=1)
    if change == "undeclared value":
        change_voxels(file, lambda voxels: voxels * 7)
    elif change == "truncation":
        file.write_bytes(file.read_bytes()[:50])
    else:
        file.unlink()
    text = run_convert(tmp_path, "--labels", LABELS, expect=int(change != "removal"))
    assert "a: the mask that it was converted from has changed" in text
    assert (read_statuses(tmp_path / "sent"), list(tmp_path.glob("sent/a.*"))) == ({"b": "draft"}, [])


def test_masks_from_several_directories_share_one_output_directory(tmp_path):
    write_case(tmp_path)
    write_case(tmp_path, directory="more", name="b")
    run_convert(tmp_path)
    run_convert(tmp_path, masks="more")
    assert list(read_statuses(tmp_path / "sent")) == ["a", "b"]


def test_review_archives_outputs_of_mask_that_another_program_changed(tmp_path, open_tab):
    file = write_case(tmp_path)
    open_tab(outputs=Outputs(mesh=True)).post_action("approve")
    change_voxel_keeping_header(file)
    ReviewClient(tmp_path, labels=LABELS)
    assert (read_statuses(tmp_path / "out"), list(tmp_path.glob("out/*.stl"))) == ({}, [])


def test_withdrawal_rewrites_report_after_another_output_failed(tmp_path, open_tab):
    write_case(tmp_path)
    assert "was not written" in open_tab(outputs=Outputs(report=True, dicom_seg=True)).post_action("approve")
    assert "not approved" not in (tmp_path / "out/a.html").read_text("utf-8")
    assert "was not written" not in open_tab().post_action("approve", is_approved=False)
    assert "not approved" in (tmp_path / "out/a.html").read_text("utf-8")


def test_outputs_keep_their_options_on_approval(tmp_path, open_tab):
    write_case(tmp_path, directory="source")
    run_convert(tmp_path, "--report", "--pieces", "--max-triangles", 100, masks="source", output="out")
    names = {file.name for file in tmp_path.glob("out/a.*")}
    tab = open_tab(outputs=Outputs(mesh=True))
    tab.post_action("approve", index=2)
    tab.post_edit("lasso", 0, label="bladder", points=make_square(5, 0, 7, 1))
    tab.post_action("approve", index=0)
    assert {file.name for file in tmp_path.glob("out/a.*")} == names | {"a.boxes.json"}
    tab.post_action("approve")
    page = (tmp_path / "out/a.html").read_text("utf-8")
    assert "Centre, LPS" in page and "not approved" not in page
    assert len(read_csv_rows(tmp_path / "out/pieces.csv")) == 3
    assert (tmp_path / "out/a.2_rectum.stl").stat().st_size <= 84 + 50 * 100
    assert "was approved in gump review" in run_convert(tmp_path, masks="source", output="out", expect=1)


def test_output_may_name_mask_file_of_one_scan(tmp_path):
    def run_predict(source, name, expect=0):
        return run_gump(tmp_path, "predict", "-m", "pelvis", "-i", source, "-o", tmp_path / name, expect=expect)

    write_scan(scan := tmp_path / "ct.nii.gz", shape=(32, 32, 4))
    assert "1 written" in run_predict(scan, "seg.nii.gz")
    assert "1 up to date" in run_predict(scan, "seg.nii.gz")
    assert read_labels(tmp_path / "seg.nii.gz").grid.shape == (32, 32, 4)
    assert read_mask_metadata(tmp_path / "seg.nii.gz").origin.made_by == "model pelvis (bundled)"
    assert sorted(f.name for f in tmp_path.iterdir()) == [
        ".gump-seg",
        "ct.nii.gz",
        "seg.measurements.csv",
        "seg.nii.gz",
    ]
    change_voxel_keeping_header(tmp_path / "seg.nii.gz")
    assert "was edited" in run_predict(scan, "seg.nii.gz", expect=1)
    assert "is never replaced" in run_predict(scan, "ct.nii.gz", expect=1)
    assert "must end in .nii.gz or .nii" in run_predict(scan, "seg.nrrd", expect=2)
    assert "there are 2 scans" in run_predict(tmp_path, "other/seg.nii.gz", expect=2)


def test_up_to_date_conversion_reads_no_scan_and_decodes_no_mask(tmp_path, monkeypatch):
    for name in "abc":
        write_case(tmp_path, directory="source", name=name)
    run_convert(tmp_path, masks="source", output="out")
    monkeypatch.setattr("gumpnet.data.records._TIMESTAMP_RESOLUTION_S", -1)
    run_convert(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("gumpnet.imaging.io.reader.read_nifti", pytest.fail)
        patch.setattr("gumpnet.imaging.io.cases.hash_source", pytest.fail)
        assert "3 up to date" in run_convert(tmp_path)
        patch.setattr("gumpnet.files.TypeAdapter", pytest.fail)  # Building a validator for each record is slow.
        assert "3 up to date" in run_convert(tmp_path)
    change_voxels(tmp_path / "in/b.nii.gz", lambda voxels: voxels + 1)
    assert "1 written, 2 up to date" in run_convert(tmp_path)
