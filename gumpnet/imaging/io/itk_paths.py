"""ASCII names for SimpleITK, which cannot open others on Windows, nor anywhere a name that is not UTF-8."""

import os
import shutil
import tempfile
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def create_ascii_directory() -> Generator[Path]:
    """Yield a private temporary directory with an ASCII path. On Windows the default contains the user's name."""
    default_directory = tempfile.gettempdir()
    parent = default_directory if default_directory.isascii() else os.environ.get("PROGRAMDATA", "/tmp")
    with tempfile.TemporaryDirectory(prefix="gumpnet-", dir=parent) as directory:
        yield Path(directory)


@contextmanager
def use_ascii_path(path: Path, data_names: Sequence[str]) -> Generator[Path]:
    """Yield `path` if SimpleITK can open it, or else a temporary link or copy, along with its `data_names`."""
    if "".join([str(path), *data_names]).isascii() and path.suffix.islower():
        yield path
        return
    link_or_copy = shutil.copyfile if os.name == "nt" else os.symlink  # Links need a privilege on Windows.
    with create_ascii_directory() as directory:
        header = directory / f"header{path.suffix.lower()}"
        if data_names:
            header.write_bytes(_escape_non_ascii(path.read_bytes()))
        else:
            link_or_copy(path.absolute(), header)
        for name in set(data_names):
            target = directory / _escape_non_ascii(os.fsencode(name)).decode()
            target.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path.absolute().parent / name, target)
        yield header


def _escape_non_ascii(text: bytes) -> bytes:
    """Escape non-ASCII bytes in `text`, except in NRRD key-value pairs such as segment names."""
    lines = text.splitlines(keepends=True)
    return b"".join(
        line if b":=" in line else line.decode("latin-1").encode("ascii", "xmlcharrefreplace") for line in lines
    )
