"""Checks a prediction against a simulation, by z-scores."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tdjax.analysis.distribution.predictions import MATRIX, TOLERANCE, variance_scale

if TYPE_CHECKING:
    import xarray as xr

# Each prediction: the record that it describes, and the power of it that is averaged.
_RECORDS = {
    "mean_weights": ("weights", 1),
    "covariance": ("weights", 2),
    "averaged_covariance": ("mean_weights", 2),
    "squared_value_error": ("value_error", 2),
    "mean_followon": ("followon", 1),
    "followon_variance": ("followon", 2),
    "followon_moment": ("followon", None),
    "trace_covariance": ("trace", 2),
}
# A standard error is not trusted if, in effect, fewer runs than this make it up.
FEWEST_RUNS = 10
# Differences below this share of the values themselves are rounding.
_ROUNDING = {"float64": 1e-11, "float32": 1e-5}
# Scores up to this size are left as they are.
_ORDINARY = 2
# The runs' variance is taken as at least this share of what the prediction implies.
_TRUSTED, _TRUSTED_FOR_PRODUCTS = 0.8, 0.6
# A sample that falls short of its mean also understates its skewness, by up to about this factor.
_HIDDEN_SKEWNESS = 3
# Products of normal weights have up to this skewness, which the implied variance allows for.
_NORMAL_SKEWNESS = 8**0.5

type Power = int | xr.DataArray


def compare(runs: "xr.Dataset", prediction: "xr.Dataset | xr.DataArray") -> "xr.Dataset":
    """Check a prediction against a simulation, by z-scores.

    A score is (simulated - predicted) / standard error, and one beyond 4 refutes the prediction.
    The standard error includes the prediction's own `relative_error`. Beyond 2, scores are reduced
    by as much as a skewed sample's missing tail could account for.

    Args:
        runs: What `simulate` returned, with the records that the prediction describes.
        prediction: What `exact_moments`, `linearised_covariance`, `asymptotic_covariance` with
            `at`, `followon_curve`, `followon_moment` or `trace_covariance` returned.

    Returns:
        For each predicted variable whose record is in `runs`, its z-scores at the steps that both
        have, and `<variable>_meaningful`. That is false where the statistic's variance is
        infinite or grows without bound, where a few runs make up most of it, or where the
        prediction's own error exceeds 25%.
    """
    import xarray as xr

    if not isinstance(runs, xr.Dataset) or runs.sizes.get("seed", 0) < 2:
        raise ValueError("`runs` must be what `simulate` returns, with at least two seeds.")
    whole = prediction
    if isinstance(prediction, xr.DataArray):
        whole = prediction.to_dataset(name=prediction.name or "")
    if not (isinstance(whole, xr.Dataset) and (names := [n for n in _RECORDS if n in whole])):
        raise ValueError(f"`prediction` must be or hold one of: {', '.join(_RECORDS)}.")
    if (
        names[0].endswith("covariance")
        and names != ["trace_covariance"]
        and "step" not in whole.coords
    ):
        raise ValueError("`prediction` is a scaled limit. Give `asymptotic_covariance` its `at`.")
    needed = sorted({_RECORDS[name][0] for name in names})
    if not (names := [name for name in names if _RECORDS[name][0] in runs]):
        raise ValueError(f"`runs` has nothing to compare; put one of {needed} in `record`.")
    runs, whole = _aligned(runs, whole)

    rounding, scores = _ROUNDING[runs.attrs.get("dtype", "float64")], {}
    for name in names:
        record, power = _RECORDS[name]
        power = whole["order"] if power is None else power
        with np.errstate(all="ignore"):
            score, trusted = _score(name, runs[record].astype(float), whole, power, rounding)
        bounded = whole.coords.get("tail_index", np.inf) > 2 * power
        bounded = bounded & (whole.coords.get("relative_error", 0) <= TOLERANCE)
        scores[name] = score
        scores[f"{name}_meaningful"] = (trusted & bounded).transpose(*score.dims)
    result = xr.Dataset({name: score.drop_attrs() for name, score in scores.items()})
    result = result.drop_vars("squared_error_variance", errors="ignore")
    return result.assign_attrs(accuracy=prediction.attrs.get("accuracy", "unknown"))


def _aligned(runs: "xr.Dataset", prediction: "xr.Dataset") -> tuple["xr.Dataset", "xr.Dataset"]:
    """Both at the steps that they share. Their sweeps must be the same."""
    if "step" in runs.coords and "step" in prediction.coords:
        both = [
            one if "step" in one.dims else one.expand_dims("step") for one in (runs, prediction)
        ]
        steps = np.intersect1d(both[0]["step"], both[1]["step"])
        if not len(steps):
            raise ValueError("`runs` and `prediction` share no step; give both the same `at`.")
        runs, prediction = (one.sel(step=steps) for one in both)
    selected = [name for name in prediction.coords if name in runs.coords]
    for dim in dict.fromkeys([*prediction.dims, *selected]):
        if dim == "order" or (dim == "column" and dim not in runs.dims):
            continue
        if dim == "feature" and dim not in runs.dims:
            continue
        if dim not in prediction.dims and dim in runs.dims:
            runs = runs.sel({dim: prediction[dim].item()})
        missing = dim in prediction.dims and dim not in runs.dims
        if missing or not np.array_equal(runs[dim], prediction[dim]):
            raise ValueError(
                f"`runs` and `prediction` differ along {dim!r}; make both from the same problem "
                "and learner."
            )
    return runs, prediction


class _Sample(NamedTuple):
    """A statistic that is a mean over runs, and the central moments of its terms.

    `floor` is the size of its rounding errors.
    """

    mean: "xr.DataArray"
    second: "xr.DataArray"
    third: "xr.DataArray"
    fourth: "xr.DataArray"
    floor: "xr.DataArray"


def _powers(record: "xr.DataArray", power: Power, rounding: float) -> _Sample:
    values, size = record**power, abs(record).max("seed", skipna=False)
    mean = values.mean("seed", skipna=False)
    second, third, fourth = (((values - mean) ** k).mean("seed", skipna=False) for k in (2, 3, 4))
    return _Sample(mean, second, third, fourth, rounding * size**power)


def _products(record: "xr.DataArray", rounding: float) -> _Sample:
    """The sample covariance, from sums of powers, so that no matrix is held for each run."""
    import xarray as xr

    count, size = record.sizes["seed"], abs(record).max("seed", skipna=False)
    left = record - record.mean("seed", skipna=False)
    right, size = _as_column(left), size * _as_column(size)
    m1, m2, m3, m4 = (xr.dot(left**k, right**k, dim="seed") / count for k in (1, 2, 3, 4))
    mean = m1 * count / (count - 1)
    floor = rounding * (rounding * size + abs(mean)) + 4 * np.finfo(float).eps * size * (mean == 0)
    third, fourth = m3 - 3 * m2 * m1 + 2 * m1**3, m4 - 4 * m3 * m1 + 6 * m2 * m1**2 - 3 * m1**4
    return _Sample(mean, m2 - m1**2, third, fourth, floor)


def _as_column(array: "xr.DataArray") -> "xr.DataArray":
    return array.rename(feature="column") if "feature" in array.dims else array


def _expected(name: str, prediction: "xr.Dataset") -> tuple[Any, Any]:
    """The variance that the prediction itself implies for one run's term, and its own error.

    The first is for normal weights. Either is 0 where the prediction does not say.
    """
    import xarray as xr

    predicted, share = prediction[name], prediction.coords.get("relative_error", 0)
    if name == "squared_value_error":
        return prediction.coords.get("squared_error_variance", 0), share * predicted
    matrix = prediction.get("covariance") if name == "mean_weights" else predicted
    if matrix is None or "column" not in matrix.dims:
        return 0, 0
    variance = xr.apply_ufunc(
        np.linalg.diagonal, matrix, input_core_dims=[MATRIX], output_core_dims=[["feature"]]
    )
    scale = np.sqrt(variance.copy(data=variance_scale(variance.values)))
    if name == "mean_weights":
        return variance, share * scale
    return variance * _as_column(variance) + matrix**2, share * scale * _as_column(scale)


def _score(
    name: str, record: "xr.DataArray", prediction: "xr.Dataset", power: Power, rounding: float
) -> tuple["xr.DataArray", "xr.DataArray"]:
    """z-scores, and where the sample supports them."""
    import xarray as xr

    count, predicted, product = record.sizes["seed"], prediction[name], name.endswith("variance")
    sample = _products(record, rounding) if product else _powers(record, power, rounding)
    implied, own_error = (xr.DataArray(part).fillna(0) for part in _expected(name, prediction))
    variance, difference = sample.second.clip(min=0) / (count - 1), sample.mean - predicted
    alike = np.sqrt(variance) <= sample.floor
    score = difference / np.sqrt(variance + own_error**2)

    # A sample that has missed its rare large terms has both too low a mean and too small a spread.
    implied = implied * (_TRUSTED_FOR_PRODUCTS if product else _TRUSTED)
    spread = np.sqrt(np.maximum(variance, implied / count) + own_error**2)
    skewness = -np.sign(difference) * sample.third / sample.second**1.5
    if product:
        skewness = (skewness - _NORMAL_SKEWNESS).clip(min=0)
    else:
        # The terms of a square are skewed to the right even where the sample does not show it.
        chance = (skewness - 2 * np.sqrt(6 / count)).clip(min=0)
        skewness = xr.where((difference < 0) & (power > 1), 1 + skewness.clip(min=0), chance)
    excess = (abs(difference) / spread - _ORDINARY).clip(min=0)
    bend = _HIDDEN_SKEWNESS * skewness / np.sqrt(count)
    discounted = _ORDINARY + xr.where(bend > 0, np.log1p(bend * excess) / bend, excess)
    score = xr.where(~alike & (discounted < abs(score)), np.sign(score) * discounted, score)

    # A predicted 0 carries the rounding of the other features' entries.
    largest = abs(predicted).max([dim for dim in ("feature", "column") if dim in predicted.dims])
    equal = (abs(difference) <= sample.floor) | (alike & (abs(difference) <= rounding * largest))
    # Runs that all agree may only have missed a rare event, so they cannot refute a prediction.
    trusted = xr.where(alike, equal, count * sample.second**2 >= FEWEST_RUNS * sample.fourth)
    score = score.where(~equal, 0).transpose(*difference.dims)
    return score, trusted & np.isfinite(variance) & np.isfinite(predicted)
