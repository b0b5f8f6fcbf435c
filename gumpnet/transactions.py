"""All-or-nothing changes to the files of a directory.

A transaction writes its renames to a journal, performs them, and ends with the atomic replacement of one file, which is
the commit point. If it stops earlier, it or the next reader undoes the renames. Nothing is deleted before the commit.
"""

import os
import shutil
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import AfterValidator

from gumpnet.errors import GumpError
from gumpnet.files import Document, Record, hash_file, lock_directory, read_json, write_json

_WORK_DIRECTORY = ".transaction"
_JOURNAL_FILE, _LOCK_FILE = f"{_WORK_DIRECTORY}/journal.json", f"{_WORK_DIRECTORY}/lock"
_STAGING_DIRECTORY, _BACKUP_DIRECTORY = f"{_WORK_DIRECTORY}/new", f"{_WORK_DIRECTORY}/old"


def _validate_relative_path(path: str) -> str:
    if PurePath(path).anchor or ".." in PurePath(path).parts:
        raise ValueError(f"{path} is outside the directory")
    return path


_RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


class _Rename(Record):
    source: _RelativePath
    destination: _RelativePath
    sha256: str | None = None
    """Set for a staged file, which a rollback deletes only if nobody has changed it."""


class _Journal(Document):
    renames: list[_Rename]
    new_directories: list[_RelativePath]
    commit_file: _RelativePath


class Transaction:
    """The planned changes to `directory`. Nothing changes before `commit`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.staging_directory = directory, directory / _STAGING_DIRECTORY
        self._renames: list[_Rename] = []

    def add_file(self, staged_file: Path, destination: Path) -> None:
        """Plan to move `staged_file`, which is in `staging_directory`, to `destination`."""
        self._append_rename(staged_file, destination, hash_file(staged_file))

    def move_path(self, source: Path, destination: Path) -> None:
        """Plan to move the file or directory `source` to `destination`."""
        self._append_rename(source, destination, None)

    def remove_path(self, path: Path) -> None:
        """Plan to delete the file or directory `path`."""
        self.move_path(path, self.directory / _BACKUP_DIRECTORY / path.relative_to(self.directory))

    @property
    def is_empty(self) -> bool:
        """Whether no change is planned."""
        return not self._renames

    def commit(self, commit_file: str) -> None:
        """Apply the changes in order, and then replace `commit_file` by the staged file of that name.

        No other file is ever replaced: a destination that exists is an error, unless its removal was planned before.
        """
        parents = {parent for rename in self._renames for parent in PurePath(rename.destination).parents}
        new_directories = sorted(parent.as_posix() for parent in parents if not (self.directory / parent).exists())
        journal = _Journal(renames=self._renames, new_directories=new_directories, commit_file=commit_file)
        write_json(self.directory / _JOURNAL_FILE, journal)
        for name in new_directories:
            (self.directory / name).mkdir()
        for rename in self._renames:
            destination = self.directory / rename.destination
            if os.path.lexists(destination):
                raise GumpError(f"{destination} exists and would be replaced. Rename or move it.")
            (self.directory / rename.source).rename(destination)
        (self.staging_directory / commit_file).replace(self.directory / commit_file)

    def _append_rename(self, source: Path, destination: Path, sha256: str | None) -> None:
        source_name, destination_name = (path.relative_to(self.directory).as_posix() for path in (source, destination))
        self._renames.append(_Rename(source=source_name, destination=destination_name, sha256=sha256))


@contextmanager
def open_transaction(directory: Path, *, wait: bool = False) -> Generator[Transaction]:
    """Lock `directory` and yield a transaction, which is rolled back unless the block commits it.

    If another process holds the lock, raise unless `wait` is true.
    """
    try:
        with lock_directory(directory / _WORK_DIRECTORY, PurePath(_LOCK_FILE).name, wait=wait):
            _finish_transaction(directory)
            try:
                yield Transaction(directory)
            finally:
                _finish_transaction(directory)
                with suppress(OSError):  # On Windows, filelock deletes it after the release.
                    (directory / _LOCK_FILE).unlink()
    finally:
        with suppress(OSError):
            (directory / _WORK_DIRECTORY).rmdir()


def recover_directory(directory: Path) -> None:
    """Wait for a commit in `directory` to end, or roll it back if its process was killed. Call this before reading."""
    if not os.path.exists(directory / _JOURNAL_FILE):
        return
    try:
        with open_transaction(directory, wait=True):
            pass
    except OSError as error:
        if os.path.exists(directory / _JOURNAL_FILE):  # Otherwise the lock vanished because the commit ended.
            raise GumpError(
                f"{directory}: an interrupted update cannot be rolled back ({error.strerror}). Run a gump command on "
                "it with permission to write there."
            ) from None


def get_directory_version(directory: Path, commit_file: str) -> list[tuple[int, int]]:
    """Return a value that changes with each step of a commit's journal, so that a reader can detect an overlap."""
    version = []
    for name in ("", _WORK_DIRECTORY, _JOURNAL_FILE, commit_file):
        with suppress(OSError):
            status = (directory / name).stat()
            version.append((status.st_ino, status.st_mtime_ns))
    return version


def _finish_transaction(directory: Path) -> None:
    """Roll back unless the commit point was passed, and delete the temporary files. It may be interrupted too."""
    if (directory / _JOURNAL_FILE).exists():
        journal = read_json(directory / _JOURNAL_FILE, _Journal)
        if (directory / _STAGING_DIRECTORY / journal.commit_file).exists():
            for rename in reversed(journal.renames):
                _undo_rename(directory, rename)
            for name in reversed(journal.new_directories):
                with suppress(OSError):
                    (directory / name).rmdir()
        (directory / _JOURNAL_FILE).unlink()
    for path in (directory / _WORK_DIRECTORY).iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path != directory / _LOCK_FILE:
            path.unlink()


def _undo_rename(directory: Path, rename: _Rename) -> None:
    source, destination = directory / rename.source, directory / rename.destination
    if not os.path.lexists(destination):
        return
    if os.path.lexists(source):
        conflict = source if rename.destination.startswith(_BACKUP_DIRECTORY) else None
    elif rename.sha256 and hash_file(destination) != rename.sha256:
        conflict = destination
    else:
        destination.rename(source)
        return
    if conflict:
        raise GumpError(
            f"{conflict} was changed after an interrupted update of {directory}, whose rollback would delete it. "
            "Move it out of that directory, and run the command again."
        )
