"""The one statement of a step: take a transition, update the learner, update the records.

`run`, `simulate` and `replay` all trace `Learning`, and every engine runs what they trace.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from tdjax._base.protocols import Environment, Learner, init_state, is_key, takes_key
from tdjax._base.transition import Transition
from tdjax.engines.jaxprs import primitives_in
from tdjax.learners.base import for_problem, solves, takes_sparse
from tdjax.learners.n_step import with_rings_for
from tdjax.learners.whitening import with_whitening
from tdjax.learners.wrappers import innermost
from tdjax.mdp.problem import Problem
from tdjax.records import Record, Reduction
from tdjax.rollout.environments import initial_weights, real_dtype, take_step
from tdjax.rollout.images import Images, Maps, as_seen, first_images, learn_with_images
from tdjax.rollout.learners import is_own_class, learn, readable, reads_weights, weights_shape
from tdjax.rollout.numpy_fields import indexable

IN_BOUNDS = "diverged_at"
"""The output that says whether a run is within its bound, from which `diverged_at` is derived."""

_SOLVES = frozenset({"svd", "eigh", "lu", "qr", "cholesky", "triangular_solve"})

# Folded into a run's key to make the learner's. An environment that splits its key, or folds the
# time into it, uses small numbers.
_LEARNER_STREAM = 2**32 - 1


class Bound(Protocol):
    """Tells whether a run has diverged. It may carry something from step to step."""

    def start(self, weights: Array) -> Any: ...

    def update(self, carried: Any, transition: Transition) -> Any: ...

    def holds(self, weights: Array, data: "Data", carry: "Carry") -> Array: ...


class Data(NamedTuple):
    """The inputs of a run.

    Attributes:
        key: The seed's key, typed or as its data. None if nothing draws random numbers.
        theory: For each record, what it prepared.
        maps: What makes images of the weights, for the records that may read those.
    """

    environment: Any
    key: Any
    learner: Any
    theory: tuple[Any, ...] = ()
    bound: Bound | None = None
    maps: Maps | None = None


class Carry(NamedTuple):
    """What a run keeps between steps. A checkpoint stores its leaves, in this order."""

    env: Any
    state: Any
    records: tuple[Any, ...]
    bound: Any
    images: Images | None = None


def prepared(learner: Learner, environment: Environment, dtype: Any = None) -> Learner:
    """Check a learner, and let it take what it needs from a finite problem.

    `dtype` is that of the run; by default, the one that `run` would use.
    """
    learner = for_problem(indexable(learner), environment)
    return with_whitening(learner, environment, real_dtype(environment) if dtype is None else dtype)


def start(environment: Environment, learner: Learner, key: Any) -> tuple[Any, Any]:
    """The states of the environment and of the learner before any step."""
    own = jax.random.fold_in(typed(key), _LEARNER_STREAM) if takes_key(learner) else None
    state = init_state(learner, initial_weights(environment), own)
    # A problem has a generator of its own, which needs only the key's data.
    return environment.reset(key if isinstance(environment, Problem) else typed(key)), state


def typed(key: Any) -> Any:
    """A key that may have come as its data."""
    if key is None or is_key(key):
        return key
    return jax.random.wrap_key_data(key, impl="threefry2x32" if key.shape == (2,) else None)


@dataclass(frozen=True)
class Learning:
    """A run that keeps the named records."""

    names: tuple[str, ...] = ()
    records: tuple[Record, ...] = ()

    def init(self, data: Data) -> Carry:
        env, state = start(data.environment, data.learner, data.key)
        weights = initial_weights(data.environment)
        self._require_weights(data, state, weights.shape)
        pairs = list(zip(self.records, data.theory, strict=True))
        for record, theory in pairs:
            if isinstance(record, Reduction):
                _require_no_solve(record, theory, data.learner, state)
        records = tuple(record.start(theory, readable(state)) for record, theory in pairs)

        def transition() -> Transition:
            return jax.eval_shape(lambda: take_step(data.environment, env)[1])

        images = data.maps and first_images(data.maps, data.learner, state, transition())
        # A user's learner may hand other features to one of ours that it holds.
        if not images and takes_sparse(data.learner) and is_own_class(innermost(data.learner)):
            state = with_rings_for(state, transition)
        return Carry(env, state, records, data.bound and data.bound.start(weights), images)

    def step(self, data: Data, carry: Carry) -> Carry:
        env, transition = take_step(data.environment, carry.env)
        if data.maps and carry.images:
            moving = data.maps, data.learner, carry.images
            state, images = learn_with_images(*moving, carry.state, transition)
            seen = as_seen(data.maps, images, data.theory, state)
        else:
            state, images, seen = learn(data.learner, carry.state, transition), None, {}
        records = []
        for number, (record, kept) in enumerate(zip(self.records, carry.records, strict=True)):
            theory, read = seen.get(number) or (data.theory[number], readable(state))
            records.append(record.update(theory, kept, read))
        bound = data.bound and data.bound.update(carry.bound, transition)
        return Carry(env, state, tuple(records), bound, images)

    def observe(self, data: Data, carry: Carry) -> dict[str, Any]:
        state = readable(carry.state, once=True)
        triples = zip(self.records, data.theory, carry.records, strict=True)
        values = [record.read(theory, kept, state) for record, theory, kept in triples]
        outputs = dict(zip(self.names, values, strict=True))
        if data.bound is not None:
            outputs[IN_BOUNDS] = data.bound.holds(jnp.asarray(state.weights), data, carry)
        return outputs

    def _require_weights(self, data: Data, state: Any, expected: tuple[int, ...]) -> None:
        shape = weights_shape(state)
        compared = any(theory is not None for theory in data.theory)
        if shape is None and (compared or data.bound is not None):
            raise ValueError(
                "The state that `learner.init` returns must have `weights`; got "
                f"{type(state).__name__}."
            )
        if shape is not None and shape != expected and (compared or len(shape) == 1):
            raise ValueError(
                f"The state that `learner.init` returns has `weights` of shape {shape}; expected "
                f"{expected}, one weight a feature."
            )


def _require_no_solve(record: Reduction, theory: Any, learner: Learner, state: Any) -> None:
    measure = functools.partial(record.measure, theory)
    if solves(learner):
        refused = reads_weights(measure, state)
    else:
        used = primitives_in(jax.make_jaxpr(lambda: measure(readable(state)))())
        refused = not _SOLVES.isdisjoint(used)
    if refused:
        raise ValueError(
            f"`record` has {record.name!r}, which would need a linear solve at every step: a "
            "least-squares learner finds its weights only when asked. Record "
            f"{record.inner.name!r} at the steps `at` instead."
        )
