"""The choice of the torch device and of the floating-point precision."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gumpnet.errors import GumpError
from gumpnet.reporting import NULL_REPORTER, Reporter


def _describe_missing_kernels() -> str | None:
    """Return why the installed torch cannot run on this GPU, or None. This creates no CUDA context."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # ROCm uses other target names.
        return None
    major, minor = torch.cuda.get_device_capability()
    # A binary supports later GPUs of the same major version, and PTX ("compute") all later GPUs.
    if any(
        (int(build_major), int(build_minor)) <= (major, minor) and (kind == "compute" or int(build_major) == major)
        for kind, build_major, build_minor in builds
    ):
        return None
    return f"torch {torch.__version__} has no kernels for this GPU (compute capability {major}.{minor})"


@dataclass(frozen=True)
class Device:
    """A torch device, and whether networks run on it in bfloat16."""

    torch_device: torch.device
    bfloat16: bool

    @staticmethod
    def choose(name: str | None = None, reporter: Reporter = NULL_REPORTER) -> Device:
        """Return the device `name`, or by default CUDA if it is usable and otherwise the CPU.

        bfloat16 is enabled only with hardware support, since emulation is slower than float32.
        """
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and torch.cuda.is_available() and (cause := _describe_missing_kernels()):
            if name:
                raise GumpError(f"{cause}. Install a build of torch that supports it, or pass -device cpu.")
            reporter.say(f"Using the CPU: {cause}. Install a build of torch that supports it.")
            device = torch.device("cpu")
        if device.type == "cpu":
            capabilities = torch.cpu.get_capabilities()
            has_bfloat16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        elif not getattr(torch, device.type).is_available():
            raise GumpError(f"torch finds no {device.type} device here. Omit -device, or pass -device cpu.")
        else:
            has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return Device(device, has_bfloat16 and os.environ.get("GUMP_FLOAT32") != "1")

    @property
    def is_cpu(self) -> bool:
        """Whether the device is the CPU."""
        return self.torch_device.type == "cpu"

    @property
    def is_compile_enabled(self) -> bool:
        """Whether training may use `torch.compile`: on CUDA, unless GUMP_COMPILE=0."""
        return self.torch_device.type == "cuda" and os.environ.get("GUMP_COMPILE") != "0"

    def get_free_bytes(self) -> int | None:
        """Return the free memory of a CUDA device, or None for other devices."""
        if self.torch_device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def __str__(self) -> str:
        return f"{self.torch_device.type} in {'bfloat16' if self.bfloat16 else 'float32'}"

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which operations run in the device's precision."""
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.bfloat16)

    def move_to_device(self, network: torch.nn.Module) -> None:
        """Move `network` to the device, in channels-last memory format."""
        network.to(self.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as a tensor on the device."""
        return torch.from_numpy(array).to(self.torch_device)
