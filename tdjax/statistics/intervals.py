"""Quantiles and fractions, with intervals that assume nothing about the distribution."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from tdjax.statistics import samples
from tdjax.statistics.samples import Dims

Interval = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An estimate, and the low and high ends of its interval."""

_PARTS = ("estimate", "low", "high")


def quantiles(
    values: xr.DataArray, q: ArrayLike = 0.5, dim: Dims = "seed", *, confidence: float = 0.95
) -> xr.Dataset:
    """Quantiles of a record, with order-statistic intervals.

    Args:
        values: One record, such as `runs.value_error`. An inf counts as the largest value. A NaN
            is never skipped: it makes the result NaN.
        q: A level between 0 and 1, or several, which give a `quantile` dimension.
        dim: The dimension of the runs, or several to pool, such as ("matrix", "seed").
        confidence: The least probability that an interval covers the true quantile: exact for
            one `dim`, approximate for several.

    Returns:
        `estimate`, `low` and `high`. An end that the runs are too few to bound is infinite.
    """
    values = samples.as_values(values, "values")
    levels = samples.probabilities(q, "q", ranks=(0, 1))
    if not levels.size:
        raise ValueError("`q` is empty.")
    if levels.ndim and "quantile" in values.coords:
        raise ValueError("`values` already has a coordinate named 'quantile'; rename it.")

    def compute(sample: np.ndarray, axes: int, confidence: float) -> tuple[np.ndarray, ...]:
        ascending = samples.ordered(sample, axes)
        each = [quantile_interval(sample, ascending, q, confidence) for q in levels.flat]
        return tuple(np.stack(each, axis=-1)) if levels.ndim else each[0]

    own = ["quantile"] if levels.ndim else []
    return summarise(compute, values, dim, confidence, own).assign_coords({d: levels for d in own})


def diverged_fraction(
    runs: xr.Dataset | xr.DataArray, dim: Dims = "seed", *, confidence: float = 0.95
) -> xr.Dataset:
    """The fraction of runs that diverged, with a Clopper-Pearson interval.

    Args:
        runs: A result of `simulate`, or its `diverged_at`. A summary over the seeds will do.
        dim: The dimension of the runs, or several to pool.
        confidence: As in `quantiles`.

    Returns:
        `estimate`, `low` and `high`.
    """
    if isinstance(runs, xr.Dataset) and {"diverged_fraction", "runs"} <= set(runs):
        return _summarised_fraction(runs, dim, confidence)
    steps = runs.get("diverged_at") if isinstance(runs, xr.Dataset) else runs
    if not (isinstance(steps, xr.DataArray) and steps.name == "diverged_at"):
        raise ValueError("`runs` must be a result of `simulate`, or its variable `diverged_at`.")
    return summarise(fraction_interval, steps.notnull().astype(float), dim, confidence)


def summarised_share(summary: xr.Dataset) -> xr.DataArray:
    """The fraction of a summary's runs that had diverged by the end, recorded or not."""
    shares = summary.get("final_diverged_fraction", summary.diverged_fraction)
    return shares.isel(step=-1, missing_dims="ignore").drop_vars("step", errors="ignore")


def _summarised_fraction(runs: xr.Dataset, dim: Dims, confidence: float) -> xr.Dataset:
    if np.array(dim).ravel().tolist() not in (["seed"], [] if "matrix" in runs.dims else [None]):
        raise ValueError(f"`dim` is {dim!r}, but a summary cannot be pooled; pass 'seed'.")
    confidence = float(samples.probabilities(confidence, "confidence"))
    shares, tail = summarised_share(runs), (1 - confidence) / 2
    low, high = (xr.apply_ufunc(_binomial, s, runs["runs"], tail) for s in (1 - shares, shares))
    return xr.Dataset(dict(zip(_PARTS, (shares, 1 - low, high), strict=True))).assign_attrs(
        confidence=confidence
    )


def summarise(
    compute: Callable[[np.ndarray, int, float], tuple[np.ndarray, ...]],
    values: xr.DataArray,
    dim: Dims,
    confidence: float,
    own: Sequence[str] = (),
    names: Sequence[str] = _PARTS,
) -> xr.Dataset:
    """Apply `compute` over `dim`, and label its outputs. `own` names the axes that it adds."""
    values, dims = samples.without_single(values, samples.dimensions(values, dim))
    confidence = float(samples.probabilities(confidence, "confidence"))
    parts = xr.apply_ufunc(
        lambda sample: compute(sample, len(dims), confidence),
        values,
        input_core_dims=[dims],
        output_core_dims=[own] * len(names),
    )
    return xr.Dataset(dict(zip(names, parts, strict=True)), attrs={"confidence": confidence})


def quantile_interval(
    sample: np.ndarray, ascending: np.ndarray, level: float, confidence: float
) -> Interval:
    """A quantile of `sample`, between two of its values, which `ascending` holds in order."""
    axes, tail = sample.ndim - ascending.ndim + 1, (1 - confidence) / 2
    low = _lower_end(sample, ascending, axes, level, tail)
    high = -_lower_end(-sample, -ascending[..., ::-1], axes, 1 - level, tail)
    unknown = np.where(np.isnan(ascending[..., -1]), np.nan, 0)
    return samples.quantile(ascending, level), low + unknown, high + unknown


def _lower_end(
    sample: np.ndarray, ascending: np.ndarray, axes: int, level: float, tail: float
) -> np.ndarray:
    """The largest value that surely has no more than the share `level` of all runs below it."""
    count = ascending.shape[-1]

    def at(position: np.ndarray) -> np.ndarray:
        index = np.broadcast_to(position, ascending.shape[:-1])[..., None]
        return np.take_along_axis(ascending, index, axis=-1)[..., 0]

    # Bisection: `good` is a position that passes, and `bad` one that fails.
    good, bad = np.asarray(-1), np.asarray(count)
    while np.any(bad - good > 1):
        middle = np.maximum((good + bad) // 2, 0)
        if axes == 1:
            bound = _binomial(middle / count, count, tail)
        else:
            bound = _upper_bound(sample < at(middle)[(..., *[None] * axes)], axes, tail)
        good, bad = np.where(bound <= level, middle, good), np.where(bound <= level, bad, middle)
    return np.where(good >= 0, at(good), -np.inf)


def fraction_interval(shares: np.ndarray, axes: int, confidence: float) -> Interval:
    """The mean of values in [0, 1] over the last `axes` axes, and its interval."""
    estimate, tail = shares.mean(axis=tuple(range(-axes, 0))), (1 - confidence) / 2
    low, high = (_upper_bound(part, axes, tail) for part in (1 - shares, shares))
    return np.asarray(estimate), 1 - low, high


def _binomial(share: np.ndarray, size: ArrayLike, tail: float) -> np.ndarray:
    """Clopper and Pearson's upper bound on a probability."""
    hits, misses = np.multiply(size, share), np.multiply(size, 1 - share)
    return np.where(misses == 0, 1.0, special.betaincinv(hits + 1, misses, 1 - tail))


def _upper_bound(shares: np.ndarray, axes: int, tail: float) -> np.ndarray:
    """An upper bound on the expected mean of values in [0, 1], over crossed random dimensions.

    The spread among the matrices cannot reveal a rare kind of matrix that was never drawn. So each
    dimension's means are joined by one more of the worst kind, 1, and the bound is a quantile of
    their average under uniformly random weights, here that of a beta law with the same moments.
    For means of 0 or 1 this is Clopper and Pearson's bound. The widest such margin counts.
    """
    sampled = tuple(range(-axes, 0))
    estimate = shares.mean(axis=sampled)
    # The runs are worth at least as many independent ones as the shortest dimension has.
    widest = _binomial(estimate, min(shares.shape[-axes:]), tail)
    if axes == 1:
        return widest
    margins, variances = [], []
    for axis in sampled:
        means = shares.mean(axis=tuple(other for other in sampled if other != axis))
        least, size = means.min(axis=-1), means.shape[-1]
        scaled = (means - least[..., None]) / np.where(least < 1, 1 - least, 1)[..., None]
        first, second = (((scaled**power).sum(axis=-1) + 1) / (size + 1) for power in (1, 2))
        weight = (size + 2) * first * (1 - first) / (second - first**2) - 1
        quantile = special.betaincinv(weight * first, weight * (1 - first), 1 - tail)
        margins.append(least + (1 - least) * quantile - estimate)
        variances.append(means.var(axis=-1) / size)
    # Each margin holds the noise of single runs already, so the other dimensions add only the rest.
    spread = estimate * (1 - estimate) if shares.dtype == bool else shares.var(axis=sampled)
    noise = spread / math.prod(shares.shape[-axes:])
    own = np.maximum(np.array(variances) - noise, 0) * special.ndtri(tail) ** 2
    squares = np.square(margins) + own.sum(axis=0) - own
    return np.minimum(estimate + np.sqrt(squares.max(axis=0)), widest)
