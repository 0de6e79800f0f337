"""Keys that say what the loss did."""

from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = ()
