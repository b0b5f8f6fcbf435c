"""Repeat the paper's experiments with an equal CPU time for each arm, and print one line of Dice for each.

OMP_NUM_THREADS=1 python benchmarks/ablations.py -d 2 [-f 0] [--minutes 5] [--seed 0] [--arms ARM ...]

`tight-*`, `loose-*` and `steps-*` train the level sets alone, with the paper's equations and no coarse masks. Tight
boxes are those of the reference masks. `gumpnet-N` and `unet-N` are fully automatic, and are trained on N cases.
Dice is computed for each validation case over every `--slice-stride`th slice, on the native grid.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gumpnet.cli.process import configure_allocator
from gumpnet.config.plans import Configuration, UNetPlan
from gumpnet.data.labels import Labels
from gumpnet.imaging.overlap import compute_dice
from gumpnet.inference.assembly import paint_labels
from gumpnet.inference.evolution import Evolver
from gumpnet.initialization.base import Initialization
from gumpnet.initialization.boxes import Box
from gumpnet.networks.backends.torch_backend import TorchBackend
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import DetectorEnsemble, LevelSetEnsemble
from gumpnet.networks.unet import UNet
from gumpnet.paths import DataDirectories
from gumpnet.planning.prepared_dataset import PreparedDataset, open_prepared_dataset
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.preprocessing.scan import get_context_slice_indices, to_unit_range
from gumpnet.store.model import Model
from gumpnet.training.initializations import predict_initializations
from gumpnet.training.losses import compute_coarse_mask_loss
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.sampling.level_sets import compute_loose_boxes_px
from gumpnet.training.stages import StageSetup, set_up_stage

SlicePredictor = Callable[[CachedCase, int], np.ndarray]
"""Returns the label indices of one native slice."""

ARMS = [
    *(f"{boxes}-{design}" for boxes in ("tight", "loose") for design in ("elaborate", "simple")),
    *(f"steps-{step_count}" for step_count in (1, 2, 4)),
    *(f"{method}-{case_count}" for case_count in (2, 8, 24, 48) for method in ("gumpnet", "unet")),
]
BOX_MODEL = Path(__file__).parents[1] / "tests/stored/1/pelvis"
UNET_PLAN, UNET_PATCH_PX, UNET_BATCH_SIZE = UNetPlan(widths=(16, 32, 64, 96, 128), stem_stride=2), 192, 4
CPU = Device(torch.device("cpu"), bfloat16=False)
BACKEND = TorchBackend(CPU)


def train_network(setup: StageSetup, batch_size: int, minutes: float, seed: int) -> dict[str, torch.Tensor]:
    """Train `setup.network` for `minutes` of CPU time, and return its weights."""
    CPU.move_to_device(setup.network)
    optimizer, start_time, step = CombinedOptimizer(setup.network, setup.optimizer_plan, CPU), time.process_time(), 0
    while (fraction := (time.process_time() - start_time) / (60 * minutes)) < 1:
        samples = setup.sampler.sample_batch(seed, range(step * batch_size, (step + 1) * batch_size))
        optimizer.step(setup.compute_loss(setup.sampler.prepare_batch(samples, CPU.torch_device), CPU), fraction)
        step += 1
    return setup.network.state_dict()


def create_level_set_predictor(
    ensemble: LevelSetEnsemble, get_initialization: Callable[[CachedCase, int], Initialization]
) -> SlicePredictor:
    """Return a predictor that evolves the result of `get_initialization`."""

    def predict_slice(case: CachedCase, index: int) -> np.ndarray:
        evolver = Evolver(ensemble, case.get_images("levelset").__getitem__, case.orientation)
        label_indices = np.zeros(case.orientation.shape[1:], np.uint8)
        paint_labels(evolver.evolve({index: get_initialization(case, index)})[index], label_indices, ensemble.labels)
        return label_indices

    return predict_slice


class Experiment:
    """The arms on one fold of a preprocessed dataset."""

    def __init__(self, dataset: PreparedDataset, arguments: argparse.Namespace) -> None:
        self.dataset, self.labels, self.arguments = dataset, dataset.raw.labels, arguments
        self.split = dataset.splits[arguments.fold]

    def open_cases(self, names: list[str], configuration: Configuration) -> list[CachedCase]:
        """Open the cached slices of `auto` under a `configuration` whose frames are among those."""
        return [CachedCase(self.dataset.cached[name].directory, configuration, self.labels, "") for name in names]

    def train_from_boxes(self, is_loose: bool, design: str, step_count: int) -> SlicePredictor:
        """Train level sets that start from boxes, with the plans of `BOX_MODEL` in the dataset's frame."""
        plans = self.dataset.configuration.model_dump() | {
            "start": "loose" if is_loose else "detector",
            "atlases": None,
        }
        levelset = Model.open(BOX_MODEL).metadata.configuration.levelset.model_dump()
        levelset |= {key: plans["levelset"][key] for key in ("frame", "patch_px", "box_shift_px", "optimiser")}
        levelset["loss"]["class_weights"] = plans["levelset"]["loss"]["class_weights"]
        levelset["edge"]["design"], levelset["iteration"]["steps"] = design, step_count
        configuration = Configuration.model_validate(plans | {"levelset": levelset})
        cases = self.open_cases(self.split.train, configuration)
        setup = set_up_stage("levelset", cases, configuration, self.labels, self.arguments.seed)
        weights = train_network(
            setup, configuration.levelset.cpu.batch_size, self.arguments.minutes, self.arguments.seed
        )
        loose_boxes = compute_loose_boxes_px(cases, self.labels).values()

        def get_boxes(case: CachedCase, index: int) -> Initialization:
            if not is_loose:
                return Initialization([Box(hull.class_index, hull.box) for hull in case.hulls[index]])
            transform = case.get_transform("levelset")
            return Initialization(
                [Box(n, transform.to_native(np.tile(transform.centre, 2) + box)) for n, box in enumerate(loose_boxes)]
            )

        return create_level_set_predictor(LevelSetEnsemble([weights], configuration, self.labels, BACKEND), get_boxes)

    def train_gumpnet(self, case_count: int) -> SlicePredictor:
        """Train both stages of the dataset's plans on the first `case_count` training cases."""
        configuration, seed = self.dataset.configuration, self.arguments.seed
        cases = self.open_cases(self.split.train[:case_count], configuration)
        detector_minutes = self.arguments.minutes * configuration.detector.share_of_minutes
        setup = set_up_stage("detector", cases, configuration, self.labels, seed)
        weights = train_network(setup, configuration.detector.cpu.batch_size, detector_minutes, seed)
        detector = DetectorEnsemble([weights], configuration, self.labels, BACKEND)
        setup = set_up_stage(
            "levelset", cases, configuration, self.labels, seed, predict_initializations(detector, cases)
        )
        weights = train_network(
            setup, configuration.levelset.cpu.batch_size, self.arguments.minutes - detector_minutes, seed
        )
        initializations = predict_initializations(detector, self.open_cases(self.split.val, configuration))
        ensemble = LevelSetEnsemble([weights], configuration, self.labels, BACKEND)
        return create_level_set_predictor(ensemble, lambda case, index: initializations[case.name][index])

    def train_unet(self, case_count: int) -> SlicePredictor:
        """Train a 2.5D U-Net on the level sets' pixels, with the detector's context, samples, loss and optimizer."""
        plans = self.dataset.configuration.model_dump()
        plans["detector"]["frame"] |= {key: plans["levelset"]["frame"][key] for key in ("size_px", "spacing_mm")}
        plans["detector"]["architecture"]["patch_px"] = UNET_PATCH_PX
        configuration = Configuration.model_validate(plans)
        cases = self.open_cases(self.split.train[:case_count], configuration)
        setup = set_up_stage("detector", cases, configuration, self.labels, self.arguments.seed)
        network = UNet(
            configuration.count_input_channels("detector"),
            1 + len(self.labels.label_combinations),
            UNET_PLAN,
            attention=False,
        )
        setup = replace(
            setup,
            network=network,
            loss_function=lambda logits, batch: compute_coarse_mask_loss(logits, batch["label_indices"]),
        )
        train_network(setup, UNET_BATCH_SIZE, self.arguments.minutes, self.arguments.seed)
        network.eval().fold_batch_norm()

        @torch.inference_mode()
        def predict_slice(case: CachedCase, index: int) -> np.ndarray:
            transform, neighbours_mm = case.get_transform("levelset"), configuration.detector.frame.neighbours_mm
            context = get_context_slice_indices(
                index, neighbours_mm, case.orientation.spacing_mm[0], case.orientation.shape[0]
            )
            slices = CPU.to_tensor(to_unit_range(np.concatenate(case.get_images("levelset")[context])[None]))
            logits = network(slices.contiguous(memory_format=torch.channels_last))[0].contiguous().numpy()
            return np.argmax([transform.resample_to_native(plane, transform.full_roi) for plane in logits], axis=0)

        return predict_slice

    def run_arm(self, arm: str) -> np.ndarray:
        """Return the mean Dice of each class over the validation cases."""
        kind, value = arm.split("-")
        if kind in ("gumpnet", "unet"):
            predict_slice = (self.train_gumpnet if kind == "gumpnet" else self.train_unet)(int(value))
        elif kind == "steps":
            predict_slice = self.train_from_boxes(False, "elaborate", int(value))
        else:
            predict_slice = self.train_from_boxes(kind == "loose", value, 3)
        scores = []
        for source in (case for case in self.dataset.raw.cases if case.name in self.split.val):
            case = self.dataset.cached[source.name]
            indices = range(0, case.orientation.shape[0], self.arguments.slice_stride)
            reference = case.orientation.get_view(self.dataset.raw.load_case(source)[1])[indices]
            scores.append(
                compute_class_dice(np.stack([predict_slice(case, n) for n in indices]), reference, self.labels)
            )
        return np.mean(scores, axis=0)


def compute_class_dice(predicted: np.ndarray, reference: np.ndarray, labels: Labels) -> list[float]:
    """Return the Dice of each class."""
    masks = (
        (labels.get_class_mask(predicted, n), labels.get_class_mask(reference, n)) for n in range(len(labels.classes))
    )
    return [compute_dice(*pair) for pair in masks]


def main() -> None:
    """Run the requested arms in turn."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", dest="dataset", required=True)
    parser.add_argument("-c", dest="configuration", default="auto")
    parser.add_argument("-f", dest="fold", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slice-stride", type=int, default=8)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    arguments = parser.parse_args()
    configure_allocator()
    experiment = Experiment(
        open_prepared_dataset(DataDirectories.from_environment(), arguments.dataset, arguments.configuration), arguments
    )
    for arm in arguments.arms:
        dice = experiment.run_arm(arm)
        print(f"{arm}, seed {arguments.seed}: mean {dice.mean():.4f},", *(f"{d:.4f}" for d in dice), flush=True)


if __name__ == "__main__":
    main()
