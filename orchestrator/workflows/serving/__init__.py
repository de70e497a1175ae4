"""The HTTP service: an evaluator behind a token and a bounded queue."""
