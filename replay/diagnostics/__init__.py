"""Explain the mismatch between a sampler and a trainer."""

from replay.diagnostics.doctor.diagnosis import Diagnosis, Finding
from replay.diagnostics.doctor.examination import doctor

__all__ = ["Diagnosis", "Finding", "doctor"]
