"""Where in a kernel's loops and branches the code being written stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tdjax.engines.fused.code import Value, constant
from tdjax.engines.fused.expressions import Buffer, Expr, Guard, walk
from tdjax.engines.fused.memory import Lane


@dataclass(frozen=True)
class Scope:
    """A position in the loop nest, and the values that are known there.

    Attributes:
        lane: The one run being computed, or None for all of them.
        bound: The loop variables in force.
        span: The loop variable that runs along vectors of `width` lanes from `first`, of which
            `count` are inside the array.
        soon: The tables, and the rows of them, that a loop along this run's rows should fetch into
            the cache for a later run.
        passed: The guards that have been branched on.
    """

    known: dict[Expr, Value]
    lane: Lane | None
    bound: frozenset[Expr] = frozenset()
    span: Expr | None = None
    first: Value = constant(0, "i32")
    width: int = 1
    count: int = 1
    soon: Sequence[tuple[Buffer, Value]] = ()
    passed: frozenset[Guard] = frozenset()

    def within(self, var: Expr, index: Value) -> "Scope":
        """The scope of one turn of a loop over single elements."""
        return replace(self, known=self.known | {var: index}, bound=self.bound | {var})

    def past(self, guard: Guard) -> "Scope":
        """The scope inside a branch."""
        return replace(self, known=dict(self.known), passed=self.passed | {guard})


def in_loop(scope: Scope, roots: Sequence[Expr]) -> list[Expr]:
    """The parts of `roots` that cannot be computed before a loop that starts in `scope`."""
    under = walk(roots, lambda expr: () if expr.free <= scope.bound else expr.args)
    return [expr for expr in under if not expr.free <= scope.bound]


def runs_along_rows(scope: Scope, var: Expr, roots: Sequence[Expr]) -> bool:
    """Whether vectors should run along `var`, rather than along a reduction inside it."""
    inside = in_loop(scope, roots)
    inner = {expr.param[1] for expr in inside if expr.op == "reduce"}
    matrices = (expr for expr in inside if expr.op == "load" and var in expr.free)
    return not any(expr.args and expr.args[-1] in inner for expr in matrices)
