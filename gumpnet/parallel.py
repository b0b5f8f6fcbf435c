"""Threads for work that spends its time in compiled libraries."""

import functools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from gumpnet.errors import GumpError

_CGROUP_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files that hold the quota and its period in cgroup v2 and v1. Without a limit, the quota is "max" or -1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _list_cpu_cgroups() -> list[Path]:
    """Return the directories of this process's CPU cgroup and its ancestors, each of which may set a quota."""
    directories: list[Path] = []
    with suppress(OSError, ValueError):  # Only Linux has cgroups.
        for line in os.fsdecode(_CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mounts = {_CGROUP_ROOT / controllers, _CGROUP_ROOT / "cpu"} if controllers else {_CGROUP_ROOT}
                # A container mounts its own cgroup as the root, where the deeper paths may not exist.
                cgroup = PurePosixPath(name.lstrip("/"))
                directories += [mount / path for mount in mounts for path in (cgroup, *cgroup.parents)]
    return directories


@functools.cache
def _read_cpu_quota() -> int | None:
    """Return the smallest CPU quota of this process's cgroups, rounded up to whole cores, or None."""
    quotas = []
    for directory in _list_cpu_cgroups():
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota_us, period_us = map(int, " ".join((directory / name).read_text() for name in names).split())
                if min(quota_us, period_us) > 0:
                    quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may use, given its affinity and its container's quota."""
    core_count = os.process_cpu_count() or 1
    return min(core_count, _read_cpu_quota() or core_count)


def has_restricted_cores() -> bool:
    """Return whether fewer cores are usable than the machine has, which is the count that many libraries assume."""
    return count_usable_cores() < (os.cpu_count() or 1)


def get_compute_thread_count() -> int:
    """Return the thread count for computation. OMP_NUM_THREADS limits prediction as it does training."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit) if limit.isdecimal() and int(limit) else count_usable_cores(), count_usable_cores())


@contextmanager
def limit_library_threads() -> Generator[None]:
    """Within the block, limit the thread pools of the loaded libraries to the usable cores. None is enlarged."""
    with ExitStack() as stack:
        if has_restricted_cores():
            limit, accessors = count_usable_cores(), []
            if os.environ.get("OMP_NUM_THREADS") != str(get_compute_thread_count()):  # Otherwise BLAS follows it.
                from threadpoolctl import ThreadpoolController

                libraries = ThreadpoolController().select(user_api="blas").lib_controllers
                accessors += [(library.get_num_threads, library.set_num_threads) for library in libraries]
            if torch := sys.modules.get("torch"):
                accessors.append((torch.get_num_threads, torch.set_num_threads))
            if cv2 := sys.modules.get("cv2"):
                accessors.append((cv2.getNumThreads, cv2.setNumThreads))
            for get_thread_count, set_thread_count in accessors:
                if (previous_count := get_thread_count() or 0) > limit:
                    stack.callback(set_thread_count, previous_count)
                    set_thread_count(limit)
        yield


def get_scan_thread_count() -> int:
    """Return how many scans to process concurrently. The count is capped because each scan is held in memory."""
    return min(count_usable_cores(), 8)


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, at most `thread_count` items ahead, which bounds memory."""
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def map_collecting_errors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, errors: list[str]
) -> Iterator[Result]:
    """Like `map_in_order`, but append the message of each `GumpError` to `errors` and skip that item."""

    def try_item(item: Item) -> Result | GumpError:
        try:
            return function(item)
        except GumpError as error:
            # Return a new exception, because the original's traceback would keep the scan in memory.
            return GumpError(str(error))

    for result in map_in_order(try_item, items, thread_count):
        if isinstance(result, GumpError):
            errors.append(str(result))
        else:
            yield result
