"""Ranks several runs on each case, operator and family."""
