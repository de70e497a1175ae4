"""Compares a run with its baseline or with the accepted levels, and tells regressions from noise."""
