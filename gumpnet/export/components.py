"""The connected components of each class, such as fragments or lesions."""

from collections.abc import Iterator
from typing import NamedTuple

import cc3d
import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.export.measurements import ConnectedComponent, compute_finite_mean
from gumpnet.imaging.components import expand_extent, label_components
from gumpnet.imaging.volume import LPS_TO_RAS, Volume, find_nonzero_extent, offset_extent, touches_edge


class Patch(NamedTuple):
    """A class or a component, cropped from its scan with a margin of one voxel where the scan allows it."""

    binary_mask: np.ndarray
    extent: tuple[slice, ...]

    @property
    def corner(self) -> np.ndarray:
        """The voxel index of the patch's origin in the scan."""
        return np.array([axis_slice.start for axis_slice in self.extent])


def extract_class_patch(label_indices: np.ndarray, labels: Labels, class_index: int) -> Patch | None:
    """Crop the class `class_index` from `label_indices`, or return None if it is absent."""
    binary_mask = labels.get_class_mask(label_indices, class_index)
    if not (bounding_box := find_nonzero_extent(binary_mask)):
        return None
    extent = expand_extent(bounding_box, label_indices.shape)
    return Patch(binary_mask[extent].copy(order="K"), extent)


def extract_components(
    scan: Volume, class_patch: Patch, name: str, first_value: int, component_ids: np.ndarray | None = None
) -> Iterator[tuple[ConnectedComponent, Patch]]:
    """Yield the connected components of `class_patch`, largest first, with values starting at `first_value`.

    `component_ids`, with the shape of the patch and consecutive values from 1, replaces the labelling by connectivity.
    """
    if component_ids is None:
        component_ids, _ = label_components(class_patch.binary_mask)
    statistics = cc3d.statistics(component_ids)
    voxel_counts = statistics["voxel_counts"].astype(int)
    for value, component_id in enumerate(np.argsort(-voxel_counts[1:], kind="stable") + 1, first_value):
        bounding_box = statistics["bounding_boxes"][component_id]
        extent = expand_extent(bounding_box, component_ids.shape)
        patch = Patch(component_ids[extent] == component_id, offset_extent(extent, class_patch.extent))
        centre_ras_mm = scan.grid.to_ras_mm(statistics["centroids"][component_id] + class_patch.corner)
        component = ConnectedComponent(
            name=name,
            value=value,
            volume_ml=voxel_counts[component_id] * scan.grid.voxel_mm3 / 1000,
            mean_intensity=compute_finite_mean(scan.voxels[patch.extent].T[patch.binary_mask.T]),
            centre_lps_mm=tuple(LPS_TO_RAS[:3, :3] @ centre_ras_mm),
            touches_edge=touches_edge(offset_extent(bounding_box, class_patch.extent), scan.grid.shape),
        )
        yield component, patch
