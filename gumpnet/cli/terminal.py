"""Terminal output. Names come from users' files, so they are never interpreted as markup or escape codes."""

import io
import re
import shlex
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from gumpnet.reporting import Reporter

if TYPE_CHECKING:
    from gumpnet.evaluation.summary import Summary

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
IS_PROGRESS_HIDDEN = ContextVar("is_progress_hidden", default=False)


def _to_text(message: str) -> Text:
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], message))


def escape_unencodable_output() -> None:
    """Escape characters that stdout cannot encode, so that a name cannot crash a run whose output is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_message(message: str) -> None:
    """Print `message` to stdout."""
    Console().print(_to_text(message), soft_wrap=True)


def format_command(*arguments: object) -> str:
    """Return the gump command with `arguments`, quoted so that it can be pasted into this platform's shell."""
    words = ["gump", *map(str, arguments)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def print_error(message: str) -> None:
    """Print `message` to stderr as an error."""
    Console(stderr=True).print(Text("Error: ", "bold red").append(_to_text(message)), soft_wrap=True)


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` under `title` and the column `headings`."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), title=_to_text(title), box=None)
    table.title_justify = "left"
    for row in rows:
        table.add_row(*map(_to_text, row))
    Console().print(table)


def print_summary(summary: Summary, per_slice: bool = False) -> None:
    """Print the mean scores of each class in `summary`, over its cases or, if `per_slice`, over their slices."""
    from gumpnet.evaluation.score_table import format_score_table

    print_table(*format_score_table(summary, per_slice))


class _TerminalReporter(Reporter):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task_ids: dict[str, TaskID] = {}

    def say(self, message: str) -> None:
        self._progress.console.print(_to_text(message), soft_wrap=True)

    def log_debug(self, message: str) -> None:
        if self._progress.disable:  # A batch job's log has no progress bar to show that the run is alive.
            self.say(message)

    def advance(self, task: str, fraction: float, detail: str = "") -> None:
        if task not in self._task_ids:
            self._task_ids[task] = self._progress.add_task(task, total=1, detail=detail)
        self._progress.update(self._task_ids[task], completed=fraction, detail=detail)


@contextmanager
def open_reporter() -> Generator[Reporter]:
    """Yield a reporter that prints messages, and shows progress bars on a terminal unless `IS_PROGRESS_HIDDEN`."""
    console = Console()
    is_disabled = IS_PROGRESS_HIDDEN.get() or not console.is_terminal
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=console, disable=is_disabled, refresh_per_second=2) as progress:
        yield _TerminalReporter(progress)
