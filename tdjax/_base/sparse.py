"""Feature vectors that are zero but for a few entries, and their arithmetic."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int


class _Arithmetic:
    """The operators that mean for a sparse vector just what they mean for a dense one.

    Any other use raises TypeError, so code that expects an array fails and is never wrong.
    """

    # NumPy would otherwise make an array of objects.
    __array_ufunc__ = None

    def scaled(self, factor: ArrayLike) -> Self:
        """This vector times a number."""
        raise NotImplementedError

    def __mul__(self, factor: Any) -> Self:
        if isinstance(factor, _Arithmetic) or jnp.ndim(factor):
            raise TypeError("A sparse vector can be multiplied only by a number; use `.dense()`.")
        return self.scaled(factor)

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self.scaled(-1)

    def __add__(self: Any, other: Any) -> Any:
        _require_alike(self, other)
        total = combine(other, self)
        return total if isinstance(other, _Arithmetic) else dense(total)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __matmul__(self: Any, other: Any) -> Array:
        _require_alike(self, other)
        return dot(self, other)

    __rmatmul__ = __matmul__

    def dense(self: Any) -> Float[Array, " features"]:
        """The same vector as an array."""
        return dense(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse(_Arithmetic):
    """The vector of length `size` with `values` at `indices`, and 0 elsewhere.

    It stands in a `Transition` in place of a dense vector. It can be multiplied by a number, and
    has `+`, `-` and `@` with vectors of its length. `dense()` gives the array.

    The values at a repeated index add up, so pad with any valid index and the value 0. An index
    outside 0 to `size` − 1 makes the results NaN.
    """

    indices: Int[Array, " active"]
    values: Float[Array, " active"]
    size: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int]:
        """The shape of the dense vector."""
        return (self.size,)

    def scaled(self, factor: ArrayLike) -> "Sparse":
        return Sparse(self.indices, jnp.multiply(factor, jnp.asarray(self.values)), self.size)

    def read(self, array: ArrayLike) -> Array:
        """The entries of a dense array at this vector's indices, along its last axis."""
        places = jnp.asarray(array).at[..., self.indices]
        return places.get(mode="fill", wrap_negative_indices=False)

    def write(self, array: Array, values: Array) -> Array:
        """A dense vector with `values` in place of its entries at this vector's indices."""
        return array.at[self.indices].set(values, mode="drop", wrap_negative_indices=False)

    def add_to(self, array: ArrayLike) -> Array:
        """A dense vector plus this one."""
        array = jnp.asarray(array, jnp.result_type(array, self.values))
        return array.at[self.indices].add(self.values, mode="drop", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Sum(_Arithmetic):
    """A sum of dense and sparse vectors, kept apart so that each is used in its own way.

    A trace c e + M x is one: the weights then take c e in the same pass that decays the trace.
    """

    terms: tuple[Array | Sparse, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense vector."""
        return self.terms[0].shape

    def scaled(self, factor: ArrayLike) -> "Sum":
        return Sum(tuple(term * factor for term in self.terms))


Vector = Array | Sparse | Sum
"""A vector with one value a feature, in any of its forms."""


def split(*vectors: Vector) -> tuple[list[Array], list[Sparse]]:
    """The dense and the sparse terms of a sum of vectors."""
    terms = [term for v in vectors for term in (v.terms if isinstance(v, Sum) else [v])]
    arrays = [term for term in terms if not isinstance(term, Sparse)]
    return arrays, [term for term in terms if isinstance(term, Sparse)]


def combine(*vectors: Vector) -> Vector:
    """The sum of some vectors. It is an array only if they all are."""
    arrays, sparse = split(*vectors)
    terms = [functools.reduce(operator.add, arrays), *sparse] if arrays else sparse
    return terms[0] if len(terms) == 1 else Sum(tuple(terms))


def dense(vector: Vector) -> Array:
    """Any vector as an array."""
    arrays, sparse = split(combine(vector))
    total = arrays[0] if arrays else None
    for term in sparse:
        # What is out of range must not vanish, so it lands at an end as NaN.
        indices = jnp.clip(term.indices, 0, term.size - 1)
        values = jnp.where(indices == term.indices, term.values, jnp.nan)
        total = jnp.zeros(term.size, values.dtype) if total is None else total
        total = Sparse(indices, values, term.size).add_to(total)
    assert total is not None
    return total


def with_entries_of(source: Array, array: Array, places: Iterable[Any]) -> Array:
    """`array`, with the entries of `source` at the indices of some sparse vectors."""
    for vector in places:
        array = vector.write(array, vector.read(source))
    return array


def clip(vector: Vector, bound: Array) -> Array | Sparse:
    """A vector with each entry held to [-bound, bound]. It stays sparse if that is cheaper."""
    if not (isinstance(vector, Sparse) and len(vector.indices) ** 2 <= vector.size):
        return jnp.clip(dense(vector), -bound, bound)
    # The values at a repeated index are clipped as one, in the first of their places.
    same = vector.indices[:, None] == vector.indices[None, :]
    totals = jnp.sum(jnp.where(same, vector.values[None, :], 0), axis=1)
    repeats = jnp.any(same & jnp.tri(len(same), k=-1, dtype=bool), axis=1)
    return dataclasses.replace(
        vector, values=jnp.where(repeats, 0, jnp.clip(totals, -bound, bound))
    )


def dot(a: Vector, b: Vector) -> Array:
    """Sum of products along the last axis. A GPU would run a float32 matmul in TF32."""
    if isinstance(a, Sum):
        return functools.reduce(operator.add, (dot(term, b) for term in a.terms))
    if isinstance(b, Sum) or (isinstance(b, Sparse) and not isinstance(a, Sparse)):
        return dot(b, a)
    if not isinstance(a, Sparse):
        return jnp.sum(dense(a) * dense(b), axis=-1)
    if isinstance(b, Sparse):
        same = a.indices[:, None] == b.indices[None, :]
        return jnp.sum(a.values * jnp.sum(jnp.where(same, b.values[None, :], 0), axis=1))
    entries = a.read(b)
    return jnp.sum(entries * jnp.broadcast_to(a.values, entries.shape), axis=-1)


def _require_alike(vector: Sparse | Sum, other: Any) -> None:
    if (shape := getattr(other, "shape", ())) != vector.shape:
        raise TypeError(
            f"A sparse vector of shape {vector.shape} has met an operand of shape {shape}; "
            "it combines only with vectors of its own length."
        )
