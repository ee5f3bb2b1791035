"""Emphatic TD with bounded updates: the variants of Yu (2016).

Yu, *Weak Convergence Properties of Constrained Emphatic Temporal-difference Learning with Constant
and Slowly Diminishing Stepsize*, also projects the weights on a ball. `Constrained` adds that.
"""

from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import jax
from jaxtyping import Array, Float

from tdjax._base import checks, sparse
from tdjax._base.pytree import as_array, static
from tdjax._base.transition import Transition
from tdjax._base.types import Numbers
from tdjax.learners.base import td_error
from tdjax.learners.optimizers import Direction
from tdjax.learners.td import ETD, TDState


class ClippedETD(ETD):
    r"""ETD(λ) whose trace or increment is clipped where it enters the update.

    With $\psi_K$ clipping each entry to $[-K, K]$, the two variants are

    $$w_{t+1} = w_t + \alpha_t \rho_t \delta_t \psi_K(e_t), \qquad
        w_{t+1} = w_t + \alpha_t \psi_K(\rho_t \delta_t e_t).$$

    F, M and e follow ETD's own recursions, unclipped. Clipping tames the variance, and moves the
    fixed point by an amount that vanishes as K grows.

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        clip: K, above 0.
        clipped: "trace" for the first variant, "increment" for the second.
        followon_decay, initial_followon, initial_trace, optimizer: As for `ETD`.
    """

    _: KW_ONLY
    clip: Numbers
    clipped: Literal["trace", "increment"] = static(default="trace")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of(self.clipped, "`clipped`", ("trace", "increment"))
        self._set(clip=checks.reals(self.clip, "clip", positive=True))

    @property
    def takes_sparse(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Whether `Sparse` features make a step cheaper: a trace is clipped whole."""
        return self.traceless

    def direction(self, at: TDState, transition: Transition) -> Direction:
        trace, bound = at.traces.trace, as_array(self.clip, at.weights.dtype)
        error = transition.ratio * td_error(at.weights, transition)
        if self.clipped == "trace":
            return [(error, sparse.clip(trace, bound))]
        return [(sparse.clip(error * trace, bound),)]


class PerturbedETD(ClippedETD):
    r"""`ClippedETD` with independent Gaussian noise in every update.

    $$w_{t+1} = w_t + \alpha_t [\rho_t \delta_t \psi_K(e_t) + \sigma \xi_t],
        \qquad \xi_t \sim N(0, I)$$

    The noise lets the weights reach every part of the space, also outside the features' span. Each
    seed draws its own.

    Args:
        step_size, trace_decay, interest: α, λ and i, as for `TD`.
        clip, clipped: As for `ClippedETD`.
        perturbation: σ.
        followon_decay, initial_followon, initial_trace, optimizer: As for `ETD`.
    """

    _: KW_ONLY
    perturbation: Numbers

    takes_minibatches: ClassVar[bool] = False
    takes_sparse: ClassVar[bool] = False  # pyright: ignore[reportIncompatibleMethodOverride]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(perturbation=checks.reals(self.perturbation, "perturbation", low=0))

    def init(self, weights: Float[Array, " features"], key: Array) -> TDState:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The state before any update. `key` starts the stream of perturbations."""
        return super().init(weights)._replace(key=key)

    def update(self, state: TDState, transition: Transition) -> TDState:
        """Learn from one transition."""
        assert state.key is not None
        later, now = jax.random.split(state.key)
        return super().update(state._replace(key=now), transition)._replace(key=later)

    def direction(self, at: TDState, transition: Transition) -> Direction:
        assert at.key is not None
        noise = jax.random.normal(at.key, at.weights.shape, at.weights.dtype)
        scale = as_array(self.perturbation, noise.dtype)
        return [*super().direction(at, transition), (scale, noise)]
