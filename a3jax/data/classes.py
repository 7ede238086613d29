from a3jax.data.text import composed

__all__ = ["composed"]
