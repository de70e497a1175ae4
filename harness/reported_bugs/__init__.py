"""Kernel bugs from public reports, each rewritten for one aten operator beside its fixed twin."""
