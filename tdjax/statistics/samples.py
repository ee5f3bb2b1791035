"""Reads records as samples: arrays whose last axes are the random ones, such as (matrix, seed)."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from scipy import special

from tdjax._base import checks

type Dims = str | Sequence[Hashable] | None
"""The name of a dimension, or of several."""

type Statistic = Literal["median", "mean"]
STATISTICS = ("median", "mean")
SAMPLED = ("matrix", "seed")
"""The dimensions that are taken to be random draws, where a function pools them by default."""


def as_values(values: Any, name: str) -> xr.DataArray:
    """Check that `values` is one labelled record of real numbers."""
    if not isinstance(values, xr.DataArray):
        raise ValueError(
            f"`{name}` is a {type(values).__name__}; expected one record as an xarray.DataArray, "
            "such as runs.value_error."
        )
    if values.dtype.kind not in "fiub":
        raise ValueError(f"`{name}` has dtype {values.dtype}; expected real numbers.")
    reals = values.astype(np.float64, copy=False)
    reals.encoding = values.encoding
    return reals


def variable(result: Any, record: str, name: str) -> xr.DataArray:
    """The variable `record` of a dataset; an array stands for itself."""
    if isinstance(result, xr.Dataset):
        result = result[checks.one_of(record, f"variable of `{name}`", map(str, result.data_vars))]
    if not isinstance(result, xr.DataArray):
        raise ValueError(f"`{name}` is a {type(result).__name__}; expected an xarray result.")
    return result


def recorded(runs: Any, record: Hashable | None, *usual: str, name: str = "runs") -> xr.DataArray:
    """A record of `runs`: by default the first of `usual` that is there, or else its first."""
    if record is None and isinstance(runs, xr.Dataset):
        names = [str(one) for one in runs.data_vars if one != "diverged_at"]
        record = next((one for one in (*usual, *names) if one in names), usual[0])
    return as_values(variable(runs, str(record), name), name)


def lined_up(
    prediction: Any, values: xr.DataArray | xr.Dataset, name: str, own: Sequence[str] = ()
) -> xr.DataArray:
    """A prediction at the settings of `values`, which may be a selection from a larger result.

    The prediction keeps its dimensions `own` as they are.
    """
    if not isinstance(prediction, xr.DataArray):
        if np.ndim(prediction) or np.asarray(prediction).dtype.kind not in "fiu":
            raise ValueError(f"`{name}` is {prediction!r:.60}; expected a number or xarray result.")
        return xr.DataArray(float(prediction))
    positions = {}
    for dim in [d for d in prediction.dims if d not in own]:
        if dim not in values.dims and dim not in values.coords:
            raise ValueError(f"`{name}` has a dimension {dim!r} that the runs lack; select one.")
        wanted, labels = values[dim], prediction[dim].values
        if wanted.dims != (dim,) or not np.array_equal(labels, wanted):
            # A learner that does not sweep a dimension has no label on it, and any will do.
            matches = (wanted.values[..., None] == labels) | wanted.isnull().values[..., None]
            if not matches.any(axis=-1).all():
                raise ValueError(f"`{name}` lacks some of the runs' values of {dim!r}.")
            positions[dim] = xr.Variable(wanted.dims, matches.argmax(axis=-1))
    return prediction.isel(positions)


def dimensions(values: xr.DataArray | xr.Dataset, dim: Dims, name: str = "dim") -> list[Any]:
    """Read one dimension's name or several. None stands for those of `SAMPLED` that are there."""
    if dim is None:
        dim = [d for d in SAMPLED if d in values.dims] or "seed"
    names: list[Any] = list(dim) if np.iterable(dim) and not isinstance(dim, str) else [dim]
    if not names or len(set(map(str, names))) < len(names):
        raise ValueError(f"`{name}` is {dim!r}; expected one dimension, or several distinct ones.")
    for one in names:
        if not values.sizes[checks.one_of(one, f"`{name}`", map(str, values.dims))]:
            raise ValueError(f"`{name}` has {one!r}, which is empty.")
    return names


def probabilities(value: Any, name: str, ranks: tuple[int, ...] = (0,)) -> np.ndarray:
    """Check numbers strictly between 0 and 1."""
    value = checks.reals(value, name, ranks=ranks)
    checks.require((value > 0) & (value < 1), name, value, "a number between 0 and 1")
    return value


def ordered(sample: np.ndarray, axes: int) -> np.ndarray:
    """Merge the last `axes` axes and sort along the result. NaN goes last."""
    kept = sample.ndim - axes
    return np.sort(sample.reshape(*sample.shape[:kept], math.prod(sample.shape[kept:])), axis=-1)


def quantile(ascending: np.ndarray, level: float) -> np.ndarray:
    """NumPy's linear quantile of sorted rows, but right at infinities. NaN if a row has one."""
    position = level * (ascending.shape[-1] - 1)
    # Rounding in the product must not give an infinite neighbour a weight of 1e-16.
    position = round(position, 9)
    below, above = ascending[..., math.floor(position)], ascending[..., math.ceil(position)]
    share = position % 1
    with np.errstate(invalid="ignore"):
        value = np.where(below == above, below, (1 - share) * below + share * above)
    return np.where(np.isnan(ascending[..., -1]), np.nan, value)


def pooled_quantiles(values: xr.DataArray, dims: list[Any], *levels: float) -> list[xr.DataArray]:
    """Quantiles over `dims`, with no interval."""

    def compute(sample: np.ndarray) -> np.ndarray:
        ascending = ordered(sample, len(dims))
        return np.stack([quantile(ascending, level) for level in levels], axis=-1)

    stacked = xr.apply_ufunc(compute, values, input_core_dims=[dims], output_core_dims=[["_level"]])
    return [stacked.isel(_level=i) for i in range(len(levels))]


def margin(sample: np.ndarray, axes: int, confidence: float | None) -> np.ndarray:
    """Half the width of an interval for the mean over the last `axes` axes, or its standard error.

    Runs that share a seed or a matrix are dependent, so whole seeds and whole matrices are what
    is resampled. The variance that this gives is, to leading order, the sum over the axes of the
    variance of the means along each, over its length: no draws are needed. That counts the
    interaction once an axis, which errs on the wide side.
    """
    sampled = range(sample.ndim - axes, sample.ndim)
    squares = np.zeros(sample.shape[: sampled[0]])
    for axis in sampled:
        size = sample.shape[axis]
        if size == 1:
            return squares + np.inf
        means = sample.mean(axis=tuple(other for other in sampled if other != axis))
        student = 1 if confidence is None else special.stdtrit(size - 1, (1 + confidence) / 2)
        squares = squares + student**2 * means.var(axis=-1, ddof=1) / size
    return np.sqrt(squares)


def without_single(values: xr.DataArray, dims: list[Any]) -> tuple[xr.DataArray, list[Any]]:
    """Drop sampled dimensions of length 1, other than `seed`: one matrix is a fixed choice."""
    single = [d for d in dims if values.sizes[d] == 1 and d != "seed"][: len(dims) - 1]
    return values.squeeze(single, drop=True), [d for d in dims if d not in single]
