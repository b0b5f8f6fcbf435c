"""GPU tuning, simulated on a CPU."""

import pytest
import torch
from helpers import edit_json, get_fold_directory, get_plans_file, load_json, run_gump

from gumpnet.networks.device import Device
from gumpnet.training import loop

pytestmark = pytest.mark.slow
TRAIN = ("train", "-d", 1, "-device", "cpu", "-f", "all", "--overwrite")


def read_metadata(root):
    return load_json(get_fold_directory(root, "all") / "model.json")


@pytest.mark.parametrize(("free_bytes", "batch_size", "steps"), [(10**11, 4, 6), (10**5, 1, 24)])
def test_batch_size_fits_memory_and_sample_count_is_preserved(planned, monkeypatch, free_bytes, batch_size, steps):
    with edit_json(get_plans_file(planned)) as plans:
        for stage in ("detector", "levelset"):
            plans["configurations"]["auto"][stage]["cpu"]["batch_size"] = 4
    monkeypatch.setattr(Device, "get_free_bytes", lambda _: free_bytes)
    run_gump(planned, *TRAIN)
    for stage in read_metadata(planned)["training"].values():
        assert (stage["request"]["schedule"]["batch_size"], stage["progress"]["steps"]) == (batch_size, steps)


def test_compilation_is_enabled_only_if_faster_and_preserves_weights(planned, monkeypatch):
    run_gump(planned, *TRAIN)
    expected_hash, real_compile = read_metadata(planned)["weights_sha256"], torch.compile
    monkeypatch.setattr(Device, "is_compile_enabled", True)
    monkeypatch.setattr(loop, "_MIN_STEPS_TO_COMPILE", 0)

    def raise_missing_compiler(graph, inputs):
        raise RuntimeError("no compiler")

    def train_with_backend(backend, seconds):
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", lambda network, **_: real_compile(network, backend=backend))
        timestamps = iter([0, 1] * 10 + [0, seconds] * 10)
        monkeypatch.setattr(
            "gumpnet.training.gpu_tuning.time", type("Clock", (), {"perf_counter": timestamps.__next__})
        )
        text = run_gump(planned, *TRAIN)
        assert read_metadata(planned)["weights_sha256"] == expected_hash
        return text

    assert "torch.compile cannot run here" in train_with_backend(raise_missing_compiler, 1)
    assert "2.00 times as fast, so compilation is enabled" in train_with_backend("eager", 0.5)
    assert "0.50 times as fast, so compilation is disabled" in train_with_backend("eager", 2)
