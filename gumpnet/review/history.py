"""Which entries of a journal a tab may undo and redo: its own, and then those of tabs that are closed."""

import math
import time
from collections.abc import Iterable

from gumpnet.review.journal import Entry, Journal

# A browser that crashes sends no notice. A background tab still polls once a minute.
_TAB_TIMEOUT_S = 300


class TabRegistry:
    """Tracks which browser tabs are open, by their ids."""

    def __init__(self) -> None:
        self._last_request_s: dict[str | None, float] = {None: -math.inf}

    def record_request(self, tab_id: str) -> None:
        """Record that the tab `tab_id` is open."""
        self._last_request_s[tab_id] = time.monotonic()

    def close_tab(self, tab_id: str) -> None:
        """Record that the tab `tab_id` was closed."""
        self._last_request_s[tab_id] = -math.inf

    def register_authors(self, journal: Journal, *, are_open: bool) -> None:
        """Register the unknown authors of `journal`, which are tabs of an earlier server or of a concurrent one."""
        for entry in (*journal.entries, *journal.undone):
            self._last_request_s.setdefault(entry.tab, time.monotonic() if are_open else -math.inf)

    def filter_entries(self, entries: Iterable[Entry], tab_id: str) -> list[Entry]:
        """Return the `entries` that belong to `tab_id` or to a closed tab."""
        expiry_s = time.monotonic() - _TAB_TIMEOUT_S
        return [e for e in entries if e.tab == tab_id or self._last_request_s.get(e.tab, -math.inf) < expiry_s]

    def find_undo_entry(self, journal: Journal, tab_id: str) -> Entry | None:
        """Return the entry of `journal` that Undo reverts in the tab `tab_id`, if any."""
        entries = reversed(self.filter_entries(journal.entries, tab_id))
        return max(entries, key=lambda entry: (entry.tab == tab_id, entry.sequence), default=None)

    def find_redo_entry(self, journal: Journal, tab_id: str) -> Entry | None:
        """Return the entry of `journal` that Redo reapplies in the tab `tab_id`, if any."""
        return next(reversed(self.filter_entries(journal.undone, tab_id)), None)
