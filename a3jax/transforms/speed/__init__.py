"""Faster forms of a model for the search. None of them can change a verdict."""
