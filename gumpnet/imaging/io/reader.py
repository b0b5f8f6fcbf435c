"""The entry point for reading scans and label files. Every error message names the file."""

import errno
import re
import unicodedata
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.files import hash_file, hash_values
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.dicom.files import hash_dicom_file
from gumpnet.imaging.dicom.masks import read_segment_names, read_segments
from gumpnet.imaging.dicom.series import DicomSeries, find_series
from gumpnet.imaging.dicom.volume import read_series
from gumpnet.imaging.io.formats import DETACHED_SUFFIXES, IMAGE_SUFFIXES, ITK_SUFFIXES, NIFTI_SUFFIXES
from gumpnet.imaging.io.images_2d import is_image_2d, read_image_2d
from gumpnet.imaging.io.inventory import build_inventory, list_visible_files
from gumpnet.imaging.io.itk_formats import Segment, list_data_files, open_header, parse_segments, read_layers
from gumpnet.imaging.io.label_volumes import merge_segments, to_integer_labels
from gumpnet.imaging.io.nifti import open_nifti, read_nifti
from gumpnet.imaging.io.tiff import find_spacing_file
from gumpnet.imaging.volume import Grid, Volume
from gumpnet.reporting import NULL_REPORTER

Source = Path | DicomSeries
# Unlike a full disk, these errors affect only one path, so other cases can continue.
_PATH_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR)


def list_source_files(source: Source) -> list[Path]:
    """Return the files on disk that reading `source` opens."""
    if isinstance(source, DicomSeries):
        return [file if isinstance(file, Path) else file.archive for file in source.files]
    with suppress(GumpError, OSError), _translate_read_errors():  # Reading the source reports the error.
        if source.is_dir():
            return list_visible_files(source)
        if source.suffix.lower() in DETACHED_SUFFIXES:
            return [source, *list_data_files(source)]
        if spacing_file := find_spacing_file(source):
            return [source, spacing_file]
    return [source]


def hash_source(source: Source) -> str:
    """Hash the contents of `source`. The header is validated first, so that an oversized file fails early."""
    with prefix_errors(source), _translate_read_errors():
        if isinstance(source, DicomSeries):
            if source.error:
                raise GumpError(source.error)
            return hash_values(sorted(map(hash_dicom_file, source.files)))
        if source.is_dir():
            return hash_values(sorted(map(hash_file, list_visible_files(source))))
        source.stat()
        files = [source]
        if source.name.lower().endswith(NIFTI_SUFFIXES):
            with open_nifti(source):
                pass
        elif source.name.lower().endswith(ITK_SUFFIXES):
            with open_header(source):
                files += list_data_files(source)
        elif spacing_file := find_spacing_file(source):
            files.append(spacing_file)
        return hash_values(sorted(map(hash_file, files)))


@contextmanager
def prefix_errors(source: object) -> Generator[None]:
    """Prefix GumpErrors with `source`, and convert memory errors and path errors to such GumpErrors."""
    try:
        yield
    except GumpError as error:
        raise GumpError(f"{source}: {error}") from None
    except MemoryError:
        raise GumpError(f"{source}: it does not fit in memory. Crop it or use a larger machine.") from None
    except OSError as error:
        if error.errno not in _PATH_ERRNOS:
            raise
        remedy = "Shorten its name." if error.errno == errno.ENAMETOOLONG else "Check the path and its permissions."
        other = f" ({error.filename})" if error.filename and str(error.filename) != str(source) else ""
        raise GumpError(f"{source}: {error.strerror}{other}. {remedy}") from None


def _find_single_series(path: Path) -> DicomSeries:
    inventory = build_inventory(path)
    if inventory.errors:
        raise GumpError(" ".join(error.removeprefix(f"{path}: ") for error in inventory.errors[:3]))
    volumes = [file for _, file in inventory.volumes if not is_image_2d(file)]
    if len(inventory.series) != 1 or volumes:
        raise GumpError(
            f"it contains {len(inventory.series)} DICOM series{f' and {volumes[0].name}' if volumes else ''}. "
            f"Pass a directory with one series, or a file with one of the suffixes {', '.join(IMAGE_SUFFIXES)}."
        )
    return inventory.series[0]


@contextmanager
def _translate_read_errors() -> Generator[None]:
    try:
        with np.errstate(all="ignore"):  # A damaged header can overflow before it is rejected.
            yield
    except GumpError, MemoryError:
        raise
    except Exception as error:  # Each format's library has its own error types.
        if isinstance(error, OSError) and error.errno in _PATH_ERRNOS:
            raise
        if "allocate memory" in str(error):
            raise MemoryError from None
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise GumpError(f"the file is truncated or damaged ({cause}). Copy or export it again.") from None


def _read_source(
    source: Source, channel_count: int | None = None, *, as_labels: bool = False
) -> tuple[list[Volume], list[Segment]]:
    """Return all volumes and segments of `source`. `channel_count` and `as_labels` apply only to 2D formats."""
    with _translate_read_errors():
        if isinstance(source, DicomSeries):
            return [read_series(source)], []
        source.stat()
        if source.is_dir() or not source.name.lower().endswith(IMAGE_SUFFIXES):
            return [read_series(_find_single_series(source))], []
        if source.name.lower().endswith(NIFTI_SUFFIXES):
            return read_nifti(source), []
        if is_image_2d(source):
            return read_image_2d(source, channel_count, as_labels=as_labels), []
        return read_layers(source)


def _require_single_volume(layers: list[Volume]) -> Volume:
    if len(layers) > 1:
        raise GumpError(f"it contains {len(layers)} volumes (time points, channels or colours). Save each separately.")
    return layers[0]


def read_volume(source: Source) -> Volume:
    """Read `source`, which must contain exactly one volume."""
    with prefix_errors(source):
        return _require_single_volume(_read_source(source, 1)[0])


def read_channels(source: Source, channel_count: int | None = None) -> list[Volume]:
    """Read the channels of `source`: colour bands for `channel_count`, or a fourth axis as in the Decathlon's files."""
    with prefix_errors(source):
        return _read_source(source, channel_count)[0]


def normalize_name(name: str) -> str:
    """Normalize `name`, so that `Left Hip`, `left-hip` and `left_hip` are equal."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def is_dicom_mask(path: Path) -> bool:
    """Return whether `path` is a DICOM SEG or an RT Structure Set."""
    return not path.name.lower().endswith(IMAGE_SUFFIXES) and bool(find_series([path]).masks)


def read_labels(
    path: Path,
    value_by_name: Mapping[str, int] | None = None,
    grid: Grid | None = None,
    log: Callable[[str], object] = NULL_REPORTER.say,
) -> Volume:
    """Read the mask `path` as unsigned integers.

    With `value_by_name`, named segments are matched by name. For `grid` and `log`, see `read_named_segments`.
    """
    values = {"background": 0} | {normalize_name(name): value for name, value in (value_by_name or {}).items()}
    names = read_segment_values(path)
    if not names or not (value_by_name or None in names.values()):
        with prefix_errors(path):
            stored = _require_single_volume(_read_source(path, as_labels=True)[0])
            return Volume(to_integer_labels(stored.voxels), stored.grid)
    with prefix_errors(path):
        if not value_by_name:
            raise GumpError("its segments are in several layers or files, so only their names identify them. Add -d.")
        grid, segments = read_named_segments(path, grid, log=log)
        return Volume(merge_segments(segments, grid.shape, lambda name: values.get(normalize_name(name))), grid)


def read_named_segments(
    path: Path,
    grid: Grid | None,
    is_requested: Callable[[str], bool] = lambda _: True,
    log: Callable[[str], object] = NULL_REPORTER.say,
) -> tuple[Grid, Iterator[tuple[str, np.ndarray]]]:
    """Return a grid, and the name and binary mask of each segment of `path` whose name passes `is_requested`.

    A Slicer segmentation retains its grid. A DICOM SEG, a structure set or a directory with one file for each
    structure is aligned with `grid`, which is optional only for a directory. `log` receives a message
    for each interpolation, resampling and cropping of a DICOM mask.
    """
    if path.is_dir():
        files = _list_structure_files(path)
        grid = grid or read_labels(files[0][1]).grid
        return grid, ((name, _read_structure(file, grid)) for name, file in files if is_requested(name))
    if is_dicom_mask(path):
        if grid is None:
            raise GumpError("a DICOM SEG or structure set does not define a complete grid. Pass its scan with -i.")
        return grid, _read_dicom_segments(path, grid, is_requested, log)
    layers, segments = _read_source(path, as_labels=True)
    if not all(0 <= segment.layer < len(layers) for segment in segments):
        raise GumpError("a segment refers to a layer that is not in the file. Save it again.")
    return layers[0].grid, ((s.name, layers[s.layer].voxels == s.value) for s in segments if is_requested(s.name))


def _read_dicom_segments(
    path: Path, grid: Grid, is_requested: Callable[[str], bool], log: Callable[[str], object]
) -> Iterator[tuple[str, np.ndarray]]:
    with _translate_read_errors():
        yield from read_segments(path, grid, is_requested, log)


def read_segment_values(path: Path) -> dict[str, int | None]:
    """Map each segment name in the mask `path` to its value, or to None if no value alone identifies it."""
    with prefix_errors(path), _translate_read_errors():
        if path.is_dir():
            return {name: None for name, _ in _list_structure_files(path)}
        if not path.name.lower().endswith(ITK_SUFFIXES):
            return dict.fromkeys(read_segment_names(path) if is_dicom_mask(path) else ())
        path.stat()
        with open_header(path) as (reader, _):
            segments = parse_segments(reader)
        return {s.name: None if any(other.layer for other in segments) else s.value for s in segments}


def _list_structure_files(directory: Path) -> list[tuple[str, Path]]:
    inventory = build_inventory(directory)
    if inventory.errors or inventory.series or not inventory.volumes:
        raise GumpError(" ".join(inventory.errors[:3]) or "a mask directory must contain one file per structure.")
    return inventory.volumes


def _read_structure(file: Path, grid: Grid) -> np.ndarray:
    mask = read_labels(file)
    with prefix_errors(file.name):
        binary_mask = mask.voxels > 0
        if binary_mask.any() and np.ptp(mask.voxels.T[binary_mask.T]):
            raise GumpError("it contains several values, but is named as one structure. Save each as a separate file.")
        return align_to_grid(Volume(binary_mask, mask.grid), grid, allow_cropped=True)
