"""Explain the mismatch between a sampler and a trainer."""

from replay.diagnostics.causes.examination import doctor
from replay.diagnostics.diagnosis import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "doctor"]
