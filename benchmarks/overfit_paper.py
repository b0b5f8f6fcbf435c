"""Test whether the paper's configuration can overfit eight slices. This experiment determines its unit of phi.

python benchmarks/overfit_paper.py -d 1 --unit frame

Everything is as published except for a smaller frame, with the box shift in proportion, and one fixed batch.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from gumpnet.cli.process import configure_allocator
from gumpnet.config.plans import Configuration, Plans
from gumpnet.data.dataset import find_raw_dataset
from gumpnet.files import read_json
from gumpnet.networks.device import Device
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import PLANS_FILE
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.stages import set_up_stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", dest="dataset", required=True)
    parser.add_argument("--unit", choices=("frame", "pixel"), default="frame")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    configure_allocator()
    directories, device = DataDirectories.from_environment(), Device.choose()
    raw = find_raw_dataset(directories, arguments.dataset)
    plan = (
        read_json(directories.preprocessed / raw.directory.name / PLANS_FILE, Plans)
        .configurations["paper"]
        .model_dump()
    )
    plan["detector"]["frame"]["size_px"] = plan["levelset"]["frame"]["size_px"] = arguments.size
    plan["levelset"]["unit_px"] = arguments.size if arguments.unit == "frame" else 1
    plan["levelset"]["box_shift_px"] *= arguments.size / 512
    configuration = Configuration.model_validate(plan)
    with tempfile.TemporaryDirectory() as directory:
        case = CachedCase(Path(directory), configuration, raw.labels, "")
        case.build(raw, raw.cases[0])
        setup = set_up_stage("levelset", [case], configuration, raw.labels, seed=0)
        batch = setup.sampler.prepare_batch(setup.sampler.sample_batch(0, range(8)), device.torch_device)
    device.move_to_device(setup.network)
    optimizer = CombinedOptimizer(setup.network, setup.optimizer_plan, device)
    for step in range(1, arguments.steps + 1):
        setup.network.train()
        loss = optimizer.step(setup.compute_loss(batch, device), fraction_done=0)
        if step % 50 == 0:
            with torch.no_grad(), device.autocast():
                predicted = setup.network.eval()(batch["slices"], batch["phi_0"]).steps[-1] < 0
            intersection, total = (
                (predicted & batch["binary_masks"]).sum((0, 2, 3)),
                (predicted.int() + batch["binary_masks"]).sum((0, 2, 3)),
            )
            print(f"step {step}: loss {loss:.3f}, Dice", *(f"{d:.3f}" for d in 2 * intersection / total), flush=True)


if __name__ == "__main__":
    main()
