"""Which worker runs what, what killed one, and how long the rest will take. Nothing here does I/O."""
