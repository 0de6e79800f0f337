"""The registry's entries: one module for each part of the toolkit that reports metrics."""
