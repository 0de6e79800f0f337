"""Explain the mismatch between a sampler and a trainer."""

from replay.diagnostics.doctor.diagnosis import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding"]
