"""A review with a model: drafts, boxes, and the replay of what was saved."""

import nibabel
import numpy as np
import pytest
from helpers import change_voxels, get_fold_directory, load_json, read_voxels, run_gump, write_scan
from reviewing import ReviewClient, make_square

from gumpnet.data.metadata import DatasetMetadata
from gumpnet.files import write_json
from gumpnet.imaging.io.cases import find_single_case
from gumpnet.initialization.boxes import Box
from gumpnet.review.box_edits import interpolate_boxes
from gumpnet.review.edits import BoxEdit
from gumpnet.review.project import ReviewSettings

USER_BOXES = [
    {"label": "sacrum", "slices": [13, 14], "box": [24, 36, 40, 46]},
    {"label": "hip_left", "slices": 12, "box": "absent"},
]


@pytest.fixture
def open_tab(trained, scan_file, tmp_path):
    return lambda **options: ReviewClient(tmp_path, get_fold_directory(trained), **options).open_tab()


@pytest.fixture
def is_reproduced(trained, scan_file, tmp_path):
    def compare_masks():
        boxes_file = tmp_path / "out/scan.boxes.json"
        run_gump(trained, "predict", "-i", scan_file, "-o", tmp_path / "again", "--boxes", boxes_file, "--overwrite")
        return (tmp_path / "again/scan.nii.gz").read_bytes() == (tmp_path / "out/scan.nii.gz").read_bytes()

    return compare_masks


def make_box_edit(index, *corners):
    return BoxEdit(plane="axial", index=index, label="sacrum", boxes=corners)


def write_boxes(file, **fields):
    write_json(file, {"coordinates": "voxel", "cases": {"scan": {"slice_axis": 2, "boxes": USER_BOXES, **fields}}})
    return file


def test_interpolate_boxes_preserves_detections_between_distant_edits():
    detected = [[Box(0, np.zeros(4))] if index in (3, 50) else [] for index in range(99)]
    edits = [
        make_box_edit(2, (9, 9, 99, 99)),
        make_box_edit(6, (4, 0, 18, 10)),
        make_box_edit(2, (0, 0, 10, 10)),
        make_box_edit(60, (4, 0, 18, 10)),
    ]
    user_boxes = interpolate_boxes(
        [*edits, make_box_edit(70), make_box_edit(80, (0, 0, 5, 5))], ["sacrum"], detected, 1.0
    )
    assert [index for index, _ in sorted(user_boxes)] == [*range(2, 50), *range(51, 61), 70, 80]
    assert user_boxes[3, 0].corners.tolist() == [[1, 0, 12, 10]]
    assert not len(user_boxes[70, 0].corners)


def test_interpolate_boxes_matches_each_box_with_its_nearest():
    edits = [make_box_edit(0, (0, 0, 10, 10), (50, 0, 60, 10)), make_box_edit(2, (52, 0, 62, 10), (2, 0, 12, 10))]
    assert interpolate_boxes(edits, ["sacrum"], [[]] * 3, 1.0)[1, 0].corners.tolist() == [
        [1, 0, 11, 10],
        [51, 0, 61, 10],
    ]


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[1, -1], [2, -1], [0, -1]]])
def test_saved_mask_equals_display_and_predict_reproduces_it(open_tab, is_reproduced, scan_file, tmp_path, orientation):
    nibabel.save(nibabel.load(scan_file).as_reoriented(np.array(orientation)), scan_file)
    tab = open_tab()
    draft = tab.get_label_indices()
    tab.post_edit("stroke", 30, "coronal", label="hip_left", points=[[40, 8], [46, 9]], radius_mm=9)
    tab.post_edit(
        "lasso", 1, label="sacrum", points=make_square(1, 1, 3, 3)
    )  # Post-processing would remove this small component.
    tab.post_action("save")
    assert is_reproduced()
    before = tab.get_label_indices()
    tab.post_edit("boxes", 13, label="sacrum", boxes=[[22, 34, 43, 49]])
    tab.post_edit("boxes", 15, label="sacrum", boxes=[[24, 36, 41, 47]])
    tab.post_edit("boxes", 12, label="hip_right", boxes=[])
    assert set(np.flatnonzero((tab.get_label_indices() != before).any(axis=(1, 2)))) <= {12, 13, 14, 15}
    assert [(plane == 3).any() for plane in tab.get_label_indices()[11:14]] == [True, False, True]
    displayed = tab.client.get("cases/0/axial/14/evolution")["boxes"]
    assert [(box["corners"], box["origin"]) for box in displayed if box["label"] == "sacrum"] == [
        ([23, 35, 42, 48], "filled")
    ]
    tab.post_edit("give_back", 15, last=15)
    np.testing.assert_array_equal(tab.get_label_indices()[15], draft[15])
    tab.post_action("save")
    saved = tab.client.worklist.get_review(tab.client.worklist.cases[0]).orientation.get_view(
        read_voxels(tmp_path / "out/scan.nii.gz")
    )
    np.testing.assert_array_equal(saved, np.array([0, 25, 77, 78])[tab.get_label_indices()])
    entries = load_json(tmp_path / "out/scan.boxes.json")["cases"]["scan"]["boxes"]
    assert [entry["label"] for entry in entries] == ["hip_right", "sacrum"]
    assert is_reproduced()


def test_initial_drafts_report_empty_draft_and_sort_it_first(trained, scan_file, tmp_path, monkeypatch):
    client = ReviewClient(tmp_path, get_fold_directory(trained))
    assert client.create_drafts()["message"] == "Made 1 new draft."
    write_scan(tmp_path / "in/unlike.nii.gz", 5)
    monkeypatch.setattr("gumpnet.inference.evolution.Evolver._run_crops", lambda *_: ())
    client = ReviewClient(tmp_path, get_fold_directory(trained))
    client.create_drafts()
    assert "unlike: nothing was found, so its draft is empty." in client.messages
    assert next((name, row["note"]) for name, row in client.get_rows().items()) == ("unlike", "Nothing was found")


def test_overlapping_regions_are_painted_as_combinations(tmp_path):
    write_scan(tmp_path / "in/a.nii.gz")
    regions = DatasetMetadata(channel_names={0: "CT"}, labels={"whole": [1, 2], "core": [2]}).to_labels()
    ReviewSettings.update_file(tmp_path / "out", labels=regions)
    tab = ReviewClient(tmp_path, labels=None).open_tab()
    assert [(entry["name"], entry["label"]) for entry in tab.client.get("classes")] == [
        ("whole", "whole"),
        ("whole + core", "core"),
    ]
    message = tab.post_edit("lasso", 1, label="whole + core", points=make_square(1, 1, 3, 3))
    tab.post_action("save")
    assert (message, read_voxels(tmp_path / "out/a.nii.gz").sum()) == ("Changed whole, core on axial slice 1 of a.", 8)


def test_box_without_contour_is_reported(open_tab, monkeypatch):
    tab = open_tab()
    tab.client.get("cases/0/axial/0/evolution")
    monkeypatch.setattr(
        "gumpnet.inference.evolution.Evolver.evolve", lambda _, initializations: {n: [] for n in initializations}
    )
    assert "gave no contour of sacrum on axial slice 0" in tab.post_edit(
        "boxes", 0, label="sacrum", boxes=[[1, 1, 6, 6]]
    )


def test_predict_preserves_corrections_and_approved_draft(open_tab, predict, mask, tmp_path):
    predict("--mesh")
    tab = open_tab()
    assert (tab.status["state"], tab.status["hasUnsaved"]) == ("draft", False)
    tab.post_action("approve")
    assert "was approved" in predict("--evolution", "gac", expect=1)
    tab.post_edit("clear", 14, last=14, label="sacrum")
    assert "Removed scan.25_sacrum.stl" in tab.post_action("save")
    assert "corrections from gump review" in predict(expect=1)
    predict("--boxes", tmp_path / "out/scan.boxes.json", "--mesh")
    assert not (mask()[:, :, 14] == 25).any()


def test_revert_resets_slice_of_external_mask_to_prediction(open_tab, predict, mask, tmp_path):
    predict()
    draft = mask()
    change_voxels(tmp_path / "out/scan.nii.gz", lambda voxels: voxels * 0)
    tab = open_tab()
    assert len(tab.status["missing"]) == 3
    tab.post_edit("give_back", 14, last=14)
    tab.post_action("save")
    np.testing.assert_array_equal(mask(), draft * (np.arange(24) == 14))


@pytest.mark.parametrize(("file", "unlisted"), [("boxes.json", "detect"), ("out/scan.boxes.json", "absent")])
def test_boxes_file_corrections_are_displayed_and_preserved(open_tab, predict, is_reproduced, tmp_path, file, unlisted):
    earlier_tab = open_tab()
    earlier_tab.post_edit("lasso", 1, label="sacrum", points=make_square(1, 1, 3, 3))
    predict("--boxes", write_boxes(tmp_path / file, unlisted=unlisted))
    tab = open_tab()
    displayed = tab.client.get("cases/0/axial/14/evolution")["boxes"]
    assert [box["corners"] for box in displayed if box["origin"] == "yours"] == [[24, 36, 41, 47]]
    tab.post_edit("boxes", 14, label="sacrum", boxes=[])
    tab.post_action("save")
    saved = load_json(tmp_path / "out/scan.boxes.json")["cases"]["scan"]
    assert (saved["unlisted"], tab.get_label_indices()[1, 1, 1]) == (unlisted, 1)
    assert [(entry["slices"][0], entry["box"]) for entry in saved["boxes"]] == [
        (12, "absent"),
        (13, [24, 36, 40, 46]),
        (14, "absent"),
    ]
    assert is_reproduced()


def test_legacy_journal_is_migrated_with_redo_history(open_tab, scan_file, tmp_path):
    edits = [{"index": index, "label": "sacrum", "boxes": []} for index in (13, 15)]
    journal = {
        "input_hash": find_single_case(scan_file, 1).compute_content_hash(),
        "edits": edits[:1],
        "undone": edits[1:],
    }
    write_json(tmp_path / "out/.gump/reviews/scan.json", journal | {"format_version": 1, "plane": "axial"})
    assert "Use that model" in ReviewClient(tmp_path).get("cases/0/overview", 409)
    open_tab()
    tab = open_tab()
    assert [(plane == 1).any() for plane in tab.get_label_indices()[13:16]] == [False, True, True]
    tab.post_action("redo")
    assert tab.status["edited"] == [13, 15]


def test_predict_rejects_invalid_user_voxels(predict, tmp_path):
    for shape, runs, cause in (
        ([64, 64, 25], {"25": "0+1"}, "for a scan of shape"),
        ([64, 64, 24], {"25": "98300+9"}, "past the last voxel"),
        ([64, 64, 24], {"9": "0+1"}, "undeclared label values"),
    ):
        file = write_boxes(tmp_path / "boxes.json", voxels={"shape": shape, "runs_by_value": runs})
        assert cause in predict("--boxes", file, expect=1)
