"""A run, a comparison or a contest as one HTML page that needs no network."""

from orchestrator.analysis.html.comparison import comparison_page
from orchestrator.analysis.html.report import notice_page, report_page
from orchestrator.analysis.html.side_by_side import contest_page

__all__ = ["comparison_page", "contest_page", "notice_page", "report_page"]
