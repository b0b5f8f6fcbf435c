"""Background jobs for drafting and training, which run one at a time."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gumpnet.errors import GumpError
from gumpnet.reporting import Reporter


class JobStoppedError(Exception):
    """The user has stopped the job."""


class Job(Reporter):
    """A background task that records its progress for the page."""

    def __init__(self, title: str, terminal: Reporter, *, is_preemptible: bool = False) -> None:
        self.title, self.is_preemptible, self._terminal = title, is_preemptible, terminal
        self.is_running, self._has_failed, self._is_stopped = True, False, False
        self._message, self._fraction = "", 0.0
        self._process: subprocess.Popen[str] | None = None

    def say(self, message: str) -> None:
        """Show `message` on the page and in the terminal."""
        self._message = message
        self._terminal.say(message)

    def log_debug(self, message: str) -> None:
        """Show `message` on the page only."""
        self._message = message

    def advance(self, task: str, fraction: float, detail: str = "") -> None:
        """Record that `task` has reached `fraction`, or raise JobStoppedError if the job was stopped."""
        if self._is_stopped:
            raise JobStoppedError
        self._message, self._fraction = f"{task}: {detail}" if detail else task, fraction

    def get_status(self) -> dict[str, Any]:
        """Return the job's state for the page."""
        return {
            "title": self.title,
            "isRunning": self.is_running,
            "hasFailed": self._has_failed,
            "message": self._message,
            "fraction": self._fraction,
        }

    def request_stop(self) -> None:
        """Mark the job as stopped and terminate its subprocess, without waiting."""
        self._is_stopped = True
        if self._process:
            self._process.terminate()

    def run_command(self, arguments: list[str], environment: Mapping[str, str]) -> Iterator[str]:
        """Yield the output lines of `gump arguments`. A subprocess keeps the page responsive and can be terminated."""
        error_lines: list[str] = []
        with subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "gumpnet.review.job_process", str(os.getpid()), *arguments],
            env={**environment, "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        ) as self._process:
            try:
                for line in map(str.rstrip, self._process.stdout or ()):
                    if error_lines or line.startswith(("Error: ", "Traceback")):
                        error_lines.append(line.removeprefix("Error: "))
                    else:
                        yield line
                self._process.wait()
            finally:
                self._process.terminate()
        if self._is_stopped:
            raise JobStoppedError
        if self._process.returncode:
            raise GumpError("\n".join(error_lines) or f"gump {arguments[0]} was killed. Check the available memory.")

    def run_task(self, task: Callable[[Job], None]) -> None:
        """Call `task` with this job, and record how it ends."""
        try:
            task(self)
        except JobStoppedError:
            self._message = "Stopped."
        except Exception as error:  # Every failure must reach the page, which otherwise polls indefinitely.
            self._has_failed = True
            self.say(str(error) if isinstance(error, GumpError | OSError) else f"The job failed: {error!r}")
        finally:
            self.is_running = False


class JobRunner:
    """Runs one job at a time in a background thread."""

    def __init__(self, terminal: Reporter) -> None:
        self._terminal, self._lock = terminal, threading.Lock()
        self.latest: Job | None = None
        self._thread: threading.Thread | None = None

    def start_job(self, title: str, task: Callable[[Job], None], *, is_preemptible: bool = False) -> None:
        """Start `task` as a job named `title`. If `is_preemptible`, the next job stops it instead of being rejected."""
        with self._lock:
            if self.latest and self.latest.is_running and not self.latest.is_preemptible:
                raise GumpError(f"{self.latest.title} is still running. Wait for it, or stop it.")
            self.stop_job()
            self.latest = Job(title, self._terminal, is_preemptible=is_preemptible)
            self._thread = threading.Thread(target=self.latest.run_task, args=(task,), daemon=True)
            self._thread.start()

    def stop_job(self) -> None:
        """Stop the latest job and wait until it has ended."""
        if self.latest and self._thread:
            self.latest.request_stop()
            self._thread.join()
