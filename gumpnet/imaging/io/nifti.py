"""NIfTI-1 and NIfTI-2. nibabel interprets the header; ISA-L inflates several times as fast as zlib."""

import math
import struct
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import native_code

from gumpnet.errors import GumpError
from gumpnet.files import write_atomically
from gumpnet.imaging.intensity import rescale_intensities
from gumpnet.imaging.volume import MAX_VOXELS, Grid, Volume, replace_2d_marker_spacing

_HEADER_BY_SIZE = {348: nibabel.Nifti1Header, 540: nibabel.Nifti2Header}
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_CHUNK_BYTES = 1 << 22
_COMMENT_CODE = 6
_MAX_EXTENSION_BYTES = 1 << 24
_GEOMETRY_FIELDS = (
    *("dim", "pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def _open_stream(path: Path) -> Any:
    return (igzip.open if path.suffix.lower() == ".gz" else open)(path, "rb")


@contextmanager
def open_nifti(path: Path) -> Generator[tuple[Any, Any, Grid]]:
    """Yield the stream of `path`, its validated header and its grid, without reading the voxels."""
    with _open_stream(path) as stream:
        header = _read_header(stream)
        volume_count = math.prod(header.get_data_shape()[3:])
        grid = get_nifti_grid(header, volume_count)
        if not 0 < volume_count * math.prod(grid.shape) <= MAX_VOXELS:
            raise GumpError(f"its {volume_count} volumes exceed the limit of {MAX_VOXELS:,} voxels. Split the file.")
        yield stream, header, grid


def read_nifti(path: Path) -> list[Volume]:
    """Read `path` as one volume for each index along the fourth axis."""
    with open_nifti(path) as (stream, header, grid):
        voxels = _read_voxels(stream, header, (math.prod(header.get_data_shape()[3:]), *grid.shape[::-1]))
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0).tolist()
    if slope and (slope, intercept) != (1, 0):
        voxels = rescale_intensities(voxels, slope, intercept)
    return [Volume(layer.T, grid) for layer in voxels]


def read_nifti_comments(path: Path) -> list[bytes]:
    """Return the comment extensions of `path`, without reading its voxels."""
    with suppress(Exception), _open_stream(path) as stream:  # Reading the voxels reports a damaged file.
        header = _read_header(stream)
        size = header.get_data_offset() - header.single_vox_offset
        if 0 < size <= _MAX_EXTENSION_BYTES and stream.read(4)[0]:
            extensions = header.exts_klass.from_fileobj(stream, size, header.endianness != native_code)
            return [extension.content for extension in extensions if extension.get_code() == _COMMENT_CODE]
    return []


def _read_header(stream: Any) -> Any:
    prefix = stream.read(4)
    for size, header_class in _HEADER_BY_SIZE.items():
        if prefix in (struct.pack("<i", size), struct.pack(">i", size)):
            # Unchecked, because nibabel's check silently repairs a spacing of 0 to 1.
            header = header_class(prefix + stream.read(size - 4), check=False)
            # Without the magic it is an Analyze header, which stores other fields at the sform's offset.
            if header["magic"] in (header_class.single_magic, header_class.pair_magic):
                return header
    raise GumpError(f"it {'has no NIfTI header' if prefix else 'is empty'}. Copy or export it again.")


def get_nifti_grid(header: Any, volume_count: int) -> Grid:
    """Return the grid of one of the `volume_count` volumes that the NIfTI `header` describes."""
    shape = header.get_data_shape()[:3]
    if volume_count > 1:
        header = header.copy()
        header.set_data_shape(shape)
    repaired = header.copy()
    repaired["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    if len(shape) == 2:
        shape = (*shape, 1)
        repaired["pixdim"][3] = repaired["pixdim"][3] or 1

    def to_mm(affine: np.ndarray) -> np.ndarray:
        mm_per_unit = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
        return np.diag([*[mm_per_unit] * 3, 1]) @ replace_2d_marker_spacing(shape, affine)

    qform = None
    if header["sform_code"] and header["qform_code"]:
        with suppress(ValueError, HeaderDataError):  # The sform takes precedence, so a bad qform is harmless.
            qform = to_mm(repaired.get_qform())
    oriented = bool(header["sform_code"] or header["qform_code"])
    return Grid(shape, to_mm(repaired.get_best_affine()), oriented, header, qform)


def _read_voxels(stream: Any, header: Any, shape: tuple[int, ...]) -> np.ndarray:
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise GumpError("its voxels are colours or complex numbers. Save one real value for each voxel.")
    stream.seek(max(header.get_data_offset(), header.single_vox_offset))
    voxels = np.empty(shape, dtype)
    buffer = voxels.reshape(-1).view(np.uint8).data
    for start in range(0, len(buffer), _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if stream.readinto(chunk) < len(chunk):
            raise GumpError("it ends before its last voxel. Copy or export it again.")
    stream.read(1)  # Reaching the end makes gzip verify its checksum.
    if not dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder())
    return voxels


def _create_header(grid: Grid) -> Any:
    """Create a header with only the geometry of `grid`: the free-text fields of an input can name the patient."""
    if grid.nifti_header is not None:
        copied = type(grid.nifti_header)()
        for field in _GEOMETRY_FIELDS:
            copied[field] = grid.nifti_header[field]
        return copied
    header: Any = nibabel.Nifti1Header() if max(grid.shape) < 2**15 else nibabel.Nifti2Header()
    header.set_data_shape(grid.shape)
    header.set_xyzt_units("mm")
    header.set_sform(grid.voxel_to_ras_mm, code=int(grid.oriented))
    qform = grid.voxel_to_ras_mm if grid.qform_to_ras_mm is None else grid.qform_to_ras_mm
    header.set_qform(qform, code=int(grid.oriented))
    if not np.allclose(header.get_qform(), qform, atol=1e-3):
        header["qform_code"] = 0  # A qform cannot represent a shear, and a wrong one misleads viewers.
    return header


def _write_nifti(volume: Volume, stream: Any, comment: bytes | None) -> None:
    header = _create_header(volume.grid)
    header.set_data_dtype(volume.voxels.dtype)
    header.set_slope_inter(1, 0)
    if comment:
        header.extensions.append(nibabel.nifti1.Nifti1Extension(_COMMENT_CODE, comment))
    header.write_to(stream)
    for plane in volume.voxels.T:
        stream.write(np.ascontiguousarray(plane).reshape(-1).view(np.uint8).data)


def save_nifti(volume: Volume, path: Path, comment: bytes | None = None) -> None:
    """Write `volume` atomically to `path`, with `comment` as an extension. Only .nii is not compressed.

    The bytes are deterministic, so their hash identifies the volume.
    """
    with write_atomically(path) as stream:
        if path.suffix.lower() == ".nii":
            _write_nifti(volume, stream, comment)
        else:
            with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed:
                _write_nifti(volume, compressed, comment)
