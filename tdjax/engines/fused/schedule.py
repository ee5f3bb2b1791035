"""The order in which temporaries are filled, and which of them overwrite what they are made from.

`w.at[i].add(v)` is a new array, but copying `w` would cost its whole length at every step. So the
new array takes over the memory of `w`, provided that all that reads `w` can be computed first.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Expr,
    Guard,
    Loop,
    everything_under,
    source_of_copy,
    unless_copied,
    values_of,
    walk,
)

if TYPE_CHECKING:
    from tdjax.engines.fused.plan import Plan

Pass = tuple[Assignment, ...]
"""Temporaries of one shape that are filled in one loop nest, and then patched."""

Task = Pass | Expr
"""A pass, or a value that depends on no loop variable and so is kept once it is computed."""


class Schedule:
    """How to carry out some assignments to the state as if all at once.

    Attributes:
        homes: For each temporary that has no memory of its own, the buffer whose memory it uses.
        tasks: What to do before the assignments, in order.
    """

    def __init__(self, plan: "Plan", assignments: Sequence[Assignment]) -> None:
        self.plan, self.assignments = plan, assignments
        self.exprs = list(everything_under(assignments))
        self._waits: dict[Pass, list[Task]] = defaultdict(list)
        fills = dict.fromkeys(e.param.fill for e in self.exprs if e.op == "load" and e.param.fill)
        loops = (fill for fill in fills if isinstance(fill, Loop))
        self.homes = {result: own for loop in loops for result, own in loop.results.items()}
        self._passes: dict[Assignment, Pass] = {fill: (fill,) for fill in fills}
        if patched := [fill for fill in fills if fill.patches]:
            self._merge_passes([fill for fill in patched if not source_of_copy(fill)])
            readers = self._readers()
            for fill in fills:
                if fill.patches or unless_copied(fill):
                    self._overwrite(fill, readers)
        early = {task for tasks in self._waits.values() for task in tasks}
        order = walk(values_of(assignments), self._needs)
        self.tasks: list[Task] = [t for t in order if isinstance(t, tuple) or t in early]

    def home(self, buffer: Buffer) -> Buffer:
        """The buffer that owns the memory which this one uses."""
        return self.homes.get(buffer, buffer)

    def writes(self, assignments: Iterable[Assignment]) -> list[Assignment]:
        """The assignments whose elements do more than copy some memory to itself."""
        pairs = ((assignment, source_of_copy(assignment)) for assignment in assignments)
        return [a for a, old in pairs if not old or self.home(old) is not self.home(a.buffer)]

    def changes_only_if(self, assignment: Assignment) -> Guard | None:
        """The guard outside which the elements of a wide assignment copy some memory to itself."""
        own, copies = self.home(assignment.buffer), unless_copied(assignment).items()
        return next((guard for source, guard in copies if self.home(source) is own), None)

    @functools.cached_property
    def sums_in_writes(self) -> list[Expr]:
        """The reductions over the variable of a vector that is written, taken in the same loop."""
        vectors = (a for a in self.writes(self.assignments) if a.buffer.wide and a.elements)
        own = {var for assignment in vectors for var in assignment.elements[0][0]}
        return [expr for expr in self.exprs if expr.op == "reduce" and expr.param[1] in own]

    def written_whole(self) -> set[Buffer]:
        """The memory of which every element is written."""
        return {self.home(a.buffer) for a in self.writes([*self._passes, *self.assignments])}

    def indexed_alike(self) -> set[Buffer]:
        """The patched memory that every lane reads and writes at the same few places.

        That is so for the weights in a sweep of step sizes, which are then best kept side by side.
        """
        roots = values_of(self.writes([*self._passes, *self.assignments]))
        roots += [expr for fill in self._passes for patch in fill.patches for expr in patch.exprs]
        loads = [(expr.param, expr.args) for expr in walk(roots) if expr.op == "load"]
        patches = [(fill.buffer, patch.index) for fill in self._passes for patch in fill.patches]
        apart = {
            self.home(buffer)
            for buffer, index in loads + patches
            if any(i.free or self.plan.varies(i) for i in index)
        }
        patched = {self.home(buffer) for buffer, _ in patches if self.plan.varies(buffer)}
        return patched - apart - self.written_whole()

    def _needs(self, task: Task) -> Iterable[Task]:
        if isinstance(task, tuple):
            return (*self._waits.get(task, ()), *(e for fill in task for e in fill.exprs))
        fill = task.param.fill if task.op == "load" else None
        return (self._passes[fill], *task.args) if fill else task.args

    def _follows(self, later: Iterable[Task], earlier: Task) -> bool:
        return earlier in walk(later, self._needs)

    def _alike(self, a: Buffer, b: Buffer) -> bool:
        return a.wide and a.shape == b.shape and self.plan.varies(a) == self.plan.varies(b)

    def _merge_passes(self, fills: list[Assignment]) -> None:
        """Fill in one pass what can be, so that each may overwrite what the others read."""
        for number, fill in enumerate(fills):
            own = self._passes[fill]
            for other in (self._passes[earlier] for earlier in fills[:number]):
                related = self._follows([own], other) or self._follows([other], own)
                if self._alike(fill.buffer, other[0].buffer) and not related:
                    self._passes |= dict.fromkeys(other + own, other + own)
                    break

    def _readers(self) -> dict[Buffer, list[Task | None]]:
        """For each buffer, the least tasks that hold all reads of it. None is an assignment."""
        readers: dict[Buffer, list[Task | None]] = defaultdict(list)
        inside: dict[Expr, set[Buffer]] = {}
        for expr in self.exprs:
            buffers = set().union(*(inside[arg] for arg in expr.args))
            buffers |= {expr.param} if expr.op == "load" else set()
            inside[expr] = buffers if expr.free else set()
            for buffer in () if expr.free else buffers:
                readers[buffer].append(expr)
        for statement in (*self._passes, *self.assignments):
            for buffer in set().union(*(inside[expr] for expr in statement.exprs)):
                readers[buffer].append(self._passes.get(statement))
        return dict(readers)

    def _overwrite(self, fill: Assignment, readers: dict[Buffer, list[Task | None]]) -> None:
        """Give a temporary the memory of an array that it is made from, if that is safe."""
        buffer, own = fill.buffer, self._passes[fill]
        state = [assignment.buffer for assignment in self.assignments]
        goals = [a.buffer for a in self.assignments if source_of_copy(a) is buffer]
        sources = dict.fromkeys(load.param for load in _loads_in_loops(values_of([fill])))
        for old in sorted(sources, key=lambda old: self.home(old) not in goals):
            fits = self._alike(old, buffer) and old.dtype == buffer.dtype
            if not fits or not (old.fill or old in state) or old not in readers:
                continue
            others = [task for task in readers[old] if task is not None and task != own]
            in_time = None not in readers[old] and not self._follows(others, own)
            if in_time and _reads_in_step(own, old):
                self.homes[buffer] = self.home(old)
                self._waits[own] += others
                del readers[old]
                return


def _loads_in_loops(roots: Iterable[Expr]) -> list[Expr]:
    under = walk(roots, lambda expr: expr.args if expr.free else ())
    return [expr for expr in under if expr.free and expr.op == "load"]


def _reads_in_step(fills: Pass, old: Buffer) -> bool:
    """Whether the loops of a pass read each element of `old` only as they write that element."""
    index = fills[0].elements[0][0]
    elsewhere = (load for load in _loads_in_loops(values_of(fills)) if load.args != index)
    patches = (expr for fill in fills for patch in fill.patches for expr in patch.exprs)
    return not any(load.param is old for load in (*elsewhere, *_loads_in_loops(patches)))
