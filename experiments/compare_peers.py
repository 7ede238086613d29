"""Sets our A3 or AutoAttack beside the results of its authors' code, on the same images."""

import csv
from collections.abc import Iterator

from absl import flags

from experiments import launch, reference

FLAGS = flags.FLAGS


def rows() -> Iterator[launch.Row]:
    for peer in csv.DictReader(reference.find("peers.csv").read_text("utf-8-sig").splitlines()):
        if peer["attack"] != FLAGS.peer or (FLAGS.models and peer["model"] not in FLAGS.models):
            continue
        setting = reference.Setting(peer["model"], peer["norm"], peer["eps"], int(peer["n"]))
        for seed in FLAGS.seeds:
            report = setting.evaluate(attack=FLAGS.attack or FLAGS.peer, seed=int(seed))
            yield {
                "Model": setting.model,
                "Threat": f"{setting.norm} {setting.eps}",
                "n": setting.n,
                "Seed": seed,
                "Robust": report.robust_count,
                "The original's robust": int(peer["robust"]),
                "Cost": reference.cost(report),
                "The original's cost": (int(peer["forward"]) + int(peer["backward"])) // 2,
            }


if __name__ == "__main__":
    flags.DEFINE_enum("peer", "a3", ["a3", "autoattack"], "Whose rows to run.")
    flags.DEFINE_list("models", [], "Only these reference models.")
    flags.DEFINE_string("attack", None, "Our attack. By default, the peer's own.")
    flags.DEFINE_list("seeds", ["0"], "One run for each.")
    launch.tabulate(rows)
