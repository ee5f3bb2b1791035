"""Emitting expressions as vector code.

A narrow value is a vector with one run in each lane, or a scalar if it is the same in all of them.
A wide array is handled one run at a time, with vectors along its last axis.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tdjax.engines.fused import arithmetic, lookups
from tdjax.engines.fused.code import Value, constant, constants, kind_of, size_of
from tdjax.engines.fused.expressions import Buffer, Expr, Guard, walk
from tdjax.engines.fused.guards import Guards
from tdjax.engines.fused.memory import Lane, Memory, Place
from tdjax.engines.fused.partial_sums import Total, fold_rows
from tdjax.engines.fused.pipelining import drawn_rows
from tdjax.engines.fused.scope import Scope, in_loop, runs_along_rows

_MAX_UNROLLED_VECTORS = 8
_WAYS = 4
_MAX_UNROLLED_TERMS = 64
ELEMENTS_A_TURN, _MAX_UNROLLED_ELEMENTS = 4, 16
_LINE_BYTES, _BYTES_AHEAD = 64, 512


class Evaluator:
    """Writes the code that computes expressions, and the loops that they need."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.code, self.plan = memory, memory.code, memory.plan
        self.packs: dict[Expr, list[Expr]] = {}
        self.guards: Guards = {}

    def values(self, scope: Scope, roots: Sequence[Expr]) -> list[Value]:
        """Emit what is still needed to know `roots`."""
        known = scope.known

        def operands(expr: Expr) -> Sequence[Expr]:
            apart = expr in known or expr.op == "reduce" or self._next_guard(scope, expr)
            return () if apart else expr.args

        for expr in walk(roots, operands):
            if expr in known:
                continue
            if guard := self._next_guard(scope, expr):
                alike = [e for e in walk(roots, operands) if self._next_guard(scope, e) == guard]
                self._guarded(scope, guard, alike)
            elif expr.op == "const":
                known[expr] = constant(expr.param, kind_of(expr.dtype))
            elif expr.op == "reduce":
                known[expr] = self._reduce(scope, expr)
            elif expr.op == "load":
                known[expr] = self._load(scope, expr)
            else:
                known[expr] = self._apply(scope, expr)
        return [known[root] for root in roots]

    # Branching.

    def _next_guard(self, scope: Scope, expr: Expr) -> Guard | None:
        return next((g for g in self.guards.get(expr, ()) if g not in scope.passed), None)

    def _is_needed(self, scope: Scope, guard: Guard) -> Value:
        (flags,) = self.values(scope, [guard.condition])
        return self.code.any(flags if guard.holds else self.code.binary("xor", flags, True))

    def _guarded(self, scope: Scope, guard: Guard, roots: Sequence[Expr]) -> None:
        """Emit `roots` behind a branch, and before it whatever they share with other work."""

        def is_shared(expr: Expr) -> bool:
            return expr.free <= scope.bound and guard not in self.guards.get(expr, ())

        under = list(walk(roots, lambda e: () if e in scope.known or is_shared(e) else e.args))
        self.values(scope, list(filter(is_shared, under)))
        needed = self._is_needed(scope, guard)
        inner, own = scope.past(guard), []

        def compute() -> list[Value]:
            self.values(inner, roots)
            own.extend(e for e in under if e in inner.known and e not in scope.known)
            return [inner.known[expr] for expr in own]

        results = self.code.computed_when(needed, compute)
        scope.known.update(zip(own, results, strict=True))

    def _apply(self, scope: Scope, expr: Expr) -> Value:
        args = [scope.known[arg] for arg in expr.args]
        if expr.op == "prefetch":
            table = self.memory.place(expr.param, rows=True)
            self.code.prefetch(self.memory.address(table, scope.lane or 0, [args[0], scope.first]))
            return args[1]
        return arithmetic.apply(self.code, expr.op, expr.args[-1].dtype, expr.dtype, *args)

    def _hoist(self, scope: Scope, roots: Sequence[Expr]) -> list[Expr]:
        """Before a loop, emit the parts of `roots` that do not depend on it; return those."""
        under = walk(roots, lambda expr: () if expr.free <= scope.bound else expr.args)
        ready = [expr for expr in under if expr.free <= scope.bound]
        self.values(scope, ready)
        return ready

    def _across_runs(self, scope: Scope, total: Expr) -> bool:
        """Whether a reduction reads whole vectors if it keeps a run in each lane."""
        plan, inside = self.plan, in_loop(scope, total.args)
        loads = [expr for expr in inside if expr.op == "load" and plan.varies(expr)]
        if scope.lane is not None or any(plan.varies(i) for load in loads for i in load.args):
            return False
        state = [load.param for load in loads if load.param.source is None]
        staged = all(plan.can_stage(load.param) for load in loads if load.param.source is not None)
        return staged and any(b.wide for b in state) and all(map(self.memory.interleaves, state))

    # Loops. Each is a generator that yields inside the code of its body.

    def _each_lane(self, scope: Scope, roots: Sequence[Expr], varies: bool) -> Iterator[Scope]:
        ready, code = self._hoist(scope, roots), self.code
        if scope.lane is not None or not varies:
            yield replace(scope, known=dict(scope.known), lane=scope.lane or 0)
            return
        cells = {e: code.variable(scope.known[e]) for e in ready if scope.known[e].lanes > 1}
        with self.memory.each_lane() as lane:
            known = dict(scope.known)
            for expr, cell in cells.items():
                kind = known[expr].kind
                known[expr] = code.load(code.offset(cell, lane, size_of(kind)), kind)
            # A row that only one case of a choice reads may not have been worked out.
            rows = drawn_rows(e for e in in_loop(scope, roots) if not self._next_guard(scope, e))
            soon = [self._later_row(table, cells[row], lane) for table, row in rows if row in cells]
            yield replace(scope, known=known, lane=lane, soon=soon)

    def _later_row(self, table: Buffer, indices: Value, lane: Lane) -> tuple[Buffer, Value]:
        """Where the row of a lane soon to come starts. `indices` points to every lane's."""
        code, lanes, place = self.code, self.plan.lanes, self.memory.place(table, rows=True)
        ahead = min(-(-_BYTES_AHEAD // place.strides[0]), lanes // 2)
        later = code.binary("and", code.binary("add", constant(ahead), lane), lanes - 1)
        row = code.load(code.offset(indices, later, 4), "i32")
        return table, self.memory.address(place, later, [row, constant(0)])

    def _each_index(
        self, scope: Scope, var: Expr, roots: Sequence[Expr], unroll: int = 1
    ) -> Iterator[Scope]:
        self._hoist(scope, roots)
        code, size, at = self.code, var.param, functools.partial(scope.within, var)
        short = size <= unroll or (scope.span is not None and size <= _MAX_UNROLLED_VECTORS)
        looped = 0 if short else size - size % unroll
        if looped:
            with code.loop(looped, step=unroll) as index:
                for way in range(unroll):
                    yield at(code.cast("trunc", code.binary("add", index, way), "i32"))
        yield from (at(constant(index, "i32")) for index in range(looped, size))

    def _each_vector(self, scope: Scope, var: Expr, roots: Sequence[Expr]) -> Iterator[Scope]:
        self._hoist(scope, roots)
        code, size = self.code, var.param
        width = self.plan.vector_length(size)

        def at(start: Value, offset: int, count: int) -> Scope:
            first = code.cast("trunc", code.binary("add", start, offset), "i32")
            for table, row in scope.soon:
                if table.shape[1] == size and offset * table.dtype.itemsize % _LINE_BYTES == 0:
                    code.prefetch(code.offset(row, first, table.dtype.itemsize))
            known = scope.known | {var: code.binary("add", first, constants(range(width)))}
            bound = scope.bound | {var}
            return Scope(known, scope.lane, bound, var, first, width, count, passed=scope.passed)

        def together(scopes: list[Scope]) -> list[Scope]:
            """Take a matrix's products for several vectors at once, to read each factor once."""
            for expr in in_loop(scope, roots) if len(scopes) > 1 else ():
                plain = expr.op == "reduce" and not self._next_guard(scope, expr)
                if plain and expr.free <= scopes[0].bound:
                    for inner, total in zip(scopes, self._in_turn(scopes, expr), strict=True):
                        inner.known[expr] = total
            return scopes

        looped = size - size % (_WAYS * width) if size > _MAX_UNROLLED_VECTORS * width else 0
        if looped:
            with code.loop(looped, step=_WAYS * width) as index:
                yield from together([at(index, way * width, width) for way in range(_WAYS)])
        rest = range(looped, size, width)
        yield from together([at(constant(0), i, min(width, size - i)) for i in rest])

    # Reading.

    def _load(self, scope: Scope, expr: Expr) -> Value:
        code, memory, plan, buffer = self.code, self.memory, self.plan, expr.param
        index, kind = [scope.known[arg] for arg in expr.args], kind_of(expr.dtype)
        axis = lookups.moving_axis(expr)
        if expr in self.packs and axis is not None:
            row = self.packs[expr]
            scope.known.update(zip(row, lookups.read_packed(memory, row, index[axis]), strict=True))
            return scope.known[expr]

        def read(place: Place, lane: Lane, at: Sequence[Value], lanes: int = 1) -> Value:
            return code.load(memory.address(place, lane, at), kind, lanes, fixed=place.fixed)

        lanes = max((position.lanes for position in index), default=1)
        if scope.lane is not None:
            along = expr.args[-1:] == (scope.span,) and all(i.lanes == 1 for i in index[:-1])
            if along and (buffer.source is not None or not memory.interleaves(buffer)):
                place = memory.place(buffer, rows=True)
                return read(place, scope.lane, [*index[:-1], scope.first], scope.width)
            owners = [scope.lane] * min(lanes, scope.count)
        elif lanes == 1 and not plan.varies(buffer):
            owners = [0]
        elif lanes == 1 and buffer.source is None and memory.interleaves(buffer):
            return read(memory.place(buffer), 0, index, plan.lanes)
        elif lanes == 1 and buffer.source is not None and plan.can_stage(buffer):
            return read(memory.staged(buffer), 0, index, plan.lanes)
        elif axis is not None and plan.can_permute(buffer, axis):
            return lookups.read_permuted(memory, expr, axis, index[axis])
        else:
            lanes = plan.lanes
            owners = list(range(lanes))
        place, columns = memory.place(buffer), [code.scalars(i, len(owners)) for i in index]
        parts = [read(place, lane, [c[i] for c in columns]) for i, lane in enumerate(owners)]
        return code.join(parts + parts[-1:] * (lanes - len(parts)))

    # Reducing.

    def _reduce(self, scope: Scope, expr: Expr) -> Value:
        (body,), var = expr.args, expr.param[1]
        along = scope.span is None and not self._across_runs(scope, expr)
        if self._is_side_by_side(scope, expr) or (along and runs_along_rows(scope, var, [body])):
            return self._in_one_loop(scope, [expr])[0]
        return self._in_turn([scope], expr)[0]

    def _is_side_by_side(self, scope: Scope, total: Expr) -> bool:
        return self.plan.side_by_side and scope.lane is None and self.plan.varies(total)

    def _in_turn(self, scopes: Sequence[Scope], expr: Expr) -> list[Value]:
        """Take a reduction one term at a time, in each of some scopes that differ only in place."""
        scope, (body,), var = scopes[0], expr.args, expr.param[1]
        across = self.plan.lanes if scope.lane is None and self.plan.varies(expr) else 1
        lanes = scope.width if scope.span in expr.free else across
        # Several sums hide the latency of each. Unrolled whole, a mask of indices folds away.
        long = scope.span in expr.free and var.param >= 2 * _WAYS and lanes > 1
        ways = 1 if not long else _WAYS if len(scopes) <= 2 else 2
        if self._across_runs(scope, expr):
            # Each register of runs is a chain of its own already.
            ways = _WAYS if lanes <= 2 * self.plan.width else 2
        totals = [Total(self.code, self.values, expr, lanes, ways) for _ in scopes]
        folds = long and (mask := totals[0].mask) and not mask.reads
        unroll = var.param if folds and var.param <= _MAX_UNROLLED_TERMS else ways
        for one in scopes[1:]:
            self._hoist(one, [body])
        for inner in self._each_index(scope, var, [body], unroll):
            for one, total in zip(scopes, totals, strict=True):
                total.take(one.within(var, inner.known[var]))
        return [total.result() for total in totals]

    def _in_one_loop(
        self,
        scope: Scope,
        sums: Sequence[Expr],
        others: Sequence[Expr] = (),
        write: Callable[[Scope], None] = lambda _: None,
    ) -> list[Value]:
        """Take reductions over one variable in one loop, in which `write` may use `others`."""
        code, plan, var = self.code, self.plan, sums[0].param[1]
        roots = [*(expr.args[0] for expr in sums), *others]

        def over(turns: Iterator[Scope], lanes: int, ways: int) -> list[Total]:
            totals = [Total(self.code, self.values, expr, lanes, ways) for expr in sums]
            for inner in turns:
                for total in totals:
                    total.take(inner)
                write(inner)
            return totals

        if self._is_side_by_side(scope, sums[0]):
            # Each register of runs is a chain already. Together they may take a quarter of all.
            ways = min(max((8 if plan.permutes else 4) // plan.registers, 1), _WAYS)
            unroll = var.param if var.param <= _MAX_UNROLLED_ELEMENTS else ELEMENTS_A_TURN
            totals = over(self._each_index(scope, var, roots, unroll), plan.lanes, ways)
            return [total.result() for total in totals]
        varies, width = plan.varies(sums[0]), plan.vector_length(var.param)
        across, vectors = plan.lanes if scope.lane is None and varies else 1, -(-var.param // width)
        ways = 1 if vectors <= 2 else 2 if vectors <= _MAX_UNROLLED_VECTORS else _WAYS
        partials = [code.allocate(across * width * e.dtype.itemsize) for e in sums]
        for one in self._each_lane(scope, roots, varies):
            totals = over(self._each_vector(one, var, roots), width, ways)
            for total, partial in zip(totals, partials, strict=True):
                lane = (one.lane or 0) if across > 1 else 0
                code.store(total.result(), code.offset(partial, lane, width * size_of(total.kind)))
        results = []
        for total, partial in zip(totals, partials, strict=True):
            stride = width * size_of(total.kind)
            rows = [
                code.load(code.offset(partial, i * stride), total.kind, width)
                for i in range(across)
            ]
            results.append(fold_rows(code, rows, total.combine))
        return results
