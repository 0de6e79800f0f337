"""One self-contained HTML file about training runs, or about a diagnosis."""

from replay.diagnostics.report.doctor_page import write_doctor_report
from replay.diagnostics.report.training_page import write_report

__all__ = ["write_doctor_report", "write_report"]
