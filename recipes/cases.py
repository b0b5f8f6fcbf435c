"""The training cases of the bundled models, and copies of them that show what the scans alone do not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cc3d
import nibabel
import numpy as np
from scipy import ndimage

AIR_HU, BONE_HU = -1000, 180
Volumes = tuple[nibabel.Nifti1Image, np.ndarray]
"""A scan, and the voxels of its mask."""


@dataclass(frozen=True)
class Case:
    """A scan with its mask."""

    name: str
    image: Path
    mask: Path
    unlabelled_classes: tuple[str, ...] = ()


def read_voxels(path: Path) -> np.ndarray:
    """Return the voxels of the NIfTI file at `path`."""
    return np.asarray(nibabel.load(path).dataobj)


def write_mask(path: Path, voxels: np.ndarray, image: Path) -> None:
    """Write `voxels` on the grid of `image`, atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}")
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.uint8), nibabel.load(image).affine), temporary_path)
    temporary_path.replace(path)


def derive_case(case: Case, suffix: str, directory: Path, transform: Callable[[Volumes], Volumes]) -> Case:
    """Return a copy of `case` under `transform`, which gets RAS volumes. It is written to `directory` once."""
    name = f"{case.name}_{suffix}"
    image, mask = (directory / part / f"{name}.nii.gz" for part in ("derived", "reference"))
    if not mask.exists():
        scan, labels = (nibabel.as_closest_canonical(nibabel.load(path)) for path in (case.image, case.mask))
        scan, voxels = transform((scan, np.asarray(labels.dataobj)))
        image.parent.mkdir(exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(np.asarray(scan.dataobj).astype(np.int16), scan.affine), image)
        write_mask(mask, voxels, image)
    return replace(case, name=name, image=image, mask=mask)


def threshold_bones(hu: np.ndarray) -> np.ndarray:
    """Return the mask of the dense voxels of `hu`, with the marrow of each axial slice."""
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    return ndimage.binary_fill_holes(ndimage.binary_closing(hu > BONE_HU, in_plane, 2), in_plane)


def keep_bones_only(volumes: Volumes) -> Volumes:
    """Set the scan to 0 HU outside its labels, as in published bone sets, or outside any bone if it has no labels."""
    scan, voxels = volumes
    hu = np.asarray(scan.dataobj)
    return nibabel.Nifti1Image(hu * (voxels > 0 if voxels.any() else threshold_bones(hu)), scan.affine), voxels


def crop_slices(volumes: Volumes, fractions: tuple[float, float]) -> Volumes:
    """Keep the slices between `fractions` of the scan, counted from its inferior end."""
    scan, voxels = volumes
    start, stop = (round(fraction * voxels.shape[2]) for fraction in fractions)
    return scan.slicer[:, :, start:stop], voxels[:, :, start:stop]


def tilt_volumes(volumes: Volumes, angle_deg: float, slice_mm: float) -> Volumes:
    """Reslice every `slice_mm` with a gantry tilt of `angle_deg`."""
    scan, voxels = volumes
    spacing_mm = np.array(scan.header.get_zooms())
    new_spacing_mm = np.array([*spacing_mm[:2], slice_mm])
    shape = np.rint(voxels.shape * spacing_mm / new_spacing_mm).astype(int)
    cosine, sine = np.cos(np.deg2rad(angle_deg)), np.sin(np.deg2rad(angle_deg))
    matrix = np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]]) * new_spacing_mm / spacing_mm[:, None]
    offset = (np.subtract(voxels.shape, 1) - matrix @ (shape - 1)) / 2
    hu = ndimage.affine_transform(np.asarray(scan.dataobj), matrix, offset, tuple(shape), order=1, cval=AIR_HU)
    voxels = ndimage.affine_transform(voxels, matrix, offset, tuple(shape), order=0)
    return nibabel.Nifti1Image(hu, np.diag([*new_spacing_mm, 1])), voxels


def label_femur(volumes: Volumes, left_value: int, right_value: int) -> Volumes:
    """Label the largest bone of a thigh as the femur of the side on which the header puts it."""
    scan, _ = volumes
    femur = cc3d.largest_k(ndimage.binary_opening(threshold_bones(np.asarray(scan.dataobj))), 1, 6) > 0
    is_right = nibabel.affines.apply_affine(scan.affine, ndimage.center_of_mass(femur))[0] > 0
    return scan, femur * np.uint8(right_value if is_right else left_value)
