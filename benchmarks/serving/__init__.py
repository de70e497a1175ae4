"""The sandbox, and the HTTP service under load."""
