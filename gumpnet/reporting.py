"""Progress and log messages from the library to its caller. Only the command line prints."""


class Reporter:
    """A reporter that discards everything. Subclass it to show or record progress."""

    def say(self, message: str) -> None:
        """Report `message` to the user."""

    def log_debug(self, message: str) -> None:
        """Record `message` in a log only, because it is too frequent for a terminal."""

    def advance(self, task: str, fraction: float, detail: str = "") -> None:
        """Report that `fraction` (0 to 1) of `task` is complete, with an optional `detail` text."""


NULL_REPORTER = Reporter()
