"""Keys reported by `score`."""

from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = ()
