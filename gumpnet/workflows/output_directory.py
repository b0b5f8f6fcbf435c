"""An output directory that tracks which files gump wrote and which files are inputs of the run."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from gumpnet.data.records import hash_file_cached, read_record
from gumpnet.errors import GumpError
from gumpnet.files import (
    RECORDS_DIRECTORY,
    Document,
    hash_file,
    lock_directory,
    remove_partial_files,
    use_temporary_path,
    write_json,
)

Writer = Callable[[Path], object]


class WrittenFiles(Document):
    """The content hashes of the files that gump wrote, by relative path."""

    hash_by_file: dict[str, str] = {}  # noqa: RUF012
    replaced: dict[str, str] = {}  # noqa: RUF012
    """The previous hashes. A record is written before its files, so after a crash the previous files may remain."""


class OutputDirectory:
    """A directory at `path` in which outputs never replace `inputs`, and replace modified files only on request.

    With `single_name`, only the files of that case are outputs, and the directory is not marked as one of results.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = (), single_name: str | None = None) -> None:
        self.path, self.shared_prefix = path, f"{single_name}." if single_name else ""
        self.records_path = path / (f"{RECORDS_DIRECTORY}-{single_name}" if single_name else RECORDS_DIRECTORY)
        self._shared_record = self.records_path / "batch.json"
        self._input_by_identity = {identity: file for file in inputs if (identity := _get_file_identity(file))}

    def find_unmodified_files(self, record: WrittenFiles | None) -> dict[str, str]:
        """Return the hashes of the files in `record` that are unchanged since they were written, by name."""
        written = {*record.hash_by_file.items(), *record.replaced.items()} if record else set()
        names = {name for name, _ in written if (self.path / name).is_file() and _is_contained_path(name)}
        return dict({name: hash_file_cached(self.path / name) for name in names}.items() & written)

    def find_input(self, name: str) -> Path | None:
        """Return the input that is the same file as `name`, under any path or link, or None."""
        return self._input_by_identity.get(_get_file_identity(self.path / name) or (0, 0))

    def require_writable(self, name: str, unmodified: Collection[str], overwrite: bool) -> None:
        """Raise GumpError if `name` is an input, or exists and is not in `unmodified` while `overwrite` is false."""
        file = self.path / name
        if source := self.find_input(name):
            raise GumpError(f"{file} is the input {source}, which is never replaced. Give -o another directory.")
        if not overwrite and name not in unmodified and os.path.lexists(file):
            raise GumpError(
                f"{file} was edited, or was not written by gump, and is left as it is. Move it, or add "
                "--overwrite to replace it."
            )

    def stage_file(self, name: str, write: Writer, exit_stack: ExitStack) -> str:
        """Call `write` on a temporary file and return its hash. It is renamed to `name` when `exit_stack` closes."""
        with ExitStack() as attempt:
            temporary_file = attempt.enter_context(use_temporary_path(self.path / name))
            write(temporary_file)
            content_hash = hash_file(temporary_file)
            exit_stack.enter_context(attempt.pop_all())
        return content_hash

    def remove_partial_files(self, matches_name: Callable[[str], bool]) -> None:
        """Delete the temporary files of killed runs whose final name passes `matches_name`."""
        if not self.shared_prefix:
            remove_partial_files(self.path, matches_name)
            return
        for file in self.path.glob(".partial-*-*"):  # The user's subdirectories may be arbitrarily large.
            if (name := file.name.split("-", 2)[2]).startswith(self.shared_prefix) and matches_name(name):
                file.unlink()

    def find_shared_files(self) -> dict[str, str]:
        """Return the hashes of the unmodified batch-level files, by name."""
        return self.find_unmodified_files(read_record(self._shared_record, WrittenFiles))

    def write_shared_files(self, build_contents: Callable[[], Mapping[str, bytes]], overwrite: bool) -> None:
        """Write the batch-level files from `build_contents` under a lock, since runs may share the directory."""
        with lock_directory(self._shared_record.parent, "batch.lock", wait=True), ExitStack() as exit_stack:
            content_by_name = build_contents()
            self.remove_partial_files(content_by_name.__contains__)
            unmodified = self.find_shared_files()
            for name in content_by_name:
                self.require_writable(name, unmodified, overwrite)
            hashes = {
                name: self.stage_file(name, create_bytes_writer(content), exit_stack)
                for name, content in content_by_name.items()
            }
            write_json(self._shared_record, WrittenFiles(hash_by_file=unmodified | hashes, replaced=unmodified))


def _is_contained_path(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _get_file_identity(file: Path) -> tuple[int, int | str] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_dev, status.st_ino or os.path.realpath(file)  # Some network drives have no inodes.
    return None


def create_bytes_writer(content: bytes) -> Writer:
    """Return a writer that writes `content` to a file."""
    return lambda file: file.write_bytes(content)
