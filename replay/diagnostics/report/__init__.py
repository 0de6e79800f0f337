"""One self-contained HTML file about training runs, or about a diagnosis."""

from replay.diagnostics.report.pages import write_doctor_report, write_report

__all__ = ["write_doctor_report", "write_report"]
