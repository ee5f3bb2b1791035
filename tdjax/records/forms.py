r"""Errors of the form $\|M w - y\|$, each in the layout that is cheapest for its matrix M.

The host builds a form once; a run then calls `at` with its weights. Any array may be a sweep.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tdjax._base.pytree import as_array
from tdjax._base.summation import dot, norm, product
from tdjax._base.sweep import grid_of, settings, stack, tabulate, with_settings
from tdjax.analysis.error_forms import NormForm
from tdjax.mdp.sparse_rows import SparseRows, few_are_active, most_active

# Past this many features, factorising a sparse matrix takes too long to repay itself.
_MOST_FACTORISED = 256
# Past this many, a plain product is faster than one that leaves out the zeros of a triangle.
_MOST_MASKED = 360


class Triangular(NamedTuple):
    """√(‖M w - target‖² + floor²), where M is upper triangular, or None for the identity.

    `matrix` holds the transpose of M, so that it is applied a column at a time.
    """

    matrix: Any
    target: Any
    floor: Any

    @classmethod
    def of(cls, form: NormForm) -> "Triangular":
        """Lay out what the analysis has computed."""
        matrix, target, floor = form
        transposed = None if matrix is None else with_settings(matrix, settings(matrix).mT)
        return cls(transposed, target, floor)

    def at(self, weights: Array) -> Array:
        matrix, target, floor = jax.tree.map(lambda part: as_array(part, weights.dtype), self)
        image = weights
        if matrix is not None and len(weights) > _MOST_MASKED:
            image = product(weights, matrix)
        elif matrix is not None:
            column, row = jnp.indices(matrix.shape, sparse=True)
            # Adding -0 changes nothing, so the compiler drops the terms below the diagonal.
            image = jnp.sum(jnp.where(row <= column, matrix * weights[:, None], -0.0), axis=0)
        return norm(image - target, floor)


class Whitened(NamedTuple):
    """A `Triangular` error at w = T z, taken from z.

    The weights of ill-conditioned features are large and cancel, which float32 cannot follow.
    """

    matrix: Any
    target: Any
    floor: Any

    @classmethod
    def of(cls, form: Triangular, basis: Any) -> "Whitened":
        """Multiply the matrix by T, in float64."""
        grid = grid_of(form.matrix, basis)
        matrix, basis = grid.align(form.matrix), grid.align(basis)
        return cls(grid.label(matrix.mT @ basis), form.target, form.floor)

    def at(self, coordinates: Array) -> Array:
        matrix, target, floor = (as_array(part, coordinates.dtype) for part in self)
        return norm(dot(matrix, coordinates[None, :]) - target, floor)


class Diagonal(NamedTuple):
    """√(‖scale * w - target‖² + floor²), for features of which each state has at most one."""

    scale: Any
    target: Any
    floor: Any

    def at(self, weights: Array) -> Array:
        scale, target, floor = (as_array(part, weights.dtype) for part in self)
        return norm(scale * weights - target, floor)


class StateByState(NamedTuple):
    """The error of each state's value, times the `root` of its share. It needs no factorisation.

    `mean` holds the shares if the error is taken about its mean, and is otherwise None.
    """

    rows: SparseRows | Array
    target: Any
    root: Any
    mean: Any

    @classmethod
    def of(
        cls, rows: SparseRows | Array, values: Any, shares: Any, centred: bool
    ) -> "StateByState":
        """The root mean square of X w - values."""
        root = with_settings(shares, np.sqrt(settings(shares)))
        return cls(rows, values, root, shares if centred else None)

    def at(self, weights: Array) -> Array:
        rows, dtype = self.rows, weights.dtype
        if isinstance(rows, SparseRows):
            active = weights.at[as_array(rows.indices, jnp.uint32)].get(mode="promise_in_bounds")
            terms = active * as_array(rows.values, dtype)
        else:
            terms = as_array(rows, dtype) * weights[None, :]
        errors = jnp.sum(terms, axis=1) - as_array(self.target, dtype)
        if self.mean is not None:
            errors = errors - dot(as_array(self.mean, dtype), errors)
        return norm(as_array(self.root, dtype) * errors, jnp.zeros((), dtype))


Form = Triangular | Diagonal | StateByState


def is_cheaper_sparse(features: Any) -> bool:
    """Whether a value error is better taken from the non-zero features than from a triangle."""
    states, size = settings(features).shape[-2:]
    if not few_are_active(active := most_active(features), size):
        return False
    return active <= 1 or size > _MOST_FACTORISED or 8 * states * active < size**2


def sparse_value_error(rows: SparseRows, values: Any, shares: Any, centred: bool) -> Form:
    """The root mean square of X w - values, in time proportional to the non-zero features."""
    if settings(rows.indices).shape[-1] == 1 and not centred:
        return stack(tabulate(_diagonal, rows, values, shares))
    return StateByState.of(rows, values, shares, centred)


def _diagonal(rows: SparseRows, values: np.ndarray, shares: np.ndarray) -> Diagonal:
    """The states that share a feature make a least-squares problem in its one weight."""
    group = rows.indices[:, 0]
    entries = np.broadcast_to(rows.values, rows.indices.shape)[:, 0]
    squares = np.bincount(group, shares * entries**2, rows.size)
    best = np.bincount(group, shares * entries * values, rows.size) / np.where(squares, squares, 1)
    floor = np.linalg.norm(np.sqrt(shares) * (values - entries * best[group]))
    return Diagonal(np.sqrt(squares), np.sqrt(squares) * best, np.asarray(floor))


def when_overflowed(target: Any) -> Any:
    """What to report for an error that is NaN: inf, unless its `target` does not exist."""
    grid = grid_of(target)
    missing = np.isnan(grid.align(target)).reshape(*grid.shape, -1).any(axis=-1)
    return grid.label(np.where(missing, np.nan, np.inf))
