"""A run, a comparison or a leaderboard as one HTML page that needs no network."""

from orchestrator.analysis.export.html.comparison import comparison_page
from orchestrator.analysis.export.html.leaderboard import leaderboard_page
from orchestrator.analysis.export.html.report import notice_page, report_page

__all__ = ["comparison_page", "leaderboard_page", "notice_page", "report_page"]
