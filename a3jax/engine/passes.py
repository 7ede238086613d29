"""The programs behind the search's passes.

Most run the traced model, rewritten for the hardware. The last few read a PyTorch module's results instead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from a3jax.core import losses
from a3jax.core.errors import first_line
from a3jax.core.goal import ANY_WRONG_CLASS, Goal, Rule
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable, Types
from a3jax.engine.model import over_draws
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation, margin_query, mean_over_draws, observe, with_gradient_of
from a3jax.transforms import jaxprs
from a3jax.transforms.gradients import choices, routes, surrogates
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.speed import accelerator_rewrites, attention, cpu_rewrites, frozen, precision, tokens
from a3jax.transforms.speed.precision import Precision
from a3jax.transforms.tracing import KEY_TYPE, Program, cached_by_program

_Losses = tuple[losses.OwnLoss, ...]


@dataclasses.dataclass(frozen=True)
class SearchPass:
    """One pass over one device's batch. Equal passes share their compiled code."""

    program: Program
    devices: Devices
    gradient: bool
    smooth: bool
    precision: Precision
    draws: int
    takes_log: bool
    rule: Rule = ANY_WRONG_CLASS
    own_losses: _Losses = ()
    # The user's surrogate model, whose weights follow the model's, and whether it needs the logarithm.
    guide: Program | None = None
    guide_takes_log: bool = False
    may_fuse_attention: bool = True
    may_reroute: bool = True
    is_rerouted: bool = False  # whether `program` takes the queries' routes before its weights

    @property
    def weights(self) -> tuple[Any, ...]:
        return self.program.weights + (self.guide.weights if self.guide else ())

    @property
    def callbacks(self) -> tuple[Any, ...]:
        return self.program.callbacks + (self.guide.callbacks if self.guide else ())

    def __call__(self, weights: Any, query: Query, goal: Goal, key: jax.Array) -> Observation:
        if self.is_rerouted:
            weights = [query.route, *weights]
        count = len(weights) - len(self.guide.weights if self.guide else ())
        own, guides, classes = weights[:count], weights[count:], self.program.classes

        def differentiable(program: Program, weights: Any, points: jax.Array, key: jax.Array) -> jax.Array:
            if self.smooth:
                return surrogates.run(program.jaxpr, weights, points, key, query.smoothing, query.widening)
            return program(weights, points, key)

        def model(key: jax.Array, points: jax.Array) -> jax.Array:
            if self.guide is None:
                outputs = differentiable(self.program, own, points, key)
                if self.is_rerouted and self.takes_log:
                    return outputs.at[:, :classes].set(losses.logits_of(outputs[:, :classes], True))
                return losses.logits_of(outputs, self.takes_log)
            logits = losses.logits_of(self.program(own, jax.lax.stop_gradient(points), key), self.takes_log)
            led = losses.logits_of(differentiable(self.guide, guides, points, key), self.guide_takes_log)
            return with_gradient_of(logits, led)

        def one_draw(key: jax.Array) -> Observation:
            drawn = functools.partial(model, key)
            return observe(drawn, query, goal, self.gradient, self.own_losses, self.is_rerouted)

        return one_draw(key) if self.draws == 1 else mean_over_draws(over_draws(one_draw, key, self.draws))


def rewritten(
    search_pass: SearchPass, *arguments: Any, notes: set[str], in_mesh: bool = False
) -> tuple[Callable[..., Observation], list[frozen.Recipe]]:
    """Rewrites a pass for speed, and returns it with the recipes for the arrays that it takes as weights.

    A recipe says how to make one such array from the model's weights, so that this work is done only once.

    Args:
        arguments: The query, the goal and the key, or their types.
        notes: Gets lines for the report.
        in_mesh: Whether the arrays' types name a mesh. The weights are then taken as they are.
    """
    weights, for_cpu = search_pass.weights, search_pass.devices.are_cpus
    unprepared = [frozen.Recipe(place, aval=weight) for place, weight in enumerate(weights)]
    try:
        function: Any = search_pass if in_mesh else _leaner_pass(search_pass, notes)
        shape = search_pass.program.images.shape
        function = precision.lowered(function, search_pass.precision, shape, emulate=for_cpu)
        rule = cpu_rewrites.rule_for(weights) if for_cpu else accelerator_rewrites.faster_form
        if in_mesh:
            return jaxprs.rewritten(function, frozen.with_nothing_frozen(rule)), unprepared
        return frozen.split(function, rule, weights, *arguments)
    except Exception as error:  # the model can hold any operation, and JAX's internals can change
        notes.add(
            f"The search ran the model as it is, as rewriting it for speed failed ({first_line(error)})."
        )
        return search_pass, unprepared


def _leaner_pass(search_pass: SearchPass, notes: set[str]) -> SearchPass:
    """Applies the rewrites that must come before differentiation: routes, fused attention, unread tokens."""
    device, program, guide = search_pass.devices.members[0], search_pass.program, search_pass.guide
    fuses = search_pass.may_fuse_attention and attention.is_fused_on(device)

    def leaner(program: Program, jaxpr: Any) -> Program:
        if fuses and search_pass.precision is Precision.BFLOAT16:
            jaxpr = attention.fused(jaxpr, device, notes)
        return dataclasses.replace(program, jaxpr=tokens.without_unread(jaxpr))

    jaxpr = choices.opened(program.jaxpr)
    may_reroute = search_pass.may_reroute and guide is None and search_pass.draws == 1
    rerouted = routes.rerouted(jaxpr) if may_reroute else None
    return dataclasses.replace(
        search_pass,
        program=leaner(program, rerouted or jaxpr),
        guide=guide and leaner(guide, choices.opened(guide.jaxpr)),
        is_rerouted=rerouted is not None,
    )


class CompiledPass(Executable):
    """A rewritten pass, from `(arrays, key), query, goal` to an observation. `recipes` make the arrays."""

    def __init__(self, search_pass: SearchPass) -> None:
        program, devices, rule, notes = search_pass.program, search_pass.devices, search_pass.rule, set[str]()
        query = margin_query(program.images, rule.classes(program.classes))
        rows = Types.of((query, rule.example(len(program.images))))
        fastest, self.recipes = rewritten(search_pass, *rows.tree(), KEY_TYPE, notes=notes)

        def search(shared: Any, query: Query, goal: Goal) -> Observation:
            arrays, key = shared
            return fastest(arrays, query, goal, devices.own_key(key) if search_pass.draws > 1 else key)

        arrays = Types.of([recipe.aval for recipe in self.recipes]).tree()
        super().__init__(search, devices, "model", (arrays, KEY_TYPE), *rows.tree(len(devices)))
        self.notes |= notes


@cached_by_program
@outside_mesh()
def compile_pass(search_pass: SearchPass) -> CompiledPass:
    return CompiledPass(search_pass)


def prepared(recipes: tuple[frozen.Recipe, ...], weights: Any) -> list[Any]:
    return [frozen.compute(recipe, weights) for recipe in recipes]


def slopes_of_loss(takes_log: bool, own_losses: _Losses, _: Any, query: Query, goal: Goal) -> Any:
    """The loss's gradient at a module's outputs, for PyTorch to pull back. They are the query's point."""
    as_logits = functools.partial(losses.logits_of, probabilities=takes_log)
    return observe(as_logits, query, goal, True, own_losses).gradient


def observation_of(
    takes_log: bool, own_losses: _Losses, _: Any, query: Query, goal: Goal, outputs: Any, gradient: Any
) -> Observation:
    """What `observe` makes of a model that has these outputs and, unless it is None, this gradient."""
    logits = losses.logits_of(outputs, takes_log)
    known: Any = jax.custom_vjp(lambda _: logits)
    known.defvjp(lambda _: (logits, None), lambda *_: (gradient,))
    return observe(known, query, goal, gradient is not None, own_losses)


@jax.jit
def mean_of(draws: list[Observation]) -> Observation:
    return mean_over_draws(jax.tree.map(lambda *each: jax.numpy.stack(each), *draws))
