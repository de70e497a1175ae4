"""A fourth set of kernel bugs from public reports, which shares no report with the others."""
