"""Two gloo ranks on loopback."""

import os
import shutil
import sys

import pytest
import torch
from helpers import edit_json, get_fold_directory, get_plans_file, run_gump, start_gump, wait_for_exit

from gumpnet.store.model import Model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")]

TRAIN = ("train", "-d", 1, "-device", "cpu", "-f", "all")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "GUMP_FLOAT32": "1"}


def test_two_ranks_match_single_process_with_same_global_batch(planned):
    # Batch statistics and Dice are computed per shard, so both are disabled here.
    scale_and_shift = "lambda self, x: x * self.weight[:, None, None] + self.bias[:, None, None]"
    (planned / "sitecustomize.py").write_text(f"import torch; torch.nn.BatchNorm2d.forward = {scale_and_shift}")
    with edit_json(get_plans_file(planned)) as plans:
        levelset = plans["configurations"]["auto"]["levelset"]
        levelset["loss"]["dice_weight"] = 0
        levelset["cpu"]["batch_size"] = 4
        plans["configurations"]["auto"]["start"] = "loose"

    run_gump(planned, "plan_and_preprocess", "-d", 1)

    def train_head_weights(*options):
        shutil.rmtree(planned / "results", ignore_errors=True)
        env = os.environ | LOOPBACK | {"PYTHONPATH": str(planned)}
        result = wait_for_exit(start_gump(planned, *TRAIN, *options, env=env))
        assert result.code == 0, result.text
        stored = Model.open(get_fold_directory(planned, "all")).load_weights()["levelset"]
        heads = [tensor for key, tensor in sorted(stored.items()) if "head" in key and "blocks" in key]
        return torch.cat([tensor.flatten() for tensor in heads])

    single_process, two_ranks = train_head_weights(), train_head_weights("-num_gpus", 2)
    assert (
        single_process - two_ranks
    ).abs().mean() < 0.01 * single_process.abs().mean()  # These weights all start at zero.


def test_both_stages_finish_by_clock_of_rank_zero(planned):
    result = wait_for_exit(start_gump(planned, *TRAIN, "--minutes", 0.05, "-num_gpus", 2, env=os.environ | LOOPBACK))
    assert result.code == 0, result.text
    assert result.text.count("on 2 x cpu") == 2
    assert list(Model.open(get_fold_directory(planned, "all")).load_weights()) == ["detector", "levelset"]
