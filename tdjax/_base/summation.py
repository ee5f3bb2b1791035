"""Sums and norms that stay accurate in float32 and finite near overflow."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tdjax._base.sparse import Vector, split
from tdjax._base.sparse import dot as dot


def no_roundoff(total: Array) -> Array | None:
    """The starting compensation for a running sum: none in float64, which does not need it."""
    return None if total.dtype == jnp.float64 else jnp.zeros_like(total)


def add(total: Array, roundoff: Array | None, *terms: Vector) -> tuple[Array, Array | None]:
    """Add to a running sum, carrying what rounding loses into the next addition (Kahan).

    A sparse term touches only its own entries.
    """
    arrays, sparse = split(*terms)
    if roundoff is None:
        total = sum(arrays, total)
        for term in sparse:
            total = term.add_to(total)
        return total, None
    if arrays:
        total, roundoff = _sum_and_loss(total, sum(arrays, roundoff))
        # The next pass takes in these losses. Not reading them here lets one loop write both.
        for term in sparse:
            _, loss = _sum_and_loss(term.read(total), term.values)
            total, roundoff = term.add_to(total), replace(term, values=loss).add_to(roundoff)
        return total, roundoff
    for term in sparse:
        # Gathered after they are added, the increments at a repeated index all agree.
        increments = term.add_to(roundoff)
        result, loss = _sum_and_loss(term.read(total), term.read(increments))
        total, roundoff = term.write(total, result), term.write(increments, loss)
    return total, roundoff


def _sum_and_loss(total: Array, increment: Array) -> tuple[Array, Array]:
    result = total + increment
    return result, increment - (result - total)


class Clock(NamedTuple):
    """The number of updates so far, as a float that neither sticks nor wraps.

    It is exact to 2⁵³ in float64. In float32 the two fields together are exact to 2⁴⁸.
    """

    time: Array
    roundoff: Array | None

    @classmethod
    def start(cls, dtype: jnp.dtype) -> "Clock":
        time = jnp.zeros((), dtype)
        return cls(time, no_roundoff(time))

    def tick(self) -> "Clock":
        return Clock(*add(self.time, self.roundoff, jnp.ones_like(self.time)))

    def since(self, time: Array) -> Array:
        """The number of updates after `time`, exact near it."""
        return self.time - time if self.roundoff is None else (self.time - time) + self.roundoff


def product(a: Array, b: Array) -> Array:
    """The matrix product, in the full precision of its dtype on any device."""
    return jnp.matmul(a, b, precision="highest")


def outer(a: Array, b: Array) -> Array:
    """The matrix a bᵀ."""
    return a[:, None] * b[None, :]


def _squares(vector: Array, extra: Array | None = None) -> tuple[Array, Array, Array]:
    """The sum of squares after a factor that keeps it in range, that factor, and its inverse."""

    def after(factor: Array | float) -> Array:
        total = jnp.sum(jnp.square(vector * factor))
        return total if extra is None else total + jnp.square(extra * factor)

    info, plain = jnp.finfo(vector.dtype), after(1)
    # Powers of two scale exactly, and choosing among three is cheaper than dividing.
    limit, shrink = 2.0 ** (info.maxexp * 3 // 4), 2.0 ** -(info.maxexp * 5 // 8)
    large, small, one = plain > limit, plain < 1 / limit, jnp.ones_like(plain)
    factor = jnp.where(large, shrink, jnp.where(small, 1 / shrink, one))
    inverse = jnp.where(large, 1 / shrink, jnp.where(small, shrink, one))
    # The choice lets a kernel skip the second pass.
    return jnp.where(large | small, after(factor), plain), factor, inverse


@jax.custom_jvp
def _root(squares: Array) -> Array:
    return jnp.sqrt(squares)


@_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A norm has no derivative at 0, where runs often start. Take the subgradient 0, not NaN."""
    root = _root(*primals)
    return root, tangents[0] * (0.5 / jnp.where(root == 0, jnp.inf, root))


def norm(vector: Array, extra: Array | None = None) -> Array:
    """Euclidean norm of all entries and one `extra`, finite if the true norm is."""
    squares, _, inverse = _squares(vector, extra)
    return _root(squares) * inverse


def project(vector: Array, radius: Array) -> tuple[Array, Array]:
    """The nearest point of the ball about 0, and whether `vector` lay outside it.

    Any finite vector is projected correctly, even one whose norm overflows.
    """
    squares, factor, _ = _squares(vector)
    scaled, bound = vector * factor, radius * factor
    outside = squares > bound * bound
    # The root of 0 has no derivative, so it is never taken.
    length = jnp.sqrt(jnp.where(outside, squares, 1))
    return jnp.where(outside, scaled * (radius / length), vector), outside
