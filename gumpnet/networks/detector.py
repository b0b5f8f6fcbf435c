"""The object detection module (section 3.1): a YOLO, its loss, and its output as boxes and coarse masks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gumpnet.config.plans import Configuration
from gumpnet.data.labels import Labels
from gumpnet.imaging.slice_transform import round_up

# Most pixels are background. Initializing the bias accordingly saves the steps to learn that prior.
_BACKGROUND_LOGIT = 3.0
# Logits must grow far larger than features, and small weights get there in fewer steps.
_LOGIT_GAIN = 4.0


class Detector(nn.Module):
    """A YOLO with an optional dense head, which predicts coarse masks."""

    def __init__(self, configuration: Configuration, labels: Labels) -> None:
        from gumpnet.networks.yolo import build_yolo

        super().__init__()
        plan = configuration.detector
        self.yolo = build_yolo(plan.architecture, configuration.count_input_channels("detector"), len(labels.classes))
        self.dense_head = None
        if plan.dense:
            stride, width = plan.dense.stem_stride, round_up(plan.dense.widths[0], 8)
            self.dense_head = nn.ConvTranspose2d(width, 1 + len(labels.label_combinations), stride, stride)
            assert self.dense_head.bias is not None
            nn.init.zeros_(self.dense_head.weight)
            nn.init.zeros_(self.dense_head.bias)
            nn.init.constant_(self.dense_head.bias[:1], _BACKGROUND_LOGIT / _LOGIT_GAIN)
        self._loss: Any = None

    def forward(self, slices: Tensor) -> dict[str, Any]:
        """Return the raw output of the heads for `slices`, in float32: bfloat16 would quantize boxes to two pixels.

        With a dense head, `logits` is (slice, background and label combinations, row, column).
        """
        from gumpnet.networks.yolo import predict_with_features

        slices, dense = slices.contiguous(memory_format=torch.channels_last), {}
        if self.dense_head is None:
            output = self.yolo.predict(slices)
        else:
            output, features = predict_with_features(self.yolo, slices)
            weight, bias = (_LOGIT_GAIN * parameter for parameter in self.dense_head.parameters())
            logits = F.conv_transpose2d(features, weight, bias, self.dense_head.stride)
            dense["logits"] = logits.contiguous().float()
        raw = output if self.training else output[1]
        return raw | dense | {"boxes": raw["boxes"].float(), "scores": raw["scores"].float()}

    def compute_loss(self, raw: dict[str, Any], targets: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Compute the YOLO loss of the output `raw` on the slices that `valid_mask` selects.

        `targets` has one row per box, sorted by slice: slice index, class index, then centre and size as fractions of
        the input size.
        """
        from gumpnet.networks.yolo import build_yolo_loss

        if valid_mask is not None and not valid_mask.all():
            if not valid_mask.any():  # All ranks must produce gradients for the same weights.
                return 0 * (raw["boxes"].sum() + raw["scores"].sum())
            raw = raw | {"boxes": raw["boxes"][valid_mask], "scores": raw["scores"][valid_mask]}
            targets = targets[valid_mask[targets[:, 0].long()]]
            targets[:, 0] = valid_mask.cumsum(0)[targets[:, 0].long()] - 1
        self._loss = self._loss or build_yolo_loss(self.yolo)
        batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
        return self._loss(raw, batch)[0].sum() / len(raw["scores"])

    def decode_candidates(self, raw: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Decode `raw` to corners (slice, anchor, 4) and confidences (slice, anchor, class)."""
        head = self.yolo.model[-1]
        edge_logits = raw["boxes"].unflatten(1, (4, head.reg_max))
        bins = torch.arange(head.reg_max, device=edge_logits.device)[:, None]
        distances = (edge_logits.softmax(2) * bins).sum(2) if head.reg_max > 1 else edge_logits[:, :, 0]
        anchors, strides = head.anchors.float(), head.strides.float()
        corners = torch.cat([anchors - distances[:, :2], anchors + distances[:, 2:]], dim=1) * strides
        return corners.transpose(1, 2), raw["scores"].sigmoid().transpose(1, 2)

    def fold_batch_norm(self) -> None:
        """Fuse each batch normalization into its convolution, for inference only."""
        self.yolo.fuse(verbose=False)
