"""The primitives that combine the elements along axes: sums, extremes and matrix products."""

from collections.abc import Sequence

import jax
import numpy as np

from tdjax.engines.fused.arithmetic import identity
from tdjax.engines.fused.call import NUMBERS, Call, Rule
from tdjax.engines.fused.elementwise import shared_once
from tdjax.engines.fused.expressions import INDEX, Expr, Index, Tensor, Unsupported
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.indexing import broadcast


def fold(graph: Graph, name: str, source: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduce over `axes`, the last of them innermost."""
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    loop = graph.is_wide([source.shape[axis] for axis in axes])

    def over(rest: Sequence[int], chosen: dict[int, Expr]) -> Expr:
        if not rest:
            return source.at(tuple(chosen[axis] for axis in range(len(source.shape))))
        if not (size := source.shape[rest[0]]):
            return graph.const(identity(name, source.dtype), source.dtype)
        return graph.reduce(name, size, lambda i: over(rest[1:], {**chosen, rest[0]: i}), loop)

    shape = [source.shape[axis] for axis in kept]
    result = Tensor(
        shape, source.dtype, lambda at: over(sorted(axes), dict(zip(kept, at, strict=True)))
    )
    return graph.store(result)


def _reduction(name: str, kinds: str) -> Rule:
    return Rule(
        lambda call: fold(call.graph, name, call.args[0], call.params["axes"]), "axes", kinds
    )


def _cumulative(name: str, kinds: str) -> Rule:
    def apply(call: Call) -> Tensor:
        (source,), axis, op = call.args, call.params["axis"], call.graph.op

        def term(index: Index) -> Expr:
            *at, other = index
            counts = op("ge" if call.params["reverse"] else "le", other, at[axis])
            value = source.at((*at[:axis], other, *at[axis + 1 :]))
            return op("select", counts, value, identity(name, source.dtype))

        terms = Tensor((*source.shape, source.shape[axis]), source.dtype, term)
        return fold(call.graph, name, terms, [len(source.shape)])

    return Rule(apply, "axis reverse", kinds)


def _position_of(name: str) -> Rule:
    def apply(call: Call) -> Tensor:
        (source,), (axis,), op = call.args, call.params["axes"], call.graph.op
        size, dtype = source.shape[axis], call.out.dtype
        if size - 1 > np.iinfo(dtype).max:
            raise Unsupported(f"it counts {size} positions in {dtype}")
        best = fold(call.graph, name, source, [axis])

        def candidate(index: Index) -> Expr:
            value = source.at(index)
            equal = op("eq", value, best.at(index[:axis] + index[axis + 1 :]))
            return op("select", op("or", equal, op("ne", value, value)), index[axis], size)

        first = fold(call.graph, "min", Tensor(source.shape, INDEX, candidate), [axis])
        return call.result(lambda index: op("convert", first.at(index), dtype=dtype))

    return Rule(apply, "axes index_dtype")


def _dot_general(call: Call) -> Tensor:
    graph, rank, dtype = call.graph, len(call.out.shape), call.out.dtype
    # A `Precision` only allows less accuracy than this has; an algorithm prescribes its rounding.
    if isinstance(call.params["precision"], jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        raise Unsupported("it prescribes the algorithm of a matrix product")
    for arg in call.args:
        if not np.can_cast(arg.dtype, dtype):
            raise Unsupported(f"it asks for a matrix product of {arg.dtype} in {dtype}")
    summed, batched = call.params["dimension_numbers"]
    shape = (*call.out.shape, *(call.args[0].shape[axis] for axis in summed[0]))
    factors, next_free = [], len(batched[0])
    for arg, own_summed, own_batched in zip(shared_once(call), summed, batched, strict=True):
        place = {axis: i for i, axis in enumerate(own_batched)}
        place |= {axis: rank + i for i, axis in enumerate(own_summed)}
        for axis in sorted(set(range(len(arg.shape))) - place.keys()):
            place[axis], next_free = next_free, next_free + 1
        factors.append(broadcast(graph, arg, shape, [place[a] for a in sorted(place)]))

    def product(index: Index) -> Expr:
        pair = (graph.op("convert", factor.at(index), dtype=dtype) for factor in factors)
        return graph.op("and" if dtype.kind == "b" else "mul", *pair)

    total = "or" if dtype.kind == "b" else "add"
    return fold(graph, total, Tensor(shape, dtype, product), range(rank, len(shape)))


_REDUCTIONS = {
    "sum": ("add", "iuf"),
    "prod": ("mul", "iuf"),
    "max": ("max", NUMBERS),
    "min": ("min", NUMBERS),
}

RULES: dict[str, Rule] = {
    **{f"reduce_{suffix}": _reduction(*how) for suffix, how in _REDUCTIONS.items()},
    **{f"reduce_{name}": _reduction(name, "biu") for name in ("and", "or", "xor")},
    **{f"cum{suffix}": _cumulative(*how) for suffix, how in _REDUCTIONS.items()},
    "argmax": _position_of("max"),
    "argmin": _position_of("min"),
    "dot_general": Rule(_dot_general, "dimension_numbers precision preferred_element_type"),
}
