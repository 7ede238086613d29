"""A user's model, traced and on the devices, and the passes that give its verdicts.

`verdict.py` explains the *authority*, which has the last word, and the cheaper *stand-in* for it.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.core import keys
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError, first_line
from a3jax.core.goal import Goal
from a3jax.core.outputs import OutputLayout
from a3jax.engine import batches
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable, Types
from a3jax.engine.verdict import StandIn, Verdict
from a3jax.transforms import jaxprs, jumps, tracing
from a3jax.transforms.gradients import heads, routes, surrogates
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.speed import precision
from a3jax.transforms.speed.precision import Precision
from a3jax.transforms.tracing import KEY_TYPE, Program

T = TypeVar("T")

VERDICT_DRAWS = 100  # the keys behind each verdict on a randomised model
FIXED_KEY = keys.stream(0, "model")
# With a stand-in, the authority gets only a few points at a time, so a larger batch would be mostly padding.
_CLOSE_CALL_BATCH = 4


class ModuleUse(enum.Enum):
    """What the search takes from a PyTorch module, and not from its translation."""

    NOTHING = enum.auto()
    LOGITS = enum.auto()
    EVERYTHING = enum.auto()


class TracedModel:
    """A classifier, traced for images of one shape.

    Args:
        exact: Whether the authority is to give every verdict. If not, call `appoint_stand_in`.
        whole_output: Whether its outputs are for a goal function, which makes two classes of them. That
            function may jump or magnify any error, so the authority then gives every verdict.

    Attributes:
        program: The model at the verdict's batch size.
        original: The user's PyTorch module, if there is one. It is then the authority.
        meter: Counts the passes for which the caller gives no other meter.
    """

    output_layout: OutputLayout  # set only with `whole_output`

    def __init__(
        self,
        classifier: Classifier,
        image_shape: tuple[int, ...],
        seed: int,
        *,
        exact: bool = True,
        whole_output: bool = False,
    ) -> None:
        self.original = original = classifier.original
        if original:
            classifier = dataclasses.replace(classifier, apply=original.for_evaluation())
        self.classifier, self.image_shape, self.seed = classifier, image_shape, seed
        self.verdict_draws = VERDICT_DRAWS if classifier.stochastic else 1
        self.meter, self._notes = Meter(), list(classifier.notes)
        self.module_use = ModuleUse.NOTHING
        if original and not original.is_translated:
            self.module_use = ModuleUse.EVERYTHING
        self.devices = Devices.local()
        self.verdict_size = self.devices.platform.verdict_batch
        self._on_device: dict[int, tuple[Any, jax.Array]] = {}
        self._variants: dict[int, tuple[Program, list[jax.Array]]] = {}
        self._stand_in: StandIn | None = None

        self.program, weights = self._trace(self.verdict_size)
        self.whole_output, self.gradient_error = whole_output, self.program.gradient_error
        self.classes = 2 if whole_output else self.program.classes
        offers_tf32 = Precision.TF32 in self.devices.platform.precisions
        needs_authority = exact or whole_output or classifier.stochastic
        self.wants_stand_in = offers_tf32 and not (needs_authority or self.can_jump)
        # The authority's batch for a few points, and its program and weights at each size.
        self.authority_size = _CLOSE_CALL_BATCH if self.wants_stand_in else self.verdict_size
        self._exact = {self.verdict_size: (self.program, weights)}
        if self.wants_stand_in and not original:
            self._exact[self.authority_size] = self._trace(self.authority_size)
        if len(self.devices) > 1 and not original:
            self._keep_to_one_device_if_needed()
        if self.wants_stand_in:
            self._executable(self.program, Precision.TF32).start_compiling()
        if not original:
            self._executable(self._exact[self.authority_size][0]).start_compiling()
        self.weights = self._put(weights)

    @property
    def notes(self) -> list[str]:
        """The remarks on this model that the report should make."""
        notes = [*self._notes, *(self.original.late_notes if self.original else [])]
        authority = "the PyTorch module" if self.original else "a float32 pass"
        if self._stand_in and self._stand_in.objection:
            notes.append(f"{self._stand_in.objection} So {authority} gave every verdict.")
        elif self._stand_in:
            trusted = "A TF32 pass gave the verdicts that its measured error left in no doubt"
            notes.append(f"{trusted}, and {authority} gave the rest.")
        return notes

    def distrust_translation(self, evidence: str, has_same_margins: bool, has_guide: bool) -> None:
        """Makes the search rely on the PyTorch module where it can, as the translation differs from it.

        `evidence` opens the report's note. `has_guide` says whether a surrogate model gives the gradients.
        """
        assert self.original is not None
        if self._stand_in and not self._stand_in.objection:
            self._stand_in.objection = "The translation can't stand in for a module that it differs from."
        if not (self.can_jump or has_guide):
            self.module_use, self.cut = ModuleUse.EVERYTHING, None
            self.add_note(f"{evidence} So the search ran in PyTorch, without surrogate gradients.")
        elif self.original.is_on_host == self.devices.are_cpus and has_same_margins:
            self.module_use = ModuleUse.LOGITS
            self.add_note(
                f"{evidence} So the search took its logits from the module. Rounding at a step can do this."
            )
        else:  # a module on the CPU would hold an accelerator up at every step
            self.add_note(f"{evidence} Rounding can do that at a step. Every verdict is the module's own.")

    def add_note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    @property
    def can_jump(self) -> bool:
        """Whether a small rounding error can move its outputs far."""
        return bool(self.original and self.original.coarse_rounding) or jumps.can_jump(self.program)

    def appoint_stand_in(self, sample: np.ndarray, outputs: np.ndarray, probabilities: bool) -> None:
        """Lets a TF32 pass stand in. Its error is measured on `sample`, against the authority's `outputs`."""
        if not self.cut_keeps_margins(probabilities):
            self.authority_size = self.verdict_size  # the head hides how far the logits behind it moved
            return

        def rough(points: np.ndarray, meter: Meter) -> np.ndarray:
            return self._outputs(points, meter, self.verdict_size, Precision.TF32)[0]

        def authority(points: np.ndarray, meter: Meter) -> np.ndarray:
            return self._outputs(points, meter, _CLOSE_CALL_BATCH)[0]

        size = self.verdict_size * len(self.devices)
        self.meter.charge(Passes(math.ceil(len(sample) / size) * size), needed=Passes())
        self._stand_in = StandIn(rough, authority, sample, outputs, probabilities)

    @property
    def has_unsafe_verdicts(self) -> bool:
        """Whether the stand-in proved unreliable after it had given verdicts alone, which voids those."""
        return bool(self._stand_in and self._stand_in.objection and self._stand_in.was_trusted)

    def dismiss_stand_in(self) -> None:
        """From now on the authority gives every verdict, as it must on all hosts if it does on one."""
        if self._stand_in:
            self._stand_in.objection = self._stand_in.objection or "A TF32 pass was wrong on another host."
            self._stand_in.was_trusted = False

    def verdict(
        self,
        images: np.ndarray,
        goal: Goal | np.ndarray,
        meter: Meter | None = None,
        from_search: bool = False,
    ) -> Verdict:
        """Asks the user's model whether these points meet the goal. Bare labels mean any wrong class.

        With `from_search`, a stand-in may dismiss most near misses by itself. At worst that loses a witness
        which would not hold under TF32.
        """
        goal, meter = goal if isinstance(goal, Goal) else Goal(goal), meter or self.meter
        if self._stand_in and (rough := self._stand_in.verdict(images, goal, meter, from_search)):
            return rough
        verdict = Verdict.of(self._outputs(images, meter, self.verdict_size), goal)
        if self._stand_in:
            return verdict._replace(doubt=self._stand_in.doubt(verdict.outputs))
        if self.original and (spacing := self.original.coarse_rounding):
            return verdict._replace(doubt=np.float32(2 * spacing) * verdict.sizes(goal, False))
        return verdict

    def outputs(
        self, images: np.ndarray, meter: Meter | None = None, *, retrace: bool = False, same_key: bool = False
    ) -> np.ndarray:
        """The authority's outputs, shaped (draws, images, classes). `retrace` traces the model anew."""
        size = self.authority_size if len(images) <= 2 * self.verdict_size else self.verdict_size
        return self._outputs(images, meter or self.meter, size, retrace=retrace, same_key=same_key)

    def key(self, meter: Meter) -> np.ndarray:
        """The model's random key for the pass that `meter` has just counted."""
        return meter.key(self.seed) if self.classifier.stochastic else FIXED_KEY

    def at_size(self, size: int) -> tuple[Program, list[jax.Array]]:
        """The program up to the `cut`, and its weights, for a batch of this size on each device."""
        if size not in self._variants:
            try:
                jaxpr, weights = tracing.trace(self.classifier, (size, *self.image_shape))
            except Exception as error:  # the user's code can raise anything
                raise failure_on_other_sizes(self.verdict_size, error) from error
            jaxpr = jaxpr if self.cut is None else heads.without_head(jaxpr, self.cut)
            program = tracing.variant(self.program, jaxpr, f"{size} {self.cut}")
            self._variants[size] = program, self._put(weights)
        return self._variants[size]

    @functools.cached_property
    def cut(self) -> int | None:
        """Where the search cuts the model short to get at its logits, or None if it runs the whole model.

        What is cut off is the *head*: last operations that flatten the margins, such as a softmax. The number
        is from `heads.find`. It is 0 for the last possible cut, and -1 for a final sigmoid.
        """
        if self.whole_output:
            return None
        try:
            return heads.find(self.program, self.weights, FIXED_KEY)
        except Exception as error:  # the model can hold any operation
            self.add_note(f"The model's last operations could not be examined ({first_line(error)}).")
            return None

    def cut_keeps_margins(self, probabilities: bool) -> bool:
        """Whether margins at the cut are in the verdict's units. The logarithm undoes a final softmax."""
        return self.cut is None or (probabilities and self.cut <= 0)

    @functools.cached_property
    def surrogates(self) -> frozenset[str]:
        """The operations that can get a surrogate gradient."""
        if self.module_use is ModuleUse.EVERYTHING:
            return frozenset()
        return self._examine(surrogates.replaced, "The model has no surrogate gradient", frozenset())

    @functools.cached_property
    def choices(self) -> routes.Survey:
        """The model's hard choices, such as a gate's argmax."""
        if self.module_use is ModuleUse.EVERYTHING:
            chooses = self.original is not None and self.original.makes_hard_choices()
            return routes.Survey(blind=frozenset(["an index or a branch in PyTorch"] if chooses else []))
        failure = "The model could not be searched for hard choices"
        return self._examine(routes.survey, failure, routes.Survey())

    @property
    def draws_numbers(self) -> bool:
        return any(e.primitive.name.startswith("random_bits") for e in jaxprs.equations(self.program.jaxpr))

    def _examine(self, examine: Callable[[Any], T], failure: str, default: T) -> T:
        """What `examine` finds in the search's jaxpr. If it fails, that is noted and `default` returned."""
        program = self.program if self.cut is None else self.at_size(self.verdict_size)[0]
        try:
            return _examined(program, examine)
        except Exception as error:  # the model can hold any operation
            self.add_note(f"{failure} ({first_line(error)}).")
            return default

    def _outputs(
        self,
        points: np.ndarray,
        meter: Meter,
        size: int,
        products: Precision = Precision.FLOAT32,
        retrace: bool = False,
        same_key: bool = False,
    ) -> np.ndarray:
        """Runs the model in batches of `size`. With `products` in float32, this is the authority's pass.

        Every batch is padded to the full size, so that no point's result depends on the others.
        """
        module = self.original if products is Precision.FLOAT32 else None
        if module is None:
            program, weights = self._trace(size) if retrace else self._exact[size]
            executable, weights = self._executable(program, products), self._put(weights)

        def run(batch: np.ndarray) -> Any:
            meter.charge(Passes(len(batch) * self.verdict_draws))
            key = FIXED_KEY if same_key else self.key(meter)
            if module is None:
                return executable((weights, key), batch)
            return module.outputs(batch, seed_of(key), self.verdict_draws).swapaxes(0, 1)

        return batches.in_batches(run, size if module else size * len(self.devices), points).swapaxes(0, 1)

    def _executable(self, program: Program, products: Precision = Precision.FLOAT32) -> Executable:
        return _compile_verdict(program, self.devices, self.verdict_draws, products)

    def _trace(self, size: int) -> tuple[Program, list[Any]]:
        jaxpr, weights = tracing.trace(self.classifier, (size, *self.image_shape))
        if size == self.verdict_size:
            return tracing.make_program(jaxpr), weights
        with outside_mesh():  # only the forward pass of this one is run
            name = tracing.signature_of(core.ClosedJaxpr(jaxpr, []))
        return tracing.variant(self.program, jaxpr, name), weights

    def _keep_to_one_device_if_needed(self) -> None:
        try:
            self._executable(self._exact[self.authority_size][0]).on(self.devices)
        except (ValueError, TypeError, NotImplementedError) as error:
            self.add_note(
                f"The evaluation used one of {len(self.devices)} devices, because the model can't be copied "
                f"to each. It may place arrays by itself. ({first_line(error)})"
            )
            self.devices = self.devices.only(self.devices.members[0])

    def _put(self, weights: list[Any]) -> list[jax.Array]:
        """The weights on the devices that run the attack, copied once for all batch sizes."""
        for weight in weights:
            if id(weight) not in self._on_device:
                self._on_device[id(weight)] = weight, self.devices.replicate(weight)
        return [self._on_device[id(weight)][1] for weight in weights]


@tracing.cached_by_program
@outside_mesh()
def _examined(program: Program, examine: Callable[[Any], T]) -> T:
    return examine(program.jaxpr)


def failure_on_other_sizes(working_size: int, error: Exception) -> InputError:
    return InputError(
        f"The model works on a batch of {working_size} but not on every other size: {first_line(error)}\n"
        "Look for a fixed batch size, or a squeeze() that drops a batch axis of length 1."
    )


def over_draws(function: Any, key: jax.Array, draws: int) -> Any:
    """`function(key)` for so many keys, stacked on a first axis."""
    return jax.lax.map(lambda n: function(jax.random.key_data(keys.fold(key, step=n))), jnp.arange(draws))


def seed_of(key: Any, draw: int = 0) -> int:
    """PyTorch's seed for a key."""
    return int.from_bytes(np.asarray(key).tobytes() + draw.to_bytes(4))


@tracing.cached_by_program
def _compile_verdict(program: Program, devices: Devices, draws: int, products: Precision) -> Executable:
    def verdict(shared: Any, images: jax.Array) -> jax.Array:
        weights, key = shared
        model = precision.lowered(program, products, images.shape, emulate=devices.are_cpus)
        if draws == 1:
            return model(weights, images, key)[:, None]
        outputs = over_draws(functools.partial(model, weights, images), devices.own_key(key), draws)
        return outputs.swapaxes(0, 1)

    weights, images = Types.of(list(program.weights)).tree(), Types.of(program.images).tree(len(devices))
    return Executable(verdict, devices, None, (weights, KEY_TYPE), images)
