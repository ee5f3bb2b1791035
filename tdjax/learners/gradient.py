r"""Gradient TD learners, which keep a second weight vector h, starting at 0.

All have TD's trace, and write $z_t = \rho_t e_t$ and $\psi_t = \gamma_{t+1} x_{t+1} - x_t$:

$$e_t = \lambda_t \gamma_t \rho_{t-1} e_{t-1} + i_t x_t$$

The published forms have $i_t = 1$. Here the interest also weights $x_t x_t^\top$, which keeps the
mean update a gradient of the projected Bellman error under that weighting.
"""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tdjax._base import checks
from tdjax._base.pytree import as_array
from tdjax._base.sparse import split, with_entries_of
from tdjax._base.summation import Clock, dot, no_roundoff
from tdjax._base.transition import Transition
from tdjax._base.types import Numbers
from tdjax.learners.base import (
    Traces,
    as_weights,
    conform,
    feature_change,
    td_error,
    unless_truncated,
)
from tdjax.learners.optimizers import Direction, Incremental, TwoTimescales


class GradientState(NamedTuple):
    """The state of a gradient TD learner: the fields of `TDState`, for w and for h.

    Attributes:
        secondary_weights: h.
        behavior_traces: The traces without ratios, which only `HTD` keeps.
    """

    weights: Float[Array, " features"]
    secondary_weights: Float[Array, " features"]
    traces: Traces
    clock: Clock
    roundoff: Float[Array, " features"] | None
    secondary_roundoff: Float[Array, " features"] | None
    optimizer_state: Any
    secondary_optimizer_state: Any
    behavior_traces: Traces | None = None


class GradientTD(TwoTimescales, Incremental):
    """Base of the learners with secondary weights h."""

    def init(self, weights: Float[Array, " features"]) -> GradientState:
        """The state before any update. The learner computes in the dtype of `weights`."""
        weights = as_weights(weights)
        secondary, clock = jnp.zeros_like(weights), Clock.start(weights.dtype)
        return GradientState(
            weights,
            secondary,
            self.init_traces(weights),
            clock,
            no_roundoff(weights),
            no_roundoff(weights),
            self.init_optimizer(weights),
            self.init_optimizer(secondary, self.first_secondary_size(weights)),
        )

    def update(self, state: GradientState, transition: Transition) -> GradientState:
        """Learn from one transition."""
        transition = conform(transition, state.weights)
        state = state._replace(traces=self.update_traces(state.traces, transition, state.clock))
        state = self.step(state, transition)
        return state._replace(traces=state.traces.stored(), clock=state.clock.tick())

    def directions(self, at: GradientState, transition: Transition) -> tuple[Direction, Direction]:
        """The directions of w and of h, at a state whose traces are up to date."""
        raise NotImplementedError("A subclass of GradientTD must define `directions`.")

    def step(self, state: GradientState, transition: Transition) -> GradientState:
        """Move w and h."""
        return self.follow(state, *self.directions(state, transition))

    def follow(self, state: GradientState, first: Direction, second: Direction) -> GradientState:
        """Move w along `first` and h along `second`."""
        sizes = self.step_sizes(state.clock.time)
        w = self.move((state.weights, state.roundoff, state.optimizer_state), sizes[0], first)
        h = state.secondary_weights, state.secondary_roundoff, state.secondary_optimizer_state
        h = self.move(h, sizes[1], second, self.first_secondary_size(state.weights))
        return GradientState(
            w[0], h[0], state.traces, state.clock, w[1], h[1], w[2], h[2], state.behavior_traces
        )

    def terms(self, at: GradientState, transition: Transition) -> Direction:
        r"""$\delta z$, $i (h^\top x) x$ and $-\gamma' (1 - \lambda') (z^\top h) x'$."""
        h, trace = at.secondary_weights, at.traces.trace
        next_decay = self.setting("trace_decay", transition.next_state, h.dtype)
        # The return of an episode that is cut off bootstraps wholly, as if λ' were 0.
        next_decay = unless_truncated(transition, next_decay, h.dtype)
        bootstrap = transition.ratio * transition.discount * (next_decay - 1)
        return [
            (transition.ratio, td_error(at.weights, transition), trace),
            (at.traces.emphasis, dot(h, transition.features), transition.features),
            (bootstrap, dot(trace, h), transition.next_features),
        ]


def _negated(term: tuple[Any, ...]) -> tuple[Any, ...]:
    return -term[0], *term[1:]


class GTD2(GradientTD):
    r"""GTD2(λ) (Sutton et al. 2009; with traces, Ghiassian and Sutton 2021).

    $$w_{t+1} = w_t + \alpha_t [i_t (h_t^\top x_t) x_t
        - \gamma_{t+1} (1 - \lambda_{t+1}) (z_t^\top h_t) x_{t+1}]$$
    $$h_{t+1} = h_t + \alpha^h_t [\delta_t z_t - i_t (h_t^\top x_t) x_t]$$

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        secondary_step_size: $\alpha^h$, a number or a schedule. By default `step_size`.
        secondary_ratio: A factor η on that, so that $\alpha^h = \eta \alpha$ can be swept over η.
        optimizer, initial_trace, initial_followon: As for `TD`.
    """

    def directions(self, at: GradientState, transition: Transition) -> tuple[Direction, Direction]:
        error, estimate, correction = self.terms(at, transition)
        return [estimate, correction], [error, _negated(estimate)]


class ProximalGTD2(GTD2):
    r"""Proximal GTD2(λ), or GTD2-MP (Liu, Liu, Ghavamzadeh, Mahadevan and Petrik 2015).

    With $g_t(w, h)$ the step that GTD2 would take from (w, h), both step sizes included:

    $$(w, h)_{t+1/2} = (w, h)_t + g_t((w, h)_t)$$
    $$(w, h)_{t+1} = (w, h)_t + g_t((w, h)_{t+1/2})$$

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        secondary_step_size: $\alpha^h$, a number or a schedule. By default `step_size`.
        secondary_ratio: A factor η on that, so that $\alpha^h = \eta \alpha$ can be swept over η.
        optimizer, initial_trace, initial_followon: As for `TD`.
    """

    takes_minibatches: ClassVar[bool] = False

    def step(self, state: GradientState, transition: Transition) -> GradientState:
        halfway = super().step(state, transition)
        directions = self.directions(halfway, transition)
        vectors = transition.features, transition.next_features
        if self.traceless and self.optimizer is None and not split(*vectors)[0]:
            # Taking the half step back is cheaper than taking it on a copy of all the weights.
            taken_back: dict[str, Any] = {
                name: with_entries_of(getattr(state, name), getattr(halfway, name), vectors)
                for name in ("weights", "secondary_weights", "roundoff", "secondary_roundoff")
                if getattr(state, name) is not None
            }
            state = state._replace(**taken_back)
        return self.follow(state, *directions)


class TDC(GradientTD):
    r"""TD with gradient correction (Sutton et al. 2009); with traces, GTD(λ) (Maei 2011).

    $$w_{t+1} = w_t + \alpha_t [\delta_t z_t
        - \gamma_{t+1} (1 - \lambda_{t+1}) (z_t^\top h_t) x_{t+1}]$$
    $$h_{t+1} = h_t + \alpha^h_t [\delta_t z_t - i_t (h_t^\top x_t) x_t]$$

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        secondary_step_size: $\alpha^h$, a number or a schedule. By default `step_size`.
        secondary_ratio: A factor η on that, so that $\alpha^h = \eta \alpha$ can be swept over η.
        optimizer, initial_trace, initial_followon: As for `TD`.
    """

    def directions(self, at: GradientState, transition: Transition) -> tuple[Direction, Direction]:
        error, estimate, correction = self.terms(at, transition)
        return [error, correction], [error, _negated(estimate)]


class TDRC(TDC):
    r"""TD with regularised corrections (Ghiassian et al. 2020): TDC's w, and

    $$h_{t+1} = h_t + \alpha^h_t [\delta_t z_t - i_t (h_t^\top x_t) x_t - \beta h_t]$$

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        secondary_step_size: $\alpha^h$, a number or a schedule. By default `step_size`.
        secondary_ratio: A factor η on that, so that $\alpha^h = \eta \alpha$ can be swept over η.
        regularization: β.
        optimizer, initial_trace, initial_followon: As for `TD`.
    """

    _: KW_ONLY
    regularization: Numbers = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(regularization=checks.reals(self.regularization, "regularization", low=0))

    def directions(self, at: GradientState, transition: Transition) -> tuple[Direction, Direction]:
        first, second = super().directions(at, transition)
        shrink = -as_array(self.regularization, at.weights.dtype)
        return first, [*second, (shrink, at.secondary_weights)]


class HTD(GradientTD):
    r"""Hybrid TD(λ) (Hackman 2012; White and White 2016), which is TD(λ) on-policy.

    $$z^b_t = \lambda_t \gamma_t z^b_{t-1} + i_t x_t$$
    $$w_{t+1} = w_t + \alpha_t [\delta_t z_t - ((z_t - z^b_t)^\top h_t) \psi_t]$$
    $$h_{t+1} = h_t + \alpha^h_t [\delta_t z_t + (h_t^\top z^b_t) \psi_t]$$

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        secondary_step_size: $\alpha^h$, a number or a schedule. By default `step_size`.
        secondary_ratio: A factor η on that, so that $\alpha^h = \eta \alpha$ can be swept over η.
        optimizer, initial_trace, initial_followon: As for `TD`.
    """

    def init(self, weights: Float[Array, " features"]) -> GradientState:
        state = super().init(weights)
        return state._replace(behavior_traces=self.init_traces(state.weights))

    def step(self, state: GradientState, transition: Transition) -> GradientState:
        assert state.behavior_traces is not None
        on_policy = transition._replace(ratio=1.0)
        traces = self.update_traces(state.behavior_traces, on_policy, state.clock)
        moved = super().step(state._replace(behavior_traces=traces), transition)
        return moved._replace(behavior_traces=traces.stored())

    def directions(self, at: GradientState, transition: Transition) -> tuple[Direction, Direction]:
        h, trace, change = at.secondary_weights, at.traces.trace, feature_change(transition)
        error = transition.ratio, td_error(at.weights, transition), trace
        assert at.behavior_traces is not None
        behavior = dot(at.behavior_traces.trace, h)
        gap = behavior - transition.ratio * dot(trace, h)
        return [error, (gap, change)], [error, (behavior, change)]
