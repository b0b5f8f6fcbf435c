"""Unlabelled scans, empty masks, field-of-view crops and sparsely labelled scans."""

import shutil

import nibabel
import numpy as np
import pytest
import torch
from helpers import (
    PELVIS_LABELS,
    change_voxels,
    edit_json,
    get_environment,
    get_fold_directory,
    get_plans_file,
    load_json,
    make_dataset,
    make_volume,
    plan_short_training,
    run_gump,
    write_scan,
)

from gumpnet.data.labels import IGNORED
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import DetectorEnsemble
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import open_prepared_dataset
from gumpnet.store.model import Model
from gumpnet.training import loop
from gumpnet.training.atlas_selection import AtlasSelection
from gumpnet.training.initializations import predict_initializations
from gumpnet.training.losses import compute_top_k_false_positive_loss
from gumpnet.training.sampling.detector import DetectorSampler
from gumpnet.training.stages import set_up_stage
from gumpnet.training.teacher import Teacher

RAW = "raw/Dataset001_Phantoms"


@pytest.fixture
def prepare(monkeypatch):
    def prepare_dataset(root):
        run_gump(root, "plan_and_preprocess", "-d", 1)
        for name, value in get_environment(root).items():
            monkeypatch.setenv(name, value)
        return open_prepared_dataset(DataDirectories.from_environment(), "1", "auto")

    return prepare_dataset


def read_weights_hash(root):
    return load_json(get_fold_directory(root) / "model.json")["weights_sha256"]


def test_train_uses_unlabelled_scans_by_default_and_resumes_exactly(planned, monkeypatch):
    write_scan(planned / RAW / "imagesUn/extra_0000.nii.gz", 50)
    assert "plan_and_preprocess" in run_gump(planned, "train", "-d", 1, expect=1)
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    assert "Learning from 1 unlabelled" in run_gump(planned, "train", "-d", 1, "-device", "cpu")
    expected_hash = read_weights_hash(planned)
    assert load_json(get_fold_directory(planned) / "model.json")["training"]["detector"]["progress"]["steps"] == 6

    shutil.rmtree(get_fold_directory(planned))
    update_ema = Teacher.update_ema

    def interrupt_once(teacher, steps):
        if steps == 5:
            monkeypatch.setattr(Teacher, "update_ema", update_ema)
            raise OSError("stopped")
        update_ema(teacher, steps)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr("gumpnet.training.run.plot_progress", lambda *_: None)
    monkeypatch.setattr(Teacher, "update_ema", interrupt_once)
    run_gump(planned, "train", "-d", 1, "-device", "cpu", expect=1)
    assert "resuming after step 4" in run_gump(planned, "train", "-d", 1, "-device", "cpu")
    assert read_weights_hash(planned) == expected_hash

    write_scan(planned / RAW / "imagesUn/extra_0000.nii.gz", 51)
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    assert "differs in the data" in run_gump(planned, "train", "-d", 1, expect=1)


def test_unlabelled_scans_exclude_validation_cases(tmp_path, prepare):
    raw = make_dataset(tmp_path)
    split = prepare(tmp_path).splits[0]
    (held_out,) = split.val
    write_scan(raw / "imagesUn/new.nii.gz", 50)
    write_scan(raw / f"imagesUn/{held_out}.nii.gz", 51)
    scan = nibabel.load(raw / f"imagesTr/{held_out}_0000.nii.gz")
    nibabel.save(nibabel.Nifti1Image(scan.get_fdata(dtype=np.float32), scan.affine), raw / "imagesUn/renamed.nii")
    prepared = prepare(tmp_path)
    assert [prepared.unlabelled["new"]] == prepared.select_unlabelled_cases(split)
    assert len(prepared.select_unlabelled_cases(prepared.splits[1])) == 3


def test_corrupt_unlabelled_scan_is_reported(planned):
    file = planned / RAW / "imagesUn/cut.nii.gz"
    write_scan(file)
    file.write_bytes(file.read_bytes()[:2000])
    assert "cut.nii.gz" in run_gump(planned, "plan_and_preprocess", "-d", 1, expect=1)


@pytest.mark.parametrize("stage", ["detector", "levelset"])
def test_teacher_pseudo_labels_only_unlabelled_samples(trained, tmp_path, prepare, stage):
    for name in ("raw", "preprocessed"):
        shutil.copytree(trained / name, tmp_path / name)
    shutil.copytree(tmp_path / RAW / "imagesTr", tmp_path / RAW / "imagesUn")
    prepared, weights, device = (
        prepare(tmp_path),
        Model.open(get_fold_directory(trained)).load_weights(),
        Device.choose("cpu"),
    )
    arguments = prepared.configuration, prepared.raw.labels
    cases = [prepared.cached["case0"], prepared.unlabelled["case1"]]
    initializations = predict_initializations(
        DetectorEnsemble([weights["detector"]], *arguments, TorchBackend(device)), cases
    )
    setup = set_up_stage(stage, cases, *arguments, 0, initializations)
    setup.network.load_state_dict(weights[stage])
    batch = setup.sampler.prepare_batch(setup.sampler.sample_batch(0, range(32)), device.torch_device)
    batch["cutmix_mask"][:] = False
    target_key = "label_indices" if stage == "detector" else "binary_masks"
    before, teacher = batch[target_key].clone(), Teacher(setup, device)
    teacher.add_pseudo_labels(batch, 0)
    assert torch.equal(batch[target_key], before)
    teacher.add_pseudo_labels(batch, 0.5)
    assert torch.equal(batch[target_key][::2], before[::2])
    pseudo_labels = (
        batch["binary_masks"].any(dim=1)
        if stage == "levelset"
        else (batch["label_indices"] > 0) & (batch["label_indices"] != IGNORED)
    )
    intensities = batch["weak_slices"][1::4, 0]
    assert intensities[pseudo_labels[1::4]].mean() > 2 * intensities[~pseudo_labels[1::4]].mean()

    batch["cutmix_mask"][1] = True
    teacher.add_pseudo_labels(batch, 0.5)
    assert all(torch.equal(batch[key][1], batch[key][0]) for key in (target_key, "slices"))


def sample_slices(prepared, count=400):
    sampler = DetectorSampler(list(prepared.cached.values()), prepared.configuration, prepared.raw.labels)
    return [sampler._select_slice(np.random.default_rng(n), False)[:2] for n in range(count)]


@pytest.mark.parametrize("negative_count", [1, 12])
def test_empty_masks_have_fixed_probability_and_do_not_change_plans(tmp_path, prepare, negative_count):
    raw = make_dataset(tmp_path)
    before = prepare(tmp_path).configuration
    for seed in range(negative_count):
        scan = np.random.default_rng(seed).integers(-200, 300, (20, 20, 4), np.int16)
        save_nifti(make_volume(scan), raw / f"imagesTr/limb{seed}_0000.nii.gz")
        save_nifti(make_volume(np.zeros(scan.shape, np.uint8)), raw / f"labelsTr/limb{seed}.nii.gz")
    prepared = prepare(tmp_path)
    assert prepared.configuration == before
    assert 0.2 < np.mean([case.name.startswith("limb") for case, _ in sample_slices(prepared)]) < 0.36


def test_top_k_false_positive_loss_is_independent_of_patch_size():
    def compute_loss(size_px, is_negative):
        logits = torch.zeros(1, 2, size_px, size_px)
        logits[:, 0], logits[:, 1, :3, :3] = 10, 13
        return compute_top_k_false_positive_loss(logits, torch.zeros(1, size_px, size_px), torch.tensor([is_negative]))

    assert compute_loss(16, True) == compute_loss(128, True) > 0.5
    assert compute_loss(16, False) == 0


def test_teacher_ignores_prediction_with_ambiguous_laterality(planned, prepare):
    write_scan(planned / RAW / "imagesUn/extra.nii.gz", 50)
    prepared, device = prepare(planned), Device.choose("cpu")
    cases = [*prepared.cached.values(), *prepared.unlabelled.values()]
    setup = set_up_stage("detector", cases, prepared.configuration, prepared.raw.labels, 0)
    pseudo_labels = {}
    for label_index in (1, 2):  # The sacrum everywhere, then the left hip.
        setup.network.dense_head.bias.data = 5.0 * (torch.arange(4) == label_index)
        batch = setup.sampler.prepare_batch(setup.sampler.sample_batch(0, range(2)), device.torch_device)
        batch["cutmix_mask"][:] = False
        Teacher(setup, device).add_pseudo_labels(batch, 0.9)
        pseudo_labels[label_index] = batch["label_indices"][1].max()
    assert pseudo_labels == {1: 1, 2: IGNORED}


def test_fov_crop_positions_single_hip_anywhere_in_patch(planned, prepare):
    prepared = prepare(planned)
    sampler = DetectorSampler(list(prepared.cached.values()), prepared.configuration, prepared.raw.labels)
    positions = []
    for seed in range(500):
        sample = sampler.create_sample(np.random.default_rng(seed))
        if (
            (sample["label_indices"] == 2).any()
            and not (sample["label_indices"] == 3).any()
            and not sample["slices"][:, 0].any()
        ):
            positions.append(np.nonzero(sample["label_indices"] == 2)[1].mean() / sampler.size_px)
    assert len(positions) > 10
    assert min(positions) < 0.45 < 0.55 < max(positions)


def test_sparse_labels_give_same_plans_and_only_labelled_slices_are_sampled(tmp_path, prepare):
    raw = make_dataset(tmp_path, labels=PELVIS_LABELS | {"ignore": 4})
    fully_labelled = prepare(tmp_path).configuration
    for file in (raw / "labelsTr").iterdir():
        change_voxels(file, lambda voxels: np.where(np.arange(voxels.shape[2]) % 3 == 1, voxels, np.uint8(4)))
    prepared = prepare(tmp_path)
    assert prepared.configuration.clean_up.keys() == fully_labelled.clean_up.keys()
    assert prepared.configuration.box_gap_mm == pytest.approx(fully_labelled.box_gap_mm, rel=0.2)
    assert {case.orientation.to_stored_slice(index) % 3 for case, index in sample_slices(prepared)} == {1}
    atlases = load_json(get_plans_file(tmp_path))["configurations"]["auto"]["atlases"]
    plan_short_training(tmp_path, 1)
    with edit_json(get_plans_file(tmp_path)) as plans:
        plans["configurations"]["auto"]["atlases"] = atlases
    assert "atlases" not in run_gump(tmp_path, "train", "-d", 1)


def test_ignored_voxels_within_slices_disable_atlases(tmp_path, prepare):
    raw = make_dataset(tmp_path, labels=PELVIS_LABELS | {"ignore": 4})

    def is_selection_pending():
        prepared = prepare(tmp_path)
        return AtlasSelection(prepared, list(prepared.cached.values()), tmp_path).is_pending

    assert is_selection_pending()
    change_voxels(raw / "labelsTr/case0.nii.gz", lambda v: np.where(np.arange(64)[:, None] < 30, v, np.uint8(4)))
    assert not is_selection_pending()


def test_duplicate_of_training_case_is_not_validated(planned):
    shutil.copyfile(planned / RAW / "imagesTr/case0_0000.nii.gz", planned / RAW / "imagesTr/case2_0000.nii.gz")
    with edit_json(get_plans_file(planned).with_name("splits_final.json")) as splits:
        splits[0] = {"train": ["case0", "case1"], "val": ["case2"]}
    run_gump(planned, "plan_and_preprocess", "-d", 1)
    assert "the same pixels: case2" in run_gump(planned, "train", "-d", 1)
    assert load_json(get_fold_directory(planned) / "model.json")["validation_dice"] is None
