"""A prediction problem: a Markov decision process, two policies, and features."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from tdjax._base import checks
from tdjax._base.pytree import as_array, lookup
from tdjax._base.sparse import Sparse
from tdjax._base.sweep import (
    Sweep,
    dims_of,
    grid_of,
    named,
    settings,
    shape_of,
    sweeps_in,
    tabulate,
    with_settings,
)
from tdjax._base.transition import Transition
from tdjax._base.types import Matrix, Numbers
from tdjax.features.maps import DENSE_ENTRIES
from tdjax.markov.chain import Dynamics, PerOutcome
from tdjax.mdp import parsing
from tdjax.mdp.fields import CHAIN_FIELDS, Source
from tdjax.mdp.from_gymnasium import gymnasium_fields
from tdjax.mdp.sampling import Env, Tables, build_tables
from tdjax.mdp.sparse_rows import SparseRows, few_are_active, most_active

_FEATURE_FIELDS = ("features", "initial_weights", "rank")


@jax.tree_util.register_pytree_node_class
class Problem:
    """A finite off-policy prediction problem. It is immutable, and a pytree.

    Build one with a `from_` method or take one from `tdjax.problems`. Any number or array in it
    may be a `Sweep`.

    Attributes:
        features: [state, feature]; a SciPy CSR array if it was given sparse.
        initial_weights: [feature].
        rank: The rank of the features if the user has stated it, else None.
        source: What it shares with its copies that differ only in features.
        feature_epsilon: The machine epsilon of the dtype that the features came in; a sweep where
            that varies.
    """

    features: Any
    initial_weights: Any
    rank: Any
    feature_epsilon: Any
    source: Source
    _cache: dict[Hashable, Any]

    def __init__(self, *arguments: Any, **fields: Any) -> None:
        raise TypeError("Build a Problem with Problem.from_arrays or another `from_` method.")

    @classmethod
    def from_arrays(
        cls,
        transitions: Matrix | Dynamics,
        rewards: Matrix | PerOutcome,
        *,
        discount: Matrix,
        features: Matrix,
        target: Numbers | None = None,
        behavior: Numbers | None = None,
        start: Numbers | None = None,
        terminal: Numbers | None = None,
        reward_std: Matrix = 0.0,
        initial_weights: Numbers | None = None,
        rank: int | Sweep | None = None,
        sampling: Literal["markov", "iid"] = "markov",
    ) -> "Problem":
        """Build a problem from arrays.

        Args:
            transitions: p(s' | s, a) as [s, a, s']. In SciPy's sparse form: that shape,
                [s * actions + a, s'], or a list of one [s, s'] matrix an action.
            rewards: The mean reward: a number, [s], [s, a] or [s, a, s'] (dense or sparse).
            discount: A number, [s'] (on arrival), [s, a] or [s, a, s'].
            features: [state, feature], dense or sparse. They may be dependent, zero or outnumber
                the states.
            target: π(a | s) as [s, a]. By default uniform.
            behavior: μ(a | s) as [s, a]. By default the target.
            start: The first state's distribution. By default the stationary one.
            terminal: A mask over states. Arriving in one ends the episode, with discount 0, and
                the same step leads to a state drawn from `start`.
            reward_std: The standard deviation of Gaussian reward noise, shaped like `rewards`.
            initial_weights: [feature]. By default zeros.
            rank: The rank of the features, where rounding makes it a close call.
            sampling: "markov" to follow one trajectory, or "iid" to draw each step's state afresh
                from the stationary distribution.
        """
        source = Source.checked(
            {},
            transitions=transitions,
            rewards=rewards,
            discount=discount,
            reward_std=reward_std,
            target=target,
            behavior=behavior,
            start=start,
            terminal=terminal,
            sampling=sampling,
        )
        return assemble(source, features, initial_weights, rank, None)

    @classmethod
    def from_outcomes(
        cls, outcomes: Sequence[Any] | Mapping[int, Any] | Sweep, **fields: Any
    ) -> "Problem":
        """Build a problem from `outcomes[s][a]`, each a list of outcomes.

        An outcome is (probability, next state, reward, terminal). The keyword arguments are those
        of `from_arrays`.
        """
        pairs = tabulate(parsing.from_lists, named(outcomes, "outcomes"))
        if isinstance(pairs, Sweep):
            pairs = tabulate(itemgetter(0), pairs), tabulate(itemgetter(1), pairs)
        return cls.from_arrays(*pairs, **fields)

    @classmethod
    def from_chain(cls, transitions: Matrix, rewards: Matrix, **fields: Any) -> "Problem":
        """Build an on-policy problem, with one action, from a Markov reward process.

        `transitions` is [s, s'], dense or sparse. `rewards` is a number, [s] or [s, s']. The
        keyword arguments are those of `from_arrays`, with [s, s'] in place of [s, a, s'].
        """
        return cls.from_arrays(parsing.with_one_action(transitions), rewards, **fields)

    @classmethod
    def from_gymnasium(
        cls,
        env: Any,
        *,
        discount: Matrix,
        features: Matrix | None = None,
        start: Numbers | None = None,
        **fields: Any,
    ) -> "Problem":
        """Build a problem from the table `P` of a Gymnasium environment, or of its id.

        States and actions keep their numbers. States that no episode stands in (goals, holes, the
        cliff) are terminal, with value 0. A time limit is no part of the process: episodes run
        until they terminate. Wrappers and settings that `P` does not reflect are refused.

        By default the features are tabular and `start` is the environment's own. The other
        keyword arguments are those of `from_arrays`.
        """
        return cls.from_arrays(
            **gymnasium_fields(env, features, start), discount=discount, **fields
        )

    def replace(self, **fields: Any) -> "Problem":
        """Return a copy with some of the arguments of `from_arrays` changed.

        `features` and `initial_weights` may be JAX tracers. Initial weights that are all zero
        follow a change in the number of features.
        """
        for name in fields:
            checks.one_of(name, "field", [*CHAIN_FIELDS, "sampling", *_FEATURE_FIELDS])
        changed = {name: value for name, value in fields.items() if name not in _FEATURE_FIELDS}
        source = Source.checked(self.fields, **changed) if changed else self.source
        weights, rank, epsilon = self.initial_weights, self.rank, self.feature_epsilon
        if "features" in fields:
            rank, epsilon = None, None
            if not (checks.is_traced(weights) or dims_of(weights) or np.any(weights)):
                weights = None
        weights, rank = fields.get("initial_weights", weights), fields.get("rank", rank)
        problem = assemble(source, fields.get("features", self.features), weights, rank, epsilon)
        if source.chain is None:
            shape = (self.num_states, problem.num_features)
            checks.require_shape(problem.features, "features", shape, "state, feature")
        return problem

    def reset(self, key: Array) -> Env:
        """Start a run. `jax.random.key(k)` gives the run that `simulate` calls seed k."""
        if self.source.path_dims:
            as_array(self.chain)  # Explains that the JAX layer takes no sweeps.
        return self.tables.reset(key)

    def step(self, env: Env) -> tuple[Env, Transition]:
        """Take one step of the behaviour policy. Reals have the dtype of the features."""
        dtype = jax.dtypes.canonicalize_dtype(settings(self.features).dtype)
        env, drawn = self.tables.step(env, dtype)
        return env, Transition(
            features=self.features_of(drawn["state"]),
            next_features=self.features_of(drawn["next_state"]),
            # No trace may carry over from one independent sample to the next.
            truncated=True if self.tables.independent else None,
            **drawn,
        )

    def features_of(self, state: Array) -> Array | Sparse:
        """One state's features, in JAX: a `features.Sparse` if the matrix is sparse."""
        rows = self._rows
        return rows.row(state) if isinstance(rows, SparseRows) else lookup(rows, state)

    @property
    def _rows(self) -> Any:
        """The features as JAX reads them."""
        return self.sparse_rows if parsing.is_sparse(self.features) else self.features

    @property
    def sparse_rows(self) -> SparseRows:
        """Each state's non-zero features."""
        return self.cached("sparse rows", lambda: SparseRows.of(self.features))

    @property
    def dense_features(self) -> Any:
        """The features as an array, or a sweep of arrays, even if they were given sparse."""
        if not parsing.is_sparse(self.features):
            return self.features
        return self.cached("dense", lambda: parsing.checked_features(parsing.dense(self.features)))

    def for_stepping(self, takes_sparse: bool) -> "Problem":
        """The same problem, whose transitions hold features in the form that is faster.

        The result is for `reset` and `step` alone. If the learner does not take sparse features,
        they are dense, unless the matrix is sparse and large; then each row must be filled in.
        """
        features = self.features
        small = parsing.is_sparse(features) and math.prod(features.shape) <= DENSE_ENTRIES
        if not (small or isinstance(settings(features), np.ndarray)):
            return self
        active = self.cached("most active", lambda: most_active(features))
        sparse = takes_sparse and few_are_active(active, self.num_features)
        rows = self.sparse_rows if sparse else self.dense_features
        return _new(self.source, rows, self.initial_weights, self.rank, self.feature_epsilon)

    @property
    def sampling(self) -> str:
        """Whether states follow one trajectory, "markov", or are drawn independently, "iid"."""
        if self.source.chain is None:
            return "iid" if self.tables.independent else "markov"
        return self.source.fields.get("sampling", "markov")

    @property
    def num_states(self) -> int:
        return shape_of(self.features)[0]

    @property
    def num_features(self) -> int:
        return shape_of(self.features)[1]

    @property
    def chain(self) -> Any:
        """The outcomes, as a `Chain`, or a sweep of them."""
        if self.source.chain is None:
            raise ValueError(
                "This problem has passed through a JAX transformation, which keeps only what "
                "`reset` and `step` need. Use the original problem here."
            )
        return self.source.chain

    @property
    def fields(self) -> dict[str, Any]:
        """The checked arguments that the chain was built from."""
        _ = self.chain  # Refuses a problem that JAX has rebuilt.
        return dict(self.source.fields)

    @property
    def path_dims(self) -> tuple[str, ...]:
        """The swept dimensions that change the states that a seed visits."""
        return self.source.path_dims

    @property
    def tables(self) -> Tables:
        """The sampling tables, built on first use."""
        if self.source.tables is None:
            self.source.tables = build_tables(self.chain, self.source.path_dims)
        return self.source.tables

    @property
    def sweeps(self) -> list[Sweep]:
        """The sweeps in this problem."""
        parts = (self.source.chain, self.features, self.initial_weights, self.rank)
        return sweeps_in(parts)

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Remember something that depends on this problem alone."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self._rows, self.initial_weights, self.tables), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> "Problem":
        features, weights, tables = children
        return _new(Source({}, None, (), tables), features, weights, None, 0.0)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Problem is immutable; use problem.replace({name}=...).")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache stays behind: it may be large, or hold what cannot be pickled.
        parts = self.features, self.initial_weights, self.rank, self.feature_epsilon
        return _restored, (self.source, *parts)

    def __repr__(self) -> str:
        swept = "".join(f", {dim}: {size}" for dim, size in grid_of(self).sizes.items())
        return f"Problem({self.num_states} states, {self.num_features} features{swept})"


def _epsilon(features: Any) -> Any:
    """The precision that features came in: a number, or a sweep if the matrices' dtypes differ."""

    def of(dtype: Any) -> float:
        floating = jax.numpy.issubdtype(dtype, np.floating)
        return max(float(jax.numpy.finfo(dtype).eps) if floating else 0.0, np.finfo(float).eps)

    if isinstance(features, Sweep) and features.dtypes:
        return with_settings(named(features, "features"), np.array(list(map(of, features.dtypes))))
    values = settings(features)
    return of((values if hasattr(values, "dtype") else np.asarray(values)).dtype)


def _new(source: Source, features: Any, weights: Any, rank: Any, epsilon: Any) -> Problem:
    problem = object.__new__(Problem)
    problem.__dict__.update(
        source=source,
        _cache={},
        features=features,
        initial_weights=weights,
        rank=rank,
        feature_epsilon=epsilon,
    )
    return problem


def _restored(source: Source, *parts: Any) -> Problem:
    checks.freeze(*map(settings, parts))
    return _new(source, *parts)


def assemble(source: Source, features: Any, weights: Any, rank: Any, epsilon: Any) -> Problem:
    """Check features and weights against a chain. `epsilon` is None for a user's new features."""
    given = parsing.dense(features) if isinstance(features, Sweep) else features
    features = given if isinstance(given, SparseRows) else parsing.checked_features(given)
    epsilon = _epsilon(given) if epsilon is None else epsilon
    states, count = shape_of(features)
    if not count:
        raise ValueError("`features` has no columns; expected [state, feature].")
    if source.chain is not None:
        for needed in {chain.num_states for chain in np.ravel(settings(source.chain))}:
            checks.require_shape(features, "features", (needed, count), "state, feature")
    weights = np.zeros(count) if weights is None else weights
    weights = checks.reals(weights, "initial_weights", ranks=(1,))
    checks.require_shape(weights, "initial_weights", (count,), "feature")
    if rank is not None:
        rank = checks.reals(rank, "rank", low=0, high=min(states, count))
        checks.require(settings(rank) % 1 == 0, "rank", settings(rank), "a whole number")
    problem = _new(source, features, weights, rank, epsilon)
    grid_of(problem)  # Refuses sweeps that share a name but not a length.
    return problem
