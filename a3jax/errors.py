"""The one exception for refusals."""


class InputError(ValueError):
    """Something handed to a3jax can't be used. The text names the cause and the remedy."""
