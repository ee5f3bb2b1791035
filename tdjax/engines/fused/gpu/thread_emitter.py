"""The code of one GPU thread: its loop over steps, and how it works with its run's other lanes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tdjax.engines.fused import arithmetic
from tdjax.engines.fused.code import Value, constant, kind_of, size_of
from tdjax.engines.fused.emitter import Emitter
from tdjax.engines.fused.expressions import Assignment, Expr, everything_under
from tdjax.engines.fused.gpu.spreading import Shared
from tdjax.engines.fused.gpu.thread_memory import ThreadMemory
from tdjax.engines.fused.lowering import Lowered
from tdjax.engines.fused.memory import Place
from tdjax.engines.fused.pipelining import Pipelined
from tdjax.engines.fused.scope import Scope

_WHOLE_WARP = constant(-1, "i32")


class Steps(NamedTuple):
    """How a thread takes a stretch of steps, beyond `Lowered.step`.

    Attributes:
        primes: What to assign before the stretch, one list after another.
        unrolled: A step to take `count` times in a row after its own prime, while more are left.
        count: 0 if there is no such step.
    """

    primes: list[list[Assignment]]
    unrolled: Pipelined
    count: int


class ThreadEmitter(Emitter):
    """Writes the code of one thread.

    Every branch or loop around a shuffle or a barrier depends on the kernel's arguments alone, so
    all the threads of a block reach each one together.

    Args:
        by_value: The inputs that are parameters of the kernel, and so take no register.
    """

    def __init__(self, memory: ThreadMemory, steps: Steps, by_value: Sequence[int]) -> None:
        super().__init__(memory)
        self.by_value = by_value
        self.thread, self.seat, self.steps = memory, memory.seat, steps
        self.sums: dict[Expr, list[Expr]] = {}

    def advance(self, lowered: Lowered, steps: Value) -> None:
        code, count = self.code, self.steps.count
        if self.seat.deal.lanes > 1:
            # Threads that repeat one another's work must all have read the carry before any
            # writes it back.
            code.call("llvm.nvvm.barrier0", "void", 1)
        self.thread.forget(steps)
        with code.when(code.binary("icmp sgt", steps, 0)):
            for prime in self.steps.primes:
                self.run(prime)
            if count:
                # With a last step still to come, LLVM drops from this loop what no step reads.
                before_last = code.binary("sub", steps, 1)
                with code.loop(code.binary("udiv", before_last, count)):
                    self.run(self.steps.unrolled.prime)
                    for _ in range(count):
                        self.run(self.steps.unrolled.step)
                steps = code.binary("add", code.binary("urem", before_last, count), 1)
            super().advance(lowered, steps)

    def run(self, assignments: Sequence[Assignment]) -> None:
        self.sums = defaultdict(list)
        for expr in everything_under(assignments):
            if expr.op == "reduce":
                self.sums[expr.param[1]].append(expr)
        super().run(assignments)

    def _load(self, scope: Scope, expr: Expr) -> Value:
        source, code, kind = expr.param.source, self.code, kind_of(expr.dtype)
        if not isinstance(source, int) or source not in self.by_value:
            return super()._load(scope, expr)
        bits = code.cast("trunc", Value(f"%input{source}", "i64"), f"i{8 * size_of(kind)}")
        return code.cast("bitcast", bits, kind)

    def _apply(self, scope: Scope, expr: Expr) -> Value:
        if expr.op == "lane":
            return self.thread.lane
        if expr.op == "select" and all(arg.op == "load" for arg in expr.args[1:]):
            # LLVM would choose between the addresses, and so make one load wait for another.
            condition, *cases = (scope.known[arg] for arg in expr.args)
            return self.code.select(
                condition, *(self.code.emit(f"freeze {c}", c.kind) for c in cases)
            )
        if expr.op != "across":
            return super()._apply(scope, expr)
        # Both lanes of a pair combine the same two values, so all lanes end with the same bits.
        value = scope.known[expr.args[0]]
        for power in range(self.seat.deal.lanes.bit_length() - 1):
            other = self._shuffle(value, 1 << power)
            value = arithmetic.apply(self.code, expr.param, expr.dtype, expr.dtype, value, other)
        return value

    def _shuffle(self, value: Value, distance: int) -> Value:
        """The value in the lane whose number differs from this one's by the bit `distance`."""
        code, count = self.code, max(size_of(value.kind) // 4, 1)
        whole = size_of(value.kind) >= 4
        words = code.cast("bitcast" if whole else "zext", value, "i32", count)
        rest = constant(distance, "i32"), constant(31, "i32")
        theirs = [
            code.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", 1, _WHOLE_WARP, word, *rest)
            for word in code.scalars(words)
        ]
        return code.cast("bitcast" if whole else "trunc", code.join(theirs), value.kind, 1)

    def _write_wide(self, scope: Scope, group: list[Assignment], places: list[Place]) -> None:
        if not isinstance(group[0].buffer, Shared):
            return super()._write_wide(scope, group, places)
        self.values(scope, [value for _, value in group[0].elements])
        # The other lanes may still be reading what was there, and must then wait for these writes.
        self.code.call("llvm.nvvm.bar.warp.sync", "void", 1, _WHOLE_WARP)
        self._write(scope, group, places)
        self.code.call("llvm.nvvm.bar.warp.sync", "void", 1, _WHOLE_WARP)

    def _reduce(self, scope: Scope, expr: Expr) -> Value:
        """Take all the sums over one variable in one loop, which reads their common factor once."""
        code, (name, var) = self.code, expr.param
        sums = [e for e in self.sums.get(var, ()) if e.free <= scope.bound and e not in scope.known]
        if len(sums) < 2 or self.seat.deal.lanes == 1:
            return super()._reduce(scope, expr)
        kind, dtype = kind_of(expr.dtype), expr.dtype
        cells = [code.variable(constant(arithmetic.identity(name, dtype), kind)) for _ in sums]
        bodies = [total.args[0] for total in sums]
        for inner in self._each_index(scope, var, bodies):
            for body, cell in zip(bodies, cells, strict=True):
                fuses = (name, body.op, dtype.kind) == ("add", "mul", "f")
                terms = self.values(inner, body.args if fuses else [body])
                operation, before = "fma" if fuses else name, code.load(cell, kind)
                code.store(arithmetic.apply(code, operation, dtype, dtype, before, *terms), cell)
        scope.known.update(zip(sums, (code.load(cell, kind) for cell in cells), strict=True))
        return scope.known[expr]
