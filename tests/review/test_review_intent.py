"""An edit changes only what the user meant, and an approval covers only what the user saw."""

import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from helpers import change_voxels, get_fold_directory, load_json, read_voxels
from reviewing import ReviewClient, make_square, write_cases, write_labels

from gumpnet.data.mask_metadata import read_mask_metadata
from gumpnet.review.jobs import Job

LABELS = "muscle=1,bone=2"
SHAPE = (40, 24, 48)
RIGHT, LEFT = np.s_[6:18, 4:16], np.s_[6:18, 30:42]


def make_mask(*rois, label=1):
    mask = np.zeros(SHAPE, np.uint8)
    for roi in rois:
        mask[roi] = label
    return mask


def open_tab(root, mask):
    write_labels(root, "a", mask)
    return ReviewClient(root, labels=LABELS).open_tab()


def draw_roi(tab, index, roi, label="muscle", **fields):
    rows, columns = roi
    points = make_square(columns.start, rows.start, columns.stop, rows.stop)
    return tab.post_edit("lasso", index, label=label, points=points, **fields)


def interpolate_scan(tab):
    return tab.post_edit("fill", 0, last=SHAPE[0] - 1, label="muscle")


@pytest.mark.parametrize("removal", ["clear", "remove_piece", "eraser"])
@pytest.mark.parametrize("tool", ["fill", "stroke"])
def test_later_edit_overrides_removal(tmp_path, removal, tool):
    reference = make_mask((slice(10, 20), *RIGHT))
    tab = open_tab(tmp_path, reference)
    if removal == "clear":
        tab.post_edit("clear", 10, last=19, label="muscle")
    elif removal == "remove_piece":
        tab.post_edit("remove_piece", 12, point=[8, 8])
    else:
        for index in range(10, 20):
            draw_roi(tab, index, RIGHT, erase=True)
    if tool == "fill":
        draw_roi(tab, 10, RIGHT)
        draw_roi(tab, 19, RIGHT)
        interpolate_scan(tab)
        np.testing.assert_array_equal(tab.get_label_indices(), reference)
    else:
        tab.post_edit("stroke", 15, label="muscle", points=[[7, 12], [13, 12]], radius_mm=3)
        assert tab.get_label_indices()[13:18, 12, 10].all()


def test_box_overrides_removal_and_leaves_other_components(trained, scan_file, tmp_path):
    tab = ReviewClient(tmp_path, get_fold_directory(trained)).open_tab()
    draft = tab.get_label_indices() == 1
    rows, columns = np.nonzero(draft[14])
    box = [int(columns.min()) - 1, int(rows.min()) - 1, int(columns.max()) + 2, int(rows.max()) + 2]
    tab.post_edit("clear", 12, last=15, label="sacrum")
    tab.post_edit("lasso", 14, label="sacrum", erase=True, points=make_square(*box))
    for index in (12, 14):
        tab.post_edit("lasso", index, label="sacrum", points=make_square(1, 1, 4, 4))
    tab.post_edit("fill", 12, last=14, label="sacrum")
    for index in (12, 14):
        tab.post_edit("boxes", index, label="sacrum", boxes=[box])
    restored = tab.get_label_indices() == 1
    assert all(restored[index][draft[index]].mean() > 0.7 for index in (12, 13, 14))
    assert restored[12:15, 1:4, 1:4].all()


@pytest.mark.parametrize("corrects_first", [True, False])
def test_interpolation_fills_gap_and_leaves_corrected_structure(tmp_path, corrects_first):
    draft = make_mask(np.s_[18:36, 8:14, 6:12], np.s_[24:30, 2:22, 2:24])
    tab = open_tab(tmp_path, draft)
    for index in (20, 33, 4, 10) if corrects_first else (4, 10, 20, 33):
        draw_roi(tab, index, RIGHT)
    expected = tab.get_label_indices() | make_mask((slice(5, 10), *RIGHT))
    edit = {"tool": "fill", "plane": "axial", "index": 0, "last": SHAPE[0] - 1, "label": "muscle"}
    before = tab.get_label_indices()
    tab.post_action("preview", edit=edit)
    assert tab.response["preview"]["message"] == "This adds 720 voxels: muscle on axial slices 5 to 9 of a."
    np.testing.assert_array_equal(tab.get_preview(), expected - before)
    np.testing.assert_array_equal(tab.get_label_indices(), before)
    tab.post_action("edit", edit=edit)
    np.testing.assert_array_equal(tab.get_label_indices(), expected)


def test_interpolation_leaves_untouched_components(tmp_path):
    draft = make_mask((slice(0, 20), *RIGHT), np.s_[0:20, 10:14, 34:38], (3, *LEFT), (12, *LEFT), np.s_[7, :, 28:46])
    tab = open_tab(tmp_path, draft)
    for index in (3, 12):
        draw_roi(tab, index, np.s_[6:18, 14:20])
    interpolate_scan(tab)
    np.testing.assert_array_equal(tab.get_label_indices(), draft | make_mask(np.s_[3:13, 6:18, 14:20]))


def test_interpolation_pairs_each_component_with_its_own(tmp_path):
    tab = open_tab(tmp_path, make_mask())
    for index, roi in ((2, RIGHT), (5, LEFT), (10, RIGHT), (14, LEFT)):
        draw_roi(tab, index, roi)
    interpolate_scan(tab)
    np.testing.assert_array_equal(tab.get_label_indices(), make_mask((slice(2, 11), *RIGHT), (slice(5, 15), *LEFT)))


def test_edits_leave_hidden_classes(tmp_path):
    draft = make_mask((5, *RIGHT)) + make_mask((5, *LEFT), label=2)
    tab = open_tab(tmp_path, draft)
    assert "Hidden classes" in tab.post_edit("remove_piece", 5, point=[35, 10], visible_label="muscle")
    draw_roi(tab, 5, np.s_[0:24, 0:48], visible_label="muscle")
    np.testing.assert_array_equal(tab.get_label_indices() == 2, draft == 2)
    draw_roi(tab, 6, LEFT, "bone")
    tab.post_edit("give_back", 5, last=6, visible_label="muscle")
    np.testing.assert_array_equal(tab.get_label_indices(), draft + make_mask((6, *LEFT), label=2))


@pytest.mark.parametrize("source", ["tab", "server", "program"])
def test_approval_is_rejected_until_unseen_change_is_shown(tmp_path, source):
    tab = open_tab(tmp_path, make_mask((5, *RIGHT)))
    if source == "program":
        change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels | make_mask((30, *LEFT)).T)
    else:
        client = tab.client if source == "tab" else ReviewClient(tmp_path, labels=LABELS)
        draw_roi(client.open_tab(tab_id="two"), 30, LEFT)
    draw_roi(tab, 6, RIGHT)
    assert tab.poll_status()["unseen"] == [30]
    for content in ({}, {"index": 6}):
        assert "on axial slice 30 of a" in tab.post_action("approve", 409, **content)
    tab.reload()
    assert tab.post_action("approve").startswith("Approved the whole scan a.")


@pytest.mark.parametrize("in_another_process", [False, True])
def test_each_tab_undoes_its_own_edits(tmp_path, in_another_process):
    first = open_tab(tmp_path, make_mask())
    second = (ReviewClient(tmp_path, labels=LABELS) if in_another_process else first.client).open_tab(tab_id="two")
    draw_roi(second, 1, RIGHT)
    draw_roi(first, 2, RIGHT)
    second.post_action("undo")
    draw_roi(second, 3, RIGHT)
    second.post_action("undo")
    assert not second.reload()["canUndo"]
    np.testing.assert_array_equal(second.get_label_indices(), make_mask((2, *RIGHT)))


def test_edits_of_closed_tab_can_be_undone_by_another(tmp_path):
    first = open_tab(tmp_path, make_mask())
    draw_roi(first, 1, RIGHT)
    second = first.client.open_tab(tab_id="two")
    assert not second.status["canUndo"]
    assert ReviewClient(tmp_path, labels=LABELS).open_tab(tab_id="after_restart").status["canUndo"]
    first.client.post("close?tab=one")
    second.post_action("undo")
    assert not second.get_label_indices().any()


def test_slice_approval_is_rejected_in_another_plane(tmp_path):
    tab = open_tab(tmp_path, make_mask((5, *RIGHT)))
    assert "the view is sagittal, but a is approved in axial" in tab.post_action(
        "approve", 409, plane="sagittal", index=5
    )
    assert tab.post_action("approve", plane="axial", index=5).startswith("Approved axial slice 5 of a.")
    assert draw_roi(tab, 2, np.s_[1:3, 1:3], plane="coronal") == "Changed muscle on coronal slice 2 of a."


def test_withdrawal_keeps_slice_approvals_and_can_be_undone(tmp_path):
    tab = open_tab(tmp_path, make_mask((5, *RIGHT)))
    for content in ({"index": 4}, {"index": 5}, {}, {}, {"is_approved": False}):
        tab.post_action("approve", **content)
    assert read_mask_metadata(tmp_path / "out/a.nii.gz").approval.slices == (4, 5)
    states = []
    for _ in range(4):
        tab.post_action("undo")
        states.append((tab.status["state"] == "approved", tab.status["approved"]))
    assert states == [(True, [4, 5]), (False, [4, 5]), (False, [4]), (False, [])]


def test_dismissal_can_be_undone(tmp_path):
    tab = open_tab(tmp_path, make_mask((slice(2, 10), *RIGHT), (slice(11, 20), *RIGHT)))
    counts = []
    for action, content in (("fine", {"label": "muscle", "first": 10, "last": 10}), ("undo", {}), ("redo", {})):
        tab.post_action(action, **content)
        counts.append(len(tab.status["doubts"]))
    assert counts == [0, 1, 0]


def test_training_uses_only_slices_that_page_shows_as_approved(tmp_path, monkeypatch):
    tab = open_tab(tmp_path, make_mask((slice(4, 7), *RIGHT)) + make_mask((slice(4, 7), *LEFT), label=2))
    for index in (4, 5):
        tab.post_action("approve", index=index)
    draw_roi(tab, 5, RIGHT, erase=True)
    monkeypatch.setattr(Job, "run_command", lambda job, *_: job.request_stop() or ["started"])
    tab.client.post("learn", minutes=1)
    assert tab.client.wait_for_job()["message"] == "Stopped."
    (dataset,) = (tmp_path / "raw").glob("Dataset*")
    is_labelled = read_voxels(dataset / "labelsTr/a.nii.gz") != load_json(dataset / "dataset.json")["labels"]["ignore"]
    assert np.flatnonzero(is_labelled.any(axis=(0, 1))).tolist() == tab.poll_status()["approved"] == [4]


def test_job_process_ends_when_server_is_killed(tmp_path):
    write_cases(tmp_path, "a", shape=(16, 16, 4))
    # A review stands in for training, because it never ends by itself.
    arguments = ["review", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--labels", LABELS, "--no-browser"]
    program = (
        "import os; from gumpnet.reporting import NULL_REPORTER; from gumpnet.review.jobs import Job\n"
        f"for line in Job('Training', NULL_REPORTER).run_command({arguments!r}, os.environ): print(line, flush=True)"
    )
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as server:
        assert any("The page is at" in line for line in server.stdout)
        (child,) = server.children()
        server.kill()
        try:
            deadline = time.monotonic() + 60
            with suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def test_worklist_shows_unreadable_inputs(tmp_path):
    write_cases(tmp_path, "a", shape=(16, 16, 4))
    (tmp_path / "in/truncated.nii.gz").write_bytes((tmp_path / "in/a.nii.gz").read_bytes()[:900])
    (tmp_path / "in/archive.zip").write_bytes(b"not a zip")
    client = ReviewClient(tmp_path)
    client.create_drafts()
    rows = client.get_rows()
    assert {name: row["hasError"] for name, row in rows.items()} == {"a": False, "truncated": True, "archive.zip": True}
    assert "truncated.nii.gz" in rows["truncated"]["note"]


def test_surface_is_smooth_and_keeps_single_voxels(tmp_path):
    offsets = np.moveaxis(np.indices(SHAPE), 0, -1) - (20, 12, 24)
    mask = np.uint8(np.linalg.norm(offsets, axis=-1) < 10)
    mask[2, 2, 2] = 2
    content = open_tab(tmp_path, mask).client.get("cases/0/surface")
    vertices = np.frombuffer(content, "<f4", 10 * int.from_bytes(content[:4], "little"), 4).reshape(-1, 10)
    assert set(vertices[:, 9]) == {1, 2}
    sphere = vertices[vertices[:, 9] == 1]
    radial = sphere[:, 3:6] - sphere[:, 3:6].mean(axis=0)
    radii = np.linalg.norm(radial, axis=1)
    assert np.abs(radii - 10).max() < 0.5
    assert ((radial * sphere[:, 6:9]).sum(axis=1) / radii).min() > np.cos(np.radians(10))
    assert mask.T[tuple(sphere[:, :3].astype(int).T)].all()
