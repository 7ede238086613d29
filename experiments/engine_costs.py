"""What a run would ask of an accelerator, counted on a CPU that acts as one."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import flags

from a3jax.engine import platform
from a3jax.engine.executable import Executable
from a3jax.transforms import jaxprs
from experiments import launch, reference

FLAGS = flags.FLAGS
# The rough cost of a row on a WRN-28-10 and an H100, by its precision and whether it takes a gradient.
COSTS = {
    ("bfloat16", True): 1,
    ("bfloat16", False): 0.4,
    ("tf32", True): 2,
    ("tf32", False): 0.8,
    ("float32", True): 17,
    ("float32", False): 7,
}


class Traffic:
    """Counts the calls of each program, and the bytes that cross between the host and the device."""

    def __init__(self) -> None:
        self.calls = collections.Counter[Executable]()
        self.bytes_moved = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        def up(arguments: Any) -> None:
            self.bytes_moved += sum(x.nbytes for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray))

        def down(arguments: Any) -> None:
            self.bytes_moved += arguments[0].nbytes if isinstance(arguments[0], jax.Array) else 0

        def launched(arguments: Any) -> None:
            self.calls[arguments[0]] += 1
            up(arguments[1:])

        with (
            _watched(Executable, "__call__", launched),
            _watched(jax, "device_put", up),
            _watched(np, "asarray", down),
        ):
            yield

    def rows(self) -> collections.Counter[tuple[int, str, bool]]:
        """The rows that went through the model, by batch size, precision and whether they took a gradient."""
        rows: collections.Counter[tuple[int, str, bool]] = collections.Counter()
        for executable, calls in self.calls.items():
            traced = executable.trace()
            equations = list(jaxprs.equations(traced.jaxpr))
            has_products = any(e.primitive.name in jaxprs.PRODUCTS for e in equations)
            if executable.role == "weights" or not has_products:
                continue
            # A CPU acts out a precision by rounding. bfloat16 keeps 7 bits of the mantissa.
            bits = {e.params["mantissa_bits"] for e in equations if e.primitive.name == "reduce_precision"}
            precision = "bfloat16" if 7 in bits else "tf32" if bits else "float32"
            size = len(jax.tree.leaves(executable.types[1])[0])
            gradient = getattr(traced.out_info, "gradient", None) is not None
            rows[size, precision, gradient] += size * calls
        return rows


def _watched(owner: Any, name: str, count: Callable[[Any], None]) -> Any:
    """Returns a context in which `count` is shown the arguments of each call of `owner.name`."""
    function = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        count(arguments)
        return function(*arguments, **options)

    return mock.patch.object(owner, name, call)


def measure(attack: str) -> launch.Row:
    traffic = Traffic()
    with platform.acting_as(platform.ACCELERATOR), traffic.counting():
        report = reference.Setting.parse(FLAGS.setting).evaluate(attack=attack)
    useful = report.backward_passes - (report.padding_gradients or 0)
    weighted = sum(COSTS[precision, gradient] * n for (_, precision, gradient), n in traffic.rows().items())
    return {
        "Attack": attack,
        "Robust": report.robust_count,
        "Useful rows": f"{1 - report.padding_passes / report.forward_passes:.1%}",
        "Cost of a useful gradient": f"{weighted / useful:.2f}",
        "Bytes, in test sets": f"{traffic.bytes_moved / report.adversarial.nbytes:.1f}",
    }


if __name__ == "__main__":
    flags.DEFINE_string("setting", "cifar10_cnn_a_adv:Linf:2/255:10000", "model:norm:eps:n.")
    flags.DEFINE_list("attacks", ["a3-plus", "a3"], "One row for each.")
    launch.tabulate(lambda: map(measure, FLAGS.attacks))
