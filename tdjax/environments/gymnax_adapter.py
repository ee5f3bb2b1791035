"""Policy evaluation in an environment of gymnax."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from tdjax._base import checks
from tdjax._base.pytree import Pytree, as_array, choose, static
from tdjax._base.sweep import Sweep, grid_of, select, settings
from tdjax._base.transition import Transition
from tdjax.environments.episodes import (
    FeatureFunction,
    Position,
    checked_weights,
    featurize,
)
from tdjax.environments.evaluation import Evaluation
from tdjax.environments.rollouts import estimate_values
from tdjax.mdp import prng

Policy = Callable[[Any], ArrayLike] | ArrayLike | Sweep
"""The probability of each action: a function of the observation, or the same in every state."""


class Gymnax(Pytree):
    """The environment that `from_gymnax` builds.

    Its state is gymnax's own, then the observation, then that observation's features.
    """

    env: Any = static()
    params: Any
    features: FeatureFunction
    discount: Any
    target: Any
    behavior: Any
    initial_weights: Any
    time_limit: bool = static(default=True)

    def __post_init__(self) -> None:
        params = select(self.params, dict.fromkeys(grid_of(self.params).dims, 0))
        if not hasattr(space := self.env.action_space(params), "n"):
            raise ValueError(
                f"{type(self.env).__name__} has continuous actions, and policies here give a "
                "probability for each of several. Write an Environment of your own for it."
            )
        observation = jax.jit(self.env.reset_env)(jax.random.key(0), params)[0]
        target = np.full(space.n, 1 / space.n) if self.target is None else self.target
        policies = {"target": target, "behavior": self.behavior}
        chances = {}
        for name, policy in policies.items():
            if policy is not None:
                given = policy(observation) if callable(policy) else policy
                chances[name] = _checked_probabilities(given, name, space.n)
                self._set(**{name: policy if callable(policy) else chances[name]})
        if len(chances) == 2 and not any(map(checks.is_traced, chances.values())):
            wanted, taken = map(grid_of(chances).align, chances.values())
            if np.any((wanted > 0) & (taken == 0)):
                raise ValueError("`behavior` must sometimes take every action that `target` takes.")
        self._set(
            discount=checks.reals(self.discount, "discount", low=0, high=1),
            initial_weights=checked_weights(self.initial_weights, self.features, observation),
        )

    def reset(self, key: Array) -> Position:
        """Start an episode."""
        generator, key = prng.next_key(prng.generators(key)[0])
        state, observation = self._start(key)
        dtype = as_array(self.initial_weights).dtype
        return Position(
            (state, observation, featurize(self.features, observation, dtype)), generator
        )

    def _start(self, key: Array) -> tuple[Any, Any]:
        dtype = as_array(self.initial_weights).dtype

        def cast(leaf: Any) -> Array:
            floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf).astype(dtype if floating else jnp.result_type(leaf))

        return jax.tree.map(cast, self.env.reset_env(key, self.params)[::-1])

    def step(self, env: Position) -> tuple[Position, Transition]:
        """Take one step of the behaviour policy. A time limit bootstraps."""
        *before, here = env.state
        dtype = as_array(self.initial_weights).dtype
        generator, uniform = prng.next_uniform(env.generator, dtype)
        generator, step_key = prng.next_key(generator)
        generator, reset_key = prng.next_key(generator)
        action, target_prob, ratio = self._act(before[1], uniform)
        seen, state, reward, ended, _ = self.env.step_env(step_key, before[0], action, self.params)
        after = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), (state, seen), tuple(before))
        there = featurize(self.features, after[1], dtype)

        cut = self.env.is_truncated(state, self.params) & ~ended if self.time_limit else None
        fresh = self._start(reset_key)
        fresh = (*fresh, featurize(self.features, fresh[1], dtype))
        following = choose(ended if cut is None else ended | cut, fresh, (*after, there))
        return Position(following, generator), Transition(
            features=here,
            reward=jnp.asarray(reward, dtype).reshape(()),
            discount=jnp.where(ended, 0, as_array(self.discount, dtype)),
            next_features=choose(ended, following[2], there),
            ratio=ratio,
            target_prob=target_prob,
            action=action,
            truncated=cut,
        )

    def _act(self, observation: Any, uniform: Array) -> tuple[Array, Array, Array]:
        """An action of the behaviour policy, its probability under the target, and their ratio."""

        def chances(policy: Any) -> Array:
            return as_array(policy(observation) if callable(policy) else policy, uniform.dtype)

        target = chances(self.target)
        behavior = target if self.behavior is None else chances(self.behavior)
        # Scaling by the total keeps rounding from drawing a last action of probability 0.
        totals = jnp.cumsum(behavior)
        action = jnp.sum(totals[:-1] <= uniform * totals[-1], dtype=jnp.int32)
        taken = jnp.arange(len(target), dtype=jnp.int32) == action
        wanted, chance = (jnp.sum(jnp.where(taken, p, 0)) for p in (target, behavior))
        if self.behavior is None:
            return action, wanted, jnp.ones_like(wanted)
        # No ratio can correct for an action that is never tried, so such a run must not go on.
        covered = jnp.all((target == 0) | (behavior > 0))
        return action, wanted, jnp.where(covered, wanted / chance, np.nan)

    def under_target(self) -> Self:
        """The same environment, following the target policy, and with no time limit."""
        return self.replace(behavior=None, time_limit=False)

    @property
    def evaluation(self) -> Evaluation:
        """States that the behaviour visits, with values from `estimate_values`."""
        return estimate_values(self)


def _checked_probabilities(given: Any, name: str, actions: int) -> Any:
    probabilities = checks.reals(given, name, ranks=(1,), low=0, high=1)
    checks.require_shape(probabilities, name, (actions,), "action")
    if not checks.is_traced(probabilities):
        checks.require_unit_sums(np.asarray(settings(probabilities).sum(axis=-1)), name)
    return probabilities


def from_gymnax(
    env: Any,
    *,
    features: FeatureFunction,
    discount: float | Sweep,
    target: Policy | None = None,
    behavior: Policy | None = None,
    params: Any = None,
    initial_weights: ArrayLike | Sweep | None = None,
) -> Gymnax:
    """Evaluate a policy in a gymnax environment that has discrete actions.

    A step that ends an episode has discount 0. One that meets the time limit bootstraps from the
    last observation, and the next episode starts with fresh traces.

    Args:
        env: An environment of gymnax 1.1 or later, or its name.
        features: A function of one observation, such as `features.fourier(...)`.
        discount: γ.
        target: The probability of each action, as a vector or as a JAX function of the
            observation. By default uniform.
        behavior: Likewise; by default the target. A run whose behaviour gives probability 0 to an
            action of the target's turns to NaN.
        params: The environment's parameters, which may hold named sweeps. By default its own.
        initial_weights: By default zeros.
    """
    if isinstance(env, str):
        import gymnax  # pyright: ignore[reportMissingImports]

        env = gymnax.make(env)[0]
    if not all(hasattr(type(env), name) for name in ("step_env", "reset_env", "is_truncated")):
        raise ValueError(
            f"`env` must be an unwrapped environment of gymnax 1.1 or later; got {env!r:.80}. "
            "Change what it observes with `features`."
        )
    params = env.default_params if params is None else params
    return Gymnax(env, params, features, discount, target, behavior, initial_weights)
