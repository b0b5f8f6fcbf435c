"""Semi-supervised learning: an EMA of the network pseudo-labels a weak view, and the network learns a strong view.

This is the mean teacher of Tarvainen and Valpola (2017), with the weak and strong views of FixMatch (Sohn and others,
2020) and the CutMix of labelled and unlabelled patches of Bai and others (2023).
"""

import copy
from typing import Any

import numpy as np
import torch

from gumpnet.data.labels import IGNORED
from gumpnet.networks.device import Device
from gumpnet.training.sampling.base import WEAK_VIEW_PREFIX, Batch
from gumpnet.training.stages import StageSetup

_EMA_HORIZON_STEPS = 100
# Pseudo-labels would reinforce early errors, so they begin after a warm-up. More labelled cases lengthen it.
_WARM_UP_BY_UNLABELLED_FRACTION = ((0, 1), (0.67, 0.12))
_PSEUDO_LABEL_THRESHOLD = 0.85


class Teacher:
    """An exponential moving average (EMA) of the network of `setup`, which creates pseudo-labels."""

    def __init__(self, setup: StageSetup, device: Device) -> None:
        student, self._sampler = setup.network, setup.sampler
        self.network = copy.deepcopy(student).eval().requires_grad_(False)
        self._input_keys, self._device = setup.input_keys, device
        self._warm_up_fraction = np.interp(self._sampler.unlabelled_fraction, *_WARM_UP_BY_UNLABELLED_FRACTION)
        self._teacher_tensors, self._student_tensors = (
            [value for value in network.state_dict().values() if value.is_floating_point()]
            for network in (self.network, student)
        )

    def update_ema(self, steps: int) -> None:
        """Move the average towards the student's weights. Its horizon grows with `steps`."""
        torch._foreach_lerp_(self._teacher_tensors, self._student_tensors, 1 / min(1 + steps / 10, _EMA_HORIZON_STEPS))

    @torch.no_grad()
    def add_pseudo_labels(self, batch: Batch, fraction_done: float) -> None:
        """Pseudo-label the ignored pixels of `batch` if `fraction_done` is past the warm-up, then apply CutMix."""
        is_ignored = batch["label_indices"] == IGNORED if "label_indices" in batch else ~batch["valid_mask"].any(dim=1)
        sample_indices = is_ignored.flatten(1).any(dim=1).nonzero()[:, 0]
        if len(sample_indices) and fraction_done >= self._warm_up_fraction:
            inputs = [batch[WEAK_VIEW_PREFIX + key][sample_indices] for key in self._input_keys]
            if "binary_masks" in batch:
                batch["binary_masks"][sample_indices] |= (self._run_network(*inputs).steps[-1] < 0) & is_ignored[
                    sample_indices, None
                ]
                batch["valid_mask"][sample_indices] |= is_ignored[sample_indices, None]
            else:
                confidence, label_indices = self._predict_probabilities(*inputs).max(dim=1)
                is_confident = is_ignored[sample_indices] & (confidence >= _PSEUDO_LABEL_THRESHOLD)
                batch["label_indices"][sample_indices] = torch.where(
                    is_confident, label_indices.byte(), batch["label_indices"][sample_indices]
                )
        if "is_class_unlabelled" in batch:  # The background of a partially labelled sample may contain a class.
            batch["cutmix_mask"] &= ~batch["is_class_unlabelled"].any(dim=1).roll(1, 0)[:, None, None]
        for key in {*self._input_keys, "label_indices", "binary_masks", "valid_mask"} & batch.keys():
            cutmix_mask = batch["cutmix_mask"] if key == "label_indices" else batch["cutmix_mask"][:, None]
            batch[key] = torch.where(cutmix_mask, batch[key].roll(1, 0), batch[key])

    def _run_network(self, *inputs: torch.Tensor) -> Any:
        with self._device.autocast():
            return self.network(*inputs)

    def _predict_probabilities(self, slices: torch.Tensor) -> torch.Tensor:
        """Average over `slices` and their mirror images, so that an ambiguous laterality is never confident."""
        probabilities: torch.Tensor = self._run_network(slices)["logits"].softmax(dim=1)
        if not self._sampler.flips_slices:
            return probabilities
        mirrored: torch.Tensor = self._run_network(slices.flip(-1))["logits"].softmax(dim=1).flip(-1)
        return (
            probabilities + mirrored[:, self._sampler.mirrored_label_indices[: probabilities.shape[1]].tolist()]
        ) / 2
