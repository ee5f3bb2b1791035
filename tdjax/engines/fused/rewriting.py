"""Rearranging assignments that are already lowered: the tools that every such pass needs."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Expr,
    Index,
    Patch,
    everything_under,
    needs,
    values_of,
    walk,
)


def scalar_like(like: Expr | Buffer) -> Buffer:
    """New state that can hold one value."""
    return Buffer((), like.dtype, like.reads, wide=False)


def load(buffer: Buffer, index: Index = ()) -> Expr:
    free = frozenset().union(*(position.free for position in index))
    return Expr("load", buffer.dtype, index, buffer, free, buffer.reads)


def assign(buffer: Buffer, value: Expr) -> Assignment:
    """The assignment to a scalar."""
    return Assignment(buffer, [((), value)])


def outermost(assignments: Iterable[Assignment], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The wanted expressions that some assignments use other than through another of them."""
    under = walk(values_of(assignments), lambda expr: () if wanted(expr) else needs(expr))
    return [expr for expr in under if wanted(expr)]


def state_read_by(assignments: Iterable[Assignment]) -> set[Buffer]:
    """The buffers that some assignments read, apart from inputs and temporaries."""
    loaded = (expr.param for expr in everything_under(assignments) if expr.op == "load")
    return {buffer for buffer in loaded if buffer.source is None and not buffer.fill}


def substituted(assignments: Sequence[Assignment], given: dict[Expr, Expr]) -> list[Assignment]:
    """The assignments with some expressions replaced. A loop variable may become another."""
    new, buffers = dict(given), {}

    def rebuilt(old: Assignment, buffer: Buffer) -> Assignment:
        patches = [
            Patch(tuple(map(new.__getitem__, p.index)), new[p.value], new[p.lands], *p[3:])
            for p in old.patches
        ]
        return Assignment(buffer, [(at, new[value]) for at, value in old.elements], patches)

    for expr in walk(values_of(assignments), lambda expr: () if expr in given else needs(expr)):
        if expr in given:
            continue
        args, param = tuple(new[arg] for arg in expr.args), expr.param
        if expr.op == "load" and param.fill:
            if param not in buffers:
                buffers[param] = dataclasses.replace(param)
                buffers[param].fill = rebuilt(param.fill, buffers[param])
            param = buffers[param]
        elif expr.op == "reduce" and param[1] in given:
            param = param[0], given[param[1]]
        if args == expr.args and param is expr.param:
            new[expr] = expr
        else:
            free = frozenset(given.get(var, var) for var in expr.free)
            new[expr] = dataclasses.replace(expr, args=args, param=param, free=free)
    return [rebuilt(assignment, assignment.buffer) for assignment in assignments]
