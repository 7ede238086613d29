"""Takes an evaluation from its clean pass to its report."""
