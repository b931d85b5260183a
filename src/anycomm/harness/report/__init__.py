"""Reports on saved results, and the regression gate. Only the page needs the `report` extra."""

from anycomm.harness.report._compare import Change, Comparison, compare
from anycomm.harness.report._read import Findings, read
from anycomm.harness.report._write import write_report

__all__ = ["Change", "Comparison", "Findings", "compare", "read", "write_report"]
