"""Starting parts of a step early, so that a processor has other work while it waits for them.

A GPU's thread runs its instructions in order, and a CPU looks only so far ahead. Without this,
each step waits for the table that decides its next state, then for that state's features, and only
then updates the weights.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Expr,
    everything_under,
    values_of,
    walk,
)
from tdjax.engines.fused.rewriting import assign, load, outermost, scalar_like, substituted

# The most values that are kept in registers for the next step.
_MAX_HELD = 24

MIN_PREFETCHED_BYTES = 2**18
"""A smaller table stays in a near cache by itself."""


class Pipelined(NamedTuple):
    """A step, and what must be assigned before a stretch of such steps."""

    prime: list[Assignment]
    step: list[Assignment]


def draw_ahead(step: list[Assignment]) -> Pipelined:
    """Sample one step ahead of the updates.

    The sampler is the integer state that nothing else in the state affects. A copy of it runs one
    step ahead, and what it draws is held until the update needs it. The sampler itself follows
    its copy, so the state is the same after any number of steps as without this.
    """

    def is_sampling(expr: Expr) -> bool:
        if expr.op == "load":
            return expr.dtype.kind != "f" or len(expr.param.shape) < 2
        return expr.dtype.kind != "f" or expr.op in ("const", "select")

    sampler, early = _closed_scalars(step, lambda buffer: buffer.dtype.kind != "f", is_sampling)
    rest = [assignment for assignment in step if assignment.buffer not in sampler]
    drawn = [
        e for e in outermost(rest, early.__contains__) if e.op != "load" or e.param not in sampler
    ]
    if len(drawn) > _MAX_HELD or not any(e.op == "load" and e.args for e in early):
        return Pipelined([], step)
    copies = {buffer: scalar_like(buffer) for buffer in sampler}
    held = {expr: scalar_like(expr) for expr in drawn}
    now = [
        *(assign(copies[b], v) for b, v in sampler.items()),
        *(assign(held[e], e) for e in drawn),
    ]
    ahead = substituted(now, _loads_of(early, {b: load(copy) for b, copy in copies.items()}))
    follow = [assign(buffer, load(copy)) for buffer, copy in copies.items()]
    updates = substituted(rest, {expr: load(buffer) for expr, buffer in held.items()})
    return Pipelined(now, [*ahead, *follow, *updates])


def shared_part(
    step: list[Assignment], varies: Callable[[Expr | Buffer], bool]
) -> tuple[list[Assignment], list[Assignment], list[Expr]]:
    """Split off the short state that the lanes share, and that nothing else in the state affects.

    Returns:
        The assignments to it; the others; and the values that those take from it.
    """
    eligible = {a.buffer for a in step if not (a.buffer.wide or varies(a.buffer))}
    while True:
        shared, early = _closed(step, eligible.__contains__, lambda expr: not varies(expr))
        rest = [assignment for assignment in step if assignment not in shared]
        drawn = outermost(rest, (early - _from_rows(shared, rest)).__contains__)
        # An array that the others index in a loop, or lane by lane, cannot run ahead of them.
        beside = outermost(rest, {*drawn, *_loads_from(rest, shared)}.__contains__)
        if not (indexed := {expr.param for expr in beside if expr not in drawn}):
            return shared, rest, drawn
        eligible -= indexed


def _from_rows(shared: list[Assignment], rest: list[Assignment]) -> set[Expr]:
    """What `rest` alone makes of the inputs' rows, which are cheaper to read than to hand over."""
    needed, found = set(walk(values_of(shared))), set()
    for expr in everything_under(rest):
        row = expr.op == "load" and expr.param.source is not None and len(expr.args) > 1
        if expr not in needed and (row or not found.isdisjoint(expr.args)):
            found.add(expr)
    return found


def _loads_from(readers: list[Assignment], state: list[Assignment]) -> list[Expr]:
    buffers = {assignment.buffer for assignment in state}
    return [e for e in everything_under(readers) if e.op == "load" and e.param in buffers]


def drawn_rows(exprs: Iterable[Expr]) -> list[tuple[Buffer, Expr]]:
    """The large tables of which some expressions read a row that a lookup has just chosen."""
    return [(table, row) for table, row in _large_rows(exprs) if _looks_up(row)]


def _large_rows(exprs: Iterable[Expr]) -> list[tuple[Buffer, Expr]]:
    loads = (e for e in exprs if e.op == "load" and e.param.source is not None)
    rows = (e for e in loads if len(e.args) == 2 and e.args[1].op == "var" and not e.args[0].free)
    return [
        *dict.fromkeys((e.param, e.args[0]) for e in rows if e.param.nbytes >= MIN_PREFETCHED_BYTES)
    ]


def _looks_up(index: Expr) -> bool:
    return any(e.op == "load" and e.args for e in walk([index]))


def prefetch_rows(ahead: Pipelined) -> Pipelined:
    """Fetch into the cache the rows of large tables that the next step's draw has chosen.

    Each fetch rides on the writing of an array as long as the row, which leaves the loads idle.
    """
    held, step = {assignment.buffer for assignment in ahead.prime}, list(ahead.step)
    drawn = {a.buffer: a.elements[0][1] for a in step if a.buffer in held}
    for table, row in _large_rows(walk(values_of(step))):
        state = [e for e in walk([row]) if e.op == "load" and e.param.source is None]
        known = state and held.issuperset(e.param for e in state)
        hosts = [n for n, a in enumerate(step) if a.buffer.shape == table.shape[1:]]
        if known and hosts and (host := step[hosts[0]]).buffer.wide:
            later = substituted([assign(table, row)], {e: drawn[e.param] for e in state})
            if not _looks_up(*values_of(later)):
                continue  # No lookup chooses it afresh, so this step has just read that row.
            ((index, value),) = host.elements
            args = (*values_of(later), value)
            fetching = Expr(
                "prefetch", value.dtype, args, table, value.free | {*index}, value.reads
            )
            step[hosts[0]] = Assignment(host.buffer, [(index, fetching)])
    return Pipelined(ahead.prime, step)


def divide_ahead(step: list[Assignment], count: int) -> Pipelined:
    """Work out the next `count` step sizes together, for exactly that many steps.

    A division branches to a slow path for extreme numbers, and the assembler moves no load across
    a branch. With the divisions out of the way, it can overlap the steps.
    """
    ticks = {
        assignment.buffer
        for assignment in step
        if all(expr.op in ("add", "sub", "const", "load") for expr in walk(values_of([assignment])))
    }
    clocks, timed = _closed_scalars(step, lambda b: b in ticks and b.dtype.kind == "f")
    slow = [
        expr
        for expr in outermost([a for a in step if a.buffer not in clocks], timed.__contains__)
        if any(inner.op in ("div", "sqrt") and inner in timed for inner in walk([expr]))
    ]
    if len(slow) * count > _MAX_HELD:
        return Pipelined([], step)
    queues = {expr: [scalar_like(expr) for _ in range(count)] for expr in slow}
    prime, later = [], {}
    for number in range(count):
        sizes = [assign(queue[number], expr) for expr, queue in queues.items()]
        prime += substituted(sizes, later)
        after = substituted([assign(*pair) for pair in clocks.items()], later)
        later = _loads_of(timed, dict(zip(clocks, values_of(after), strict=True)))
    shifts = [assign(q[n], load(q[n + 1])) for q in queues.values() for n in range(count - 1)]
    firsts = {expr: load(queue[0]) for expr, queue in queues.items()}
    return Pipelined(prime, [*substituted(step, firsts), *shifts])


def _closed(
    step: Sequence[Assignment], eligible: Callable[[Buffer], bool], allowed: Callable[[Expr], bool]
) -> tuple[list[Assignment], set[Expr]]:
    """The most eligible state whose next values are allowed expressions of itself alone.

    Returns:
        The assignments to it; and all the allowed expressions of it, and of the inputs, that
        change with it.
    """
    found, exprs = [a for a in step if eligible(a.buffer)], list(everything_under(step))
    while True:
        buffers = {assignment.buffer for assignment in found}
        inside: set[Expr] = set()
        moving: set[Expr] = set()
        for expr in exprs:
            state = expr.op == "load" and expr.param.source is None
            plain = not expr.free and expr.op not in ("reduce", "across") and allowed(expr)
            if (expr.param in buffers if state else plain) and inside.issuperset(expr.args):
                inside.add(expr)
                if state or not moving.isdisjoint(expr.args):
                    moving.add(expr)
        if inside.issuperset(values_of(found)):
            return found, moving
        found = [assignment for assignment in found if inside.issuperset(assignment.exprs)]


def _closed_scalars(
    step: Sequence[Assignment],
    eligible: Callable[[Buffer], bool],
    allowed: Callable[[Expr], bool] = lambda _: True,
) -> tuple[dict[Buffer, Expr], set[Expr]]:
    """Likewise among the scalars, with each one's next value."""
    found, moving = _closed(step, lambda buffer: not buffer.shape and eligible(buffer), allowed)
    return {assignment.buffer: assignment.elements[0][1] for assignment in found}, moving


def _loads_of(exprs: Iterable[Expr], values: dict[Buffer, Expr]) -> dict[Expr, Expr]:
    return {e: values[e.param] for e in exprs if e.op == "load" and e.param in values}
