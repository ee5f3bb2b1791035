"""n-step TD."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from tdjax._base import checks
from tdjax._base.pytree import lookup, static
from tdjax._base.sparse import Sparse, dense, dot
from tdjax._base.summation import Clock, no_roundoff
from tdjax._base.sweep import settings
from tdjax._base.transition import Transition
from tdjax._base.types import Numbers
from tdjax.learners import cycles
from tdjax.learners.base import as_weights, conform, in_state, unless_truncated
from tdjax.learners.optimizers import Traceless
from tdjax.learners.truncated import MAX_LENGTH
from tdjax.schedules import value_at


class Pending(NamedTuple):
    """The last n states, in a ring, each with the part of its return that has been seen.

    Attributes:
        features: x, a row for each state. Within a run on sparse features they are `Sparse`.
        rewards: The discounted sum of the rewards since.
        discounts: The product of the discounts since, which is 0 once the episode has ended.
        ratios: The state's interest, times the ratios since.
        oldest: The row that the next state replaces.
    """

    features: Float[Array, "length features"] | Sparse
    rewards: Float[Array, " length"]
    discounts: Float[Array, " length"]
    ratios: Float[Array, " length"]
    oldest: Float[Array, ""]


class NStepState(NamedTuple):
    """The state of `NStepTD`: that of `TDState`, with the pending returns in place of traces."""

    weights: Float[Array, " features"]
    pending: Pending
    clock: Clock
    roundoff: Float[Array, " features"] | None
    optimizer_state: Any


class NStepTD(Traceless):
    r"""Semi-gradient n-step TD, with importance sampling of the whole return.

    Transition t completes the return of the state n − 1 steps before it, $k = t - n + 1$:

    $$G_k = R_{k+1} + \gamma_{k+1} R_{k+2} + \dots
        + \gamma_{k+1} \cdots \gamma_{t+1} w_t^\top x_{t+1}$$
    $$w_{t+1} = w_t + \alpha_t i(S_k) \rho_k \cdots \rho_t (G_k - w_t^\top x_k) x_k$$

    A return and its product of ratios stop at an episode's end. The last states of an episode are
    updated at the usual delay, during the next episode. If an episode is truncated, its returns
    bootstrap from the weights at that moment.

    Args:
        step_size: α, a number or a schedule.
        length: n, a whole number or a sweep of them. It sizes the state, so it cannot be a
            tracer. 1 gives TD(0).
        interest, optimizer: As for `TD`.
    """

    _: KW_ONLY
    length: Numbers
    longest: int = static(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.is_traced(self.length):
            raise ValueError("`length` sets the size of the state, so it cannot be a tracer.")
        length = cycles.checked(self.length, "length", MAX_LENGTH)
        self._set(length=length, longest=int(np.max(settings(length))))

    def memory(self) -> str | None:
        return "returns of several steps" if self.longest > 1 else None

    def init(self, weights: Float[Array, " features"]) -> NStepState:
        """The state before any update. The learner computes in the dtype of `weights`."""
        weights = as_weights(weights)
        rows = jnp.zeros((self.longest, len(weights)), weights.dtype)
        pending = Pending(rows, rows[:, 0], rows[:, 0], rows[:, 0], cycles.start(weights))
        clock, optimizer = Clock.start(weights.dtype), self.init_optimizer(weights)
        return NStepState(weights, pending, clock, no_roundoff(weights), optimizer)

    def update(self, state: NStepState, transition: Transition) -> NStepState:
        """Learn from one transition."""
        step = conform(transition, state.weights, sparse=isinstance(state.pending.features, Sparse))
        pending = self._extend(state.pending, step, dot(state.weights, step.next_features))
        oldest = jax.tree.map(lambda part: lookup(part, pending.oldest), pending[:4])
        x, rewards, discount, ratio = oldest
        error = rewards + dot(discount * step.next_features - x, state.weights)
        weights, roundoff, optimizer = self.move(
            (state.weights, state.roundoff, state.optimizer_state),
            value_at(self.step_size, state.clock.time),
            [(ratio, error, x)],
        )
        return NStepState(weights, pending, state.clock.tick(), roundoff, optimizer)

    def _extend(self, pending: Pending, step: Any, next_value: Array) -> Pending:
        """Start the return of the state that `step` leaves, and add the step to every return."""
        dtype, row = next_value.dtype, pending.oldest.astype(jnp.uint32)
        new = jnp.arange(self.longest, dtype=jnp.uint32) == row
        interest = in_state(self.interest, "interest", step.state, dtype)
        discounts = jnp.where(new, 1, pending.discounts)
        reward = step.reward
        if step.truncated is not None:
            reward += jnp.where(step.truncated, step.discount * next_value, 0)
        return Pending(
            jax.tree.map(
                lambda ring, x: lax.dynamic_update_index_in_dim(ring, x, row, 0),
                pending.features,
                step.features,
            ),
            jnp.where(new, 0, pending.rewards) + discounts * reward,
            discounts * unless_truncated(step, step.discount, dtype),
            jnp.where(new, interest, pending.ratios) * jnp.where(discounts == 0, 1, step.ratio),
            cycles.advance(pending.oldest, self.length)[0],
        )


def with_rings_for[State](state: State, transition: Callable[[], Transition]) -> State:
    """A first state whose pending features, if any, take the form of those in a transition.

    `init` cannot know how many features are active. Only the shapes in `transition()` are used.
    """

    def ring(rows: Any) -> Any:
        if not isinstance(x := transition().features, Sparse):
            return rows
        return jax.tree.map(lambda part: jnp.zeros((len(rows), *part.shape), part.dtype), x)

    return _map_rings(ring, state)


def with_dense_rings[State](state: State) -> State:
    """A state in the form that `init` gives."""
    return _map_rings(lambda x: jax.vmap(dense)(x) if isinstance(x, Sparse) else x, state)


def _map_rings(function: Callable[[Any], Any], state: Any) -> Any:
    def change(node: Any) -> Any:
        pending = isinstance(node, Pending)
        return node._replace(features=function(node.features)) if pending else node

    return jax.tree.map(change, state, is_leaf=lambda node: isinstance(node, Pending))
