"""Translation of runtime failures that are caused by the environment into error messages for the user."""

import re
from collections.abc import Generator
from contextlib import contextmanager

from gumpnet.errors import GumpError

# The messages of CUDA, MPS, cuBLAS, OpenCV, onnxruntime, and each operating system's allocator.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate memory|(not enough|insufficient) memory|bad.alloc|ALLOC_FAILED"
    r"|invalid buffer size|paging file is too small",
    re.IGNORECASE,
)


@contextmanager
def translate_runtime_errors(memory_remedy: str) -> Generator[None]:
    """Raise GumpError for missing GPU kernels, dead data loaders and, with `memory_remedy`, for lack of memory."""
    try:
        yield
    except GumpError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or _OUT_OF_MEMORY.search(cause):
            raise GumpError(f"Out of memory ({cause}). {memory_remedy}") from None
        if "no kernel image" in cause:
            raise GumpError(
                "torch has no kernels for this GPU. Install a build that supports it, or pass -device cpu."
            ) from None
        if cause.startswith("DataLoader worker"):
            raise GumpError(
                f"A data loader process died: {cause} Run again to resume; -np 0 uses no loader processes."
            ) from None
        raise
