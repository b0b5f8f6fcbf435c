"""Read the records of an output directory, and hash the files that they describe."""

import functools
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gumpnet.errors import GumpError
from gumpnet.files import hash_file, hash_values, read_json

# A file that changes twice within one tick of the file system's clock keeps its timestamps. FAT has the coarsest tick.
_TIMESTAMP_RESOLUTION_S = 2.0


def read_record[RecordType](file: Path, record_type: type[RecordType]) -> RecordType | None:
    """Read `file` as `record_type`, or return None if it is missing or invalid."""
    try:
        return read_json(file, record_type)
    except FileNotFoundError, GumpError:
        return None


def get_stable_stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that any later write to `path` changes, or None if the last write is too recent for that."""
    status = path.stat()
    if time.time() - max(status.st_mtime, status.st_ctime) < _TIMESTAMP_RESOLUTION_S:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file_stamps(paths: Iterable[Path]) -> str | None:
    """Return a hash of `paths` and their stable stamps, or None if one of them has none."""
    with suppress(OSError):
        stamps = [(str(path.absolute()), get_stable_stamp(path)) for path in paths]
        return hash_values(stamps) if all(stamp for _, stamp in stamps) else None
    return None


def hash_file_cached(path: Path) -> str:
    """Return `hash_file(path)`. A file is not read again while its stamp is unchanged."""
    stamp = get_stable_stamp(path)
    return _hash_stamped_file(path, stamp) if stamp else hash_file(path)


@functools.lru_cache(maxsize=1 << 16)
def _hash_stamped_file(path: Path, stamp: tuple[int, ...]) -> str:
    return hash_file(path)
