"""The worklist, approval, and the server's guarantees, without a model. test_review_page.py tests the page."""

import csv
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from helpers import change_voxels, read_voxels, run_gump, write_scan
from reviewing import LABELS, SAME_ORIGIN_HEADERS, ReviewClient, make_square, write_cases

from gumpnet.errors import GumpError
from gumpnet.export.measurements import Measurement
from gumpnet.export.options import Outputs
from gumpnet.files import write_json
from gumpnet.paths import DataDirectories
from gumpnet.review.priority import compute_priorities
from gumpnet.review.server import bind_server


def draw_square(tab, index=0, label="sacrum"):
    return tab.post_edit("lasso", index, label=label, points=make_square(1, 1, 4, 4))


def read_statuses(tmp_path):
    with (tmp_path / "out/measurements.csv").open(encoding="utf-8-sig") as stream:
        return {row["case"]: row["status"] for row in csv.DictReader(stream)}


def test_worklist_sorts_lowest_quality_first_and_approved_last(tmp_path):
    write_cases(tmp_path, "abcdef", "abcdf")
    change_voxels(tmp_path / "out/c.nii.gz", lambda voxels: voxels * (voxels != 2))
    change_voxels(tmp_path / "out/d.nii.gz", lambda voxels: voxels * (np.arange(24) < 11))
    change_voxels(tmp_path / "out/f.nii.gz", lambda voxels: voxels * 9)
    client = ReviewClient(tmp_path)
    client.create_drafts()
    client.open_tab("a").post_action("approve")
    rows = client.get_rows()
    assert list(rows) == ["e", "d", "c", "b", "f", "a"]
    assert [rows[name]["note"] for name in "ec"] == ["No mask yet", "No left_hip"]
    assert "undeclared label values" in rows["f"]["note"]
    assert (client.open_tab("c").status["missing"], client.open_tab("b").status["missing"]) == (["left_hip"], [])


def test_compute_priorities_uses_warnings_and_predicted_dice():
    def make_measurements(volume_ml, predicted, warning=None):
        defaults = {
            "name": "a",
            "value": 1,
            "mean_intensity": 0,
            "pieces": 1,
            "touches_edge": False,
            "doubtful_slices": (),
        }
        return [Measurement(**defaults, volume_ml=volume_ml, predicted_dice=predicted, warning=warning)]

    priorities = compute_priorities(
        {
            "odd": make_measurements(1, 0.9),
            "poor": make_measurements(50, 0.5),
            "warned": make_measurements(50, 0.95, "Look."),
        }
    )
    assert priorities["poor"].score < priorities["odd"].score
    assert [name for name, priority in priorities.items() if priority.has_warning] == ["warned"]


def test_approval_is_bound_to_mask_content_and_shown_in_table(tmp_path):
    write_cases(tmp_path, "ab", "ab")
    client = ReviewClient(tmp_path)
    tab = client.open_tab("a")
    assert (tab.status["state"], tab.post_action("save")) == ("draft", "There is nothing new to save.")
    tab.post_action("approve")
    assert (ReviewClient(tmp_path).get_rows()["a"]["state"], read_statuses(tmp_path)) == ("approved", {"a": "approved"})
    draw_square(tab)
    assert tab.status["state"] == client.get_rows()["a"]["state"] == "edited"
    tab.post_action("undo")
    assert tab.status["state"] == "approved"
    tab.post_action("redo")
    tab.post_action("save")
    assert read_statuses(tmp_path) == {"a": "edited"}
    tab.post_action("approve")
    tab.post_action("approve", is_approved=False)
    assert read_statuses(tmp_path) == {"a": "edited"}
    tab.post_action("approve")
    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (voxels != 2))
    assert client.get_rows()["a"]["state"] == tab.reload()["state"] == "edited"
    assert tab.status["missing"] == ["left_hip"]


def test_edit_withdraws_approval_of_edited_slice_only(tmp_path):
    write_cases(tmp_path, "a", "a")
    tab = ReviewClient(tmp_path).open_tab()
    for index in (3, 5, 7):
        tab.post_action("approve", index=index)
    draw_square(tab, 5)
    tab.post_action("approve", index=7, is_approved=False)
    assert tab.status["approved"] == ReviewClient(tmp_path).open_tab().status["approved"] == [3]


def test_save_writes_selected_outputs_and_approval_rewrites_report(tmp_path):
    write_cases(tmp_path, "a", "a")
    client = ReviewClient(tmp_path)
    tab = client.open_tab()
    client.post("outputs", mesh=True, report=True, dicom_seg=True)
    assert "must refer to a DICOM series" in tab.post_action("save")
    assert len(list((tmp_path / "out").glob("a.*.stl"))) == 3
    client.post("outputs", report=True)
    tab.post_action("save")
    before = (tmp_path / "out/a.html").read_text()
    client.post("outputs")
    tab.post_action("approve")
    assert (tmp_path / "out/a.html").read_text().lower().count("approved") > before.lower().count("approved")
    draw_square(tab)
    assert "Removed" in tab.post_action("save")
    assert not list((tmp_path / "out").glob("*.stl"))


def test_approval_writes_dicom_objects_that_import_ignores(tmp_path):
    write_cases(tmp_path / "nifti", "a", shape=(32, 32, 6))
    write_series(tmp_path / "in/patient", read_voxels(tmp_path / "nifti/in/a.nii.gz").T, range(0, 12, 2))
    client = ReviewClient(tmp_path, labels="bone=1", outputs=Outputs(dicom_seg=True, rtstruct=True))
    tab = client.open_tab()
    draw_square(tab, 2, "bone")
    assert "with 2 more files" in tab.post_action("approve")
    assert len(list((tmp_path / "out").glob("*.dcm"))) == 2
    run_gump(tmp_path, "import", tmp_path / "in", "--masks", tmp_path / "out", "-d", 7, "--labels", "bone=1")
    assert read_voxels(next((tmp_path / "raw").glob("*/labelsTr/*"))).sum() == 9


def test_external_mask_opens_and_original_is_preserved(tmp_path):
    reference = write_cases(tmp_path, "a", "a")["a"]
    external_file = tmp_path / "out/a.nrrd"
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(tmp_path / "out/a.nii.gz"), "RAI"), external_file)
    (tmp_path / "out/a.nii.gz").unlink()
    original, tab = external_file.read_bytes(), ReviewClient(tmp_path).open_tab()
    draw_square(tab)
    assert "replaces a.nrrd" in tab.post_action("save")
    assert np.count_nonzero(read_voxels(tmp_path / "out/a.nii.gz") != reference) == 9
    assert [file.read_bytes() for file in (tmp_path / "out").rglob("*.nrrd")] == [original]
    tab = ReviewClient(tmp_path).open_tab()
    tab.post_action("undo")
    np.testing.assert_array_equal(tab.get_label_indices(), reference.T)


def test_mask_with_role_suffix_opens_and_is_saved_under_case_name(tmp_path):
    reference = write_cases(tmp_path, "a", "a")["a"]
    (tmp_path / "out/a.nii.gz").rename(tmp_path / "out/a_seg.nii.gz")
    assert "replaces a_seg.nii.gz" in ReviewClient(tmp_path).open_tab().post_action("approve")
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/a.nii.gz"), reference)


def test_edits_and_undo_survive_restart_and_external_change(tmp_path):
    write_cases(tmp_path, "a", "a")
    tab = ReviewClient(tmp_path).open_tab()
    for index in range(3):
        draw_square(tab, index)
    tab.post_action("undo")
    tab = ReviewClient(tmp_path, labels=None).open_tab()
    assert tab.status["edited"] == [0, 1]
    tab.post_action("redo")
    tab.post_action("save")
    draw_square(tab, 3)
    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (np.arange(24) != 1))
    assert "has changed the mask" in tab.post_action("save", expected_status=409)
    tab.reload()
    tab.post_action("save")
    assert read_voxels(tmp_path / "out/a.nii.gz")[2, 2, :5].tolist() == [1, 0, 1, 1, 0]
    change_voxels(tmp_path / "in/a.nii.gz", lambda voxels: voxels + 1)
    assert "edits of another scan" in ReviewClient(tmp_path).get("cases/0/overview", 409)
    assert not ReviewClient(tmp_path, overwrite=True).open_tab().status["canUndo"]


def test_undo_restores_empty_mask_after_save_and_restart(tmp_path):
    write_cases(tmp_path, "a")
    tab = ReviewClient(tmp_path).open_tab()
    draw_square(tab)
    assert "It contains no left_hip, right_hip." in tab.post_action("save")
    tab = ReviewClient(tmp_path).open_tab()
    tab.post_action("undo")
    assert not tab.get_label_indices().any()


@pytest.mark.parametrize("in_another_process", [False, True])
def test_concurrent_tabs_merge_drawings_and_reject_stale_approval(tmp_path, in_another_process):
    write_cases(tmp_path, "a")
    client = ReviewClient(tmp_path)
    first, second = client.open_tab(), (ReviewClient(tmp_path) if in_another_process else client).open_tab(tab_id="two")
    draw_square(first, 1)
    for action in ("undo", "approve"):
        assert "Another tab" in second.post_action(action, expected_status=409)
    draw_square(second, 2)
    second.reload()
    second.post_action("approve")
    assert read_voxels(tmp_path / "out/a.nii.gz")[2, 2, :4].tolist() == [0, 1, 1, 0]


def test_uncertain_slice_is_resolved_by_edit_or_dismissal(tmp_path):
    write_cases(tmp_path, "a", "a")
    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (np.arange(24) != 14))
    tab = ReviewClient(tmp_path).open_tab()
    assert [(entry["first"], entry["reason"]) for entry in tab.status["doubts"]] == [(14, "gap in the track")] * 3
    draw_square(tab, 14)
    tab.post_action("fine", label="left_hip", first=14, last=14)
    assert [entry["label"] for entry in ReviewClient(tmp_path).open_tab().status["doubts"]] == ["right_hip"]


def test_channel_count_is_inferred_from_file_names(tmp_path):
    for name, seed in (("a_0000", 0), ("a_0001", 1), ("b_0000", 2), ("b_0001", 3)):
        write_scan(tmp_path / f"in/{name}.nii.gz", seed)
    client = ReviewClient(tmp_path)
    assert list(client.get_rows()) == ["a", "b"]
    assert [channel["name"] for channel in client.open_tab().overview["channels"]] == ["a_0000.nii.gz", "a_0001.nii.gz"]
    write_json(tmp_path / "dataset.json", {"channel_names": {"0": "fat", "1": "water"}, "labels": {"a": 1}})
    assert [channel["name"] for channel in client.open_tab().overview["channels"]] == ["fat", "water"]
    pixels = np.frombuffer(client.get("cases/1/axial/5/pixels/1"), "<f4").reshape(64, 64)
    np.testing.assert_array_equal(pixels, read_voxels(tmp_path / "in/b_0001.nii.gz")[:, :, 5].T)


def test_save_never_replaces_input_or_user_boxes_file(tmp_path):
    write_cases(tmp_path, "ab", "b")
    scan = shutil.move(tmp_path / "in/a.nii.gz", tmp_path / "out/b.nii.gz")
    (tmp_path / "in/a.nii.gz").symlink_to(scan)
    change_voxels(scan, lambda voxels: (voxels > 400).astype(np.uint8))
    (tmp_path / "out/a.boxes.json").write_text("mine")
    client = ReviewClient(tmp_path)
    for name, expected_error in (("a", "was not written by gump"), ("b", "is the input")):
        tab = client.open_tab(name)
        draw_square(tab)
        assert expected_error in tab.post_action("save", expected_status=409)


def test_review_rejects_invalid_arguments(tmp_path):
    write_cases(tmp_path, "a")
    arguments = ("review", "-i", tmp_path / "in", "--no-browser", "--labels")
    assert "not both" in run_gump(tmp_path, *arguments, LABELS, "-m", "pelvis", expect=2)
    assert "cannot parse" in run_gump(tmp_path, *arguments, "liver", expect=2)
    assert "holds the input" in run_gump(tmp_path, *arguments, LABELS, "-o", tmp_path / "in", expect=2)


def test_server_requires_token_host_and_origin(tmp_path):
    write_cases(tmp_path, "a")
    client = ReviewClient(tmp_path)
    http, edit_path = client.http, "/secret/cases/0/edit"
    body = {"edit": {"tool": "brush", "plane": "axial", "index": 0, "label": "sacrum", "points": [[1, 1]]}}
    for path in ("/", "/wrong/", "/secre/worklist", "/é/worklist", "/cases/0/axial/3/mask", "/static/review.js"):
        assert (http.get(path).status_code, "creates a new one at each start" in http.get(path).text) == (403, True)
    for path in ("../server.py", "..%2Fserver.py", "server.py", "cases/1/overview", "cases/0/axial/24/mask"):
        client.get(path, 404)
    assert http.get("/secret/worklist", headers={"Host": "rebound.invalid"}).status_code == 400
    for headers in ({"Origin": "http://foreign.invalid"}, {"Origin": "http://localhost:1"}, {"Origin": "null"}):
        assert http.get("/secret/worklist", headers=headers).status_code == 403
        assert http.post(edit_path, json=body, headers=headers).status_code == 403
    assert http.post(edit_path, json=body).status_code == 403
    assert not client.open_tab().status["canUndo"]
    assert http.post(edit_path, json=body, headers=SAME_ORIGIN_HEADERS).json["status"]["canUndo"]
    assert http.get("/secret/cases/0/axial/3/mask").headers["Cache-Control"] == "no-store"


def test_server_binds_loopback_with_new_token(tmp_path):
    write_cases(tmp_path, "a")
    client = ReviewClient(tmp_path)
    arguments = client.worklist, client.jobs, DataDirectories.from_root(tmp_path)
    (server, url), (other, other_url) = bind_server(*arguments), bind_server(*arguments)
    try:
        assert server.socket.getsockname()[0] == "127.0.0.1"
        assert url.split("/")[3] != other_url.split("/")[3]
        with pytest.raises(GumpError, match="cannot be used"):
            bind_server(*arguments, int(server.effective_port))
    finally:
        server.close()
        other.close()
