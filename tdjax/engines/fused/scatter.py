"""The primitives that replace some elements of an array: `.at[]` and `dynamic_update_slice`.

A short array stays in registers, where each element asks whether an update lands on it. A long one
is patched in memory, at a cost that does not depend on its length.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tdjax.engines.fused.call import ANYTHING, Call, Rule
from tdjax.engines.fused.expressions import BOOL, Expr, Index, Patch, Tensor, Unsupported
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.indexing import clamped_starts, fits, overlay, require_mode

# The most updates that each element is compared with, and the longest array that is better so.
_MAX_COMPARED = 64
SHORT = 16
_COMBINATIONS = ("add", "sub", "mul", "min", "max")


def _in_memory(graph: Graph, base: Tensor, places: int) -> bool:
    size = math.prod(base.shape)
    long = size > SHORT and graph.buffer(base, graph.reads(base)).wide
    return graph.patches and size > 1 and (long or places > _MAX_COMPARED)


def _patched(
    graph: Graph,
    base: Tensor,
    updates: Tensor,
    combine: str | None,
    target: Callable[[Index], tuple[Index, Expr]],
) -> Tensor:
    """`base` with each update applied in turn. `target` says where one lands, and whether."""
    if graph.is_wide(updates.shape):
        indices = [tuple(graph.var(n) if n > 1 else graph.const(0) for n in updates.shape)]
    else:
        indices = [tuple(map(graph.const, index)) for index in np.ndindex(updates.shape)]
    patches = []
    for index in indices:
        place, lands = target(index)
        place = tuple(i for i, size in zip(place, base.shape, strict=True) if size != 1)
        value, over = updates.at(index), tuple(i for i in index if i.op == "var")
        if combine in ("add", "sub"):
            # Adding nothing takes one choice for a whole vector of updates, and not one each.
            nothing = -0.0 if combine == "add" else 0.0
            value, lands = graph.op("select", lands, value, nothing), graph.const(True, BOOL)
        patches.append(Patch(place, value, lands, combine, over))
    return graph.patch(base, patches)


def _dynamic_update_slice(call: Call) -> Tensor:
    graph, (base, update, *starts) = call.graph, call.args
    first = clamped_starts(graph, base, starts, update.shape)
    if 0 in update.shape or not _in_memory(graph, base, 1):
        return overlay(graph, base, update, first, [1] * len(first))

    def target(index: Index) -> tuple[Index, Expr]:
        place = (graph.op("add", i, start) for i, start in zip(index, first, strict=True))
        return tuple(place), graph.const(True, BOOL)

    return _patched(graph, base, update, None, target)


def _combination(jaxpr: Any) -> str | None:
    """The operation that merges an update into the old value, or None if it replaces it."""
    if jaxpr is None:
        return None
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    for equation in jaxpr.eqns[:1]:
        whole = (list(equation.invars), list(equation.outvars)) == (jaxpr.invars, jaxpr.outvars)
        if whole and equation.primitive.name in _COMBINATIONS:
            return equation.primitive.name
    raise Unsupported("it applies a function at scattered places")


class _Scatter:
    """The axes of one scatter.

    Attributes:
        window: For each axis of the array that an update spans, the axis of the updates.
        listing: The axes of the updates that list them, in the order of the indices' axes.
        batching: For each axis of the array that `vmap` added, the axis of the indices.
    """

    def __init__(self, call: Call) -> None:
        self.graph, (self.base, self.indices, self.updates) = call.graph, call.args
        numbers = call.params["dimension_numbers"]
        self.indexed, self.mode = numbers.scatter_dims_to_operand_dims, require_mode(call)
        self.batching = dict(
            zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
        )
        absent = (*numbers.inserted_window_dims, *self.batching)
        spanned = [axis for axis in range(len(self.base.shape)) if axis not in absent]
        self.window = dict(zip(spanned, numbers.update_window_dims, strict=True))
        every = range(len(self.updates.shape))
        self.listing = [axis for axis in every if axis not in numbers.update_window_dims]

    def length(self, axis: int) -> int:
        """How far one update extends along an axis of the array."""
        return self.updates.shape[self.window[axis]] if axis in self.window else 1

    def corner(self, which: list[Expr]) -> tuple[list[Expr], Expr]:
        """Where the window of one update starts, and whether the update is applied."""
        graph = self.graph
        corner, lands = [graph.const(0)] * len(self.base.shape), graph.const(True, BOOL)
        for axis, position in self.batching.items():
            corner[axis] = which[position]
        for column, axis in enumerate(self.indexed):
            start = self.indices.at((*which, graph.const(column)))
            corner[axis] = graph.clamp(start, self.base.shape[axis] - self.length(axis))
            if self.mode != "CLIP":
                lands = graph.op("and", lands, fits(graph, start, corner[axis]))
        return corner, lands

    def target(self, index: Index) -> tuple[Index, Expr]:
        """Where one element of the updates goes, and whether it does."""
        place, lands = self.corner([index[axis] for axis in self.listing])
        for axis, own in self.window.items():
            place[axis] = self.graph.op("add", place[axis], index[own])
        return tuple(place), lands

    @property
    def rivals(self) -> list[int]:
        """The shape of the list of updates that could land on any one element."""
        sizes = enumerate(self.indices.shape[:-1])
        return [1 if axis in self.batching.values() else size for axis, size in sizes]

    def element(self, index: Index, combine: str | None) -> Expr:
        """One element of the result, after each update that could land on it."""
        graph, op, result = self.graph, self.graph.op, self.base.at(index)
        for numbers in np.ndindex(*self.rivals):
            which = list(map(graph.const, numbers))
            for axis, position in self.batching.items():
                which[position] = index[axis]
            (corner, hit), place = self.corner(which), dict(zip(self.listing, which, strict=True))
            for axis in sorted(set(range(len(index))) - self.batching.keys()):
                offset = op("sub", index[axis], corner[axis])
                within = graph.clamp(offset, self.length(axis) - 1)
                hit = op("and", hit, op("eq", within, offset))
                if axis in self.window:
                    place[self.window[axis]] = within
            update = self.updates.at(tuple(place[axis] for axis in sorted(place)))
            result = op("select", hit, op(combine, result, update) if combine else update, result)
        return result


def _scatter(call: Call) -> Tensor:
    scatter, combine = _Scatter(call), _combination(call.params["update_jaxpr"])
    places = math.prod(scatter.rivals)
    if 0 in (*scatter.base.shape, *scatter.updates.shape):
        return scatter.base
    if _in_memory(call.graph, scatter.base, places):
        return _patched(call.graph, scatter.base, scatter.updates, combine, scatter.target)
    if places > _MAX_COMPARED:
        raise Unsupported(f"it scatters to over {_MAX_COMPARED} places")
    return call.result(lambda index: scatter.element(index, combine))


_SCATTER = Rule(
    _scatter,
    "dimension_numbers mode update_jaxpr update_consts indices_are_sorted unique_indices",
    ANYTHING,
)

RULES: dict[str, Rule] = {
    "dynamic_update_slice": Rule(_dynamic_update_slice, kinds=ANYTHING),
    "scatter": _SCATTER,
    **{f"scatter-{name}": _SCATTER for name in _COMBINATIONS},
}
