"""What a run would ask of an accelerator, counted on a CPU that acts as one."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import flags

from a3jax.engine import platform
from a3jax.engine.executable import Executable
from a3jax.transforms import jaxprs
from experiments import launch, reference
from experiments.reference import Setting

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


@dataclasses.dataclass
class Traffic:
    """Counts the calls of each program, and the bytes that cross between the host and the device."""

    calls: collections.Counter[Executable] = dataclasses.field(default_factory=collections.Counter)
    bytes_up: int = 0
    bytes_down: int = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        def up(arguments: Any) -> None:
            self.bytes_up += sum(x.nbytes for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray))

        def down(arguments: Any) -> None:
            self.bytes_down += arguments[0].nbytes if isinstance(arguments[0], jax.Array) else 0

        def launched(arguments: Any) -> None:
            self.calls[arguments[0]] += 1
            up(arguments[1:])

        watched = [
            (Executable, "__call__", launched),
            (jax, "device_put", up),
            (np, "asarray", down),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, count in watched:
                stack.enter_context(mock.patch.object(owner, name, _counted(getattr(owner, name), count)))
            yield

    def rows(self) -> collections.Counter[tuple[int, str, bool]]:
        """The rows that went through the model, by batch size, precision and whether they took a gradient."""
        rows: collections.Counter[tuple[int, str, bool]] = collections.Counter()
        for executable, calls in self.calls.items():
            traced = executable.trace()
            equations = list(jaxprs.equations(traced.jaxpr))
            if executable.role != "weights" and any(e.primitive.name in jaxprs.PRODUCTS for e in equations):
                size = len(jax.tree.leaves(executable.types[1])[0])
                bits = {
                    e.params["mantissa_bits"] for e in equations if e.primitive.name == "reduce_precision"
                }
                precision = "bfloat16" if 7 in bits else "tf32" if bits else "float32"
                gradient = getattr(traced.out_info, "gradient", None) is not None
                rows[size, precision, gradient] += size * calls
        return rows


def _counted(function: Callable[..., Any], count: Callable[[Any], None]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        count(arguments)
        return function(*arguments, **options)

    return call


def measure(setting: Setting, folder: Path, attack: str) -> dict[str, Any]:
    traffic = Traffic()
    with platform.acting_as(platform.ACCELERATOR), traffic.counting():
        report = setting.evaluate(folder, attack=attack)
    rows = traffic.rows()
    useful = report.backward_passes - (report.padding_gradients or 0)
    weighted = sum(COSTS[precision, gradient] * count for (_, precision, gradient), count in rows.items())
    return {
        "Attack": attack,
        "Robust": report.robust_count,
        "Useful gradients": useful,
        "Useful rows": f"{1 - report.padding_passes / report.forward_passes:.1%}",
        "Cost of a useful gradient": f"{weighted / useful:.2f}",
        "Bytes, in test sets": f"{(traffic.bytes_up + traffic.bytes_down) / report.adversarial.nbytes:.1f}",
        "Programs": len(traffic.calls),
        "Rows": ", ".join(
            f"{count:,} {'gradient' if gradient else 'forward'} at {size} in {precision}"
            for (size, precision, gradient), count in rows.most_common()
        ),
    }


def main(_: list[str]) -> None:
    setting, folder = Setting.parse(FLAGS.setting), Path(FLAGS.reference_dir)
    reference.tabulate((measure(setting, folder, attack) for attack in FLAGS.attacks), FLAGS.out)


if __name__ == "__main__":
    reference.define_flags()
    flags.DEFINE_string("setting", "cifar10_cnn_a_adv:Linf:2/255:10000", "model:norm:eps:n.")
    flags.DEFINE_list("attacks", ["a3-plus", "a3"], "One row for each.")
    launch.run(main)
