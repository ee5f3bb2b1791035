"""A logged trajectory as an environment, which `replay` learns from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import scipy.sparse as sp
from jax import Array

from tdjax._base.protocols import Environment
from tdjax._base.pytree import choose, lookup
from tdjax._base.sparse import Sparse
from tdjax._base.transition import Transition
from tdjax.mdp.problem import Problem
from tdjax.mdp.sparse_rows import SparseRows
from tdjax.rollout.environments import initial_weights
from tdjax.rollout.step import Data, Learning

VECTORS = ("features", "next_features")


class _Features(NamedTuple):
    """All that a log needs of a problem, which may be one that cannot be sampled from."""

    rows: Any
    initial_weights: Any

    def features_of(self, state: Array) -> Array | Sparse:
        rows = self.rows
        return rows.row(state) if isinstance(rows, SparseRows) else lookup(rows, state)


class Log(NamedTuple):
    """An environment that reads its transitions from columns.

    Attributes:
        source: Gives the initial weights, and the features if the columns have none.
        columns: By the fields of `Transition`. Sparse features take two, as in `features_indices`
            and `features_values`.
        length: The number of rows to learn from; None if no run ends before the others.
        largest_reward: The size of the largest, which sets the scale of the values.
    """

    source: Any
    columns: dict[str, Any]
    length: Any
    largest_reward: float

    def reading(self, source: Environment) -> "Log":
        """The same log, with the initial weights and any features of `source`."""
        if not isinstance(source, Problem):
            return self._replace(source=source)
        rows = source.sparse_rows if sp.issparse(source.features) else source.features
        return self._replace(source=_Features(rows, source.initial_weights))

    @property
    def initial_weights(self) -> Array:
        return initial_weights(self.source)

    def reset(self, key: object) -> Array:
        return jnp.zeros((), jnp.uint32)

    def step(self, position: Array) -> tuple[Array, Transition]:
        row: dict[str, Any] = {name: lookup(each, position) for name, each in self.columns.items()}
        for name, state in zip(VECTORS, ("state", "next_state"), strict=True):
            if f"{name}_indices" in row:
                parts = row.pop(f"{name}_indices"), row.pop(f"{name}_values")
                row[name] = Sparse(*parts, len(self.initial_weights))
            elif name not in row:
                row[name] = self.source.features_of(row[state])
        return position + 1, Transition(**row)


@dataclass(frozen=True)
class Replaying(Learning):
    """A run that is seen to stand still once its log has ended, as some other run's has not.

    It goes on over the padding, beside a copy of its last real carry. To hold it still would put a
    choice into every step, and a pass over the weights into a sparse one.
    """

    def init(self, data: Data) -> Any:
        return (first := super().init(data)), first

    def step(self, data: Data, carry: Any) -> Any:
        moved = super().step(data, carry[0])
        return moved, choose(moved.env == data.environment.length, moved, carry[1])

    def observe(self, data: Data, carry: Any) -> dict[str, Any]:
        return super().observe(data, choose(carry[0].env < data.environment.length, *carry))
