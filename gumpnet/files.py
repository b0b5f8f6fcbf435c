"""Atomic writes, hashes, locks and validated JSON."""

import errno
import functools
import hashlib
import json
import os
import stat
from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from gumpnet.errors import GumpError, raise_if_errors

FORMAT_VERSION = 1
RECORDS_DIRECTORY = ".gump"
_MAX_NAME_BYTES = 255


class Record(BaseModel):
    """Base class of everything stored as JSON. An unknown key is an error, so a misspelling is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Document(Record):
    """A record that is a whole file. A subclass whose schema has changed overrides `format_version`."""

    format_version: int = FORMAT_VERSION


def _get_partial_name(name: str) -> str:
    prefix = f".partial-{os.getpid()}-"
    if len(os.fsencode(prefix + name)) > _MAX_NAME_BYTES:
        name = hash_values(name)[:16] + name[-16:]  # Writers infer the format from the suffix.
    return prefix + name


@contextmanager
def use_temporary_path(path: Path) -> Generator[Path]:
    """Yield a hidden temporary path to write to, and rename it to `path` once the block succeeds."""
    if path.name.startswith(f".partial-{os.getpid()}-"):  # It is already a temporary path.
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # An unusable path fails here, before any work is done.
        if stat.S_ISDIR(path.lstat().st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    temporary_path = path.with_name(_get_partial_name(path.name))
    try:
        yield temporary_path
        with temporary_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Generator[BinaryIO]:
    """Yield a binary stream whose content replaces `path` once the block succeeds."""
    with use_temporary_path(path) as temporary_path, temporary_path.open("wb") as stream:
        yield stream


def remove_partial_files(directory: Path, matches_name: Callable[[str], bool] = lambda name: True) -> None:
    """Delete temporary files under `directory` whose final name passes `matches_name`. The caller holds the lock."""
    for partial_file in directory.rglob(".partial-*-*"):
        if matches_name(partial_file.name.split("-", 2)[2]):
            partial_file.unlink()


def remove_abandoned_partial_files(path: Path) -> None:
    """Delete temporary files of `path`, and sibling ones with its suffix whose process is dead. Needs no lock."""
    import psutil

    for partial_file in path.parent.glob(".partial-*-*"):
        _, pid, name = partial_file.name.split("-", 2)
        is_abandoned = partial_file.suffix == path.suffix and pid.isdecimal() and not psutil.pid_exists(int(pid))
        if name == path.name or is_abandoned:
            with suppress(OSError):  # In a shared directory it may belong to another user.
                partial_file.unlink()


@contextmanager
def lock_directory(directory: Path, name: str = ".lock", *, wait: bool = False) -> Generator[None]:
    """Hold the lock file `name` in `directory`. If another process holds it, raise unless `wait` is true.

    The operating system releases the lock if its holder dies.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / name)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise GumpError(f"{directory}: another gump process is using this directory. Wait for it or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def _to_json_value(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return value.tolist()


def serialize_json(content: Any) -> bytes:
    """Serialize `content`, which may contain pydantic models and arrays, as indented UTF-8 JSON."""
    # A byte of a path that is not UTF-8 becomes a JSON escape.
    return (
        json.dumps(content, indent=2, ensure_ascii=False, default=_to_json_value).encode(errors="backslashreplace")
        + b"\n"
    )


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically as JSON."""
    with write_atomically(path) as stream:
        stream.write(serialize_json(content))


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f'the key "{key}" occurs twice with different values')
        content[key] = value
    return content


@functools.cache
def _get_adapter(schema: Any) -> TypeAdapter[Any]:
    """Return the validator of `schema`. Building it takes far longer than validating one record."""
    return TypeAdapter(schema)


def parse_json[T](text: bytes, schema: type[T], source: object) -> T:
    """Parse `text` and validate it as `schema`. Errors name `source`."""
    try:
        content = json.loads(text, object_pairs_hook=_reject_conflicting_keys)
    except (ValueError, RecursionError) as error:
        raise GumpError(f"{source}: not valid JSON ({error}). Correct it and save it as UTF-8.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    version_field = getattr(schema, "model_fields", {}).get("format_version")
    if version_field and isinstance(version, int) and version > version_field.default:
        raise GumpError(f"{source}: format version {version} is from a later release. Upgrade gumpnet.")
    try:
        adapter: TypeAdapter[T] = _get_adapter(cast(Hashable, schema))
        return adapter.validate_python(content)
    except ValidationError as error:
        errors = [
            f"{'.'.join(map(str, error['loc'])) or 'top level'}: {error['msg'].removeprefix('Value error, ')}"
            for error in error.errors()
        ]
    raise_if_errors(errors, source)
    raise AssertionError("a failed validation has at least one error")


def read_json[T](path: Path, schema: type[T]) -> T:
    """Read the JSON file `path` and validate it as `schema`."""
    return parse_json(path.read_bytes(), schema, path)


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_values(*values: Any) -> str:
    """Return the hexadecimal SHA-256 of `values` serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_to_json_value).encode()).hexdigest()
