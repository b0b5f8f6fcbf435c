"""Outputs of the joint model on the scan's native grid: mask, bias field, transforms and the energy plot."""

from pathlib import Path

import numpy as np

from gumpnet.atlas.joint import JointModel
from gumpnet.atlas.scans import resample_to_native_grid
from gumpnet.imaging.io.itk_formats import set_itk_geometry
from gumpnet.imaging.io.itk_paths import create_ascii_directory
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume


def compute_label_indices(model: JointModel, grid: Grid) -> np.ndarray:
    """Return the label index with the highest membership in `model` at each voxel of `grid`."""
    working_grid = model.registration.scan.grid
    label_indices = resample_to_native_grid(model.u, working_grid, grid, lambda u: u.max(dim=0).indices, np.uint8)
    # The working grid only covers the body; voxels outside it are background.
    to_native = np.linalg.solve(grid.voxel_to_ras_mm, working_grid.voxel_to_ras_mm)
    for axis, size in enumerate(working_grid.shape):
        bounds = to_native[axis, 3] + 0.5 + to_native[axis, axis] * np.array([-0.5, size - 0.5])
        start, stop = np.rint(bounds).astype(int)
        view = np.moveaxis(label_indices, axis, 0)
        view[:start] = view[stop:] = 0
    return label_indices


def compute_bias_field(model: JointModel, channel: int, grid: Grid) -> Volume:
    """Return the bias field of `channel` on `grid`, with a mean of 1 over the tissue to preserve the image range."""
    bias, image = 1 / model.wide_blur(model.gain[channel : channel + 1]), model.image[channel]
    bias /= (bias * image).sum() / image.sum()
    return Volume(
        resample_to_native_grid(bias, model.registration.scan.grid, grid, lambda fields: fields[0], np.float32), grid
    )


def write_transform(model: JointModel, atlas_index: int, file: Path) -> None:
    """Write the ITK transform from the scan to the stored atlas `atlas_index`, in LPS coordinates, to `file`."""
    import SimpleITK as sitk

    transforms, flip = model.transforms, LPS_TO_RAS[:3, :3]
    to_stored_lps = flip @ np.diag([-1 if model.registration.atlases[atlas_index].is_mirrored else 1, 1, 1])
    matrix, offset_mm, displacements_mm = (
        tensor[atlas_index].cpu().double().numpy()
        for tensor in (transforms.matrices, transforms.offsets_mm, transforms.displacements_mm)
    )
    affine = sitk.AffineTransform(
        (to_stored_lps @ matrix @ flip).ravel().tolist(), (to_stored_lps @ offset_mm).tolist()
    )
    field = sitk.GetImageFromArray(np.ascontiguousarray(displacements_mm.T @ flip), isVector=True)
    displacement = sitk.DisplacementFieldTransform(set_itk_geometry(field, model.registration.controls.voxel_to_ras_mm))
    # Copy from a temporary file, so that a full disk raises an ordinary OSError.
    with create_ascii_directory() as directory:
        sitk.WriteTransform(sitk.CompositeTransform([affine, displacement]), Path(directory) / "transform.h5")
        file.write_bytes((Path(directory) / "transform.h5").read_bytes())


def plot_energy(energies: list[tuple[str, float]], file: Path) -> None:
    """Plot `energies`, which are pairs of update name and energy, to the PNG `file`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, (names, values) = figure.subplots(), zip(*energies, strict=True)
    axes.plot(values, marker="o")
    axes.set_xticks(range(len(names)), names, rotation=60, ha="right")
    axes.set(xlabel="updated variable", ylabel="energy per voxel")
    axes.grid(alpha=0.3)
    figure.savefig(file, format="png")
