"""A third set of kernel bugs from public reports, which shares no report with the other two."""
