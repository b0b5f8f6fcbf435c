"""An update of a dataset is all or nothing, and replaces only what it may."""

import contextlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import change_voxels, edit_json, load_json, make_volume, read_voxels, run_gump

from gumpnet.data import dataset as dataset_module
from gumpnet.data.dataset import open_dataset
from gumpnet.errors import GumpError
from gumpnet.files import write_json
from gumpnet.imaging.io.cases import find_masks
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.reporting import NULL_REPORTER
from gumpnet.transactions import open_transaction
from gumpnet.workflows.dataset_update import synchronize_cases
from gumpnet.workflows.import_cases import ImportedCase

SHAPE = (8, 8, 6)


def write_case(source, name, seed, mask_size=3, spacing_mm=(1, 1, 1)):
    """Write a scan of noise to `source`, with a mask unless `mask_size` is None."""
    scan = np.random.default_rng(seed).integers(0, 200, SHAPE, np.int16)
    save_nifti(make_volume(scan, spacing_mm), source / f"images/{name}.nii.gz")
    if mask_size is not None:
        mask = np.zeros(SHAPE, np.uint8)
        mask[:mask_size, :mask_size, :mask_size] = 1
        save_nifti(make_volume(mask, spacing_mm), source / f"labels/{name}.nii.gz")


def read_tree(directory, include_hidden=True):
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_bytes() if path.is_file() else None
        for name, path in paths.items()
        if include_hidden or not name.startswith(".")
    }


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def dataset(tmp_path):
    """A dataset in which a is labelled, b is a draft, and u is unlabelled."""
    first = tmp_path / "first"
    for name, seed, mask_size in (("a", 0, 3), ("b", 1, 2), ("u", 2, None)):
        write_case(first, name, seed, mask_size)
    run_gump(tmp_path / "other", "import", first, "-d", 1, "--labels", "organ=1", "--unlabelled")
    (declared,) = (tmp_path / "other/raw").iterdir()
    with edit_json(declared / "dataset.json") as metadata:
        metadata["drafts"] = ["b"]
    run_gump(tmp_path, "import", declared, "-d", 1, "--drafts", "--unlabelled")
    return tmp_path / "raw/Dataset001_first"


@pytest.fixture
def run_add(tmp_path, source):
    return lambda *options, expect=0, root=tmp_path: run_gump(
        root, "import", source, "-d", 1, "--add", *options, expect=expect
    )


@pytest.fixture
def assert_rejected(dataset, run_add):
    def assert_unchanged(message, *options):
        before = read_tree(dataset)
        assert message in run_add(*options, expect=1)
        assert read_tree(dataset) == before

    return assert_unchanged


@pytest.fixture
def complex_update(source):
    """Replace the draft, label the unlabelled scan, and add a case."""
    for name, seed in (("b", 1), ("u", 2), ("c", 3)):
        write_case(source, name, seed, 4)


@contextlib.contextmanager
def call_before_file_operations(callback):
    """Call `callback` with the destination before each operation that changes a directory entry."""
    is_running = False

    def wrap_operation(operation):
        def run_operation(*arguments, **keywords):
            nonlocal is_running
            if not is_running:
                is_running = True
                try:
                    callback(operation.__name__, arguments[-1])
                finally:
                    is_running = False
            return operation(*arguments, **keywords)

        return run_operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield


def collect_crash_states(dataset, directory, action):
    """Run `action`, and return a copy of `dataset` in each state that a SIGKILL could leave."""
    copies, trees = [], []

    def copy_state(*_):
        if (tree := read_tree(dataset)) not in trees:
            trees.append(tree)
            copies.append(shutil.copytree(dataset, directory / f"{len(copies)}/raw" / dataset.name))

    with call_before_file_operations(copy_state):
        action()
    return copies


def find_mixed_state(dataset, directory, action):
    """Return the crash state just before the commit point."""
    before = (dataset / "dataset.json").read_bytes()
    copies = collect_crash_states(dataset, directory, action)
    return [copy for copy in copies if (copy / "dataset.json").read_bytes() == before][-1]


@pytest.mark.usefixtures("complex_update")
def test_update_killed_at_any_point_leaves_old_or_new_state_and_can_be_rerun(dataset, run_add, tmp_path):
    before = read_tree(dataset)
    copies = collect_crash_states(dataset, tmp_path / "killed", run_add)
    after = read_tree(dataset)
    assert load_json(dataset / "dataset.json")["drafts"] == []
    assert {name for split in load_json(dataset / "splits_final.json") for name in split["val"]} == set("abcu")
    assert sum(read_tree(copy, False) not in (before, after) for copy in copies) > 5
    for index, copy in enumerate(copies):
        if index % 3 == 0:
            assert not open_dataset(copy).errors
        elif index % 3 == 1:
            assert not find_masks(copy / "labelsTr").errors
        assert index % 3 == 2 or read_tree(copy, False) in (before, after)
        run_add(root=copy.parents[1])
        assert read_tree(copy) == after


@pytest.mark.usefixtures("complex_update")
def test_rollback_killed_at_any_point_is_resumed(dataset, run_add, tmp_path):
    before = read_tree(dataset)
    mixed = find_mixed_state(dataset, tmp_path / "killed", run_add)
    copies = collect_crash_states(mixed, tmp_path / "killed again", lambda: open_dataset(mixed))
    assert len(copies) > 5
    for copy in copies:
        open_dataset(copy)
        assert read_tree(copy, False) == before


@pytest.mark.usefixtures("complex_update")
def test_rollback_keeps_mask_that_was_edited_after_the_kill(dataset, run_add, tmp_path):
    before = read_tree(dataset)
    mixed = find_mixed_state(dataset, tmp_path / "killed", run_add)
    change_voxels(mixed / "labelsTr/b.nii.gz", np.ones_like)
    with pytest.raises(GumpError, match=r"b\.nii\.gz was changed after an interrupted update"):
        open_dataset(mixed)
    assert read_voxels((mixed / "labelsTr/b.nii.gz").rename(tmp_path / "mine.nii.gz")).all()
    open_dataset(mixed)
    assert read_tree(mixed) == before


@pytest.mark.usefixtures("complex_update")
@pytest.mark.parametrize(("error", "exit_code"), [(PermissionError(13, "Denied"), 1), (KeyboardInterrupt(), 130)])
def test_failed_update_is_rolled_back_at_once(dataset, run_add, error, exit_code):
    def raise_at_commit_point(_, destination):
        if destination == dataset / "dataset.json":
            raise error

    before = read_tree(dataset)
    with call_before_file_operations(raise_at_commit_point):
        run_add(expect=exit_code)
    assert read_tree(dataset) == before


@pytest.mark.usefixtures("complex_update")
def test_reader_waits_for_a_running_commit(dataset, run_add, monkeypatch):
    is_reading, readers, recover = threading.Event(), [], dataset_module.recover_directory

    def start_reader(_, destination):
        if destination == dataset / "labelsTr/b.nii.gz":
            monkeypatch.setattr(dataset_module, "recover_directory", lambda path: (is_reading.set(), recover(path)))
            readers.append(pool.submit(open_dataset, dataset))
            assert is_reading.wait(60)

    with ThreadPoolExecutor(1) as pool, call_before_file_operations(start_reader):
        run_add()
    assert ([case.name for case in readers[0].result().cases], readers[0].result().errors) == (list("abcu"), [])


@pytest.mark.usefixtures("complex_update")
def test_reader_repeats_if_an_update_overlaps_it(dataset, run_add, monkeypatch):
    def list_masks_after_update(directory):
        monkeypatch.undo()
        run_add()
        return find_masks(directory)

    monkeypatch.setattr(dataset_module, "find_masks", list_masks_after_update)
    raw = open_dataset(dataset)
    assert ([case.name for case in raw.cases], raw.errors) == (list("abcu"), [])


@pytest.mark.usefixtures("complex_update")
def test_second_writer_is_rejected(dataset, run_add):
    with open_transaction(dataset):
        assert "another gump process" in run_add(expect=1)
    run_add()


@pytest.mark.parametrize(
    "name",
    [
        "imagesTr/c_0000.nii.gz",
        "imagesTr/c.nii.gz",
        "imagesTr/C_0000.nii.gz",
        "imagesTr/c_0001.nii.gz",
        "imagesUn/c_0000.nii.gz",
        "labelsTr/c.nii.gz",
        "labelsTr/c_seg.nii.gz",
        "labelsTr/c/organ.nii.gz",
    ],
)
def test_add_rejects_name_of_a_users_file(dataset, source, assert_rejected, name):
    write_case(source, "c", 3)
    save_nifti(make_volume(np.ones(SHAPE, np.uint8)), dataset / name)
    assert_rejected("Rename", "--overwrite")


@pytest.mark.parametrize("subdirectory", ["imagesTr", "imagesUn"])
def test_add_labels_a_users_copy_of_the_scan_without_rewriting_it(dataset, source, run_add, subdirectory):
    write_case(source, "c", 3)
    sitk.WriteImage(sitk.ReadImage(source / "images/c.nii.gz"), dataset / subdirectory / "c.mhd")
    expected = {path.name: path.read_bytes() for path in (dataset / subdirectory).glob("c*")}
    run_add()
    assert {path.name: path.read_bytes() for path in dataset.glob("images*/c*")} == expected
    raw = open_dataset(dataset)
    assert not raw.errors
    assert raw.load_case(raw.cases[2])[1].sum() == 27


def test_overwrite_writes_a_corrected_spacing(dataset, source, run_add, assert_rejected):
    for name, seed, mask_size in (("a", 0, 3), ("u", 2, None)):
        write_case(source, name, seed, mask_size, (1, 1, 2.5))
    assert_rejected("another spacing", "--unlabelled")
    run_add("--overwrite", "--unlabelled")
    for name in ("imagesTr/a_0000", "labelsTr/a", "imagesUn/u_0000"):
        assert nibabel.load(dataset / f"{name}.nii.gz").header.get_zooms() == (1, 1, 2.5)


def test_overwrite_corrects_spacing_of_tiff_stack_with_shared_spacing_file(tmp_path, source, run_add):
    dataset, voxels = tmp_path / "raw/Dataset001_Cells", np.arange(384, dtype=np.uint16).reshape(6, 8, 8)
    for root, subdirectories, spacing in ((dataset, ("imagesTr", "labelsTr"), 1), (source, ("images", "labels"), 2)):
        scans, masks = (root / name for name in subdirectories)
        for directory in (scans, masks):
            write_json(directory / "a.json", {"spacing": [spacing] * 3})
        for path in (scans / "a_0000.tif", scans / "a_0001.tif", masks / "a.tif"):
            tifffile.imwrite(path, np.uint8(voxels > 99) if path.parent == masks else voxels)
    write_json(dataset / "dataset.json", {"channel_names": {"0": "a", "1": "b"}, "labels": {"cell": 1}})
    run_add("--overwrite")
    raw = open_dataset(dataset)
    np.testing.assert_allclose(raw.load_case(raw.cases[0])[0][1].grid.spacing_mm, 2)


@pytest.mark.parametrize(("seed", "message"), [(0, "together with a mask"), (9, "is a different scan")])
def test_unlabelled_scan_never_replaces_a_labelled_one(source, assert_rejected, seed, message):
    write_case(source, "a", seed, None, (1, 1, 2.5))
    write_case(source, "c", 3)
    assert_rejected(message, "--overwrite", "--unlabelled")


def test_draft_that_was_corrected_in_the_dataset_needs_overwrite(dataset, source, run_add, assert_rejected):
    write_case(source, "b", 1, 4)
    change_voxels(dataset / "labelsTr/b.nii.gz", np.ones_like)
    assert_rejected("Add --overwrite")
    run_add("--overwrite")
    assert read_voxels(dataset / "labelsTr/b.nii.gz").sum() == 64


def test_draft_of_an_earlier_release_is_replaced(dataset, source, run_add):
    with edit_json(dataset / "dataset.json") as metadata:
        del metadata["replaceable_masks"]
    write_case(source, "b", 1, 4)
    run_add()
    assert read_voxels(dataset / "labelsTr/b.nii.gz").sum() == 64


def test_synchronize_cases_changes_only_its_own_masks(dataset, source):
    def synchronize_masks(labelled_names):
        masks = {name: source / f"labels/{name}.nii.gz" for name in labelled_names}
        cases = [ImportedCase(name, (source / f"images/{name}.nii.gz",), masks.get(name)) for name in "cd"]
        synchronize_cases(dataset, cases, NULL_REPORTER)

    for name, seed in (("c", 3), ("d", 4)):
        write_case(source, name, seed)
    synchronize_masks("c")
    synchronize_masks("d")
    raw = open_dataset(dataset)
    assert [[case.name for case in cases] for cases in (raw.cases, raw.unlabelled)] == [list("abd"), list("cu")]
    assert {name for split in load_json(dataset / "splits_final.json") for name in split["val"]} == set("ad")

    before = read_tree(dataset)
    change_voxels(source / "labels/c.nii.gz", lambda voxels: voxels * 9)
    with pytest.raises(GumpError, match="undeclared"):
        synchronize_masks("c")
    assert read_tree(dataset) == before

    change_voxels(dataset / "labelsTr/d.nii.gz", np.ones_like)
    before = read_tree(dataset)
    for labelled_names in ("", "d"):
        with pytest.raises(GumpError, match="changed outside the review page"):
            synchronize_masks(labelled_names)
        assert read_tree(dataset) == before
