"""Parse NRRD and MetaImage headers directly, because SimpleITK does not reveal which values are its defaults."""

import itertools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.io.units import get_mm_per_unit

NRRD_SUFFIXES = (".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr")
META_SUFFIXES = (".mha", ".mhd")
_MAX_HEADER_BYTES = 1 << 22
_MAX_DATA_FILE_COUNT = 100_000
_PATIENT_SPACES = {"ras", "las", "lps", "rightanteriorsuperior", "leftanteriorsuperior", "leftposteriorsuperior"}
# MetaImage names the side that an axis comes from, so RAI is the identity in LPS.
_LPS_BY_LETTER: dict[str, np.ndarray] = dict(zip("RAILPS", np.vstack([np.eye(3), -np.eye(3)]), strict=True))


@dataclass(frozen=True)
class RawHeader:
    """The explicit contents of a header that SimpleITK does not report."""

    oriented: bool
    data_names: list[str]
    """The names of the detached data files; empty if the voxels follow the header."""
    directions_lps: np.ndarray | None = None
    """The axis directions as columns, if the header specifies them in a field that SimpleITK ignores."""
    mm_per_unit: tuple[float, ...] = (1.0,)
    """For each world axis, or one value for all."""


def read_raw_header(path: Path) -> RawHeader:
    """Parse and validate the NRRD or MetaImage header of `path`."""
    with path.open("rb") as stream:
        prefix = stream.read(_MAX_HEADER_BYTES)
    lines = map(os.fsdecode, prefix.splitlines())
    is_nrrd = path.name.lower().endswith(NRRD_SUFFIXES)
    fields, data_names = {}, []
    for line in itertools.takewhile(bool, lines) if is_nrrd else lines:
        key, value = (*re.split(r": " if is_nrrd else "[=:]", line, maxsplit=1), "")[:2]
        key, value = key.replace(" ", "").lower() if is_nrrd else key.strip(), value.strip()
        fields[key] = value
        if key in ("datafile", "ElementDataFile"):
            data_names = (
                [name.strip() for name in lines if name.strip()] if _is_list(value) else _parse_data_names(value)
            )
            if not is_nrrd:  # The last field of a MetaImage.
                break
    has_end = (
        len(prefix) < _MAX_HEADER_BYTES or re.search(rb"\n\r?\n", prefix) if is_nrrd else "ElementDataFile" in fields
    )
    if not has_end:
        raise GumpError("the file is truncated or damaged (its header has no end). Copy or export it again.")
    for name in data_names:
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise GumpError(f'its data file "{name}" is outside its directory. Save it again as one file.')
    return _parse_nrrd_header(fields, data_names) if is_nrrd else _parse_meta_header(fields, data_names)


def _is_list(value: str) -> bool:
    return value.split()[:1] == ["LIST"]


def _parse_data_names(value: str) -> list[str]:
    if value.upper() == "LOCAL":
        return []
    if "%" not in value:
        return [value]
    match = re.fullmatch(r"([^%]*%\d{0,2}d[^%\s]*)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(\s+\d)?", value)
    if not match:
        raise GumpError(f'its data file "{value}" is neither a name nor a numbered series. Save it again as one file.')
    first, last, step = map(int, match.groups()[1:4])
    return [match[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:_MAX_DATA_FILE_COUNT]]


def _parse_nrrd_header(fields: dict[str, str], data_names: list[str]) -> RawHeader:
    is_patient_space = re.sub("[^a-z]", "", fields.get("space", "").lower()) in _PATIENT_SPACES
    units = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', fields.get("spaceunits", ""))]
    if not units:  # Without a space, each axis has a unit, including one of channels, whose spacing is NaN.
        axes = zip(re.findall(r'"([^"]*)"', fields.get("units", "")), fields.get("spacings", "").split(), strict=False)
        units = [unit for unit, spacing in axes if spacing.lower() != "nan"]
    mm_per_unit = tuple(map(get_mm_per_unit, units[:3] or [""]))
    return RawHeader(is_patient_space and "spacedirections" in fields, data_names, None, mm_per_unit)


def _parse_meta_header(fields: dict[str, str], data_names: list[str]) -> RawHeader:
    # ITK crashes the process on some invalid sizes.
    sizes, channels = fields.get("DimSize", "").split(), fields.get("ElementNumberOfChannels", "1")
    are_sizes_valid = all(count.isdecimal() and 0 < int(count) < 2**31 for count in (*sizes, channels))
    if not (are_sizes_valid and 2 <= len(sizes) <= 5 and fields.get("NDims") == str(len(sizes))):
        raise GumpError("the file is truncated or damaged (NDims or DimSize is invalid). Copy or export it again.")
    if (_is_list(fields["ElementDataFile"]) or "%" in fields["ElementDataFile"]) and len(data_names) != int(sizes[-1]):
        raise GumpError(f"it names {len(data_names)} data files for {sizes[-1]} slices. Save it again as one file.")
    matrix = next((fields[key] for key in ("TransformMatrix", "Orientation", "Rotation") if key in fields), None)
    letters = fields.get("AnatomicalOrientation", "").upper()
    letter_directions = np.transpose([_LPS_BY_LETTER.get(letter, np.zeros(3)) for letter in letters.ljust(3)[:3]])
    has_valid_letters = fields.get("NDims") == "3" and abs(np.linalg.det(letter_directions)) > 0.5
    if matrix is None:
        header = RawHeader(has_valid_letters, data_names, letter_directions if has_valid_letters else None)
    else:
        # Writers leave either field at its default. If the matrix is, and the letters are not, the two disagree.
        is_identity = np.array_equal(np.array(matrix.split(), float), np.eye(3).ravel())
        header = RawHeader(not (is_identity and has_valid_letters and letters != "RAI"), data_names)
    if header.oriented and not fields.keys() & {"ElementSpacing", "ElementSize"}:
        raise GumpError("its header has no ElementSpacing. Add it, or export the scan again.")
    return replace(header, mm_per_unit=(get_mm_per_unit(fields.get("DistanceUnits", "")),))
