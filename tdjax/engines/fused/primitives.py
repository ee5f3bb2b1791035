"""JAX's primitives as expressions: one table, by name, and the walk over a jaxpr that uses it."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tdjax._base.protocols import is_key
from tdjax.engines.extend import summarize
from tdjax.engines.fused import (
    control,
    elementwise,
    indexing,
    randomness,
    reductions,
    scatter,
    sorting,
)
from tdjax.engines.fused.call import KEY, Call, Rule, held_as, packed
from tdjax.engines.fused.expressions import Tensor, Unsupported
from tdjax.engines.fused.graph import Graph

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **scatter.RULES,
    **sorting.RULES,
    **randomness.RULES,
    **control.RULES,
}


def lower(
    graph: Graph,
    closed: Any,
    args: Sequence[Tensor],
    callers: tuple[Any, ...] = (),
    given: Mapping[Any, Tensor] | None = None,
) -> list[Tensor]:
    """The results of a jaxpr, open or closed, given its arguments.

    An equation that cannot be lowered stops nothing until a result is found to depend on it.

    Args:
        callers: The equations that this jaxpr lies inside, outermost first.
        given: What to use for some of its variables, in place of what their equations make.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    if jaxpr.effects:
        where = _source((*callers, *[e for e in jaxpr.eqns if e.effects][:1]))
        raise Unsupported(f"it has side effects, such as printing or a callback{where}")
    consts = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    known = {var: _constant(graph, value, var.aval) for var, value in consts}
    known.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Tensor:
        return _constant(graph, atom.val, atom.aval) if hasattr(atom, "val") else known[atom]

    for equation in jaxpr.eqns:
        stack = (*callers, equation)
        try:
            results = _apply(graph, stack, list(map(read, equation.invars)))
        except Unsupported as error:
            reason = f"{error}{_source(stack)}"
            results = [_declined(graph, var.aval, reason) for var in equation.outvars]
        for var, result in zip(equation.outvars, results, strict=True):
            known[var] = given.get(var, result) if given else result
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, stack: tuple[Any, ...], args: list[Tensor]) -> list[Tensor]:
    """The results of the innermost equation of `stack`."""
    equation = stack[-1]
    name = equation.primitive.name
    if (rule := RULES.get(name)) is None:
        raise Unsupported(f"it uses the primitive `{name}`")
    outs = [jax.ShapeDtypeStruct(v.aval.shape, held_as(v.aval.dtype)) for v in equation.outvars]
    rule.require(name, equation.params, [atom.aval.dtype for atom in equation.invars])
    # Older versions of JAX note the option with each equation; newer ones read it when they lower.
    partitionable = getattr(equation.ctx, "threefry_partitionable", randomness.partitionable())

    def inner(jaxpr: Any, operands: Sequence[Tensor]) -> list[Tensor]:
        return lower(graph, jaxpr, operands, stack)

    results = rule.apply(Call(graph, args, equation.params, outs, inner, partitionable))
    results = [results] if isinstance(results, Tensor) else results
    if [(r.shape, r.dtype) for r in results] != [(out.shape, out.dtype) for out in outs]:
        raise Unsupported(f"it uses `{name}` for results of an unexpected shape or dtype")
    for tensor in results:
        # Small results are spelled out now, which keeps the recursion shallow.
        if math.prod(tensor.shape) <= 4:
            for index in np.ndindex(tensor.shape):
                tensor.at(tuple(map(graph.const, index)))
    return results


def _source(stack: Sequence[Any]) -> str:
    """The innermost line outside JAX that led to an equation, as " at file:line (function)"."""
    lines = (summarize(equation.source_info) for equation in reversed(stack))
    return next((f" at {os.path.basename(line)}" for line in lines if line), "")


def _declined(graph: Graph, aval: Any, reason: str) -> Tensor:
    dtype = aval.dtype if isinstance(getattr(aval, "dtype", None), np.dtype) else KEY
    return Tensor(getattr(aval, "shape", ()), dtype, lambda _: graph.unsupported(reason, dtype))


def _constant(graph: Graph, value: Any, aval: Any) -> Tensor:
    try:
        dtype = held_as(aval.dtype)
    except Unsupported as error:
        return _declined(graph, aval, str(error))
    array = packed(value) if is_key(value) else np.array(value, dtype)
    if array.size == 1:
        return Tensor(array.shape, dtype, lambda _: graph.const(array.flat[0], dtype))
    return graph.load(graph.buffer(array, (), array), array.shape)
