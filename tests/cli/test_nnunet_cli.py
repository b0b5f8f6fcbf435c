"""nnU-Net's command lines, narrow terminals, and devices that fail."""

import shlex

import numpy as np
import pytest
import torch
from helpers import load_json, make_dataset, make_volume, run_gump, start_gump, wait_for_exit

from gumpnet.cli.nnunet import translate_arguments
from gumpnet.errors import GumpError, UsageError
from gumpnet.files import write_json
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.networks.device import Device
from gumpnet.networks.errors import translate_runtime_errors
from gumpnet.reporting import Reporter


@pytest.fixture(autouse=True)
def _set_data_directories(tmp_path, monkeypatch):
    for name in ("PREPROCESSED", "RESULTS"):
        monkeypatch.setenv(f"GUMP_{name}", str(tmp_path))


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("train 1 2d 0 --npz --c -device cpu", "train -d 1 -c auto -f 0 -device cpu"),
        ("predict -i a --disable_tta -npp 3 -nps 3 -chk checkpoint_final.pth -o b", "predict -i a -o b"),
        ("predict -c 2d -f 0 1 --npz -tr nnUNetTrainer", "predict -c auto -f 0 1 --save_probabilities"),
        ("plan_and_preprocess -d 1 2 -c 2d 3d_fullres -np 8 4", "plan_and_preprocess -d 1 -d 2 -c auto -np 8"),
        ("predict -i a -chk checkpoint_final.safetensors --not_on_device --c -o b", "predict -i a -o b"),
        ("predict -i=a=b -chk=checkpoint_final.safetensors -c=2d -f=0 -npp=2", "predict -i a=b -c auto -f 0"),
        (
            "plan_and_preprocess --no_pbar -fpe DatasetFingerprintExtractor -preprocessor_name DefaultPreprocessor",
            "plan_and_preprocess",
        ),
        ("train -d 1 -c paper --epochs 3", "train -d 1 -c paper --epochs 3"),
    ],
)
def test_translate_arguments_rewrites_nnunet_options(command_line, expected):
    assert translate_arguments(command_line.split()).arguments == expected.split()


@pytest.mark.parametrize(
    ("command_line", "hint"),
    [
        ("train 1 3d_fullres 0", "use auto"),
        ("train 1 2d 0 -tr nnUNetTrainer_5epochs", "--epochs"),
        ("predict -chk checkpoint_best.pth", "Only the final weights"),
        ("predict -chk=checkpoint_best.safetensors", "Only the final weights"),
    ],
)
def test_unsupported_nnunet_option_raises_with_hint(command_line, hint):
    with pytest.raises(UsageError, match=hint):
        translate_arguments(command_line.split())


def test_user_configuration_named_2d_is_not_translated(tmp_path):
    write_json(tmp_path / "Dataset001_Mine/plans.json", {"configurations": {"2d": {}}})
    assert translate_arguments(["train", "-c", "2d"]).arguments == ["train", "-c", "2d"]


def test_plan_and_preprocess_continues_after_missing_dataset(tmp_path):
    for name in ("Dataset001_A", "Dataset003_B"):
        make_dataset(tmp_path, 1, shape=(32, 32, 8), name=name)
    assert 'no dataset "2"' in run_gump(tmp_path, "plan_and_preprocess", "-d", 1, 2, 3, "-c", "2d", expect=1)
    assert len(list(tmp_path.glob("preprocessed/*/plans.json"))) == 2


def test_no_pbar_hides_progress_bars_on_a_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    make_dataset(tmp_path, 1, shape=(32, 32, 8))
    assert "Checking" not in run_gump(tmp_path, "plan_and_preprocess", "-d", 1, "--no_pbar")
    assert "Checking" in run_gump(tmp_path, "plan_and_preprocess", "-d", 1)


def test_hint_after_like_is_the_whole_training_command(tmp_path):
    make_dataset(tmp_path, 1, shape=(32, 32, 8), name="Dataset001_My hips")
    hint = run_gump(tmp_path, "plan_and_preprocess", "-d", "My hips", "--like", "pelvis").partition("Next: ")[2]
    assert shlex.split(hint) == ["gump", "train", "-d", "My hips", "-c", "auto", "-pretrained_weights", "pelvis"]


def test_summary_keys_of_regions_are_sorted_as_in_nnunet(tmp_path):
    dataset = tmp_path / "raw/Dataset001_Tumour"
    labels = {"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": 3}
    metadata = {"channel_names": {"0": "T1"}, "labels": labels, "regions_class_order": [2, 1, 3]}
    write_json(dataset / "dataset.json", metadata)
    for directory in (dataset / "labelsTr", tmp_path / "predictions"):
        save_nifti(make_volume(np.arange(64, dtype=np.uint8).reshape(4, 4, 4) // 16), directory / "a.nii.gz")
    run_gump(tmp_path, "evaluate", "-r", dataset / "labelsTr", "-p", tmp_path / "predictions", "-d", 1)
    summary = load_json(tmp_path / "predictions/summary.json")
    assert set(summary["mean"]) == set(summary["metric_per_case"][0]["metrics"]) == {"(1, 2, 3)", "(1, 3)", "3"}


@pytest.mark.parametrize(("command", "option"), [("predict", "--save_probabilities"), ("train", "-pretrained_weights")])
def test_help_does_not_truncate_option_names_at_80_columns(tmp_path, monkeypatch, command, option):
    monkeypatch.setenv("COLUMNS", "80")
    text = wait_for_exit(start_gump(tmp_path, command, "--help")).text
    assert option in text
    assert "…" not in text


@pytest.mark.parametrize(
    ("capability", "architectures", "device_type"),
    [
        ((6, 1), "sm_75 compute_120", "cpu"),
        ((12, 0), "sm_90", "cpu"),
        ((8, 9), "sm_86", "cuda"),
        ((12, 0), "compute_90", "cuda"),
    ],
)
def test_gpu_without_kernels_falls_back_to_cpu_with_message(monkeypatch, capability, architectures, device_type):
    return_values = {
        "is_available": True,
        "get_arch_list": architectures.split(),
        "get_device_capability": capability,
        "is_bf16_supported": False,
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value, **_: value)
    reporter, lines = Reporter(), []
    reporter.say = lines.append
    assert Device.choose(None, reporter).torch_device.type == device_type
    assert ["no kernels for this GPU" in line for line in lines] == [True] * (device_type == "cpu")
    if device_type == "cpu":
        with pytest.raises(GumpError, match="no kernels"):
            Device.choose("cuda")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1 MB)."),
        RuntimeError("[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried"),
        OSError("[WinError 1455] The paging file is too small for this operation to complete"),
    ],
)
def test_out_of_memory_errors_of_every_platform_are_translated(error):
    with pytest.raises(GumpError, match=r"Out of memory .* Crop it"), translate_runtime_errors("Crop it."):
        raise error
