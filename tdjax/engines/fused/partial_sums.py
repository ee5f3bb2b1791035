"""The code of a reduction: partial results that take turns, and their folding into one."""

import itertools
from collections.abc import Callable, Sequence

from tdjax.engines.fused import arithmetic
from tdjax.engines.fused.code import Code, Value, constant, constants, kind_of
from tdjax.engines.fused.expressions import Expr
from tdjax.engines.fused.scope import Scope

Values = Callable[[Scope, Sequence[Expr]], list[Value]]
"""Emits what is needed to know some expressions."""


class Total:
    """A reduction under way, in `ways` partial results of `lanes` lanes that take turns."""

    def __init__(self, code: Code, values: Values, expr: Expr, lanes: int, ways: int) -> None:
        self.code, self.values, self.lanes = code, values, lanes
        (body,), (self.name, self.var), self.dtype = expr.args, expr.param, expr.dtype
        self.kind = kind_of(expr.dtype)
        # A term that is -0 outside a mask, as in a triangular matrix, leaves the sum as it is.
        masked = self.name == "add" and _is_masked(body)
        self.mask, term = body.args[:2] if masked else (None, body)
        product = (self.name, term.op, term.dtype.kind) == ("add", "mul", "f")
        self.factors = term.args if product and self.var in term.free else (term,)
        neutral = constant(arithmetic.identity(self.name, expr.dtype), self.kind, lanes)
        self.cells = [self.code.variable(neutral) for _ in range(ways)]
        self._turns = itertools.cycle(self.cells)

    def combine(self, total: Value, *factors: Value) -> Value:
        """A total with one more term, which may be given as two factors."""
        name = "fma" if len(factors) > 1 else self.name
        return arithmetic.apply(self.code, name, self.dtype, self.dtype, total, *factors)

    def take(self, scope: Scope) -> None:
        """Take in the term at one place in the loop."""
        code, cell = self.code, next(self._turns)
        factors = self.values(scope, self.factors)
        before = code.load(cell, self.kind, self.lanes)
        after = self.combine(before, *factors)
        if self.mask:
            after = code.select(self.values(scope, [self.mask])[0], after, before)
        if scope.span is self.var and scope.count < self.lanes:
            inside = constants([i < scope.count for i in range(self.lanes)], "i1")
            after = code.select(inside, after, before)
        code.store(after, cell)

    def result(self) -> Value:
        parts = [self.code.load(cell, self.kind, self.lanes) for cell in self.cells]
        while len(parts) > 1:
            parts = list(map(self.combine, parts[::2], parts[1::2]))
        return parts[0]


def _is_masked(term: Expr) -> bool:
    """Whether a term is a choice between a value that depends on the loop, and zero."""
    return (
        term.op == "select"
        and term.args[2].op == "const"
        and term.args[2].param == 0
        and bool(term.free)
    )


def fold_rows(code: Code, rows: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce each vector to one lane of the result, transposing on the way."""
    count, width = len(rows), rows[0].lanes
    for bit in (1 << power for power in range(width.bit_length() - 1)):
        if len(rows) == 1:
            rows = [combine(rows[0], code.shuffle(rows, [i ^ bit for i in range(width)]))]
            continue
        picks = [[(i ^ flip) + width * bool(i & bit) for i in range(width)] for flip in (0, bit)]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(*(code.shuffle(pair, pick) for pick in picks)) for pair in pairs]
    return code.shuffle([code.join(rows)], range(count)) if width > 1 else code.join(rows)
