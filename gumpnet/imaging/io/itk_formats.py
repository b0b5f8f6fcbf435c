"""NRRD and MetaImage through SimpleITK, and 3D Slicer's segmentations."""

import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.io.itk_headers import read_raw_header
from gumpnet.imaging.io.itk_paths import use_ascii_path
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume, replace_2d_marker_spacing


@dataclass(frozen=True)
class Segment:
    """A named segment of a 3D Slicer segmentation: the voxels that equal `value` in `layer`."""

    name: str
    layer: int
    value: int


def get_itk_grid(
    image: Any, directions_lps: np.ndarray | None = None, mm_per_unit: Sequence[float] = (1,), oriented: bool = True
) -> Grid:
    """Return the grid of `image`, a SimpleITK image or a file reader that has read its header."""
    size, ndim = image.GetSize(), min(image.GetDimension(), 3)
    if directions_lps is None:
        directions_lps = np.reshape(image.GetDirection(), (len(size), len(size)))
    voxel_to_lps_mm = np.eye(4)
    voxel_to_lps_mm[:ndim, :ndim] = (directions_lps * image.GetSpacing())[:ndim, :ndim]
    voxel_to_lps_mm[:ndim, 3] = image.GetOrigin()[:ndim]
    voxel_to_lps_mm[:ndim] *= np.resize(mm_per_unit, (ndim, 1))
    shape = (*(size[:3] if set(size[3:]) <= {1} else size), *[1] * (3 - ndim))
    return Grid(shape, replace_2d_marker_spacing(shape, LPS_TO_RAS @ voxel_to_lps_mm), oriented)


def set_itk_geometry(image: Any, voxel_to_ras_mm: np.ndarray) -> Any:
    """Set the spacing, direction and origin of the 3D SimpleITK `image` from `voxel_to_ras_mm`, and return it."""
    voxel_to_lps_mm = LPS_TO_RAS @ voxel_to_ras_mm
    spacing_mm = np.linalg.norm(voxel_to_lps_mm[:3, :3], axis=0)
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((voxel_to_lps_mm[:3, :3] / spacing_mm).ravel().tolist())
    image.SetOrigin(voxel_to_lps_mm[:3, 3].tolist())
    return image


def list_data_files(path: Path) -> list[Path]:
    """Return the files that contain the voxels of the detached header `path`."""
    return [path.parent / name for name in read_raw_header(path).data_names]


@contextmanager
def open_header(path: Path) -> Generator[tuple[Any, Grid]]:
    """Yield a SimpleITK reader that has read the header of `path`, and the file's grid."""
    import SimpleITK as sitk

    header = read_raw_header(path)
    if missing_names := [name for name in header.data_names if not (path.parent / name).is_file()]:
        raise GumpError(f'its data file "{missing_names[0]}" is missing. Copy it to the same directory.')
    with use_ascii_path(path, header.data_names) as ascii_path:
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(ascii_path))
        with _translate_itk_errors("its header cannot be read"):
            reader.ReadImageInformation()
        yield reader, get_itk_grid(reader, header.directions_lps, header.mm_per_unit, header.oriented)


@contextmanager
def _translate_itk_errors(cause: str) -> Generator[None]:
    """Report `cause` instead of ITK's message, which ends with the last system error, unrelated to the file."""
    try:
        yield
    except RuntimeError as error:
        if "alloc" in str(error):
            raise MemoryError from None
        raise GumpError(f"the file is truncated or damaged ({cause}). Copy or export it again.") from None


def parse_segments(reader: Any) -> list[Segment]:
    """Return the 3D Slicer segments in the metadata of `reader`."""
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    matches = [match for key in fields if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    return [
        Segment(
            name=fields[match[0]],
            # Before Slicer 4.11 each segment had a layer of its own, with the value 1.
            layer=int(fields.get(f"Segment{match[1]}_Layer") or match[1]),
            value=int(fields.get(f"Segment{match[1]}_LabelValue", 1)),
        )
        for match in matches
    ]


def read_layers(path: Path) -> tuple[list[Volume], list[Segment]]:
    """Return one volume for each voxel component of `path`, and its named segments, if any."""
    import SimpleITK as sitk

    with open_header(path) as (reader, grid), _translate_itk_errors("its voxels end early or cannot be decompressed"):
        voxels = sitk.GetArrayFromImage(reader.Execute()).reshape(*grid.shape[::-1], -1)
    if voxels.dtype.kind not in "iuf":
        raise GumpError("its voxels are complex numbers. Save one real value for each voxel.")
    return [Volume(layer, grid) for layer in voxels.T], parse_segments(reader)
