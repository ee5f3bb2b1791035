"""The two interfaces that a user's own code implements: a learner and an environment."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tdjax._base.transition import Transition


class Learner[State](Protocol):
    """Anything with these two pure methods, whose state has `weights`, is a learner.

    A learner that draws random numbers declares `init(self, weights, key)`. Each seed then gives
    it a key of its own, which is independent of the trajectory.
    """

    def init(self, weights: Float[Array, " features"], /, *args: Any, **kwargs: Any) -> State:
        """The state before any update."""
        ...

    def update(self, state: State, transition: Transition, /) -> State:
        """Learn from one transition."""
        ...


class Environment(Protocol):
    """Anything with these three members is an environment. A `Problem` is one."""

    @property
    def initial_weights(self) -> Any:
        """The weights that learners start from, [feature]."""
        ...

    def reset(self, key: Array, /) -> Any:
        """Start a run. Seed k is given `jax.random.key(k)`. The result may be any pytree."""
        ...

    def step(self, env: Any, /) -> tuple[Any, Transition]:
        """Take one step of the behaviour policy."""
        ...


def is_learner_dict(learner: object) -> TypeGuard[Mapping[Any, Learner]]:
    """Whether `learner` is a dict of learners. A `chex.dataclass` learner is a Mapping too."""
    return isinstance(learner, Mapping) and not hasattr(learner, "init")


def is_key(value: object) -> bool:
    """Whether a value is one of JAX's typed random keys, which NumPy cannot hold."""
    dtype: Any = getattr(value, "dtype", None)
    return hasattr(dtype, "name") and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def takes_key(learner: Learner) -> bool:
    """Whether a learner's `init` asks for a key. A wrapper says so in `takes_key`."""
    return getattr(learner, "takes_key", "key" in inspect.signature(learner.init).parameters)


def init_state[State](learner: Learner[State], weights: Any, key: Array | None) -> State:
    """A learner's first state. It is given `key` only if it asks for one."""
    return learner.init(weights, key=key) if takes_key(learner) else learner.init(weights)
