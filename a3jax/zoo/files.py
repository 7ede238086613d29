from a3jax.zoo.loading import checkpoint_paths

__all__ = ["checkpoint_paths"]
