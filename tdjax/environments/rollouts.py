"""Estimating an environment's true values by Monte-Carlo rollouts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import Array

from tdjax._base import checks
from tdjax._base.jax_settings import own_settings
from tdjax._base.protocols import Environment
from tdjax._base.pytree import choose
from tdjax._base.sparse import Sparse
from tdjax._base.sweep import grid_of
from tdjax.engines.digest import digest
from tdjax.engines.flatten import flatten
from tdjax.engines.in_jit import run_program
from tdjax.engines.program import trace
from tdjax.engines.scan import Timetable
from tdjax.environments.episodes import Position
from tdjax.environments.evaluation import Evaluation
from tdjax.mdp import prng
from tdjax.mdp.problem import Problem

# A rollout stops once what follows counts for less than this.
_NEGLIGIBLE = 1e-6
_LONGEST_ROLLOUT = 20_000
_STEPS_AT_ONCE = 125


class _Rollout(NamedTuple):
    env: Any
    total: Array
    weight: Array
    cut: Array


def estimate_values(
    environment: Environment,
    *,
    states: int = 500,
    rollouts: int = 100,
    warm_up: int = 500,
    seed: int = 0,
) -> Evaluation:
    """Draw states from the behaviour policy, and estimate the target policy's value in each.

    Each rollout starts from a copy of the environment's state in which every JAX key is replaced.
    If the environment has a method `under_target()`, the rollouts follow the environment that it
    returns. Otherwise they follow the behaviour, corrected by its importance ratios.

    Args:
        environment: One without sweeps.
        states: The number of evaluation states, each from a run of its own.
        rollouts: The number of returns to average in each state.
        warm_up: Each state is taken after 1 to 2 times this many steps.
        seed: Picks the states and the rollouts.

    Returns:
        The states' features and values, with the `standard_error` of each value.
    """
    states, rollouts = (
        checks.whole(states, "states", low=1),
        checks.whole(rollouts, "rollouts", low=2),
    )
    warm_up, seed = checks.whole(warm_up, "warm_up", high=2**29), checks.whole(seed, "seed")
    if isinstance(environment, Problem):
        raise ValueError("A Problem needs no rollouts: `analyze` gives its values exactly.")
    if grid_of(environment).dims:
        raise ValueError("`environment` holds a Sweep; estimate the values of one setting of it.")
    with own_settings():
        target = getattr(environment, "under_target", lambda: environment)()
        # Tracing is quick beside the rollouts, and sees every value that the steps depend on.
        traces = [
            jax.make_jaxpr(lambda key, one=one: one.step(one.reset(key)))(jax.random.key(0))
            for one in (environment, target)
        ]
        kept = _estimates(digest((*traces, states, rollouts, warm_up, seed)))
        if not kept:
            visiting, rolling = jax.random.split(jax.random.key(seed))
            visit = jax.jit(jax.vmap(lambda key: _visit(environment, key, warm_up)))
            envs, features = visit(jax.random.split(visiting, states))
            returns = _returns(target, envs, jax.random.split(rolling, (rollouts, states)))
            error = returns.std(axis=0, ddof=1) / np.sqrt(rollouts)
            kept.append(Evaluation(_matrix(features), returns.mean(axis=0), standard_error=error))
        return kept[0]


@functools.lru_cache(maxsize=64)
def _estimates(fingerprint: str) -> list[Evaluation]:
    """Holds an estimate once it is made, so that every learner and every rerun can use it."""
    return []


def _repeat[T](step: Callable[[T], T], carry: T, steps: int) -> T:
    """Apply a function many times. Under `vmap`, this is one call of the fused kernel."""
    arrays, skeleton = flatten(carry)
    types = list(map(jax.typeof, arrays))
    program = trace(skeleton.fill, lambda _, now: step(now), lambda *_: {}, types)
    return program.skeleton.fill(run_program(program, Timetable(steps), arrays, "auto"))


def _visit(environment: Environment, key: Array, warm_up: int) -> tuple[Any, Array | Sparse]:
    """A state after a random number of steps, which keeps episodes of one length out of phase."""

    def advance(now: tuple[Any, Array]) -> tuple[Any, Array]:
        env, left = now
        return choose(left > 0, environment.step(env)[0], env), left - 1

    key, length_key = jax.random.split(key)
    length = jax.random.randint(length_key, (), warm_up, 2 * warm_up + 1, jnp.int32)
    env, _ = _repeat(advance, (environment.reset(key), length), 2 * warm_up)
    return env, environment.step(env)[1].features


def _returns(environment: Environment, envs: Any, keys: Array) -> np.ndarray:
    """One return from each of the states `envs` for each row of `keys`, [rollout, state]."""

    def begin(env: Any, key: Array) -> _Rollout:
        return _Rollout(_reseeded(env, key), jnp.zeros(()), jnp.ones(()), jnp.bool(False))

    def advance(now: _Rollout) -> _Rollout:
        env, step = environment.step(now.env)
        weight = now.weight * step.ratio
        total = now.total + jnp.where(now.weight == 0, 0, weight * step.reward)
        weight = weight * step.discount
        weight = jnp.where((now.weight == 0) | (weight <= _NEGLIGIBLE), 0, weight)
        cut = now.cut if step.truncated is None else now.cut | (step.truncated & (weight > 0))
        return _Rollout(env, total, weight, cut)

    now = jax.jit(jax.vmap(jax.vmap(begin), (None, 0)))(envs, keys)
    go_on = jax.jit(jax.vmap(jax.vmap(lambda now: _repeat(advance, now, _STEPS_AT_ONCE))))
    for _ in range(_LONGEST_ROLLOUT // _STEPS_AT_ONCE):
        now = go_on(now)
        if np.any(np.asarray(now.cut)):
            raise ValueError(
                "A time limit cut a rollout short, which would bias its return. Give the "
                "environment a method `under_target()` that returns it on-policy and without the "
                "limit."
            )
        if not np.any(np.asarray(now.weight) > 0):
            return np.asarray(now.total)
    raise ValueError(
        f"After {_LONGEST_ROLLOUT:,} steps the target policy had not ended an episode, so its "
        "values may not exist. Lower `discount`, or record something other than `value_error`."
    )


def _reseeded(env: Any, key: Array) -> Any:
    """The same state with other random numbers to come."""
    if isinstance(env, Position):
        return env._replace(generator=prng.generators(key)[0])
    leaves, structure = jax.tree.flatten(env)
    found = False
    for number, leaf in enumerate(leaves):
        fresh = jax.random.fold_in(key, number)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[number], found = jax.random.split(fresh, leaf.shape), True
        elif leaf.dtype == jnp.uint32 and leaf.shape == (2,):
            leaves[number], found = jax.random.key_data(fresh), True
    if not found:
        raise ValueError(
            "The environment's state holds no JAX key, so rollouts from it cannot be made to "
            "differ. Keep the key that `reset` is given in the state, or give an Evaluation."
        )
    return structure.unflatten(leaves)


def _matrix(features: Array | Sparse) -> np.ndarray | sp.csr_array:
    """A batch of feature vectors as a matrix."""
    if not isinstance(features, Sparse):
        return np.asarray(features)
    columns, values = np.array(features.indices), np.array(features.values)
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sp.csr_array((values.ravel(), columns.ravel(), starts), (len(columns), features.size))
