"""Time whole processes, start to exit."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float
    """The peak memory of the largest single process."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def measure_process(program: str, *arguments: object, env: dict[str, str] | None = None) -> Cost:
    """Run `program` from this Python environment with `arguments`, and return its time, memory and output."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        start_s = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_s
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, log.read())


def measure_median_cost(run_once: Callable[[], Cost]) -> Cost:
    return sorted((run_once() for _ in range(3)), key=lambda cost: cost.seconds)[1]
