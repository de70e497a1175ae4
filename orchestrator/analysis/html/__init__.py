"""A run or a comparison as one HTML page that needs no network. The only code that imports matplotlib."""

from orchestrator.analysis.html.comparison import comparison_page
from orchestrator.analysis.html.report import notice_page, report_page

__all__ = ["comparison_page", "notice_page", "report_page"]
