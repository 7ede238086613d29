"""The `a3jax` command: it parses flags and calls the library."""
