"""Keys reported by forcing or recording routes."""

from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = ()
