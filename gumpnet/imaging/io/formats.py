"""Classify files by name."""

import re
from pathlib import PurePath

from gumpnet.imaging.io.images_2d import IMAGE_2D_SUFFIXES
from gumpnet.imaging.io.itk_headers import META_SUFFIXES, NRRD_SUFFIXES

NIFTI_SUFFIXES = (".nii.gz", ".nii")
ITK_SUFFIXES = (*NRRD_SUFFIXES, *META_SUFFIXES)
IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, *ITK_SUFFIXES, *IMAGE_2D_SUFFIXES)
DETACHED_SUFFIXES = (".mhd", ".nhdr")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_UNSUPPORTED_FORMATS = (
    "hdr|img|mgz|mgh|mnc|par|rec|gipl|vtk|vti|brik|mif|ecat|aim|isq|mrc|npy|npz|b2nd|h5|hdf5|mat|raw|zraw|"
    "jp2|webp|pgm|ppm|svs|ndpi|czi|lsm|nd2|lif|tar|tgz|7z|rar|iso"
)
_COMPRESSED = r"\.(gz|bz2|xz|zst)"
_UNSUPPORTED_PATTERN = re.compile(
    rf".*\.(({_UNSUPPORTED_FORMATS})({_COMPRESSED})?|(nii|nrrd|mha|mhd|dcm|tiff?){_COMPRESSED})", re.I | re.S
)
# Directories that an operating system or a file server adds.
_SYSTEM_DIRECTORIES = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}


def is_hidden(name: str) -> bool:
    """Return whether `name` is that of a dotfile or a system directory."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def get_volume_stem(path: PurePath) -> str | None:
    """Return the name of `path` without its image suffix, or None if it is hidden or has no supported suffix."""
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if path.name.lower().endswith(suffix)), None)
    return path.name[: -len(suffix)] if suffix and not is_hidden(path.name) else None


def get_dicom_mask_stem(path: PurePath) -> str:
    """Return the name of `path` without .dcm, .seg.dcm or .rtstruct.dcm."""
    return re.sub(r"(?i)(?<=.)(\.seg|\.rtstruct)?\.dcm$", "", path.name)


def is_unsupported_format(path: PurePath) -> bool:
    """Return whether `path` has the suffix of an image or archive format that has no reader."""
    return not get_volume_stem(path) and bool(_UNSUPPORTED_PATTERN.fullmatch(path.name))
