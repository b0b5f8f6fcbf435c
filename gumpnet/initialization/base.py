"""The initialization of one slice, and the protocol of its sources. The level-set stage only needs its phi_0."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import cv2
import numpy as np

from gumpnet.config.plans import LevelSetPlan
from gumpnet.imaging.slice_transform import PixelRoi, SliceTransform
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.boxes import Box, compute_iou, get_box_slices
from gumpnet.initialization.level_sets import compute_box_level_sets

# A user's box with this IoU with a component's box confirms the coarse mask. Any other box overrides the mask.
_MIN_CONFIRMING_IOU = 0.75


class Initializer(Protocol):
    """A source of initializations. The segmenter applies a list of them in order, beginning with empty slices."""

    def initialize(self, channels: Sequence[Volume], previous: Sequence[Initialization]) -> list[Initialization]:
        """Return one initialization per canonical slice of `channels`, replacing all or part of `previous`."""
        ...


@dataclass(frozen=True, eq=False)
class CoarseMask:
    """phi_0 of one class on part of a slice, at any resolution. Its border values are replicated outwards."""

    phi: np.ndarray
    origin: np.ndarray
    pixel_size: np.ndarray
    """The corner of the first pixel and the pixel size, both as (x, y) in native pixels."""
    is_final: bool = False
    """Whether the learned evolution must leave the mask unchanged."""

    def sample_phi(self, transform: SliceTransform, roi: PixelRoi) -> np.ndarray:
        """Interpolate phi on `roi`, which is in the output coordinates of `transform`."""
        offset = (transform.to_native(roi.origin + 0.5) - self.origin) / self.pixel_size - 0.5
        return cv2.warpAffine(
            self.phi.astype(np.float32),
            np.column_stack([np.diag(1 / (transform.scale * self.pixel_size)), offset]),
            roi.shape[::-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def intersects_box(self, corners: np.ndarray) -> bool:
        """Return whether the mask's extent intersects the box with the native `corners`."""
        end = self.origin + self.pixel_size * self.phi.shape[::-1]
        return bool((self.origin < corners[2:]).all() and (corners[:2] < end).all())

    def restrict_to_boxes(self, boxes: Sequence[Box]) -> CoarseMask:
        """Return a copy that is background more than one pixel outside `boxes`."""
        phi, origin, pixel_size = np.ones_like(self.phi), np.tile(self.origin, 2), np.tile(self.pixel_size, 2)
        for box in boxes:
            region = get_box_slices((box.corners - origin) / pixel_size + (-1, -1, 1, 1))
            phi[region] = self.phi[region]
        return replace(self, phi=phi)


@dataclass(frozen=True, eq=False)
class Initialization:
    """Native boxes, which define the classes to evolve and where, and coarse masks. A class without a box is empty."""

    boxes: Sequence[Box] = ()
    masks: Mapping[int, CoarseMask] = field(default_factory=dict)
    """By class index."""

    def compute_level_sets(
        self, transform: SliceTransform, roi: PixelRoi, level_set_indices: Sequence[int], plan: LevelSetPlan
    ) -> np.ndarray:
        """Return phi_0 on `roi` as (level set, row, column). `level_set_indices` maps classes to level sets."""
        boxes = [box.with_corners(transform.from_native(box.corners)) for box in self.boxes if not box.has_mask]
        phi = compute_box_level_sets(boxes, level_set_indices, roi, transform.centre, plan)
        native_corners = transform.to_native(np.array(roi.corners))
        for class_index, mask in self.masks.items():
            if not plan.shared_by or mask.intersects_box(native_corners):
                class_phi = phi[level_set_indices[class_index]]
                np.minimum(class_phi, mask.sample_phi(transform, roi), out=class_phi)
        return phi

    def select_class(self, class_index: int) -> Initialization:
        """Return only the boxes and the mask of `class_index`."""
        return Initialization().replace_classes(self, [class_index])

    @property
    def final_classes(self) -> list[int]:
        """The indices of the classes that have a final mask and no other box to evolve."""
        evolving_classes = {box.class_index for box in self.boxes if not box.has_mask}
        return [index for index, mask in self.masks.items() if mask.is_final and index not in evolving_classes]

    def apply_user_boxes(self, class_index: int, user_boxes: Sequence[Box]) -> Initialization:
        """Replace the boxes of `class_index` by `user_boxes`, retaining the coarse mask where they confirm it."""
        components = np.reshape([b.corners for b in self.boxes if b.class_index == class_index and b.has_mask], (-1, 4))
        boxes = [
            replace(box, has_mask=bool((compute_iou(components, box.corners) >= _MIN_CONFIRMING_IOU).any()))
            for box in user_boxes
        ]
        confirming_boxes = [box for box in boxes if box.has_mask]
        masks = {class_index: self.masks[class_index].restrict_to_boxes(confirming_boxes)} if confirming_boxes else {}
        return self.replace_classes(Initialization(boxes, masks), [class_index])

    def replace_classes(self, other: Initialization, class_indices: Collection[int]) -> Initialization:
        """Return a copy whose boxes and masks of `class_indices` are those of `other`."""
        sources = ((self, False), (other, True))
        return Initialization(
            [b for source, is_other in sources for b in source.boxes if (b.class_index in class_indices) == is_other],
            {n: m for source, is_other in sources for n, m in source.masks.items() if (n in class_indices) == is_other},
        )
