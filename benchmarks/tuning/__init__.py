"""How fast `tune` is, and how good its results are."""
