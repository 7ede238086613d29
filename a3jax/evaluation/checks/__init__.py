"""Looks for reasons to distrust a figure."""
