"""Real processes, real signals and real resource limits."""

import os
import shutil
import signal
import sys

import nibabel
import pytest
from helpers import get_fold_directory, load_json, read_voxels, run_gump, start_gump, wait_for_exit, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals and limits")

pytestmark = pytest.mark.slow
TRAIN = ("train", "-d", 1, "-device", "cpu")
SAVE_EVERY_STEP = "from gumpnet.training import loop; loop.CHECKPOINT_INTERVAL_S = 0\n"


def create_rename_hook(name, count=1, action="os.kill(os.getpid(), signal.SIGKILL)"):
    """Return code that runs `action` when a written file is about to be renamed to `name` for the `count`th time."""
    return f"""
import os, signal, sys
seen = []
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith({name!r}):
        seen.append(event)
        if len(seen) == {count}:
            {action}
sys.addaudithook(hook)
"""


def create_resource_limit(kind, amount):
    return f"import resource; resource.setrlimit(resource.{kind}, ({amount}, {amount}))"


def find_partial_files(directory):
    return list(directory.rglob(".partial-*"))


def test_repeatedly_killed_run_matches_uninterrupted_weights(planned):
    run_gump(planned, *TRAIN, "--seed", 3)
    uninterrupted = load_json(get_fold_directory(planned) / "model.json")
    shutil.rmtree(planned / "results")
    kills = (("detector.safetensors", 4), ("levelset.safetensors", 5), ("model.json", 1))
    for attempt, (name, count) in enumerate(kills):
        options = ("--seed", 3) if attempt == 0 else ()
        result = wait_for_exit(
            start_gump(planned, *TRAIN, *options, prelude=SAVE_EVERY_STEP + create_rename_hook(name, count))
        )
        assert result.code == -signal.SIGKILL, result.text
        assert ("resuming after step" in result.text) == (attempt > 0)
        assert not (get_fold_directory(planned) / "model.json").exists()
    run_gump(planned, *TRAIN)
    resumed = load_json(get_fold_directory(planned) / "model.json")
    assert resumed["weights_sha256"] == uninterrupted["weights_sha256"]
    losses = [model["training"]["levelset"]["progress"]["epoch_losses"] for model in (resumed, uninterrupted)]
    assert losses[0] == losses[1]
    assert not find_partial_files(planned)


def test_concurrent_run_is_rejected_and_killed_worker_is_reported(planned):
    first = start_gump(planned, *TRAIN, "--epochs", 10_000, "-np", 1)
    try:
        log = get_fold_directory(planned) / "training.log"
        wait_until(lambda: log.exists() and "Detector: epoch" in log.read_text(), first)
        assert "another gump process" in run_gump(planned, *TRAIN, expect=1)
        with open(f"/proc/{first.pid}/task/{first.pid}/children") as children:
            os.kill(int(children.read().split()[-1]), signal.SIGKILL)
        result = wait_for_exit(first)
    finally:
        first.kill()
    assert result.code == 1
    assert "A data loader process died" in result.text
    assert "Traceback" not in result.text


def test_worker_error_reports_its_cause(planned):
    file = planned / "preprocessed/Dataset001_Phantoms/auto/case1/labels.npy"
    file.write_bytes(bytes(file.stat().st_size))
    result = wait_for_exit(start_gump(planned, *TRAIN, "-f", "all", "-np", 1))
    assert result.code == 1
    assert f"{file} is damaged" in result.text


def test_preprocessing_resumes_after_sigkill(planned):
    shutil.rmtree(planned / "preprocessed/Dataset001_Phantoms/auto")
    arguments = ("plan_and_preprocess", "-d", 1, "-np", 1)
    assert (
        wait_for_exit(start_gump(planned, *arguments, prelude=create_rename_hook("labels.npy", 2))).code
        == -signal.SIGKILL
    )
    assert "is not preprocessed" in run_gump(planned, *TRAIN, expect=1)
    text = run_gump(planned, *arguments)
    assert "case1" in text
    assert "case0" not in text
    assert not find_partial_files(planned)


def test_prediction_resumes_after_sigkill_between_record_and_mask(trained, truth, tmp_path):
    arguments = ("predict", "-i", tmp_path / "in", "-o", tmp_path / "out")
    run_gump(trained, *arguments)
    previous_mask = (tmp_path / "out/scan.nii.gz").read_bytes()
    nibabel.save(nibabel.load(tmp_path / "in/scan.nii.gz").slicer[:, :, 4:], tmp_path / "in/scan.nii.gz")
    assert (
        wait_for_exit(start_gump(trained, *arguments, prelude=create_rename_hook("scan.nii.gz"))).code
        == -signal.SIGKILL
    )
    assert (tmp_path / "out/scan.nii.gz").read_bytes() == previous_mask
    assert "1 written" in run_gump(trained, *arguments)
    assert read_voxels(tmp_path / "out/scan.nii.gz").shape[2] == 20
    assert not find_partial_files(tmp_path)


def test_failed_checkpoint_write_keeps_previous_progress(planned):
    run_gump(planned, *TRAIN, "--stage", "detector")
    result = wait_for_exit(start_gump(planned, *TRAIN, prelude=create_resource_limit("RLIMIT_FSIZE", 200_000)))
    assert result.code == 1
    assert "levelset.safetensors: File too large" in result.text
    assert "Traceback" not in result.text
    assert not find_partial_files(planned)
    assert "Detector: epoch" not in run_gump(planned, *TRAIN)


@pytest.mark.parametrize(("size", "message"), [(2000, "exceeds the limit"), (1600, "does not fit in memory")])
def test_evaluate_rejects_oversized_headers_under_memory_limit(tmp_path, size, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape((size,) * 3)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(1000))
    lines = ["NDims = 3", f"DimSize = {size * 2} {size} {size}", "ElementType = MET_SHORT", "ElementDataFile = LOCAL\n"]
    (tmp_path / "b.mha").write_text("\n".join(["ObjectType = Image", *lines]))
    arguments = ("evaluate", "-r", tmp_path, "-p", tmp_path)
    result = wait_for_exit(start_gump(tmp_path, *arguments, prelude=create_resource_limit("RLIMIT_DATA", 2 << 30)))
    assert result.code == 1
    first, second = result.text.splitlines()[-2:]
    assert message in first
    assert "b.mha" in second
    assert "exceeds the limit" in second


def test_predict_rejects_oversized_header_before_importing_torch(trained, tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000,) * 3)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(1000))
    arguments = ("predict", "-i", tmp_path / "a.nii", "-o", tmp_path / "out")
    result = wait_for_exit(start_gump(trained, *arguments, prelude="import sys; sys.modules['torch'] = None"))
    assert result.code == 1
    assert "exceeds the limit" in result.text
