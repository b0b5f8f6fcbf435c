"""A model as one zip archive. Member names are never used as paths for extraction."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from gumpnet.errors import GumpError
from gumpnet.files import lock_directory, parse_json, remove_abandoned_partial_files, write_atomically
from gumpnet.paths import DataDirectories, parse_dataset_name, require_unused_dataset
from gumpnet.store.model import MODEL_FILE, Model, ModelMetadata

MAX_UNPACKED_BYTES = 8 << 30
# The JSON files stay far below this size, and weights are hardly compressible.
_MAX_JSON_BYTES = 16 << 20
_MAX_COMPRESSION_RATIO = 4
_MACOS_METADATA_PATTERN = re.compile(r"__MACOSX/.*|(.*/)?\.DS_Store")


def export_models(models: list[Model], archive: Path, overwrite: bool = False, with_scans: bool = False) -> None:
    """Write `models` to `archive`. Models with atlases require `with_scans`."""
    if not with_scans and any(model.metadata.atlas_classes for model in models):
        raise GumpError(
            f"{models[0].metadata.name} uses atlases, so it contains coarse copies of its training scans. Add "
            '--with-scans if you may share them. Otherwise set "atlases" to null in its plans, and train again.'
        )
    require_writable(archive, models, overwrite)
    files = {}
    for model in models:
        directory = f"fold_{model.metadata.fold}"
        files[f"{directory}/{MODEL_FILE}"] = model.read_file(MODEL_FILE)
        files[f"{directory}/{model.metadata.weights_file}"] = model.read_weights_bytes()
    write_zip(archive, files)


def require_writable(archive: Path, models: list[Model], overwrite: bool) -> None:
    """Raise an error if `archive` is the source of `models`, or exists and `overwrite` is not set."""
    if archive.exists() and any(Path(m.location).exists() and archive.samefile(m.location) for m in models):
        raise GumpError(f"{archive} is the input model and cannot be overwritten. Choose another name.")
    remove_abandoned_partial_files(archive)
    if archive.exists() and not overwrite:
        raise GumpError(f"{archive} exists. Choose another name, or add --overwrite.")


def write_zip(archive: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, which maps names to contents, atomically to `archive`."""
    with write_atomically(archive) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in files.items():
            zip_file.writestr(name, content)


def _read_members(archive: Path, stream: BinaryIO) -> dict[PurePosixPath, bytes]:
    with zipfile.ZipFile(stream) as zip_file:
        members = zip_file.infolist()
        for member in members:
            if re.search(r"^[/\\]|:|(^|[/\\])\.\.([/\\]|$)", member.filename):
                raise GumpError(f'{archive}: the path "{member.filename}" points outside the archive. Do not trust it.')
        members = [
            m for m in members if not m.filename.endswith("/") and not _MACOS_METADATA_PATTERN.fullmatch(m.filename)
        ]
        for member in members:
            if not member.filename.endswith((".json", ".safetensors")):
                raise GumpError(
                    f'{archive}: it contains "{member.filename}", but a model is only JSON and safetensors. '
                    "Create the archive with gump export."
                )
        unpacked_bytes = sum(member.file_size for member in members)
        json_bytes = sum(member.file_size for member in members if member.filename.endswith(".json"))
        max_bytes = min(MAX_UNPACKED_BYTES, _MAX_JSON_BYTES + _MAX_COMPRESSION_RATIO * archive.stat().st_size)
        if unpacked_bytes > max_bytes or json_bytes > _MAX_JSON_BYTES:
            raise GumpError(
                f"{archive}: it unpacks to {unpacked_bytes >> 20:,} MiB, which is too much for its size. "
                "Do not trust it."
            )
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise GumpError(f"{archive}: the compression method is unsupported. Create the archive with gump export.")
        return {PurePosixPath(member.filename): _read_member(zip_file, member) for member in members}


def _read_member(zip_file: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with zip_file.open(member) as stream:
        return stream.read(member.file_size + 1)  # The limit stops decompression if the declared size is false.


def open_archive(archive: Path) -> list[Model]:
    """Validate `archive` and return its folds."""
    with archive.open("rb") as stream:
        try:
            members = _read_members(archive, stream)
        except MemoryError:
            raise GumpError(f"{archive}: it does not fit in memory. Export fewer folds with -f.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
            raise GumpError(f"{archive}: not a complete, unencrypted zip file ({error}). Copy it again.") from None

    def load_fold(file: PurePosixPath) -> Model:
        metadata = parse_json(members[file], ModelMetadata, f"{archive}: {file}")
        return Model(metadata, str(archive), lambda name: members.get(file.parent / name, b""))

    models = [load_fold(file) for file in sorted(members) if file.name == MODEL_FILE]
    if not models:
        raise GumpError(f"{archive}: it contains no {MODEL_FILE}. Create the archive with gump export.")
    return models


def install_archive(
    directories: DataDirectories, archive: Path, dataset_id: int | None = None, name: str | None = None
) -> Path:
    """Install `archive` atomically, optionally under another `dataset_id` or `name`, and return its directory."""
    models = open_archive(archive)
    if len({model.metadata.dataset for model in models}) > 1:
        raise GumpError(f"{archive}: it mixes models of several datasets. Export each separately.")
    stored_id, stored_name = parse_dataset_name(models[0].metadata.dataset)
    dataset = require_unused_dataset(
        [directories.results, directories.preprocessed],
        stored_id if dataset_id is None else dataset_id,
        name or stored_name,
    )
    staging_directory = directories.results / ".installing"
    with lock_directory(staging_directory):
        for abandoned in (*staging_directory.glob("Dataset*"), *directories.results.glob(".installing-*")):
            shutil.rmtree(abandoned)
        try:
            for model in models:
                model.load_weights()  # Rejects anything but safetensors.
                metadata = model.metadata.model_copy(update={"dataset": dataset})
                target = staging_directory / metadata.name / f"fold_{metadata.fold}"
                Model(metadata, model.location, model.read_file).save(target)
            (staging_directory / dataset).rename(directories.results / dataset)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return directories.results / dataset
