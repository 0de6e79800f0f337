"""Keys that compare the sampler with the trainer."""

from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = ()
