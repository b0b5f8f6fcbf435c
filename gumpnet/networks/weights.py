"""State dicts and their serialization as safetensors. Importing this module does not import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

StateDict = dict[str, "Tensor"]


def filter_by_prefix[Value](prefix: str, tensors: dict[str, Value]) -> dict[str, Value]:
    """Return the `tensors` whose keys start with `prefix` and a dot, with that part removed."""
    return {key.removeprefix(f"{prefix}."): value for key, value in tensors.items() if key.startswith(f"{prefix}.")}


def pack_tensors(groups: dict[str, StateDict], metadata: dict[str, str] | None = None) -> bytes:
    """Serialize `groups` and `metadata`, with each group's name as the prefix that `filter_by_prefix` takes."""
    from safetensors.torch import save

    tensors = {f"{name}.{key}": value for name, group in groups.items() for key, value in group.items()}
    return save({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, metadata)
