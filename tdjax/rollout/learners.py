"""Running a learner that may be the user's own, with any kind of state."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tdjax._base.protocols import Learner
from tdjax._base.pytree import Pytree, is_data
from tdjax._base.transition import Transition
from tdjax.learners.base import update_state
from tdjax.learners.wrappers import innermost
from tdjax.mdp.problem import Problem
from tdjax.rollout.restarts import with_restarts


def is_own(value: Any) -> bool:
    """Whether a value is made of tdjax's own objects and plain data alone.

    Its trace can then be reused. A user's code is traced on every call, since it may read values
    that have changed.
    """
    if isinstance(value, Problem):
        return True
    if isinstance(value, Pytree) or dataclasses.is_dataclass(value):
        return is_own_class(value) and all(map(is_own, vars(value).values()))
    if type(value) is tuple:
        return all(map(is_own, value))
    return value is None or isinstance(value, str) or is_data(value)


def is_own_class(value: Any) -> bool:
    """Whether a value's class is one of tdjax's, rather than a user's subclass."""
    return type(value).__module__.startswith("tdjax.")


def learn(learner: Learner, state: Any, transition: Transition) -> Any:
    """Update a learner's state, so that no trace outlives a truncated step."""
    ours = is_own_class(innermost(learner))
    return update_state(learner if ours else with_restarts(learner), state, transition)


class _Fields(dict):
    """A dict state, whose entries can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name != "_fields":
            raise AttributeError(name)
        return self.get(name, tuple(self))


class _Solved:
    """A state whose weights are worked out on access, with that done once for all the records.

    Besides the cost, batched solves that run side by side can deadlock XLA's pool of threads.
    """

    def __init__(self, state: Any) -> None:
        self._state = state

    @functools.cached_property
    def weights(self) -> Any:
        if hasattr(self._state, "weights_at"):
            return self._state.weights_at(self.coordinates)
        return self._state.weights

    @functools.cached_property
    def coordinates(self) -> Any:
        return self._state.coordinates

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def readable(state: Any, once: bool = False) -> Any:
    """A state as records read it, by attribute. With `once`, its weights are found only once."""
    if isinstance(state, Mapping) and not dataclasses.is_dataclass(state):
        return _Fields(state)
    solves = "weights" not in getattr(state, "_fields", ["weights"])
    return _Solved(state) if once and solves else state


def reads_weights(measure: Callable[[Any], Any], state: Any) -> bool:
    """Whether a function of the state asks for its weights."""
    watched = _Solved(readable(state))
    jax.eval_shape(lambda: measure(watched))
    return not {"weights", "coordinates"}.isdisjoint(vars(watched))


def weights_shape(state: Any) -> tuple[int, ...] | None:
    """The shape of a state's weights, found without computing them; None if it has none."""
    weights = jax.eval_shape(lambda: getattr(readable(state), "weights", None))
    return getattr(weights, "shape", None)
