"""Keeping M w up to date, for a mean or a maximum over time of an error ‖M w - y‖.

With n features the product costs n² at every step. But most learners add multiples of feature
vectors to their weights, and on a finite problem M x can be tabulated. So M w is moved as w is.

A learner corrects the rounding of its weights by its TD errors, and would not correct that of
M w. So each step computes one entry afresh, and no rounding outlives n steps.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tdjax._base import checks
from tdjax._base.protocols import Environment, Learner
from tdjax._base.pytree import as_array, lookup
from tdjax._base.summation import dot, product
from tdjax._base.sweep import grid_of, settings, shape_of, with_settings
from tdjax._base.transition import Transition
from tdjax.engines.jaxprs import propagate
from tdjax.engines.linear_images import Imaged, with_images
from tdjax.learners.base import solves
from tdjax.learners.wrappers import innermost
from tdjax.mdp.problem import Problem
from tdjax.mdp.sparse_rows import SparseRows
from tdjax.records import Error, PredictionError, Record, Reduction, forms
from tdjax.rollout.learners import is_own_class, learn, readable

# With fewer states or features, the product is as cheap.
_FEWEST_ROWS = 24
# So is an error taken from sparse features, if they have fewer entries than this for each feature.
_GATHERS_A_FEATURE = 2
# A table may have this many entries, or as many as the features do.
_MOST_ENTRIES = 2**24


class Map(NamedTuple):
    """An error's matrix M; `table`, whose rows are M x for each state; and its `form` in M w."""

    matrix: Any
    table: Any
    form: forms.Triangular


class Maps(NamedTuple):
    """The map of `each` record that has one, by position; and the features, which must be dense."""

    features: Any
    each: dict[int, Map]


class Images(NamedTuple):
    """The images of some vectors of a learner's state, by their positions among its arrays.

    Attributes:
        renewed: Those of the vectors that feed back into the update.
        others: The rest, whose images round no worse than they do.
        entry: Which entry of the `renewed` ones the next step computes afresh.
    """

    renewed: dict[int, tuple[Array, ...]]
    others: dict[int, tuple[Array, ...]]
    entry: Array


class _Weights(NamedTuple):
    weights: Array


def maps_of(
    records: Sequence[Record], theory: Sequence[Any], problem: Environment, learner: Learner
) -> Maps | None:
    """On the host, the maps of the records that could gain by images; None if none could."""
    if not isinstance(problem, Problem) or checks.is_traced(problem.features):
        return None
    states, size = shape_of(problem.features)
    if min(states, size) < _FEWEST_ROWS or solves(learner) or not is_own_class(innermost(learner)):
        return None
    room, each = max(_MOST_ENTRIES, settings(problem.features).size), {}
    for number, (record, known) in enumerate(zip(records, theory, strict=True)):
        if not (isinstance(record, Reduction) and isinstance(record.inner, Error)):
            continue
        form, grid = known.form, grid_of(problem.features, known.form)
        if math.prod(grid.shape) * states * size > room:
            continue
        rows = form.rows if isinstance(form, forms.StateByState) else None
        if isinstance(rows, SparseRows) and isinstance(error := record.inner, PredictionError):
            worthwhile = math.prod(shape_of(rows.indices)) > _GATHERS_A_FEATURE * size
            form = error.factorised(problem, learner) if worthwhile and error.on is None else form
        if isinstance(form, forms.Triangular) and form.matrix is not None:
            grid = grid_of(problem.features, form.matrix)
            table = grid.label(grid.align(problem.dense_features) @ grid.align(form.matrix))
            matrix = with_settings(form.matrix, settings(form.matrix).mT)
            each[number] = Map(matrix, table, form._replace(matrix=None))
    return Maps(problem.dense_features, each) if each else None


def first_images(maps: Maps, learner: Learner, state: Any, transition: Transition) -> Images | None:
    """The images that the weights' own depends on; None if the update is not linear in them.

    Only the shapes and dtypes of `transition` are used.
    """
    arrays, weights = jax.tree.leaves(state), _position_of_weights(state)
    if weights is None:
        return None
    dtype, size = arrays[weights].dtype, arrays[weights].shape
    images = {
        number: tuple(product(as_array(one.matrix, dtype), array) for one in maps.each.values())
        for number, array in enumerate(arrays)
        if np.shape(array) == size and array.dtype == dtype
    }

    def moved(images: Any, state: Any, transition: Transition) -> Any:
        state, images = _move(maps, learner, images, state, transition)
        return images, [a for n, a in enumerate(jax.tree.leaves(state)) if n not in images]

    while weights in images:
        jaxpr, (after, _) = jax.make_jaxpr(moved, return_shape=True)(images, state, transition)
        if after.keys() == images.keys():
            break
        images = {number: images[number] for number in after}
    else:
        return None
    # The image of array n is marked n, and the array itself ~n.
    marks = [n for n in images for _ in maps.each] + [~n for n in range(len(arrays))]
    unmarked = [frozenset[int]()] * (len(jaxpr.in_avals) - len(marks))
    behind = propagate(jaxpr, [*(frozenset([mark]) for mark in marks), *unmarked])
    reads, needed = dict(zip(images, behind[:: len(maps.each)], strict=False)), {weights}
    for _ in images:
        needed = needed.union(*(reads[n] for n in needed if n >= 0))
    # Whatever is read other than through its image can steer the update.
    steering = {~mark for found in behind for mark in found}
    return Images(
        {n: images[n] for n in images if n in needed & steering},
        {n: images[n] for n in images if n in needed - steering},
        jnp.zeros((), jnp.uint32),
    )


def learn_with_images(
    maps: Maps, learner: Learner, images: Images, state: Any, transition: Transition
) -> tuple[Any, Images]:
    """Update a learner's state, and the images of its vectors with it."""
    arrays, entry = jax.tree.leaves(state), images.entry

    def renewed(one: Map, image: Array, vector: Array) -> Array:
        # Past the last row of a shorter matrix, nothing is replaced.
        exact = dot(lookup(one.matrix, entry, vector.dtype), vector)
        return jnp.where(jnp.arange(len(image), dtype=entry.dtype) == entry, exact, image)

    fresh = {
        number: tuple(
            renewed(*pair, arrays[number]) for pair in zip(maps.each.values(), each, strict=True)
        )
        for number, each in images.renewed.items()
    }
    state, moved = _move(maps, learner, fresh | images.others, state, transition)
    last = max(len(one.matrix) for one in maps.each.values()) - 1
    fresh, others = ({n: moved[n] for n in kind} for kind in (fresh, images.others))
    return state, Images(fresh, others, jnp.where(entry == last, 0, entry + 1))


def as_seen(
    maps: Maps, images: Images, theory: Sequence[Any], state: Any
) -> dict[int, tuple[Any, Any]]:
    """For each record with a map, a theory and a state from which to measure it by its image."""
    weights = _position_of_weights(state)
    assert weights is not None
    pairs = zip(maps.each.items(), (images.renewed | images.others)[weights], strict=True)
    return {n: (theory[n]._replace(form=one.form), _Weights(image)) for (n, one), image in pairs}


def _position_of_weights(state: Any) -> int | None:
    """Among the state's arrays, of which several may be one object; None if they are computed."""
    jaxpr = jax.make_jaxpr(lambda state: readable(state).weights)(state).jaxpr
    return next((n for n, var in enumerate(jaxpr.invars) if var is jaxpr.outvars[0]), None)


def _move(
    maps: Maps, learner: Learner, images: Any, state: Any, transition: Transition
) -> tuple[Any, dict[int, tuple[Array, ...]]]:
    """The next state, and those of `images` that can be moved with it."""

    def update(state: Any, features: Array, next_features: Array) -> Any:
        given = transition._replace(features=features, next_features=next_features)
        return learn(learner, state, given)

    dtype, vectors = jnp.result_type(transition.reward), []
    for index in (transition.state, transition.next_state):
        rows = (lookup(one.table, index, dtype) for one in maps.each.values())
        vectors.append(Imaged(lookup(maps.features, index, dtype), tuple(rows)))
    jaxpr, shapes = jax.make_jaxpr(update, return_shape=True)(state, *(v.value for v in vectors))
    args = [Imaged(array, images.get(n)) for n, array in enumerate(jax.tree.leaves(state))]
    results = with_images(jaxpr, [*args, *vectors], len(maps.each))
    moved = {
        n: tuple(jnp.broadcast_to(new, old.shape).astype(old.dtype) for new, old in pairs)
        for n in images
        if (pairs := list(zip(results[n].images or (), images[n], strict=False)))
    }
    return jax.tree.structure(shapes).unflatten(result.value for result in results), moved
