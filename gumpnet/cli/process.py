"""Process-wide settings, which the CLI may change but the library must not."""

import atexit
import ctypes
import gc
import importlib
import os
import platform
import socket
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager

from gumpnet.parallel import count_usable_cores, has_restricted_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# OpenBLAS and MKL follow the first unless they have their own.
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


def configure_allocator() -> None:
    """Make glibc keep freed memory. Otherwise the page faults of new tensors cost a third of a training step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_ARENA_MAX, 1)  # One arena lets threads reuse each other's freed memory.


def _limit_thread_counts(process_count: int = 1) -> None:
    """Divide the usable cores among `process_count` processes, whose libraries would count the machine's cores."""
    if has_restricted_cores():
        limit = max(count_usable_cores() // process_count, 1)
        for name in _THREAD_COUNT_VARIABLES:
            value = os.environ.get(name, "")
            if not (value.isdecimal() and 0 < int(value) <= limit):
                os.environ[name] = str(limit)


def configure_libraries() -> None:
    """Configure thread pools, oneDNN and the garbage collector. Call this before importing NumPy, cv2 or torch."""
    _limit_thread_counts()
    # Slices already run in parallel, and OpenCV's thread pool would compete with torch's for the cores.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    # oneDNN compiles a kernel for each layer and crop shape, and its default cache evicts them within one scan.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "4096")
    # Importing torch creates a million long-lived objects. Scanning them for cycles, then and at exit, takes 1 s.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # triton would print a long report of leaked objects.
        gc.freeze()


def import_nibabel_without_pydicom() -> None:
    """Import nibabel without pydicom, which takes 0.15 s of CPU time and only serves extensions that are never read."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("nibabel")
        finally:
            del sys.modules["pydicom"]


@contextmanager
def use_temporary_matplotlib_directory() -> Generator[None]:
    """Keep matplotlib's settings and font cache out of the home directory, unless MPLCONFIGDIR is set."""
    if "MPLCONFIGDIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="gumpnet-") as directory:
        os.environ["MPLCONFIGDIR"] = directory
        try:
            yield
        finally:
            del os.environ["MPLCONFIGDIR"]


def restart_under_torchrun(process_count: int) -> None:
    """Rerun the current command in `process_count` local processes, and exit. Return only within such a process."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    _limit_thread_counts(process_count)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rendezvous = [f"--nproc-per-node={process_count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    try:
        run.main([*rendezvous, "-m", "--", "gumpnet", *sys.argv[1:]])
    except ChildFailedError:
        sys.exit(1)  # The child process has printed its own error.
    sys.exit(0)
