"""Conversion of the Python API's arguments to the types that the workflows take. Any other type is a `UsageError`."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any, SupportsIndex

from gumpnet.errors import UsageError

type FilePath = str | os.PathLike[str]
type Name = FilePath | SupportsIndex
"""A dataset or a model, by id, name or path."""
type Folds = SupportsIndex | str | Iterable[SupportsIndex | str]
type ClassNames = str | Iterable[str]
type LabelValues = str | Iterable[str] | Mapping[str, SupportsIndex | Iterable[SupportsIndex]] | Mapping[int, str]
type Structures = str | Iterable[str] | Mapping[str, str | Iterable[str]]


def create_type_error(parameter: str, expected: str, value: object) -> UsageError:
    """Return the error for a `value` of `parameter` that is not of the `expected` kind."""
    actual = repr(value) if value is None or isinstance(value, str | Real) else f"a {type(value).__name__}"
    return UsageError(f"{parameter} must be {expected}, not {actual}.")


def to_list(value: Any) -> list[Any]:
    """Return the items of a collection or an iterator, or else `value` as the only item."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike):
        return to_list(value.item()) if getattr(value, "ndim", None) == 0 else list(value)  # type: ignore[attr-defined]
    return [value]


def to_integer(parameter: str, value: Any) -> int:
    """Return `value`, which may be a NumPy integer or a float without a fraction, as an int."""
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer():
        return int(value) if isinstance(value, Integral) else int(float(value))
    raise create_type_error(parameter, "an integer", value)


def to_float(parameter: str, value: Any) -> float:
    """Return the real number `value` as a float."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    raise create_type_error(parameter, "a number", value)


def to_path(parameter: str, value: Any) -> Path:
    """Return `value` as a path, with `~` expanded as a shell would."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise create_type_error(parameter, "a path", value)
    return Path(os.path.expanduser(os.fsdecode(value)))


def to_paths(parameter: str, value: Any) -> list[Path]:
    """Return one path, a collection of paths, or a collection with the channel files of each case, as a flat list."""
    if isinstance(value, Mapping):
        raise create_type_error(parameter, "a path or a list of paths", value)
    return [to_path(parameter, path) for entry in to_list(value) for path in to_list(entry)]


def to_name(parameter: str, value: Any) -> str | None:
    """Return an id, a name or a path as the command line would receive it. None is passed through."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    with suppress(UsageError):
        return str(to_integer(parameter, value))
    raise create_type_error(parameter, "an id, a name or a path", value)


def to_folds(value: Any) -> list[str]:
    """Return the distinct folds of `value`: None, a number, "all", a text such as "0,1", or a collection of these."""
    folds = []
    for entry in [] if value is None else to_list(value):
        with suppress(UsageError):
            entry = str(to_integer("folds", entry))
        for fold in entry.replace(",", " ").split() or [entry] if isinstance(entry, str) else [entry]:
            if not (isinstance(fold, str) and re.fullmatch("[0-9]+|all", fold)):
                raise UsageError(f'A fold is a number or "all", not {fold!r}.')
            folds.append(fold if fold == "all" else str(int(fold)))
    return list(dict.fromkeys(folds))


def to_device_name(value: Any) -> str | None:
    """Return `value`, which may be a `torch.device`, as "cpu", "cuda" or "mps". None is passed through."""
    name = None if value is None else str(value).removesuffix(":0")
    if name not in (None, "cpu", "cuda", "mps"):
        raise UsageError(f'device must be "cpu", "cuda" or "mps", not "{value}". CUDA_VISIBLE_DEVICES selects a GPU.')
    return name


def _to_strings(parameter: str, value: Any) -> list[str]:
    entries = to_list(value)
    for entry in entries:
        if not isinstance(entry, str):
            raise create_type_error(f"Each name in {parameter}", "a string", entry)
    return list(map(str, entries))


def to_class_names(value: Any) -> str | list[str] | None:
    """Return the text of --classes or None unchanged, and any collection of names as a list."""
    return value if value is None or isinstance(value, str) else _to_strings("classes", value)


def to_label_values(value: Any) -> str | dict[str, list[int]] | None:
    """Return the text of --labels, or the values by class name. A mapping may also be from values to names."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, Mapping):
        return ",".join(_to_strings("labels", value))
    values_by_name: dict[str, list[int]] = {}
    for key, entry in value.items():
        # JSON has only string keys, so the Decathlon's labels are {"1": "liver"}.
        is_keyed_by_value = isinstance(entry, str) and (not isinstance(key, str) or key.isdecimal())
        name, values = (entry, key) if is_keyed_by_value else (key, entry)
        if not isinstance(name, str):
            raise create_type_error("Each name in labels", "a string", name)
        values_by_name.setdefault(name, []).extend(
            int(item) if isinstance(item, str) and item.isdecimal() else to_integer(f"labels[{name!r}]", item)
            for item in to_list(values)
        )
    return values_by_name


def to_structures(value: Any) -> str | dict[str, list[str]] | None:
    """Return the text of --structures, or the structure names by class name.

    An entry of a list is one structure's name, even if it contains + or a comma, unless it has the form CLASS=A+B.
    """
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, Mapping):
        entries = [entry.rpartition("=") for entry in _to_strings("structures", value)]
        pairs = [(name, text.split("+")) if name else (text, [text]) for name, _, text in entries]
    else:
        pairs = list(zip(_to_strings("structures", value), map(to_list, value.values()), strict=True))
    structures: dict[str, list[str]] = {}
    for name, names in pairs:
        structures.setdefault(name.strip(), []).extend(map(str.strip, _to_strings("structures", names)))
    if not structures or not all(name and names and all(names) for name, names in structures.items()):
        raise UsageError("structures has an empty name or list. Name one or more structures, or pass None for all.")
    return structures
