"""The only Ray code. Import `cluster` first: Ray reads some of its settings as it is imported."""
