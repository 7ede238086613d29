"""Random draws. None has a gradient, in PyTorch or here."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import random

from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules.table import in_pytorchs_order, rules


@dataclasses.dataclass(frozen=True)
class Draw:
    """A rule that takes a key and its result's shape before the operator's arguments."""

    sample: Callable[..., jax.Array]

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        drawn = in_pytorchs_order(self.sample)(*arguments, **options)
        return drawn.holding(jax.lax.stop_gradient(drawn.array))


def _normal(key: jax.Array, shape: Any, mean: Any = 0.0, std: Any = 1.0, *_: Any) -> jax.Array:
    return mean + std * random.normal(key, shape, jnp.float32)


def _uniform(key: jax.Array, shape: Any, low: float = 0.0, high: float = 1.0) -> jax.Array:
    return random.uniform(key, shape, jnp.float32, low, high)


def _exponential(key: jax.Array, shape: Any, _: Any, rate: float = 1.0) -> jax.Array:
    # PyTorch never draws 0, and Gumbel noise takes the logarithm.
    return jnp.maximum(random.exponential(key, shape, jnp.float32), 2.0**-25) / rate


# The argument `_` gives only the shape.
_SAMPLERS = {
    "rand rand_like uniform": lambda key, shape, _, *limits: _uniform(key, shape, *limits),
    "randn randn_like normal_functional": lambda key, shape, _, *moments: _normal(key, shape, *moments),
    "normal": _normal,
    "exponential": _exponential,
    "bernoulli.default": lambda key, shape, chance: _uniform(key, shape) < chance,
    "bernoulli.p bernoulli.Tensor": lambda key, shape, _, chance: _uniform(key, shape) < chance,
    "randint.default": lambda key, shape, high, _: random.randint(key, shape, 0, high, "int32"),
    "randint.low": lambda key, shape, low, high, _: random.randint(key, shape, low, high, "int32"),
    "randint_like.default": lambda key, shape, _, high: random.randint(key, shape, 0, high, "int32"),
    "randint_like.low_dtype": lambda key, shape, _, low, high: random.randint(key, shape, low, high, "int32"),
    "randperm": lambda key, _, count: random.permutation(key, count),
}
rules(Draw, _SAMPLERS)
