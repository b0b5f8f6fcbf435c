"""Write a mask as a 2D image if its scan is one, and as NIfTI otherwise, with an annotation inside the file."""

from contextlib import suppress
from pathlib import Path

from gumpnet.files import use_temporary_path
from gumpnet.imaging.io.formats import NIFTI_SUFFIXES
from gumpnet.imaging.io.images_2d import MASK_2D_SUFFIXES, is_image_2d, read_image_text, save_image_2d
from gumpnet.imaging.io.nifti import read_nifti_comments, save_nifti
from gumpnet.imaging.volume import Volume

VOLUME_MASK_SUFFIX = ".nii.gz"
MASK_SUFFIXES = (VOLUME_MASK_SUFFIX, *MASK_2D_SUFFIXES)
_ANNOTATION_MARKER = b"gumpnet-mask "


def get_mask_suffix(source: object) -> str:
    """Return the file suffix of a mask for the scan `source`."""
    if not (isinstance(source, Path) and is_image_2d(source)):
        return VOLUME_MASK_SUFFIX
    suffix = source.suffix.lower()
    return suffix if suffix in MASK_2D_SUFFIXES else ".png"  # JPEG compression would change the labels.


def save_mask(mask: Volume, path: Path, annotation: str | None = None) -> None:
    """Write `mask` to `path`, as a 2D image or as NIfTI according to the suffix.

    `annotation` is one line of ASCII text, which is stored where other programs ignore it.
    """
    marked = _ANNOTATION_MARKER + annotation.encode("ascii") if annotation else None
    if not is_image_2d(path):
        save_nifti(mask, path, marked)
        return
    with use_temporary_path(path) as temporary_path:
        save_image_2d(mask, temporary_path, annotation)
        if marked and path.suffix.lower() == ".bmp":  # The format has no text field, but its header gives its size.
            with temporary_path.open("ab") as stream:
                stream.write(marked)


def read_annotation(path: Path) -> bytes | None:
    """Return the annotation that `save_mask` stored in `path`, if any, without decoding the voxels."""
    if path.name.lower().endswith(NIFTI_SUFFIXES):
        candidates = read_nifti_comments(path)
    elif path.suffix.lower() == ".bmp":
        candidates = [path.read_bytes()]
    else:
        with suppress(Exception):  # Reading the voxels reports a damaged file.
            return text.encode() if is_image_2d(path) and (text := read_image_text(path)) else None
        return None
    return next((text.rpartition(_ANNOTATION_MARKER)[2] for text in candidates if _ANNOTATION_MARKER in text), None)
