"""Test sets: the standard ones by name, and your own from files. Each loader returns images and labels."""

from a3jax.data.loading import CORRUPTIONS, SEVERITIES, load_corrupted, load_dataset, load_files, load_npz
from a3jax.data.pictures import Labelled, LazyImages

__all__ = [
    "CORRUPTIONS",
    "SEVERITIES",
    "Labelled",
    "LazyImages",
    "load_corrupted",
    "load_dataset",
    "load_files",
    "load_npz",
]
