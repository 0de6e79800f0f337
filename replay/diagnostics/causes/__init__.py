"""The doctor: find the cause of a mismatch between sampler and trainer."""
