"""Finding the work that only one case of a choice needs, so that a CPU can branch around it.

Lowering computes both cases of every choice, since the lanes of a vector may disagree. Often they
all agree: an episode seldom ends, and a minibatch is seldom complete. No result changes by a bit.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

from tdjax.engines.fused.expressions import (
    Assignment,
    Expr,
    Guard,
    Loop,
    guarded_cases,
    values_of,
    walk,
)
from tdjax.engines.fused.schedule import Schedule

# A branch around fewer operations than this costs more than it saves.
_LEAST_SKIPPED = 10

Guards = dict[Expr | Assignment, tuple[Guard, ...]]
"""For expressions and the fills of temporaries, the guards around each, outermost first."""


def find_guards(schedule: Schedule) -> Guards:
    """The guards that are worth a branch."""
    found = _needed_under(schedule)
    skipped: dict[Guard, int] = defaultdict(int)
    for part, guards in found.items():
        for guard in guards:
            skipped[guard] += _operations(part)
    worthwhile = {guard for guard, count in skipped.items() if count >= _LEAST_SKIPPED}
    kept = {part: tuple(filter(worthwhile.__contains__, guards)) for part, guards in found.items()}
    return {part: guards for part, guards in kept.items() if guards and _operations(part)}


def _needed_under(schedule: Schedule) -> Guards:
    found: Guards = dict.fromkeys([*values_of(schedule.assignments), *schedule.sums_in_writes], ())
    tasks = set(schedule.tasks)

    def ask(parts: Iterable[Expr | Assignment], guards: tuple[Guard, ...]) -> None:
        for part in parts:
            # What is computed before a loop cannot wait for a condition inside it.
            free = part.free if isinstance(part, Expr) else frozenset()
            common = (guard for guard in found.get(part, guards) if guard in guards)
            found[part] = tuple(guard for guard in common if guard.condition.free <= free)

    @functools.cache
    def is_known_at_once(guard: Guard) -> bool:
        """A task has a fixed turn, at which the temporaries may not all be filled."""
        loads = (expr for expr in walk([guard.condition]) if expr.op == "load")
        return not (guard.condition.free or any(load.param.fill for load in loads))

    # Each expression comes after all that use it.
    for expr in reversed(schedule.exprs):
        guards = found[expr]
        if expr in tasks:
            guards = found[expr] = tuple(filter(is_known_at_once, guards))
        # A choice of a constant is mostly a check for a special value, so the other case is usual.
        cases = [] if any(arg.op == "const" for arg in expr.args) else guarded_cases(expr)
        ask(expr.args[:1] if cases else expr.args, guards)
        for guard, case in cases:
            ask([case], (*guards, guard))
        if expr.op == "load" and (fill := expr.param.fill):
            alone = (fill,) in tasks and not isinstance(fill, Loop)
            ask([fill, *fill.exprs], tuple(filter(is_known_at_once, guards)) if alone else ())
    return found


def _operations(part: Expr | Assignment) -> int:
    if isinstance(part, Assignment):
        return math.prod(part.buffer.shape)
    return part.param[1].param if part.op == "reduce" else part.op not in ("const", "var")
