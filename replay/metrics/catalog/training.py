"""Keys reported by the trainer and its samplers."""

from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = ()
