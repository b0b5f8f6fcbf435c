"""From approved labels to a dataset, a model and new drafts: by the page's routes, and by `gump import`."""

import shutil
import time

import numpy as np
import pytest
from helpers import change_voxels, compute_dice, load_json, read_voxels, run_gump, write_scan
from reviewing import LABELS, ReviewClient, make_square, write_cases

from gumpnet.files import write_json
from gumpnet.reporting import NULL_REPORTER
from gumpnet.review.jobs import Job

SHAPE = (48, 48, 16)


@pytest.fixture(scope="module")
def _drafted_review(tmp_path_factory):
    """a is approved; b is edited; c has slice 9 approved; d is a draft from the atlas a; e has no mask."""
    root = tmp_path_factory.mktemp("drafted")
    references = write_cases(root, "abcd", "a", SHAPE)
    client = ReviewClient(root)
    client.post("atlas")
    assert "Approve one whole scan" in client.wait_for_job()["message"]
    client.open_tab("a").post_action("approve")
    client.post("atlas")
    assert client.wait_for_job()["message"] == "Made 3 new drafts."
    tab = client.open_tab("b")
    tab.post_edit("lasso", 0, label="sacrum", points=make_square(22, 30, 25, 33))
    tab.post_action("save")
    client.open_tab("c").post_action("approve", index=9)
    write_scan(root / "in/e.nii.gz", 9, SHAPE)
    return root, references


@pytest.fixture
def references(_drafted_review, tmp_path):
    shutil.copytree(_drafted_review[0], tmp_path, dirs_exist_ok=True)
    return _drafted_review[1]


@pytest.fixture
def run_import(tmp_path):
    def run_command(*options, expect=0):
        return run_gump(
            tmp_path, "import", tmp_path / "in", "--masks", tmp_path / "out", "-d", 7, *options, expect=expect
        )

    return run_command


def list_case_initials(directory):
    return "".join(sorted(file.name[0] for file in directory.glob("*")))


def test_atlas_drafts_from_one_approved_scan(references, tmp_path):
    assert compute_dice(read_voxels(tmp_path / "out/d.nii.gz") == 2, references["d"] == 2) > 0.7
    states = {name: row["state"] for name, row in ReviewClient(tmp_path).get_rows().items()}
    assert states == {"a": "approved", "b": "edited", "c": "draft", "d": "draft", "e": "draft"}


def test_training_creates_regular_model_and_replaces_only_unedited_drafts(references, tmp_path):
    write_scan(tmp_path / "in/f.nii.gz", 10, SHAPE)
    client = ReviewClient(tmp_path)
    client.open_tab("f").post_edit("lasso", 0, label="sacrum", points=make_square(1, 1, 4, 4))
    before, stale_tab = {file: file.read_bytes() for file in (tmp_path / "out").glob("*.nii.gz")}, client.open_tab("d")
    client.post("learn", minutes=0.01)
    assert "still running" in client.post("learn", 409, minutes=1)
    assert client.wait_for_job()["message"] == "Made 2 new drafts."
    changed = [file.name[0] for file in (tmp_path / "out").glob("*.nii.gz") if before.get(file) != file.read_bytes()]
    assert sorted(changed) == ["d", "e"]
    assert "a new draft" in stale_tab.post_action("approve", expected_status=409)
    (dataset,) = (tmp_path / "raw").glob("Dataset*")
    assert [list_case_initials(dataset / name) for name in ("labelsTr", "imagesTr", "imagesUn")] == ["ac", "ac", "bdef"]
    run_gump(tmp_path, "predict", "-d", dataset.name, "-i", tmp_path / "in/e.nii.gz", "-o", tmp_path / "again")
    assert (tmp_path / "again/e.nii.gz").read_bytes() == (tmp_path / "out/e.nii.gz").read_bytes()

    client = ReviewClient(tmp_path)
    assert client.get("worklist")["model"]
    client.open_tab("c").post_action("approve", index=9, is_approved=False)
    client.open_tab("b").post_action("approve")
    client.post("learn", minutes=30)
    while not (job := client.get("worklist")["job"])["message"].startswith(("Running: gump", "Planning", "Training")):
        assert job["isRunning"], job
        time.sleep(0.05)
    assert client.post("stop")["job"]["message"] == "Stopped."
    assert [list_case_initials(dataset / name) for name in ("labelsTr", "imagesTr", "imagesUn")] == ["ab", "ab", "cdef"]


def test_training_reports_missing_approvals_and_classes(tmp_path):
    write_cases(tmp_path, "a", shape=SHAPE)
    client = ReviewClient(tmp_path)
    client.post("learn", minutes=1)
    assert "Nothing is approved" in client.wait_for_job()["message"]
    tab = client.open_tab()
    tab.post_edit("lasso", 3, label="sacrum", points=make_square(20, 20, 28, 28))
    tab.post_action("approve", index=3)
    client.post("learn", minutes=1)
    job = client.wait_for_job()
    assert job["hasFailed"] and 'no mask contains "left_hip"' in job["message"]


def test_failed_job_reports_failure():
    job = Job("Training", NULL_REPORTER)
    job.run_task(lambda _: 1 / 0)
    assert (job.get_status()["hasFailed"], job.is_running) == (True, False)


def test_import_accepts_only_reviewed_masks_and_approved_slices(references, run_import, tmp_path):
    message = run_import("--labels", LABELS)
    assert "Left out, as unchecked drafts: d." in message
    (dataset,) = (tmp_path / "raw").iterdir()
    assert (list_case_initials(dataset / "labelsTr"), load_json(dataset / "dataset.json")["labels"]["ignore"]) == (
        "abc",
        4,
    )
    expected = np.where(np.arange(16) == 9, read_voxels(tmp_path / "out/c.nii.gz"), 4)
    np.testing.assert_array_equal(read_voxels(dataset / "labelsTr/c.nii.gz"), expected)
    for name in "abc":
        (tmp_path / f"out/{name}.nii.gz").unlink()
    assert "add --drafts" in run_import("--add", expect=1)


def test_imported_drafts_are_never_used_for_validation(references, run_import, tmp_path):
    def get_validation_cases():
        run_gump(tmp_path, "plan_and_preprocess", "-d", 7, "--replan")
        splits = load_json(next((tmp_path / "preprocessed").glob("*/splits_final.json")))
        assert all("d" in split["train"] + split["val"] for split in splits)
        return "".join(sorted(name for split in splits for name in split["val"]))

    run_import("--labels", LABELS, "--drafts")
    assert "d" not in get_validation_cases()
    ReviewClient(tmp_path).open_tab("d").post_action("approve")
    run_import("--add")
    assert "d" in get_validation_cases()


def test_import_add_preserves_existing_cases(references, run_import, tmp_path):
    ReviewClient(tmp_path).open_tab("c").post_action("approve", index=9, is_approved=False)
    run_import("--labels", LABELS, "--only-approved", "--unlabelled")
    (dataset,) = (tmp_path / "raw").iterdir()
    assert [list_case_initials(dataset / name) for name in ("labelsTr", "imagesUn")] == ["a", "bcde"]
    write_json(dataset / "splits_final.json", [{"train": ["b"], "val": ["a"]}])
    ReviewClient(tmp_path).open_tab("c").post_action("approve", index=9)
    run_import("--add", "--drafts", "--labels", "right_hip=3,left_hip=2,sacrum=1")
    assert [list_case_initials(dataset / name) for name in ("labelsTr", "imagesTr", "imagesUn")] == [
        "abcd",
        "abcd",
        "e",
    ]
    assert load_json(dataset / "splits_final.json") == [{"train": ["b", "d"], "val": ["a"]}]
    assert load_json(dataset / "dataset.json")["labels"]["ignore"] == 4

    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (voxels != 1))
    assert "--overwrite" in run_import("--add", expect=1)
    assert "--overwrite" in run_import("--add", "--labels", "bone=1-3", expect=1)
    np.testing.assert_array_equal(read_voxels(dataset / "labelsTr/a.nii.gz"), references["a"])
    run_import("--add", "--overwrite")
    assert not (read_voxels(dataset / "labelsTr/a.nii.gz") == 1).any()
    write_scan(tmp_path / "in/b.nii.gz", 77, SHAPE)
    assert "is a different scan" in run_import("--add", "--overwrite", expect=1)


def test_import_remaps_values_by_name_and_groups_channel_files(run_import, tmp_path):
    def write_case(name, values):
        reference = write_cases(tmp_path, [name], [name], SHAPE)[name]
        change_voxels(tmp_path / f"out/{name}.nii.gz", lambda voxels: np.uint8(values)[voxels])
        first = (tmp_path / f"in/{name}.nii.gz").rename(tmp_path / f"in/{name}_0000.nii.gz")
        shutil.copy(first, tmp_path / f"in/{name}_0001.nii.gz")
        return reference

    write_case("a", [0, 1, 2, 3])
    run_import("--labels", LABELS, "--channel", "fat,water")
    (tmp_path / "out/a.nii.gz").unlink()
    reference = write_case("b", [0, 30, 20, 10])
    run_import("--add", "--labels", "sacrum=30,left_hip=20,right_hip=10")
    (dataset,) = (tmp_path / "raw").iterdir()
    assert (list_case_initials(dataset / "imagesTr"), load_json(dataset / "dataset.json")["numTraining"]) == ("aabb", 2)
    np.testing.assert_array_equal(read_voxels(dataset / "labelsTr/b.nii.gz"), reference)
