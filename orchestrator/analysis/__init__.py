"""Reads the lake and says what it shows. Imports neither torch nor Ray."""
