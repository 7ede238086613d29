"""Reads and refuses an evaluation's arguments, once and before any work."""
