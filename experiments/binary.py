"""What the binaries of `paper/` and `analyses/` share: models in, and a CSV file and a picture out."""

import dataclasses
import io
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

import a3jax
from a3jax.cli import options
from a3jax.cli.command import Flag
from a3jax.engine.hosts import Hosts
from a3jax.output import folders, tables
from a3jax.subjects import Subject
from experiments import launch, subjects

# A table's rows, and the results from which its picture is drawn.
Result = tuple[list[launch.Row], Any]


@dataclasses.dataclass(frozen=True)
class Binary:
    """A script that runs `measure` on the models that its flags name, and saves NAME.csv and NAME.png."""

    name: str
    measure: Callable[[list[Subject], flags.FlagValues], Result]
    draw: Callable[[Any], Any]
    own_flags: Mapping[str, Flag]
    default_out: str = "runs/analyses"

    def define_flags(self, values: flags.FlagValues) -> None:
        subjects.define_flags(values)
        flags.DEFINE_string("out", self.default_out, "A folder or a URL for the results.", flag_values=values)
        options.define(self.own_flags, values)

    def run(self, values: flags.FlagValues) -> None:
        chosen, folder = subjects.chosen(values), folders.as_folder(values.out)
        if not Hosts().leads:
            self.measure(chosen, values)
            return
        with folders.locked(folder):
            pass  # a bad folder shows now, and not after the work
        rows, results = self.measure(chosen, values)
        tables.write_csv(folder / f"{self.name}.csv", rows)
        self.draw(results).savefig(picture := io.BytesIO(), format="png")
        (folder / f"{self.name}.png").write_bytes(picture.getvalue())
        print(tables.markdown({key: cell for key, cell in row.items() if key != "error"} for row in rows))
        print(f"Saved {folder / self.name}.csv and .png")
        if errors := {f"{row['model']}: {row['error']}": None for row in rows if row.get("error")}:
            raise a3jax.InputError("\n  ".join(["These have results missing:", *errors]))

    def launch(self) -> None:
        self.define_flags(flags.FLAGS)
        launch.run(lambda: self.run(flags.FLAGS))
