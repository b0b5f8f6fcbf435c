"""Initialization from logits: a coarse mask for each class, and a box around each connected component."""

from collections.abc import Sequence

import cv2
import numpy as np

from gumpnet.config.plans import Configuration
from gumpnet.imaging.logistic import sigmoid
from gumpnet.imaging.slice_transform import PixelRoi, SliceTransform
from gumpnet.initialization.base import CoarseMask, Initialization
from gumpnet.initialization.boxes import Box, get_box_slices
from gumpnet.initialization.level_sets import get_outer_phi
from gumpnet.preprocessing.hulls import compute_component_hulls

# A component with odds of 1 to 3 is still passed to the level-set network, which has a higher resolution.
_MIN_MARGIN = -1.1


def initialize_from_logits(
    margins: np.ndarray, detected_boxes: Sequence[Box], transform: SliceTransform, configuration: Configuration
) -> Initialization:
    """Combine the logit `margins` (class, row, column) on `transform.content` with the native `detected_boxes`.

    Neither head gates the other: a component needs no detected box, and a box without a component is evolved too.
    """
    plan, pixel_mm = configuration.levelset, (configuration.detector.frame.spacing_mm or 1.0,) * 2
    boxes, masks, box_scale = [], {}, np.tile(transform.scale, 2)
    for class_index in np.flatnonzero(margins.max(axis=(1, 2)) > _MIN_MARGIN).tolist():
        margin = margins[class_index]
        hulls = compute_component_hulls(margin > _MIN_MARGIN, class_index, pixel_mm, configuration.box_gap_mm, (0, 0))
        for hull in hulls:
            confidence = float(sigmoid(margin[get_box_slices(hull.box)].max()))
            boxes.append(Box(class_index, hull.box / box_scale, confidence, has_mask=True))
        phi = np.maximum(margin * (-1 / plan.loss.k), -1)
        is_near = phi < min(get_outer_phi(plan), 1)
        x, y, width, height = cv2.boundingRect(is_near.view(np.uint8))
        roi = PixelRoi(x, y, x + width, y + height).expand_by(1, phi.shape)
        cropped_phi = np.where(is_near[roi.index], phi[roi.index], 1).astype(np.float16)
        masks[class_index] = CoarseMask(cropped_phi, roi.origin / transform.scale, 1 / transform.scale)
    for box in detected_boxes:
        if not (margins[box.class_index][get_box_slices(box.corners * box_scale)] > _MIN_MARGIN).any():
            boxes.append(box)
    return Initialization(boxes, masks)
