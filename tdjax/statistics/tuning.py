"""Choosing each learner's best setting without flattering it, and selecting its runs."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tdjax import datasets
from tdjax._base import checks
from tdjax.statistics import samples
from tdjax.statistics.intervals import quantiles
from tdjax.statistics.means import mean
from tdjax.statistics.samples import Dims

_SCHEDULE_SETTINGS = ("scale", "offset", "exponent")


def best_setting(
    values: xr.Dataset | xr.DataArray,
    along: Dims = None,
    dim: Dims = None,
    *,
    record: str | None = None,
    statistic: samples.Statistic = "median",
    fresh: xr.Dataset | xr.DataArray | None = None,
    q: float = 0.5,
    tail_index: xr.DataArray | float | None = None,
    confidence: float = 0.95,
) -> xr.Dataset:
    """Choose each learner's best setting on some runs, and measure it on others.

    The lowest of many noisy estimates is too low, so the runs that choose never measure.

    Example::

        best = statistics.best_setting(runs, statistic="mean")
        curves = statistics.select(runs, best)
        fresh = tdjax.rerun(runs, best)

    Args:
        values: A result of `simulate`, which is judged at its last step; or one record.
        along: The dimension to choose along, or several. By default, those that are named after
            a learner's or a schedule's argument, such as `step_size` and `trace_decay`. Each point
            of the others, such as each learner, gets its own choice.
        dim: The dimensions of the runs; by default `seed`, and `matrix` if there is one.
        record: By default `mean_value_error`, or else `value_error`, or else the first.
        statistic: What to minimise and report.
        fresh: The same study on other seeds, at least at the chosen settings. By default the
            first half of each `dim` of `values` chooses, and the second half measures.
        q: A quantile to take in place of the median. Raise it to penalise occasional divergence.
        tail_index: As in `mean`.
        confidence: As in `quantiles`.

    Returns:
        The chosen labels as coordinates named after `along`, NaN for a sweep that a learner does
        not have; what `quantiles` or `mean` gives on the fresh runs; and `optimistic`, the score
        on the runs that chose.
    """
    values = _score(values, record, "values")
    dims = samples.dimensions(values, dim)
    if along is None and not (along := learner_sweeps(list(map(str, values.dims)))):
        raise ValueError(f"Name the sweeps to choose along in `along`; there are {values.dims}.")
    along = samples.dimensions(values, along, "along")
    if shared := set(dims) & set(along):
        raise ValueError(f"`along` and `dim` both have {shared.pop()!r}.")
    level = float(samples.probabilities(q, "q"))
    by_mean = checks.one_of(statistic, "`statistic`", samples.STATISTICS) == "mean"
    if by_mean and level != 0.5:
        raise ValueError("`q` is a quantile, so it does not go with `statistic='mean'`.")

    def choose(runs: xr.DataArray) -> xr.DataArray:
        with np.errstate(over="ignore", invalid="ignore"):
            average = runs.mean(dims, skipna=False)
        scores = average if by_mean else samples.pooled_quantiles(runs, dims, level)[0]
        return lowest(scores, runs, along)

    if fresh is None:
        first, second = halves(values, dims)
        chosen, fresh = choose(values.isel(first)), values.isel(second)
    else:
        fresh = _checked_fresh(values, _score(fresh, record or values.name, "fresh"), along)
        chosen = choose(values)
        pinned = [d for d in along if d not in fresh.dims]
        fresh = _with_labels(fresh, values, [d for d in pinned if d not in fresh.coords])
        if not all(
            d in fresh.coords and _agree(fresh[d].variable, chosen[d].variable).all()
            for d in pinned
        ):
            # Runs of one setting each follow an earlier call, which chose on half of the runs.
            chosen = choose(values.isel(halves(values, dims)[0]))
    fresh = _at(fresh, {d: chosen[d].variable for d in along}, "`fresh`")
    if by_mean:
        measured = mean(fresh, dims, tail_index=tail_index, confidence=confidence)
    else:
        measured = quantiles(fresh, level, dims, confidence=confidence)
    measured = measured.assign(optimistic=chosen.variable)
    # A leftover label, such as the step, would clash with that dimension in `runs.sel`.
    leftover = [name for name, c in measured.coords.items() if not c.ndim and name not in along]
    return measured.drop_vars(leftover)


def select[Runs: (xr.Dataset, xr.DataArray)](runs: Runs, settings: Mapping[Any, Any]) -> Runs:
    """The part of a result, or of a prediction, at each learner's chosen setting.

    These runs include those that made the choice. For figures to publish, `tdjax.rerun` the
    chosen settings on fresh seeds.

    Args:
        runs: Anything over the swept dimensions: a result, a record, or what `analyze` gave.
        settings: A result of `best_setting`, or a dict from dimensions to labels.
    """
    if not isinstance(runs, xr.Dataset | xr.DataArray) or not isinstance(settings, Mapping):
        raise ValueError("`select` takes a result, and then what `best_setting` returned.")
    if not isinstance(settings, xr.Dataset):
        samples.dimensions(runs, list(settings), "settings")
        return _at(
            runs, {d: xr.DataArray(label).variable for d, label in settings.items()}, "`runs`"
        )
    names = [name for name in settings.coords if name not in settings.dims]
    labels = {name: samples.lined_up(settings[name], runs, "settings").variable for name in names}
    return _at(runs, labels, "`runs`")


def _score(values: Any, record: Hashable | None, name: str) -> xr.DataArray:
    if not isinstance(values, xr.Dataset):
        return samples.as_values(values, name)
    if "diverged_fraction" in values:
        raise ValueError(f"`{name}` is a summary; a fair choice needs the runs, to split them.")
    values = samples.recorded(values, record, "mean_value_error", "value_error", name=name)
    return values.isel(step=-1) if "step" in values.dims else values


def learner_sweeps(dims: list[str]) -> list[str]:
    """The sweeps that are named after a learner's arguments. A problem is not to be optimised."""
    from tdjax.analysis.system.registry import LEARNERS

    fields = {field.name for kind in LEARNERS.values() for field in dataclasses.fields(kind)}
    # Interest says which states matter, so it is part of the task.
    names = fields.union(_SCHEDULE_SETTINGS) - {"learner", "interest"}
    return [dim for dim in dims if dim in names]


def lowest(scores: xr.DataArray, runs: xr.DataArray, along: Sequence[Hashable]) -> xr.DataArray:
    """The lowest score along some dimensions, with its labels on them as coordinates."""
    scores = scores.assign_coords({dim: scores[dim] for dim in along})
    # A setting with no score loses to any other, even an infinite one.
    positions: Any = scores.clip(max=np.finfo(float).max).fillna(np.inf).argmin(list(along))
    best = scores.isel(positions)
    for dim in (dim for dim in along if runs.sizes[dim] > 1):
        # A result repeats a learner along the sweeps that only the others have.
        same = (runs == runs.isel({dim: 0}, drop=True)).all(set(runs.dims) - set(best.dims))
        if (unswept := same.variable & np.isfinite(best.variable)).any():
            best = best.assign_coords({dim: best[dim].variable.where(~unswept)})
    return best


def halves(runs: xr.Dataset | xr.DataArray, dims: list[Any]) -> list[dict[Hashable, slice]]:
    """The positions of the runs that choose, and of those that measure."""
    dims = [dim for dim in dims if runs.sizes[dim] > 1 or dim == "seed"] or dims
    for dim in (dim for dim in dims if runs.sizes[dim] < 2):
        raise ValueError(
            f"`values` has one {dim!r}, which cannot be split. Pass `fresh`, or leave it out of "
            "`dim`."
        )
    first = {dim: slice(None, runs.sizes[dim] // 2) for dim in dims}
    second = {dim: slice(runs.sizes[dim] // 2, None) for dim in dims}
    if "seed" in dims:
        seeds = (runs.seed.isel(half, missing_dims="ignore") for half in (first, second))
        _require_other_seeds(*seeds, what="The two halves of `values`")
    return [first, second]


def _checked_fresh(
    values: xr.DataArray, fresh: xr.DataArray, along: list[Hashable]
) -> xr.DataArray:
    if {*fresh.dims, *along} != set(values.dims):
        raise ValueError(f"`fresh` has dimensions {fresh.dims}; `values` has {values.dims}.")
    _require_other_seeds(values, fresh, "`values` and `fresh`")
    try:
        xr.align(values, fresh, join="exact", exclude=[*along, *samples.SAMPLED], copy=False)
    except ValueError as error:
        raise ValueError(f"`fresh` is not of the same study as `values`: {error}") from None
    return fresh


def _with_labels(fresh: xr.DataArray, values: xr.DataArray, dims: list[Hashable]) -> xr.DataArray:
    """Label runs that were given plain numbers, so that they cannot pass for other settings."""
    learners = fresh["learner"].variable if "learner" in fresh.coords else xr.Variable((), None)
    for dim in dims:
        names = learners.values.ravel().tolist()
        found = pd.Series([datasets.label_along(dim, values, fresh, name) for name in names])
        if found.notna().any():
            fresh = fresh.assign_coords(
                {dim: (learners.dims, found.to_numpy().reshape(learners.shape))}
            )
    return fresh


def _require_other_seeds(first: xr.DataArray, second: xr.DataArray, what: str) -> None:
    if "seed" in first.dims and (both := np.intersect1d(first.seed, second.seed)).size:
        raise ValueError(f"{what} share seed {both[0]}; a choice needs other seeds to measure it.")


def _agree(first: xr.Variable, second: xr.Variable) -> xr.Variable:
    """Where two labels are equal. A missing one stands for any."""
    return (first == second) | first.isnull() | second.isnull()


def _at[Runs: (xr.Dataset, xr.DataArray)](
    runs: Runs, labels: Mapping[Hashable, xr.Variable], what: str
) -> Runs:
    """Select by label along the dimensions that `runs` has, and check those that it has pinned."""
    positions = {}
    for dim, wanted in labels.items():
        if dim in runs.dims:
            matches = _agree(wanted, xr.Variable([dim], runs[dim].values))
            found, positions[dim] = matches.any([dim]), matches.argmax(str(dim))
        else:
            found = _agree(wanted, runs[dim].variable if dim in runs.coords else wanted)
        for missing in wanted.set_dims(found.sizes).values[~found.values].ravel()[:1]:
            raise ValueError(f"{what} lacks the chosen setting {dim} = {missing}.")
    runs = runs.isel(positions)
    return runs.assign_coords({d: v for d, v in labels.items() if set(v.dims) <= set(runs.dims)})
