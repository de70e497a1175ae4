"""Runs a kernel with given launch settings, and reads and writes the table of them that `tune` makes."""
