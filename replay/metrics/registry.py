"""Every key that the toolkit reports. The docs and the dashboards are generated from here."""

from fnmatch import fnmatchcase

from replay.metrics.catalog import loss, mismatch, routing, scoring, training
from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = (*mismatch.ENTRIES, *scoring.ENTRIES, *routing.ENTRIES, *loss.ENTRIES, *training.ENTRIES)
REGISTRY: dict[str, Entry] = {entry.key: entry for entry in ENTRIES}


def describe(key: str) -> Entry | None:
    """The entry of a reported key, such as `mismatch/k1` or `routing/disagreement/layer_03`."""
    if key in REGISTRY:
        return REGISTRY[key]
    families = [entry for entry in ENTRIES if "*" in entry.key and fnmatchcase(key, entry.key)]
    return max(families, key=lambda entry: len(entry.key), default=None)
