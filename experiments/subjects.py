"""The flags with which an experiment names its models, each with its data and threat model.

--model=demo
--model=Carmon2019Unlabeled --model='Wu2020Adversarial --dataset=cifar100'
--model=wrn-28-10 --checkpoint='runs/*.pt' --dataset=cifar10 --eps=8/255
--model=my_package.nets:load --data=test.npz --eps=0.1
--model=mnist_wk17a --model='cifar10_cnn_a_adv --n=200'    with --reference_dir
--model=reference                                          all six reference models
"""

import dataclasses
import re
from pathlib import Path

from absl import flags

import a3jax
from a3jax.cli import options
from a3jax.cli import subjects as named
from a3jax.subjects import Subject
from experiments import reference


def define_flags(values: flags.FlagValues) -> None:
    options.define(named.FLAGS, values)
    text = "The folder from which a reference model without --checkpoint gets its weights and data."
    flags.DEFINE_string("reference_dir", reference.default_folder(), text, flag_values=values)


def chosen(values: flags.FlagValues) -> list[Subject]:
    """The models that the flags name, not yet loaded. With no --model, the demo's."""

    def defaults(given: named.Settings) -> named.Settings:
        if given["model"] not in reference.MODELS or "checkpoint" in given:
            return named.demo_defaults(given)
        return _reference_defaults(given, values.reference_dir)

    lines = []
    for line in values.model or ["demo"]:
        everything = re.fullmatch(r"reference(\s.*)?", line)
        lines += [name + (everything[1] or "") for name in reference.MODELS] if everything else [line]
    return [_credited(subject, values.reference_dir) for subject in named.from_flags(values, lines, defaults)]


def _reference_defaults(given: named.Settings, folder: str) -> named.Settings:
    name = given["model"]
    checkpoint = _reference_checkpoint(name, folder)
    if checkpoint is None:
        raise a3jax.InputError(
            f"{name} needs its weights: give --checkpoint, or a --reference_dir that holds models/{name}.pt."
        )
    data = Path(folder, "data", f"{reference.dataset_of(name)}_test.npz")
    return {"checkpoint": str(checkpoint), **named.fill_in(given, str(data), reference.MODELS[name])}


def _reference_checkpoint(name: str, folder: str) -> Path | None:
    return next(Path(folder, "models").expanduser().absolute().glob(f"{name}.*"), None) if folder else None


def _credited(subject: Subject, folder: str) -> Subject:
    """Links a reference model to its published figures, but only if it has its own published weights."""
    name = subject.source["model"]
    if name in reference.MODELS and subject.source["checkpoint"] == str(_reference_checkpoint(name, folder)):
        return dataclasses.replace(subject, published_as=(reference.dataset_of(name), name))
    return subject
