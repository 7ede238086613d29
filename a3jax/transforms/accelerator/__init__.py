"""Faster forms of a model's operations for GPUs and TPUs."""
