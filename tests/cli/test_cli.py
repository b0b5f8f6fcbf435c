import os
import subprocess
import sys

import pytest
from helpers import load_json, run_gump, start_gump, wait_for_exit

FORBID_TORCH = "import sys; sys.modules['torch'] = None"

# Attempts are recorded and stopped, so even a failing test sends nothing.
FORBID_NETWORK = """
import os, sys
def block_sockets(event, arguments):
    if event.startswith("socket.") and event != "socket.gethostname":
        if event != "socket.__new__" and (event != "socket.bind" or arguments[1][0] != "::1"):  # urllib3's IPv6 check
            os.write(2, f"NETWORK {event} {arguments}".encode())
            raise OSError("no network in this test")
sys.addaudithook(block_sockets)
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--help"], 0),
        (["--version"], 0),
        (["train", "--help"], 0),
        (["train"], 2),
        (["train", "-d", 1, "-f", "first"], 2),
        (["train", "-d", 1, "--epochs", 1, "--minutes", 1], 2),
        (["predict", "-i", "a", "-o", "b", "-device", "abacus"], 2),
        (["predict", "-i", "a", "-o", "b", "-d", 1, "-m", "x"], 2),
        (["predict", "-i", "a", "-o", "b", "--learned-edges"], 2),
        (["explain", "-i", "a", "-o", "b", "--slices", "last"], 2),
        (["atlas", "-i", "a", "-o", "b"], 2),
        (["atlas", "-i", "a", "-o", "b", "--atlas", "c"], 2),
        (["plan_and_preprocess", "-d", 1], 1),
    ],
)
def test_help_and_usage_errors_do_not_import_torch(tmp_path, arguments, code):
    result = wait_for_exit(start_gump(tmp_path, *arguments, prelude=FORBID_TORCH))
    assert result.code == code, result.text
    assert "Traceback" not in result.text


def test_data_directories_are_read_from_environment(monkeypatch, tmp_path):
    from gumpnet.paths import DataDirectories

    for name in ("GUMP_RAW", "GUMP_PREPROCESSED", "GUMP_RESULTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("nnUNet_raw", "nnunet_raw")
    assert (DataDirectories.from_environment().raw.name, DataDirectories.from_environment().results) == (
        "nnunet_raw",
        tmp_path / "gump/results",
    )
    monkeypatch.setenv("GUMP_RAW", "gump_raw")
    assert DataDirectories.from_environment().raw.name == "gump_raw"


@pytest.mark.slow
def test_commands_do_not_use_network_or_write_to_home_directory(tmp_path):
    """Use a minimal environment, since pytest's variables and CI=true disable some libraries' telemetry."""
    home, demo = tmp_path / "home", tmp_path / "demo"
    home.mkdir()
    minimal_environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_NUM_THREADS": "1"}
    raw = demo / "raw/Dataset001_Phantoms"
    atlas = ("--atlas", raw / "imagesTr/phantom0_0000.nii.gz", "--atlas-labels", raw / "labelsTr/phantom0.nii.gz")
    commands = [
        ("demo", "-o", demo, "--epochs", 1),  # Plans, trains, predicts and evaluates.
        ("export", "-m", demo / "results/Dataset001_Phantoms", "-o", tmp_path / "model.zip"),
        ("install", tmp_path / "model.zip"),
        ("models",),
        ("predict", "-i", raw / "imagesTs", "-o", tmp_path / "out", "-m", "pelvis", "--mesh", "--preview"),
        ("convert", "-i", raw / "imagesTs", "--masks", tmp_path / "out", "-o", tmp_path / "sent", "--report"),
        ("explain", "-i", raw / "imagesTs/phantom100_0000.nii.gz", "-o", tmp_path / "out", "--slices", 20),
        ("atlas", "-i", raw / "imagesTs/phantom100_0000.nii.gz", "-o", tmp_path / "atlas", *atlas, "--save-energy"),
        ("import", raw / "imagesTs", "--masks", raw / "labelsTs", "-d", 2, "--labels", "bone=1-3"),
    ]
    for command in commands:
        result = wait_for_exit(start_gump(tmp_path, *command, prelude=FORBID_NETWORK, env=minimal_environment))
        assert result.code == 0, result.text
        assert "NETWORK" not in result.text
        if command[0] == "demo":
            assert {entry.name for entry in tmp_path.iterdir()} == {"home", "demo"}
    assert [entry.name for entry in home.iterdir()] in ([], ["gump"])
    assert len(load_json(demo / "predictions/summary.json")["metric_per_case"]) == 3


def test_demo_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert "contains other files" in run_gump(tmp_path, "demo", "-o", tmp_path, expect=1)


def test_importing_ultralytics_changes_no_global_state():
    program = """
import os, cv2, numpy, torch
def get_state():
    return dict(os.environ), torch.save, torch.get_num_threads(), cv2.getNumThreads(), numpy.get_printoptions()
before = get_state()
import gumpnet.networks.yolo
print(get_state() == before)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\n"


def test_non_ascii_names_are_escaped_on_ascii_terminal(tmp_path):
    result = wait_for_exit(start_gump(tmp_path / "Zoë", "models", env=os.environ | {"PYTHONIOENCODING": "ascii"}))
    assert result.code == 0
    assert r"Zo\xeb" in result.text


def test_process_exits_without_output_after_importing_torch_dynamo():
    script = "from gumpnet.cli.process import configure_libraries; configure_libraries(); import torch._dynamo"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
