"""Classes that are not annotated in a case: the declaration, the losses, the scores and `import`."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    change_voxels,
    edit_json,
    get_fold_directory,
    load_json,
    make_dataset,
    plan_short_training,
    read_voxels,
    run_gump,
    write_scan,
)

from gumpnet.data.metadata import DatasetMetadata
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import Volume
from gumpnet.networks.level_sets import Evolution
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import open_prepared_dataset
from gumpnet.training.losses import marginalize_logits
from gumpnet.training.stages import set_up_stage


def remove_class(dataset, case_name, class_name, value):
    change_voxels(dataset / f"labelsTr/{case_name}.nii.gz", lambda voxels: voxels * (voxels != value))
    with edit_json(dataset / "dataset.json") as metadata:
        metadata.setdefault("unlabelled_classes", {})[case_name] = [class_name]


def write_structures(directory, reference, values_by_name):
    for name, value in values_by_name.items():
        save_nifti(Volume(np.uint8(reference.voxels == value), reference.grid), directory / f"{name}.nii.gz")


@pytest.fixture
def dataset(tmp_path):
    directory = make_dataset(tmp_path)
    remove_class(directory, "case0", "left_hip", 2)
    return directory


def sample_batch(root, stage):
    plan_short_training(root)
    prepared = open_prepared_dataset(DataDirectories.from_root(root), "1", "auto")
    setup = set_up_stage(stage, list(prepared.cached.values()), prepared.configuration, prepared.raw.labels, 0)
    return setup, setup.sampler.sample_batch(0, range(48))


def test_detector_loss_treats_unlabelled_class_like_background(tmp_path, dataset):
    setup, batch = sample_batch(tmp_path, "detector")
    output, is_unlabelled = setup.network(batch["slices"]), batch["is_class_unlabelled"]
    assert is_unlabelled.any(dim=0).tolist() == [False, True, True]  # Mirroring swaps the side.

    def compute_loss(predicted_indices):
        logits = 20.0 * torch.nn.functional.one_hot(predicted_indices, 4).movedim(-1, 1)
        return setup.loss_function(output | {"logits": logits}, batch).item()

    reference = batch["label_indices"].long()
    unlabelled_index = ((is_unlabelled.long().argmax(dim=1) + 1) * is_unlabelled.any(dim=1))[:, None, None]
    assert compute_loss(torch.where(reference == 0, unlabelled_index, reference)) == pytest.approx(
        compute_loss(reference), abs=1e-4
    )
    assert compute_loss(torch.where(reference == 0, unlabelled_index.sign(), reference)) > compute_loss(reference) + 1
    output["scores"].retain_grad()
    setup.loss_function(output, batch).backward()
    assert not output["scores"].grad[is_unlabelled].any()
    assert output["scores"].grad[~is_unlabelled].any()


def test_level_set_loss_ignores_unlabelled_class_outside_other_classes(tmp_path, dataset):
    setup, batch = sample_batch(tmp_path, "levelset")
    phi = torch.zeros_like(batch["phi_0"], requires_grad=True)
    setup.loss_function(Evolution(phi, [phi]), batch).backward()
    is_partial = ~batch["valid_mask"].flatten(2).all(dim=2)
    assert is_partial.any(dim=0).tolist() == [False, True, True]
    is_foreground = batch["binary_masks"].any(dim=1, keepdim=True).expand_as(phi)
    assert torch.equal(phi.grad[is_partial] != 0, is_foreground[is_partial])
    assert phi.grad[~is_partial].all()


def test_marginalize_logits_merges_overlapping_regions():
    labels = DatasetMetadata(channel_names={0: "T1"}, labels={"whole": [1, 2], "core": [2]}).to_labels()
    merged_indices = labels.merge_unlabelled([labels.names.index("core")])
    assert merged_indices.tolist() == [0, 1, 1]
    logits = torch.tensor([0.2, 0.3, 0.5]).log().view(1, 3, 1, 1)
    merged = marginalize_logits(logits, torch.from_numpy(merged_indices)[None]).exp().flatten()
    assert merged.tolist() == pytest.approx([0.2, 0.8, 0])


@pytest.mark.parametrize("options", [(), ("-d", 1)], ids=["by_values", "by_dataset"])
def test_evaluate_skips_unlabelled_class(tmp_path, dataset, options):
    predictions = make_dataset(tmp_path / "complete") / "labelsTr"
    references = shutil.copytree(dataset / "labelsTr", tmp_path / "copy") if options else dataset / "labelsTr"
    run_gump(tmp_path, "evaluate", "-r", references, "-p", predictions, *options)
    summary = load_json(predictions / "summary.json")
    assert summary["mean"]["2"]["Dice"] == 1
    assert [np.isnan(case["metrics"]["2"]["Dice"]) for case in summary["metric_per_case"]] == [True, False, False]


def test_validation_and_report_skip_unlabelled_class(tmp_path, trained):
    labels = {"background": 0, "sacrum": 25, "hip_left": 77, "hip_right": 78}
    dataset = make_dataset(tmp_path, 8, labels, values=(0, 25, 77, 78))
    remove_class(dataset, "case0", "sacrum", 25)
    remove_class(dataset, "case7", "hip_left", 77)
    (dataset / "splits_final.json").write_text('[{"train": ["case0", "case1"], "val": ["case6", "case7"]}]')
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1, "--like", get_fold_directory(trained))
    with edit_json(tmp_path / "preprocessed" / dataset.name / "plans.json") as plans:
        for stage in ("detector", "levelset"):
            plans["configurations"]["auto"][stage]["cpu"].update(epochs=1, steps_per_epoch=2)
            plans["configurations"]["auto"][stage]["optimiser"]["learning_rate"] = 1e-5
    run_gump(tmp_path, "train", "-d", 1, "-device", "cpu", "-pretrained_weights", get_fold_directory(trained))
    assert (read_voxels(get_fold_directory(tmp_path) / "validation/case7.nii.gz") == 77).any()
    scores = load_json(get_fold_directory(tmp_path) / "model.json")["validation_scores"]
    assert [scores[name]["cases"] for name in ("sacrum", "hip_left", "hip_right")] == [2, 1, 2]
    run_gump(tmp_path, "report", "-d", 1)
    assert "hip_left,Dice,1," in (get_fold_directory(tmp_path).parent / "report/summary.csv").read_text(
        encoding="utf-8-sig"
    )


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"case0": ["femur"]}, '"femur" is not a class'),
        ({"case9": ["sacrum"]}, '"case9", which is not a labelled case'),
        ({"case1": ["sacrum"]}, 'it contains "sacrum"'),
        ({"case1": ["sacrum", "left_hip", "right_hip"]}, "lists every class"),
    ],
)
def test_planning_rejects_invalid_declaration(tmp_path, dataset, declared, message):
    with edit_json(dataset / "dataset.json") as metadata:
        metadata["unlabelled_classes"] = declared
    assert message in run_gump(tmp_path, "plan_and_preprocess", "-d", 1, expect=1)


def test_changed_declaration_invalidates_preprocessing(tmp_path, dataset):
    plan_short_training(tmp_path)
    with edit_json(dataset / "dataset.json") as metadata:
        del metadata["unlabelled_classes"]
    assert "(case0)" in run_gump(tmp_path, "train", "-d", 1, expect=1)


def test_atlas_rejects_dataset_without_fully_labelled_case(tmp_path, dataset):
    for case_name in ("case1", "case2"):
        remove_class(dataset, case_name, "sacrum", 1)
    arguments = ("atlas", "-d", 1, "-i", dataset / "imagesTr", "-o", tmp_path / "out")
    assert "every case has unlabelled_classes" in run_gump(tmp_path, *arguments, expect=1)


@pytest.mark.parametrize("layout", ["totalsegmentator", "folders"])
def test_import_declares_missing_structure_but_not_empty_one(tmp_path, layout):
    structures = {"a": {"hip_left": 2}, "b": {"hip_left": 2, "sacrum": 1}, "c": {"hip_left": 2, "sacrum": 9}}
    for seed, (name, values) in enumerate(structures.items()):
        paths = (f"{name}/ct", f"{name}/segmentations") if layout != "folders" else (f"images/{name}", f"labels/{name}")
        reference = write_scan(tmp_path / "source" / f"{paths[0]}.nii.gz", seed)
        write_structures(tmp_path / "source" / paths[1], reference, values)
    output = run_gump(tmp_path, "import", tmp_path / "source", "-d", 2, "--structures", "sacrum,left_hip=hip_left")
    assert "sacrum in a." in output
    (metadata,) = map(load_json, tmp_path.glob("raw/*/dataset.json"))
    assert metadata["labels"] == {"background": 0, "sacrum": 1, "left_hip": 2}
    assert metadata["unlabelled_classes"] == {"a": ["sacrum"]}


def test_import_joins_datasets_with_different_classes(tmp_path):
    hips = make_dataset(tmp_path, 1, {"background": 0, "left_hip": 1, "right_hip": 2}, (0, 0, 1, 2))
    other = make_dataset(tmp_path / "other", 2, {"background": 0, "sacrum": 1, "Hip L": 7}, (0, 1, 7, 0))
    for path in other.glob("*Tr/case0*"):
        path.unlink()
    output = run_gump(tmp_path, "import", other, "-d", 1, "--add")
    assert "New class: sacrum (3)" in output
    assert "Hip L is imported as left_hip" in output
    assert load_json(hips / "dataset.json")["unlabelled_classes"] == {"case0": ["sacrum"], "case1": ["right_hip"]}
    reference = write_scan(tmp_path / "source/images/case1.nii.gz", 1)
    np.testing.assert_array_equal(read_voxels(hips / "labelsTr/case1.nii.gz"), np.array([0, 3, 1, 0])[reference.voxels])
    run_gump(tmp_path, "plan_and_preprocess", "-d", 1)

    complete = Volume(np.uint8([0, 3, 1, 2])[reference.voxels], reference.grid)
    save_nifti(complete, tmp_path / "source/labels/case1.nii.gz")
    run_gump(tmp_path, "import", tmp_path / "source", "-d", 1, "--add", "--overwrite")
    assert load_json(hips / "dataset.json")["unlabelled_classes"] == {"case0": ["sacrum"]}
