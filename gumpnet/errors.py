"""Errors whose message is meant for the user."""

from collections.abc import Sequence


class GumpError(Exception):
    """An input was rejected. The message names the file, the cause and the remedy."""


class UsageError(GumpError):
    """The arguments are invalid, regardless of the contents of any file."""


def raise_if_errors(errors: Sequence[str], source: object) -> None:
    """Raise one `GumpError` that lists all `errors` of `source`, so that the user can fix them in one pass."""
    if errors:
        summary = "1 error" if len(errors) == 1 else f"{len(errors)} errors"
        raise GumpError("\n".join([f"{source} has {summary}:", *(f"  - {error}" for error in errors)]))
