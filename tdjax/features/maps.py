"""Features of continuous observations, for a matrix or for a caller's own JAX code."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from tdjax._base import checks
from tdjax._base.pytree import Pytree, as_array, static
from tdjax._base.sparse import Sparse
from tdjax._base.sweep import Sweep

MAX_FEATURES = 1_000_000
DENSE_ENTRIES = 2**22
"""Matrices that are mostly zeros are kept sparse if they have more entries than this."""

# Tiles begin this share of an offset early, so that rounding cannot move an observation on an
# edge, as whole-numbered ones often are, to the tile below.
_EDGE_MARGIN = 2.0**-10


def dense_if_small(matrix: Any) -> np.ndarray | sp.csr_array:
    """A sparse matrix as an array, unless that would waste much memory."""
    return matrix.toarray() if math.prod(matrix.shape) <= DENSE_ENTRIES else matrix


class FeatureMap(Pytree):
    """A pure function from one observation to its features. It is a pytree."""

    @property
    def dimensions(self) -> int:
        """The length of an observation."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The number of features."""
        raise NotImplementedError

    def _evaluate(self, xp: Any, points: Any) -> Any:
        """Map [point, dimension] to [point, feature] in NumPy or JAX, whichever `xp` is."""
        raise NotImplementedError

    def __call__(self, observation: ArrayLike) -> Float[Array, " features"]:
        """The features of one observation, in its dtype if that is floating."""
        return self._evaluate(jnp, self._one_point(observation))[0]

    def _one_point(self, observation: ArrayLike) -> Float[Array, "1 dimensions"]:
        point = jnp.atleast_1d(as_array(observation))
        checks.require_shape(point, "observation", (self.dimensions,), "dimension")
        return (point if jnp.issubdtype(point.dtype, jnp.floating) else point.astype(float))[None]

    def _points(self, observations: ArrayLike) -> np.ndarray:
        points = _rows(observations, "observations")
        shape = (len(points), self.dimensions)
        checks.require_shape(points, "observations", shape, "state, dimension")
        return points

    def matrix(self, observations: ArrayLike) -> np.ndarray | sp.csr_array:
        """The float64 matrix [state, feature] of observations [state, dimension] or [state]."""
        points = self._points(observations)
        checks.require_room(len(points), self.size)
        # Blocks keep the intermediate [point, feature, dimension] arrays small.
        rows = max(2**20 // (self.size * self.dimensions), 1)
        blocks = np.split(points, range(rows, len(points), rows))
        return np.concatenate([self._evaluate(np, block) for block in blocks])


class _OnBox(FeatureMap):
    """Base of the maps that first scale each coordinate from [low, high] to [0, 1]."""

    low: Any
    high: Any

    @property
    def dimensions(self) -> int:
        return len(self.low)

    def _scaled(self, xp: Any, points: Any) -> Any:
        low, high = (_like(xp, bound, points)[None] for bound in (self.low, self.high))
        return (points - low) / (high - low)


class _Products(_OnBox):
    """Base of the maps with a feature for each vector of whole numbers from 0 to `order`."""

    order: int = static()

    @property
    def size(self) -> int:
        return (self.order + 1) ** self.dimensions


class Fourier(_Products):
    def _evaluate(self, xp: Any, points: Any) -> Any:
        multiples = _like(xp, _lattice(self.order + 1, self.dimensions), points)
        # Multiply and sum: a GPU may run a float32 matmul in TF32.
        return xp.cos(np.pi * (self._scaled(xp, points)[:, None] * multiples[None]).sum(axis=-1))


class Polynomial(_Products):
    def _evaluate(self, xp: Any, points: Any) -> Any:
        scaled = self._scaled(xp, points)
        powers = xp.stack([scaled**power for power in range(self.order + 1)], axis=-1)
        features = powers[:, 0]
        for axis in range(1, self.dimensions):
            features = (features[:, :, None] * powers[:, None, axis]).reshape(len(points), -1)
        return features


class TileCoding(_OnBox):
    tiles: tuple[int, ...] = static()
    tilings: int = static()

    @property
    def _widths(self) -> list[int]:
        """Offset tilings need one more tile to cover the box."""
        return [count + (self.tilings > 1) for count in self.tiles]

    @property
    def size(self) -> int:
        return self.tilings * math.prod(self._widths)

    def sparse(self, observation: ArrayLike) -> Sparse:
        """The features of one observation as its active tiles, one a tiling."""
        point = self._one_point(observation)
        # NaN has no tile, and should not pass for an observation in the first.
        value = jnp.where(jnp.isnan(point).any(), np.nan, jnp.ones((), point.dtype))
        return Sparse(self._active(jnp, point)[0], jnp.full(self.tilings, value), self.size)

    def matrix(self, observations: ArrayLike) -> np.ndarray | sp.csr_array:
        """The matrix [state, feature]. Past 2²² entries it is a SciPy CSR array."""
        points = self._points(observations)
        checks.require_room(len(points), self.tilings)
        active = self._active(np, points).ravel()
        starts = np.arange(len(points) + 1) * self.tilings
        shape = (len(points), self.size)
        return dense_if_small(sp.csr_array((np.ones(len(active)), active, starts), shape=shape))

    def _evaluate(self, xp: Any, points: Any) -> Any:
        tiles = np.arange(self.size, dtype=np.int32).reshape(1, self.tilings, -1)
        active = (self._active(xp, points)[..., None] == tiles).reshape(len(points), -1)
        return xp.where(xp.isnan(points).any(axis=1)[:, None], np.nan, active.astype(points.dtype))

    def _active(self, xp: Any, points: Any) -> Any:
        """The feature that is 1 in each tiling, [point, tiling]."""
        # Every edge of every tiling lies on one fine grid, so the rest is whole numbers.
        cells = np.array([self.tiles], np.int32) * self.tilings
        fine = self._scaled(xp, points) * _like(xp, cells, points) + _EDGE_MARGIN
        fine = xp.clip(fine, 0, _like(xp, cells - 1, points)).astype(np.int32)
        # Unsigned division needs no correction towards minus infinity.
        fine, index = fine.astype(np.uint32), np.arange(self.tilings, dtype=np.uint32)[None]
        # This changes no tile, but shows the compiler that no index needs checking.
        fine = xp.minimum(fine, (cells - 1).astype(np.uint32))
        tiling = index
        for axis, width in enumerate(self._widths):
            offset = tiling * (2 * axis + 1) % self.tilings
            index = index * width + (fine[:, axis, None] + offset) // self.tilings
        return index.astype(np.int32)


class Radial(FeatureMap):
    centers: Any
    width: Any
    normalize: bool = static()

    @property
    def dimensions(self) -> int:
        return self.centers.shape[1]

    @property
    def size(self) -> int:
        return self.centers.shape[0]

    def _evaluate(self, xp: Any, points: Any) -> Any:
        centers, width = _like(xp, self.centers, points), _like(xp, self.width, points)
        distances = (points[:, None] - centers[None]) / width.reshape(1, 1, -1)
        exponents = -0.5 * (distances**2).sum(axis=-1)
        if not self.normalize:
            return xp.exp(exponents)
        # Far from every centre the bumps all underflow; their shares do not.
        bumps = xp.exp(exponents - exponents.max(axis=1, keepdims=True))
        return bumps / bumps.sum(axis=1, keepdims=True)


def fourier(order: int, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> FeatureMap:
    r"""The Fourier basis $\cos(\pi c \cdot u)$ (Konidaris, Osentoski and Thomas 2011).

    u is the observation scaled from [`low`, `high`] to [0, 1]; the bounds are numbers or one value
    a dimension. There is a feature for each c in {0, ..., `order`}^dimensions, the last dimension
    changing fastest.
    """
    low, high = _box(low, high)
    return _sized(Fourier(low, high, checks.whole(order, "order")), "order")


def polynomial(order: int, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> FeatureMap:
    r"""The monomials $\prod_j u_j^{c_j}$, with u and c as for `fourier`."""
    low, high = _box(low, high)
    return _sized(Polynomial(low, high, checks.whole(order, "order")), "order")


def tile_coding(
    tiles: ArrayLike, tilings: int, low: ArrayLike = 0.0, high: ArrayLike = 1.0
) -> TileCoding:
    """Tile coding without hashing (Sutton and Barto 2018, section 9.5.4): one 1 a tiling.

    Tiling k is offset by k (1, 3, 5, ...) / `tilings` of a tile. Observations outside the box
    count as on its edge.

    Args:
        tiles: How many tiles span the box: a number, or one a dimension. With several tilings,
            each has one more than that in every dimension.
        tilings: The number of tilings.
        low: The lowest corner of the box, as a number or one value a dimension.
        high: Its highest corner, likewise.
    """
    tilings = checks.whole(tilings, "tilings", low=1)
    low, high, spans = _box(low, high, tiles=tiles)
    counts = tuple(checks.whole(count, "tiles", low=1) for count in spans.tolist())
    return _sized(TileCoding(low, high, counts, tilings), "tiles` or `tilings")


def radial(centers: ArrayLike, width: ArrayLike, *, normalize: bool = False) -> FeatureMap:
    r"""Gaussian bumps $\exp(-\|(o - c) / \sigma\|^2 / 2)$, one a centre.

    Args:
        centers: [feature, dimension], or [feature] for observations that are one number.
        width: σ, a number or one value a dimension. It and `centers` may be tracers.
        normalize: Whether to scale the features to sum to 1.
    """
    points = _rows(centers, "centers")
    widths = _plain(width, "width", ranks=(0, 1), positive=True)
    if widths.ndim:
        checks.require_shape(widths, "width", points.shape[1:], "dimension")
    return Radial(points, widths, bool(normalize))


def _plain(value: Any, name: str, **options: Any) -> Any:
    if isinstance(value, Sweep):
        raise ValueError(f"`{name}` cannot be a Sweep; sweep the matrices that the maps give.")
    value = checks.reals(value, name, **options)
    if not value.size:
        raise ValueError(f"`{name}` is empty.")
    return value


def _rows(points: Any, name: str) -> Any:
    points = _plain(points, name, ranks=(1, 2))
    return points.reshape(len(points), -1)


def _box(low: ArrayLike, high: ArrayLike, **others: Any) -> list[Any]:
    """Check the bounds, and give them and `others` one value a dimension."""
    given = {"low": low, "high": high, **others}
    given = {name: _plain(value, name, ranks=(0, 1)) for name, value in given.items()}
    shape = max((1,), *(value.shape for value in given.values()))
    for name, value in given.items():
        if value.ndim:
            checks.require_shape(value, name, shape, "dimension")
    low, high, *rest = (value.reshape(-1) * np.ones(shape, np.int8) for value in given.values())
    if not checks.is_traced(ordered := high > low):
        checks.require(ordered, "high", high, "a number above `low`")
    return [low, high, *rest]


def _sized[Map: FeatureMap](features: Map, culprit: str) -> Map:
    if features.size > MAX_FEATURES:
        raise ValueError(
            f"In {features.dimensions} dimensions this makes more than {MAX_FEATURES:,} features, "
            f"which is the limit; lower `{culprit}`."
        )
    return features


def _lattice(width: int, dimensions: int) -> np.ndarray:
    """Every vector of `dimensions` whole numbers below `width`, the last changing fastest."""
    places = width ** np.arange(dimensions)[::-1]
    return np.arange(width**dimensions)[:, None] // places % width


def _like(xp: Any, value: Any, points: Any) -> Any:
    return np.asarray(value, points.dtype) if xp is np else as_array(value, points.dtype)
