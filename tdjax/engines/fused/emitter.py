"""Emitting assignments as vector code: the steps of a task, in place where that is safe."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tdjax.engines.fused import arithmetic, lookups, products
from tdjax.engines.fused.code import Value, constant
from tdjax.engines.fused.evaluator import ELEMENTS_A_TURN, Evaluator
from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Expr,
    Guard,
    Loop,
    Patch,
    values_of,
)
from tdjax.engines.fused.guards import find_guards
from tdjax.engines.fused.lowering import Lowered, split_unread
from tdjax.engines.fused.memory import Place
from tdjax.engines.fused.schedule import Pass, Schedule
from tdjax.engines.fused.scope import Scope, in_loop, runs_along_rows


class Emitter(Evaluator):
    """Writes the code for one task."""

    def task(self, number: Value) -> contextlib.AbstractContextManager[None]:
        """The block that carries out a task."""
        return self.memory.task(number)

    def each_seed(self, starting: bool = False) -> contextlib.AbstractContextManager[None]:
        """A block that reads the state, or is `starting` it, for each seed taken in turn."""
        return contextlib.nullcontext()

    def advance(self, lowered: Lowered, steps: Value) -> None:
        """Take a number of steps."""
        code = self.code
        if not lowered.finish:
            return self._turns(lowered, steps)
        with code.when(code.binary("icmp sgt", steps, 0)):
            self.run(lowered.start)
            self._turns(lowered, code.binary("sub", steps, 1))
            self.run(lowered.finish)
            self.run(lowered.totals)

    def _turns(self, lowered: Lowered, steps: Value) -> None:
        code = self.code
        self.run(lowered.prime)
        if lowered.two_steps:
            with code.loop(code.binary("and", steps, 1)):
                self.run(lowered.step)
            with code.loop(code.binary("lshr", steps, 1)):
                self.run(lowered.two_steps)
            return
        needed, unread = split_unread(lowered.step, lowered.totals)
        if not unread:
            with code.loop(steps):
                self.run(needed)
                self.run(lowered.totals)
            return
        # All the steps but the last, and then the last, with one copy of the code for both.
        one = code.intrinsic("smin", steps, constant(1))
        with code.loop(code.binary("add", one, 1)) as phase:
            last = code.binary("icmp eq", phase, 1)
            with code.when(last):
                self.run(unread)
            with code.loop(code.select(last, one, code.binary("sub", steps, one))):
                self.run(needed)
                self.run(lowered.totals)

    def run(self, assignments: Sequence[Assignment]) -> None:
        """Carry out assignments as if all at once: each reads what the buffers held before."""
        schedule, memory = Schedule(self.plan, assignments), self.memory
        outer = self.packs, self.guards, memory.homes
        self.packs, memory.homes = lookups.packs(self.plan, schedule.exprs), schedule.homes
        self.guards = find_guards(schedule) if self.plan.branches else {}
        memory.side_by_side |= products.summed_products(self.plan, schedule.exprs)
        scope = Scope({}, 0 if self.plan.lanes == 1 else None)
        for task in schedule.tasks:
            if isinstance(task, Expr):
                self.values(scope, [task])
            elif isinstance(loop := task[0], Loop):
                self._assign(scope, schedule, loop.start)
                self._repeat(loop)
            else:
                self._fill(scope, schedule, task)
        self._assign(scope, schedule, assignments)
        self.packs, self.guards, memory.homes = outer

    def _fill(self, scope: Scope, schedule: Schedule, fills: Pass) -> None:
        roots = [expr for fill in fills for expr in fill.exprs]
        with self._only_if(scope, self.guards.get(fills[0], ()), roots) as inner:
            if group := schedule.writes(fills):
                places = [self.memory.place(fill.buffer) for fill in group]
                guard = self._changes_only_if(schedule, group[0]) if len(group) == 1 else ()
                with self._only_if(inner, guard, values_of(group)) as innermost:
                    self._write_wide(innermost, group, places)
            for fill in fills:
                self._patch(inner, fill)

    def _changes_only_if(self, schedule: Schedule, assignment: Assignment) -> tuple[Guard, ...]:
        guard = self.plan.branches and schedule.changes_only_if(assignment)
        return (guard,) if guard else ()

    @contextlib.contextmanager
    def _only_if(
        self, scope: Scope, guards: Sequence[Guard], roots: Sequence[Expr]
    ) -> Iterator[Scope]:
        """A block that loops over `roots`, and is skipped unless some lane needs it."""
        with contextlib.ExitStack() as branches:
            for guard in guards:
                self._hoist(scope, roots)
                branches.enter_context(self.code.when(self._is_needed(scope, guard)))
                scope = scope.past(guard)
            yield scope

    def _repeat(self, loop: Loop) -> None:
        code, lanes = self.code, self.plan.lanes if self.plan.varies(loop.buffer) else 1
        code.begin(again := code.label())
        self.run([loop.test])
        going = code.load(self.memory.place(loop.buffer).base(0), "i1", lanes)
        with code.when(code.any(going), repeat=again):
            self.run(loop.body)

    def _assign(self, scope: Scope, schedule: Schedule, assignments: Sequence[Assignment]) -> None:
        memory = self.memory
        assignments = schedule.writes(assignments)
        assignments = self._write_and_sum(scope, schedule, assignments)
        self._hoist(scope, values_of(assignments))

        alike = defaultdict(list)
        for assignment in assignments:
            if assignment.buffer.wide and assignment.elements:
                buffer, guard = assignment.buffer, self._changes_only_if(schedule, assignment)
                alike[buffer.shape, self.plan.varies(buffer), guard].append(assignment)
        # Matrices are made from vectors, and varying arrays from shared ones, so they go first.
        keys = sorted(alike, key=lambda key: (-len(key[0]), -key[1], -len(key[2])))
        groups, spares = [alike[key] for key in keys], []
        for number, (group, (*_, guard)) in enumerate(zip(groups, keys, strict=True)):
            places = [memory.place(assignment.buffer) for assignment in group]
            for i, assignment in enumerate(group):
                if _read_later(scope, schedule, assignment, groups[number:]):
                    spare = memory.reserve(assignment.buffer, memory.interleaves(assignment.buffer))
                    spares.append((places[i], spare))
                    places[i], guard = spare, ()
            with self._only_if(scope, guard, values_of(group)) as inner:
                self._write_wide(inner, group, places)
        for place, spare in spares:
            memory.copy(place, spare)
        for assignment in assignments:
            if not assignment.buffer.wide:
                self._write(scope, [assignment], [memory.place(assignment.buffer)])

    def _write_and_sum(
        self, scope: Scope, schedule: Schedule, assignments: list[Assignment]
    ) -> list[Assignment]:
        """Write the vectors over whose own variable sums are taken, with those. Return the rest."""
        group = [a for a in assignments if a.buffer.wide and a.elements]
        if not (group and (sums := schedule.sums_in_writes)):
            return assignments
        group = [a for a in group if self.plan.varies(a.buffer)] or group
        places = [self.memory.place(a.buffer) for a in group]
        write = functools.partial(self._write, group=group, places=places)
        totals = self._in_one_loop(scope, sums, values_of(group), write)
        scope.known.update(zip(sums, totals, strict=True))
        return [a for a in assignments if a not in group]

    def _write_wide(self, scope: Scope, group: list[Assignment], places: list[Place]) -> None:
        """Write arrays of one shape in one loop nest."""
        if len(group) == 1 and products.multiply(self.memory, group[0], places[0]):
            return
        roots, variables = values_of(group), group[0].elements[0][0]
        varies = self.plan.varies(group[0].buffer)
        across = varies and scope.lane is None and all(place.interleaved for place in places)
        along = not across and runs_along_rows(scope, variables[-1], roots)

        def nest(outer: Scope, rest: Sequence[Expr]) -> None:
            if not rest:
                self._write(outer, group, places)
                return
            if along and len(rest) == 1:
                turns = self._each_vector(outer, rest[0], roots)
            else:
                unroll = ELEMENTS_A_TURN if across and len(rest) == 1 else 1
                turns = self._each_index(outer, rest[0], roots, unroll)
            for inner in turns:
                nest(inner, rest[1:])

        for one in self._each_lane(scope, roots, varies) if along else [scope]:
            nest(one, variables)

    def _write(self, scope: Scope, group: list[Assignment], places: list[Place]) -> None:
        code = self.code
        self.values(scope, values_of(group))
        for assignment, place in zip(group, places, strict=True):
            across = scope.lane is None and self.plan.varies(assignment.buffer)
            lanes = self.plan.lanes if across else scope.width
            for index, expr in assignment.elements:
                at = self.values(scope, index)
                at = [*at[:-1], scope.first] if scope.span is not None else at
                value = code.splat(scope.known[expr], lanes)
                if across and not place.interleaved:
                    for lane in range(lanes):
                        code.store(code.extract(value, lane), self.memory.address(place, lane, at))
                elif scope.width > 1 and place.interleaved:
                    for step, part in enumerate(code.scalars(value, scope.count)):
                        spot = [*at[:-1], code.binary("add", scope.first, step)]
                        code.store(part, self.memory.address(place, scope.lane or 0, spot))
                else:
                    # LLVM would take these into registers, and then spill each more than once.
                    pinned = across and self.plan.side_by_side and assignment.buffer.wide
                    address = self.memory.address(place, scope.lane or 0, at)
                    code.store(value, address, pinned=pinned)

    def _patch(self, scope: Scope, fill: Assignment) -> None:
        """Change some elements of a temporary, one after another."""
        roots = [expr for patch in fill.patches for expr in patch.exprs]

        def nest(outer: Scope, patch: Patch, rest: Sequence[Expr]) -> None:
            if not rest:
                self._change(outer, fill.buffer, patch)
                return
            loop = self._each_vector if len(rest) == 1 else self._each_index
            for inner in loop(outer, rest[0], patch.exprs):
                nest(inner, patch, rest[1:])

        apart = any(p.over or any(map(self.plan.varies, p.index)) for p in fill.patches)
        apart = roots and (apart or not self.memory.interleaves(fill.buffer))
        for one in (
            self._each_lane(scope, roots, self.plan.varies(fill.buffer)) if apart else [scope]
        ):
            for patch in fill.patches:
                nest(one, patch, patch.over)

    def _change(self, scope: Scope, buffer: Buffer, patch: Patch) -> None:
        code, dtype, place = self.code, buffer.dtype, self.memory.place(buffer)
        *index, value, lands = self.values(scope, patch.exprs)
        whole_rows = scope.span is patch.index[-1] and patch.index[-1].param == buffer.shape[-1]
        if scope.lane is None:
            changes = [(*index, code.splat(value, self.plan.lanes), lands)]
        elif whole_rows and not place.interleaved and all(i.lanes == 1 for i in index[:-1]):
            changes = [(*index[:-1], scope.first, code.splat(value, scope.width), lands)]
        else:
            changes = zip(
                *(code.scalars(x, scope.count) for x in (*index, value, lands)), strict=True
            )
        for *at, new, applies in changes:
            address = self.memory.address(place, scope.lane or 0, at)
            old = code.load(address, new.kind, new.lanes)
            if patch.combine:
                new = arithmetic.apply(code, patch.combine, dtype, dtype, old, new)
            code.store(code.select(applies, new, old), address)


def _read_later(
    scope: Scope, schedule: Schedule, assignment: Assignment, groups: list[list[Assignment]]
) -> bool:
    """Whether writing in place, in the first group's loops, would spoil a read still to come."""
    own = assignment.elements[0][0]
    return any(
        expr.op == "load"
        and schedule.home(expr.param) is assignment.buffer
        and (number or expr.args != own)
        for number, group in enumerate(groups)
        for expr in in_loop(scope, values_of(group))
    )
