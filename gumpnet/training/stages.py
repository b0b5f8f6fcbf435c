"""The table of trainable stages. To add a stage, write its builder and enter it in `STAGES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from gumpnet.config.plans import Configuration, OptimizerPlan, Stage
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.networks.detector import Detector
from gumpnet.networks.device import Device
from gumpnet.networks.level_sets import Evolution, LevelSetNetwork
from gumpnet.networks.weights import StateDict
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.training.initializations import InitializationsByCase
from gumpnet.training.losses import (
    compute_anatomy_weighted_loss,
    compute_coarse_mask_loss,
    compute_edge_loss,
    compute_top_k_false_positive_loss,
    marginalize_logits,
)
from gumpnet.training.sampling.base import Batch, Sampler
from gumpnet.training.sampling.detector import DetectorSampler
from gumpnet.training.sampling.level_sets import LevelSetSampler
from gumpnet.training.validation import compute_detector_map50

_NO_BOX_LOGIT = -30.0


@dataclass(frozen=True)
class StageSetup:
    """The network, loss and sampler that the training loop needs for one stage."""

    title: str
    network: torch.nn.Module
    input_keys: tuple[str, ...]
    """The batch keys of the network's arguments."""
    loss_function: Callable[..., torch.Tensor]
    """Takes the network's output and the batch."""
    sampler: Sampler
    optimizer_plan: OptimizerPlan
    can_compile: bool = False

    def compute_loss(self, batch: Batch, device: Device) -> torch.Tensor:
        """Run the network on `batch` under the autocast of `device`, and return the loss."""
        with device.autocast():
            output = self.network(*(batch[key] for key in self.input_keys))
        return self.loss_function(output, batch)


@dataclass(frozen=True)
class StageDefinition:
    """How to build a stage, and what a run does around its training loop."""

    title: str
    build: Callable[[str, Sequence[CachedCase], Configuration, Labels, InitializationsByCase | None], StageSetup]
    initialized_by: Stage | None = None
    """The stage whose coarse masks are this stage's input."""
    selects_atlases: bool = False
    """Whether the stage is the baseline of the atlas selection, which then runs first."""
    evolves_contours: bool = False
    """Whether the stage outputs level sets, which the Dice curve scores and the contour figures show."""
    compute_map50: Callable[[StateDict, Sequence[CachedCase], Configuration, Labels, Device], float] | None = None


def _build_detector_stage(
    title: str, cases: Sequence[CachedCase], configuration: Configuration, labels: Labels, _: object
) -> StageSetup:
    detector, dense = Detector(configuration, labels), configuration.detector.dense

    def compute_loss(output: dict[str, Any], batch: Batch) -> torch.Tensor:
        if is_partial := "merged_indices" in batch:
            scores = output["scores"].masked_fill(batch["is_class_unlabelled"][..., None], _NO_BOX_LOGIT)
            output = output | {"scores": scores}
        if not dense:
            return detector.compute_loss(output, batch["target_boxes"])
        logits, label_indices = output["logits"], batch["label_indices"]
        if is_partial:
            logits = marginalize_logits(logits, batch["merged_indices"])
            if labels.has_overlap:  # Only then can a labelled voxel have an index that is merged into another.
                table = F.pad(batch["merged_indices"], (0, IGNORED + 1 - logits.shape[1]), value=IGNORED)
                label_indices = table.gather(1, label_indices.flatten(1).long()).view_as(label_indices)
        box_loss = detector.compute_loss(output, batch["target_boxes"], batch["has_all_boxes"])
        false_positive_loss = compute_top_k_false_positive_loss(logits, label_indices, batch["is_negative"])
        return compute_coarse_mask_loss(logits, label_indices) + false_positive_loss + dense.box_loss_weight * box_loss

    sampler = DetectorSampler(cases, configuration, labels)
    return StageSetup(title, detector, ("slices",), compute_loss, sampler, configuration.detector.optimiser)


def _build_level_set_stage(
    title: str,
    cases: Sequence[CachedCase],
    configuration: Configuration,
    labels: Labels,
    initializations: InitializationsByCase | None,
) -> StageSetup:
    plan = configuration.levelset
    network = LevelSetNetwork(configuration, plan.count_level_sets(labels))
    class_weights = [plan.loss.class_weights[name] for name in labels.names]
    weights = np.bincount(plan.get_level_set_indices(labels), class_weights).astype(float).tolist()

    def compute_loss(evolution: Evolution, batch: Batch) -> torch.Tensor:
        loss = compute_anatomy_weighted_loss(evolution.steps, batch, weights, plan.loss)
        if plan.loss.edge_weight:
            relative_g = evolution.g / network.edge.max_g
            loss = loss + plan.loss.edge_weight * compute_edge_loss(relative_g, batch, plan.edge.per_class)
        return loss

    sampler = LevelSetSampler(cases, configuration, labels, initializations)
    return StageSetup(title, network, ("slices", "phi_0"), compute_loss, sampler, plan.optimiser, can_compile=True)


STAGES: dict[Stage, StageDefinition] = {
    "detector": StageDefinition(
        "Detector", _build_detector_stage, selects_atlases=True, compute_map50=compute_detector_map50
    ),
    "levelset": StageDefinition("Level sets", _build_level_set_stage, initialized_by="detector", evolves_contours=True),
}


def set_up_stage(
    stage: Stage,
    cases: Sequence[CachedCase],
    configuration: Configuration,
    labels: Labels,
    seed: int,
    initializations: InitializationsByCase | None = None,
) -> StageSetup:
    """Build `stage` for `cases`, with weights from `seed`. `initializations` are the previous stage's output."""
    torch.manual_seed(seed)
    return STAGES[stage].build(STAGES[stage].title, cases, configuration, labels, initializations)
