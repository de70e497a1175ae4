"""Real models: their captured cases, their profiler traces and their steps under `apply`."""
