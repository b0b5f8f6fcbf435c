"""The parts of a mask that its printable or simplified meshes omit."""

import itertools
from typing import NamedTuple

import cc3d
import numpy as np
from nibabel.affines import apply_affine, from_matvec

from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.options import Outputs
from gumpnet.export.printable_meshes import fill_cavities
from gumpnet.imaging.volume import LPS_TO_RAS

_MAX_LISTED_PARTS = 10


class OmittedPart(NamedTuple):
    """A face-connected component of a mask that has no surface in the mesh."""

    volume_ml: float
    centre_lps_mm: np.ndarray


def find_omitted_parts(
    binary_mask: np.ndarray, voxel_to_ras_mm: np.ndarray, vertices_lps_mm: np.ndarray
) -> list[OmittedPart]:
    """Return the parts of `binary_mask` to which none of `vertices_lps_mm` belongs, largest first.

    Comparing with the final mesh covers every cause: the volume threshold, interpolation and simplification.
    """
    part_ids, part_count = cc3d.connected_components(binary_mask, connectivity=6, return_N=True)
    if part_count < 2:
        return []
    voxel_to_lps_mm = LPS_TO_RAS @ voxel_to_ras_mm
    is_meshed = np.zeros(part_count + 1, bool)
    is_meshed[0] = True
    is_meshed[_find_nearest_parts(part_ids, apply_affine(np.linalg.inv(voxel_to_lps_mm), vertices_lps_mm))] = True
    statistics = cc3d.statistics(part_ids, no_slice_conversion=True)
    volumes_ml = statistics["voxel_counts"][~is_meshed] * abs(np.linalg.det(voxel_to_lps_mm)) / 1000
    centres_lps_mm = apply_affine(voxel_to_lps_mm, statistics["centroids"][~is_meshed])
    return [OmittedPart(float(volumes_ml[n]), centres_lps_mm[n]) for n in np.argsort(-volumes_ml, kind="stable")]


def _find_nearest_parts(part_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the ID of the nearest foreground voxel among the eight around each of `positions`, or 0."""
    nearest_ids, min_distances = np.zeros(len(positions), part_ids.dtype), np.full(len(positions), np.inf)
    for offset in itertools.product((0, 1), repeat=3):
        indices = (np.floor(positions).astype(int) + offset).clip(0, np.subtract(part_ids.shape, 1))
        ids, distances = part_ids[tuple(indices.T)], np.linalg.norm(indices - positions, axis=1)
        is_nearer = (ids > 0) & (distances < min_distances)
        nearest_ids[is_nearer], min_distances[is_nearer] = ids[is_nearer], distances[is_nearer]
    return nearest_ids


def describe_omitted_parts(masked: MaskedScan, outputs: Outputs) -> list[str]:
    """Return a message for each class of `masked` whose mesh, as built for `outputs`, omits parts of the mask."""
    messages = []
    for index, patch in masked.patches.items():
        try:
            mesh = masked.get_mesh(index, outputs)
        except Exception:  # The writer of this mesh reports the error, and the mask must still be written.
            continue
        solid = fill_cavities(patch.binary_mask) if outputs.printable else patch.binary_mask
        affine = masked.scan.grid.voxel_to_ras_mm @ from_matvec(np.eye(3), patch.corner)
        if parts := find_omitted_parts(solid, affine, np.asarray(mesh.vertices)):
            messages.append(_format_message(masked.labels.names[index], parts))
    return messages


def _format_message(class_name: str, parts: list[OmittedPart]) -> str:
    entries = [
        f"{part.volume_ml:.3g} mL at ({', '.join(f'{mm:z.1f}' for mm in part.centre_lps_mm)})"
        for part in parts[:_MAX_LISTED_PARTS]
    ]
    if remaining_count := len(parts) - len(entries):
        entries.append(f"and {remaining_count:,} more of at most {parts[len(entries)].volume_ml:.3g} mL")
    return (
        f"the mesh of {class_name} omits {len(parts):,} small part{'s' * (len(parts) > 1)} of "
        f"{sum(part.volume_ml for part in parts):.3g} mL in total, with centres in LPS mm: {'; '.join(entries)}. "
        "--mesh without --printable and --max-triangles keeps every part."
    )
