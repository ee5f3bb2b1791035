"""The primitives that order an axis, which `jax.random` uses to draw without replacement.

Each element's rank is the count of those that precede it. That takes n² comparisons, but no branch,
so it serves every lane at once.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tdjax.engines.fused.call import NUMBERS, Call, Rule
from tdjax.engines.fused.elementwise import in_total_order
from tdjax.engines.fused.expressions import INDEX, Expr, Index, Tensor, Unsupported
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.reductions import fold

_LONGEST = 512


def _order(call: Call, name: str, keys: Sequence[Tensor], axis: int) -> Tensor:
    """The positions that sort some integer keys, the first foremost. Ties keep their order."""
    graph, op, shape = call.graph, call.graph.op, keys[0].shape
    if shape[axis] > _LONGEST:
        raise Unsupported(f"it uses `{name}` on over {_LONGEST} elements")
    keys = list(map(graph.store, keys))

    def summed(term: Callable[[Index, Index], Expr]) -> Tensor:
        """At each index, the sum of a term over the indices that differ only along the axis."""

        def at(index: Index) -> Expr:
            return term(index[:-1], _along(index[:-1], axis, index[-1]))

        return fold(graph, "add", Tensor((*shape, shape[axis]), INDEX, at), [len(shape)])

    def precedes(own: Index, other: Index) -> Expr:
        before = op("lt", other[axis], own[axis])
        for key in reversed(keys):
            a, b = key.at(other), key.at(own)
            before = op("or", op("lt", a, b), op("and", op("eq", a, b), before))
        return op("convert", before, dtype=INDEX)

    rank = summed(precedes)
    return summed(
        lambda own, other: op("select", op("eq", rank.at(other), own[axis]), other[axis], 0)
    )


def _along(index: Index, axis: int, position: Expr) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _mapped(source: Tensor, function: Callable[[Expr], Expr]) -> Tensor:
    dtype = np.dtype(f"i{source.dtype.itemsize}") if source.dtype.kind == "f" else source.dtype
    return Tensor(source.shape, dtype, lambda index: function(source.at(index)))


def _taken(graph: Graph, source: Tensor, order: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    def at(index: Index) -> Expr:
        position = graph.clamp(order.at(index), source.shape[axis] - 1)
        return source.at(_along(index, axis, position))

    return Tensor(shape, source.dtype, at)


def _sort(call: Call) -> list[Tensor]:
    graph, op, axis = call.graph, call.graph.op, call.params["dimension"]

    def key(x: Expr) -> Expr:
        # JAX counts the two zeros as equal, and puts every NaN last.
        if x.dtype.kind == "f":
            x = op("select", op("ne", x, x), np.nan, op("select", op("eq", x, 0), 0, x))
        return in_total_order(graph, x)

    keys = [_mapped(arg, key) for arg in call.args[: call.params["num_keys"]]]
    order = _order(call, "sort", keys, axis)
    return [_taken(graph, arg, order, axis, arg.shape) for arg in call.args]


def _top_k(call: Call) -> list[Tensor]:
    graph, (source,), axis = call.graph, call.args, call.params["axis"]
    descending = _mapped(source, lambda x: graph.op("not", in_total_order(graph, x)))
    order, shape = _order(call, "top_k", [descending], axis), call.outs[0].shape
    return [_taken(graph, source, order, axis, shape), Tensor(shape, INDEX, order.at)]


RULES: dict[str, Rule] = {
    "sort": Rule(_sort, "dimension is_stable num_keys", NUMBERS),
    "top_k": Rule(_top_k, "axis is_stable k", NUMBERS),
}
