"""Putting off the end of each step until the next has begun, to pass over long vectors once.

A step reads the weights for a dot product, and again to change them by its result. Staggered, one
loop makes that change and takes the next step's product, and its stores overlap its wait for the
next row of features. The operations are the same, so no result changes by a bit.
"""

import dataclasses

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Expr,
    everything_under,
    source_of_copy,
    unless_copied,
    walk,
)
from tdjax.engines.fused.lowering import Lowered, split_unread
from tdjax.engines.fused.rewriting import (
    assign,
    load,
    outermost,
    scalar_like,
    state_read_by,
    substituted,
)


def stagger(lowered: Lowered, varying: frozenset[int]) -> Lowered:
    """The program with its steps staggered, or as it is if they cannot be.

    Args:
        varying: The inputs that differ among the lanes.
    """
    step = [a for a in lowered.step if source_of_copy(a) is not a.buffer]
    # What the lanes share is written once for all of them, so in a loop of its own.
    vectors = [a for a in step if a.buffer.wide and (varying & a.buffer.reads or not varying)]
    sums = _sums_over(vectors, step)
    waiting = [a for a in vectors if not set(walk(a.exprs)).isdisjoint(sums)]
    # A vector that most steps leave as it is needs a loop of its own, which they can skip.
    if not waiting or any(a.buffer in unless_copied(a) for a in vectors):
        return lowered
    unread = {a.buffer for a in split_unread(step, lowered.totals)[1]}
    totalled = state_read_by(lowered.totals)
    start, finish = _split(step, {a.buffer for a in waiting} | unread | totalled)
    ending = [a for a in finish if a.buffer not in unread]
    if not {a.buffer for a in ending} <= {a.buffer for a in vectors}:
        return lowered
    # The fence keeps a product from fusing into a sum, which would then round it differently.
    ended = {a.buffer: _fenced(a.elements[0][1]) for a in ending}
    given = {e: ended[e.param] for e in everything_under(start) if _loads(e) and e.param in ended}
    # The emitter takes a sum in the loop that writes the vectors if they have one variable.
    given |= {total.param[1]: vectors[0].elements[0][0][0] for total in sums}
    turn = [*substituted(start, given), *ending]
    return dataclasses.replace(lowered, start=start, step=turn, finish=finish)


def _sums_over(vectors: list[Assignment], step: list[Assignment]) -> list[Expr]:
    """The reductions that read the vectors; none unless one loop can make every read of them."""
    buffers, exprs = {a.buffer for a in vectors}, list(everything_under(step))
    shapes = {buffer.shape for buffer in buffers}
    fills = [expr.param.fill for expr in exprs if _loads(expr) and expr.param.fill]
    patched = any(fill.patches for fill in fills)
    if len(shapes) != 1 or patched or not buffers.isdisjoint(state_read_by(fills)):
        return []
    sums = [e for e in exprs if e.op == "reduce" and not buffers.isdisjoint(_loaded(e))]
    places = {vectors[0].elements[0][0], *((total.param[1],) for total in sums)}
    reads_apart = any(_loads(e) and e.param in buffers and e.args not in places for e in exprs)
    nested = any(e.free or any(inner.op == "reduce" for inner in walk(e.args)) for e in sums)
    whole = all({(total.param[1].param,)} == shapes for total in sums)
    return sums if whole and not (reads_apart or nested) else []


def _split(step: list[Assignment], late: set[Buffer]) -> tuple[list[Assignment], list[Assignment]]:
    """A step as two parts, of which the second writes the `late` vectors and no scalar."""
    start, rest = ([a for a in step if (a.buffer in late) == which] for which in (False, True))
    loads = {value: load(a.buffer, at) for a in start for at, value in a.elements if value.reads}
    written = {e: new for e, new in loads.items() if (e.free, e.reads) == (new.free, new.reads)}
    overwritten = {a.buffer for a in start}
    given = {}
    for expr in outermost(rest, lambda e: not e.free or e in written or _loads(e, overwritten)):
        if expr in written:
            given[expr] = written[expr]
        elif expr.free:
            # The old contents of a vector are needed, so that vector has to wait too.
            return _split(step, late | {expr.param})
        elif any(buffer.source is None for buffer in _loaded(expr)):
            start.append(assign(held := scalar_like(expr), expr))
            given[expr] = load(held)
    return start, substituted(rest, given)


def _loads(expr: Expr, among: set[Buffer] | None = None) -> bool:
    return expr.op == "load" and (among is None or expr.param in among)


def _loaded(expr: Expr) -> set[Buffer]:
    return {inner.param for inner in walk([expr]) if _loads(inner)}


def _fenced(value: Expr) -> Expr:
    return Expr("fence", value.dtype, (value,), None, value.free, value.reads)
