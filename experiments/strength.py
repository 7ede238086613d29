"""An attack's robust counts and costs on the reference models, over several seeds."""

import contextlib
import json
import statistics
from collections.abc import Iterator

from absl import flags

from a3jax.engine import platform
from experiments import launch, reference

FLAGS = flags.FLAGS
SETTINGS = [
    "mnist_trades:Linf:0.3:1000",
    "mnist_madry_tiny:Linf:0.3:10000",
    "mnist_wk17a:Linf:0.1:10000",
    "mnist_wong_fgsm:Linf:0.3:10000",
    "mnist_bnn:Linf:0.1:200",
    "mnist_ddn_l2:L2:2.0:100",
    "cifar10_cnn_a_adv:Linf:2/255:10000",
    "cifar10_resnet3b2_bn:Linf:4/255:1000",
    "cifar10_resnet3b2_bn:L2:0.5:500",
    "cifar10_resnet20_pgd_at:Linf:8/255:500",
]


def measure(setting: reference.Setting) -> launch.Row:
    reports = [
        setting.evaluate(attack=FLAGS.attack, budget=FLAGS.budget, seed=int(seed)) for seed in FLAGS.seeds
    ]
    # These are the images that only a solver was known to break.
    hard = json.loads(reference.find("truth/hard_instances.json").read_bytes()).get(setting.model, {})
    same_threat = hard.get("norm") == setting.norm and hard.get("eps") == setting.radius
    solver_only = [image for image in hard.get("mip_unsafe", ()) if same_threat and image < setting.n]
    return {
        "Model": setting.model,
        "Threat": f"{setting.norm} {setting.eps}",
        "n": setting.n,
        "Robust": ", ".join(
            f"{r.robust_accuracy:.1%}" if r.stochastic else f"{r.robust_count:,}" for r in reports
        ),
        "Median cost": round(statistics.median(map(reference.cost, reports))),
        "Cut short": sum(bool(r.cut_short) for r in reports),
        "Solver-only broken": ", ".join(str((~r.robust[solver_only]).sum()) for r in reports if solver_only),
        "Precision": reports[0].precision,
    }


def rows() -> Iterator[launch.Row]:
    with platform.acting_as(platform.ACCELERATOR) if FLAGS.as_accelerator else contextlib.nullcontext():
        yield from map(measure, [reference.Setting.parse(text) for text in FLAGS.settings])


if __name__ == "__main__":
    flags.DEFINE_list("settings", SETTINGS, "Each is model:norm:eps:n.")
    flags.DEFINE_string("attack", "a3-plus", "The attack.")
    flags.DEFINE_float("budget", None, "The most gradients for each image.")
    flags.DEFINE_list("seeds", ["0", "1", "2"], "One run for each.")
    flags.DEFINE_boolean("as_accelerator", False, "Use an accelerator's batch sizes and rounding on a CPU.")
    launch.tabulate(rows)
