"""Programs that measure a3jax and compare it with other implementations."""
