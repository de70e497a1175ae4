"""Starts the kernels with little host time, by recording a launch plan for each layout."""
