"""Finds a user's kernels, sends their sources to workers, and imports and builds them there."""
