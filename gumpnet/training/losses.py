"""The anatomy weighted loss of section 3.4.2, from the logit -k phi in float32, and the edge and coarse mask losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gumpnet.config.plans import LossPlan
from gumpnet.data.labels import IGNORED

_BATCH_AND_PIXEL_AXES = (0, 2, 3)
_TOP_K_PIXEL_COUNT, _TOP_K_WEIGHT = 8, 0.25


def _compute_dice_loss(intersection: Tensor, predicted: Tensor, reference: Tensor) -> Tensor:
    return 1 - (2 * intersection + 1) / (predicted + reference + 1)


def compute_class_losses(
    phi: Tensor, target_phi: Tensor | None, binary_masks: Tensor, valid_mask: Tensor, plan: LossPlan
) -> Tensor:
    """Return L(`phi`^c) for each class. `binary_masks` and `valid_mask` are 0 or 1; invalid pixels have no effect."""

    def sum_by_class(values: Tensor) -> Tensor:
        return values.sum(_BATCH_AND_PIXEL_AXES)

    logit = -plan.k * phi
    predicted = logit.sigmoid() * valid_mask
    bce = F.binary_cross_entropy_with_logits(logit, binary_masks, reduction="none")
    per_pixel = plan.bce_weight * sum_by_class(bce * valid_mask)
    if target_phi is not None:
        per_pixel = per_pixel + plan.lsf_weight * sum_by_class((phi - target_phi).abs() * valid_mask)
    dice = _compute_dice_loss(
        sum_by_class(predicted * binary_masks), sum_by_class(predicted), sum_by_class(binary_masks * valid_mask)
    )
    return per_pixel / sum_by_class(valid_mask).amax().clamp(min=1) + plan.dice_weight * dice


def compute_anatomy_weighted_loss(
    steps: list[Tensor], batch: dict[str, Tensor], weights: list[float], plan: LossPlan
) -> Tensor:
    """Return AWL(phi_N), plus the AWL of the earlier `steps` if `plan` weights them. `weights` are per level set."""
    factors = steps[-1].new_tensor(weights)
    targets = batch.get("target_phi"), batch["binary_masks"].float(), batch["valid_mask"].float()

    def compute_weighted_loss(phi: Tensor) -> Tensor:
        return (factors * compute_class_losses(phi, *targets, plan)).sum()

    loss = compute_weighted_loss(steps[-1])
    if plan.earlier_steps_weight:
        loss = loss + plan.earlier_steps_weight * sum(map(compute_weighted_loss, steps[:-1]))
    return loss


def compute_edge_loss(relative_g: Tensor, batch: dict[str, Tensor], per_class: bool) -> Tensor:
    """Return the cross entropy of `relative_g` with 0 on labelled structures, where contours stop, and 1 elsewhere."""
    g, valid_mask = relative_g.float().clamp(1e-5, 1 - 1e-5), batch["valid_mask"].float()
    likelihood = torch.where(
        batch["binary_masks"] if per_class else batch["binary_masks"].any(dim=1, keepdim=True), 1 - g, g
    )
    valid_mask = (valid_mask if per_class else valid_mask.amin(dim=1, keepdim=True)).expand_as(g)
    return -(likelihood.log() * valid_mask).sum() / valid_mask.sum().clamp(min=1)


def marginalize_logits(logits: Tensor, merged_indices: Tensor) -> Tensor:
    """Return log-probabilities in which each label index has been added to its entry of `merged_indices`.

    So an unlabelled class and the background count as one label (the marginal loss of Shi and others, 2021).
    """
    assignment = F.one_hot(merged_indices, logits.shape[1]).transpose(1, 2).float()
    return (assignment @ logits.flatten(2).softmax(dim=1)).clamp(min=1e-30).log().view_as(logits)


def compute_coarse_mask_loss(logits: Tensor, label_indices: Tensor) -> Tensor:
    """Return the cross entropy plus the batch Dice loss of `logits`. Ignored `label_indices` have no effect."""
    valid_mask = (label_indices != IGNORED)[:, None]
    label_indices = label_indices[:, None].long() * valid_mask
    log_probabilities = logits.log_softmax(dim=1)
    log_likelihood = log_probabilities.gather(1, label_indices)

    def sum_by_label(values: Tensor) -> Tensor:
        return logits.new_zeros(logits.shape[1]).index_add(0, label_indices.flatten(), values.flatten())

    predicted = (log_probabilities.exp().flatten(2) @ valid_mask.flatten(1)[..., None].float()).sum(dim=(0, 2))
    dice = _compute_dice_loss(
        sum_by_label(log_likelihood.exp() * valid_mask), predicted, sum_by_label(valid_mask.float())
    )
    return dice[1:].mean() - (log_likelihood * valid_mask).sum() / valid_mask.sum().clamp(min=1)


def compute_top_k_false_positive_loss(logits: Tensor, label_indices: Tensor, is_negative: Tensor) -> Tensor | float:
    """Return the cross entropy of the k worst pixels in the samples where `is_negative` is set.

    A mean over all pixels would hardly penalize a small false positive.
    """
    if not is_negative.any():
        return 0.0
    errors = -logits[is_negative].log_softmax(dim=1)[:, 0] * (label_indices[is_negative] == 0)
    return _TOP_K_WEIGHT * errors.flatten(1).topk(_TOP_K_PIXEL_COUNT).values.mean(dim=1).sum() / len(logits)
