"""Judges generated solutions on a pool that stays up: `Evaluator`, `evaluate` and `serve`."""
