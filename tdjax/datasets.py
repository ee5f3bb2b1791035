"""Results as xarray datasets, labelled by the sweeps and the learners that produced them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Protocol

import jax
import numpy as np

from tdjax._base import checks
from tdjax._base.protocols import Learner, is_learner_dict
from tdjax._base.sweep import Grid, Sweep, as_labels, dims_of, grid_of, shape_of
from tdjax.learners.base import for_problem
from tdjax.mdp.joining import as_problem
from tdjax.mdp.problem import Problem

if TYPE_CHECKING:
    import xarray as xr


RESERVED = ("seed", "step", "feature", "state", "learner")


def require_free_names(grid: Grid, taken: Iterable[str]) -> None:
    """Refuse a sweep whose name is also that of a dimension or a variable of the result."""
    for dim in sorted(set(grid.dims) & {*RESERVED, *taken}):
        raise ValueError(
            f"A Sweep is named {dim!r}, which the result already uses for a dimension or a "
            "variable. Give the Sweep another `name`."
        )


def dataset(
    grid: Grid,
    variables: Mapping[str, tuple[tuple[str, ...], Any]],
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> "xr.Dataset":
    """Label arrays whose leading axes are the grid's, as `Grid.align` gives them.

    Each variable is (the names of its own trailing axes, its array). Axes of length 1 are
    broadcast, so that every variable spans the whole grid.
    """
    import xarray as xr

    axes = [dim for dims, _ in variables.values() for dim in dims]
    require_free_names(grid, [*variables, *axes, *(coords or {})])
    data = {}
    for name, (dims, array) in variables.items():
        array = np.asarray(array)
        shape = grid.shape + array.shape[array.ndim - len(dims) :]
        full = array if array.shape == shape else np.broadcast_to(array, shape).copy()
        # Selection keeps a variable's encoding and arithmetic drops it, which plots rely on.
        data[name] = (grid.dims + dims, full, None, {"computed_by": "tdjax"})
    return xr.Dataset(data, {**_labels(grid), **(coords or {})}, dict(attrs or {}))


def _labels(grid: Grid) -> dict[str, np.ndarray]:
    return {
        dim: np.arange(grid.sizes[dim]) if values is None else values
        for dim, values in grid.coords.items()
    }


def each_learner(learner: Any, compute: Callable[[Any], Any], problem: Any = None) -> Any:
    """Compute for one learner, or for a dict of them along a `learner` dimension."""
    if not is_learner_dict(learner):
        return compute(learner)
    if not learner:
        raise ValueError("`learner` is an empty dict.")
    return join_learners({name: compute(one) for name, one in learner.items()}, problem)


def join_learners(results: Mapping[Any, Any], problem: Any = None) -> Any:
    """Stack results along `learner`. A sweep that one learner lacks is repeated for it.

    Each learner may move in its own way with a sweep of `problem`, whose labels then serve.
    """
    import xarray as xr

    parts = list(results.values())
    for dim, shared in _labels(grid_of(problem)).items():
        own = [part.indexes[dim] for part in parts if dim in part.dims]
        if not all(index.equals(own[0]) for index in own):
            parts = [p.assign_coords({dim: shared}) if dim in p.dims else p for p in parts]
    # An unlabelled axis, such as that of the eigenvalues, may be longer for some learners.
    for dim in {dim for part in parts for dim in part.dims if dim not in part.coords}:
        size = max(part.sizes.get(dim, 0) for part in parts)
        missing = [size - part.sizes.get(dim, size) for part in parts]
        parts = [p.pad({dim: (0, n)}) if n else p for p, n in zip(parts, missing, strict=True)]
    # The result with the most sweeps gives their order.
    swept: dict[Any, Any] = {}
    for part in sorted(parts, key=lambda part: -len(_swept_dims(part))):
        for dim in _swept_dims(part):
            if not swept.setdefault(dim, part.indexes[dim]).equals(part.indexes[dim]):
                raise ValueError(
                    f"The learners have sweeps named {dim!r} with different values, but a result "
                    "has one set of labels for each. To give each learner one setting of its own, "
                    "pass plain numbers; tdjax.rerun(runs, best) does so for the best settings. "
                    "Otherwise give the sweeps the same values, or different names."
                )
    parts = [p.expand_dims({d: v for d, v in swept.items() if d not in p.dims}) for p in parts]
    labels = xr.DataArray(as_labels(results), dims="learner", name="learner")
    joined = xr.concat(parts, labels, data_vars="all", join="exact", combine_attrs="drop_conflicts")
    # An attribute on which the learners differ is given for each.
    for key in {key for part in parts for key in part.attrs} - joined.attrs.keys():
        pairs = zip(results, parts, strict=True)
        joined.attrs[key] = "; ".join(f"{name}: {part.attrs.get(key)}" for name, part in pairs)
    return joined.transpose("learner", *swept, ...)


def with_learner_settings(result: "xr.Dataset", learner: Any) -> "xr.Dataset":
    """Note the learners' numbers and sweeps in each variable's encoding, which selection keeps."""

    def settings_of(one: Learner) -> dict[str, Any]:
        leaves = jax.tree.flatten_with_path(one)[0]
        return {
            jax.tree_util.keystr(path): leaf
            for path, leaf in leaves
            if isinstance(leaf, Sweep | np.ndarray | float | int) and not shape_of(leaf)
        }

    learners = {None: learner}
    if is_learner_dict(learner):
        learners = dict(zip(as_labels(learner).tolist(), learner.values(), strict=True))
    noted = {name: settings_of(one) for name, one in learners.items()}
    for name in result.data_vars:
        result.variables[name].encoding["learner_settings"] = noted
    return result


def label_along(dim: Any, swept: "xr.DataArray", plain: "xr.DataArray", learner: Any) -> Any:
    """The label on a sweep of `swept` of the plain number that a learner has in `plain`.

    It is NaN if that is not known, and the number itself if the sweep does not have it.
    """
    sweeps, numbers = (
        runs.encoding.get("learner_settings", {}).get(learner, {}) for runs in (swept, plain)
    )
    for path, sweep in sweeps.items():
        if dims_of(sweep) == (dim,) and path in numbers and not dims_of(numbers[path]):
            # A number may have been copied from a printed table.
            misses = np.abs(sweep.values - numbers[path])
            if misses.min() > 1e-3 * abs(numbers[path]):
                return numbers[path]
            return _labels(grid_of(sweep))[dim][misses.argmin()]
    return np.nan


def _swept_dims(result: Any) -> list[Any]:
    """A result's sweeps: the labelled dimensions that all of its variables begin with."""
    variables = list(result.data_vars.values()) if hasattr(result, "data_vars") else [result]
    shared = [dim for dim in variables[0].dims if all(dim in v.dims for v in variables)]
    return list(itertools.takewhile(lambda d: d in result.indexes and d not in RESERVED, shared))


def holds_tracer(value: object) -> bool:
    """Whether any array in a problem, a learner or another pytree is a JAX tracer."""
    # Flattening a Problem would build its sampling tables.
    parts = (value.features, value.initial_weights) if isinstance(value, Problem) else value
    # JAX sorts a dict's keys, and the labels of learners need not be comparable.
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    return any(map(checks.is_traced, jax.tree.leaves(parts)))


def require_concrete(**arguments: object) -> None:
    """Refuse JAX tracers, which the analysis cannot compute with."""
    for name, value in arguments.items():
        if holds_tracer(value):
            raise ValueError(
                f"`{name}` holds a JAX tracer. The analysis runs in NumPy, so it cannot be used "
                "under `jit`, `vmap` or `grad`. Call it outside them, with a Sweep for many "
                "settings. To differentiate a fixed point, solve for it in JAX from `key_matrix`."
            )


class Prediction[**P, R](Protocol):
    """A function of a problem and a learner that also takes a sweep and a dict of them."""

    def __call__(
        self,
        problem: Problem | Sweep,
        learner: Learner | Mapping[Any, Learner],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> R: ...


def prediction[**P, R](function: Callable[Concatenate[Problem, Any, P], R]) -> Prediction[P, R]:
    """Let a function of (problem, learner, ...) take a sweep of problems and a dict of learners."""

    @functools.wraps(function)
    def wrapped(problem: Any, learner: Any, *arguments: Any, **options: Any) -> Any:
        problem = as_problem(problem)
        require_concrete(problem=problem)

        def compute(one: Any) -> Any:
            require_concrete(learner=one)
            return function(problem, for_problem(one, problem), *arguments, **options)

        return each_learner(learner, compute, problem)

    return wrapped
