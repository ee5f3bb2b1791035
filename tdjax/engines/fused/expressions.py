"""Scalar expressions over buffers and loop variables: what a jaxpr is lowered to.

An array is a function from indices to an expression, so broadcasts, reshapes and slices cost
nothing, and equal expressions are one object.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

INDEX, BOOL = np.dtype(np.int32), np.dtype(bool)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Unsupported(Exception):
    """The program cannot be lowered. The message says why."""


@dataclass(eq=False, repr=False, slots=True)
class Expr:
    """One scalar.

    `op` is an arithmetic operation on `args`, or else: "const" (`param` is the value); "var" (a
    loop variable that counts to `param`); "load" (from the buffer `param` at the indices `args`);
    "reduce" (of `args[0]`, where `param` is an operation and a variable); "prefetch" (it is
    `args[1]`, and row `args[0]` of the table `param` is needed soon); or "unsupported".

    Attributes:
        free: The loop variables that it depends on.
        reads: The program's inputs that can affect it.
        bounds: The range of its values, unless it is real.
    """

    op: str
    dtype: np.dtype
    args: tuple["Expr", ...]
    param: Any
    free: frozenset["Expr"]
    reads: frozenset[int]
    bounds: tuple[int, int] | None = None


@dataclass(eq=False, repr=False)
class Buffer:
    """An array in memory, without axes of length 1.

    Attributes:
        source: Which of the program's inputs it is, or the array if it is a constant.
        fill: How to compute it, if it is a temporary.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    reads: frozenset[int]
    wide: bool
    source: int | np.ndarray | None = None
    fill: "Assignment | None" = None

    @property
    def nbytes(self) -> int:
        """Of one run's array, without padding."""
        return math.prod(self.shape) * self.dtype.itemsize


Index = tuple[Expr, ...]


class Patch(NamedTuple):
    """A change to the element at `index`, for each value of the loop variables `over`.

    Where `lands` holds, `value` is combined with the element by the operation `combine`, or
    replaces it if that is None.
    """

    index: Index
    value: Expr
    lands: Expr
    combine: str | None
    over: Index

    @property
    def exprs(self) -> Index:
        return (*self.index, self.value, self.lands)


class Guard(NamedTuple):
    """What it guards is needed only if, in some lane, `condition` equals `holds`."""

    condition: Expr
    holds: bool


@dataclass(eq=False, repr=False)
class Assignment:
    """New contents for a buffer, as (indices, value) pairs.

    A narrow buffer has a pair for each element; a wide one has one pair, over loop variables.
    The `patches` of a temporary are applied after those, in order.
    """

    buffer: Buffer
    elements: list[tuple[Index, Expr]]
    patches: list[Patch] = field(default_factory=list)

    @property
    def exprs(self) -> list[Expr]:
        """All that it needs to know."""
        patched = (expr for patch in self.patches for expr in patch.exprs)
        return [*(value for _, value in self.elements), *patched]


@dataclass(eq=False, repr=False, kw_only=True)
class Loop(Assignment):
    """A loop: `start`, and then `body` for as long as `test` sets `buffer` in any lane.

    Attributes:
        results: For each temporary that it fills, the buffer which the loop itself works on.
    """

    start: list[Assignment]
    test: Assignment
    body: list[Assignment]
    results: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def exprs(self) -> list[Expr]:
        return values_of(self.start)


class Tensor:
    """An array, as the expression for the element at any indices."""

    def __init__(self, shape: Sequence[int], dtype: Any, at: Callable[[Index], Expr]) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.at = functools.cache(at)
        self.stored: Tensor | None = None

    @classmethod
    def of(cls, expr: Expr) -> "Tensor":
        """A scalar."""
        return cls((), expr.dtype, lambda _: expr)


def require_dtype(dtype: Any) -> None:
    """Refuse what is not a boolean, an integer, a float32 or a float64."""
    integer = isinstance(dtype, np.dtype) and dtype.kind in "biu"
    if not (integer or str(dtype) in ("float32", "float64")):
        raise Unsupported(f"it computes in {dtype}")


def require_supported(assignments: Iterable[Assignment]) -> None:
    """Raise Unsupported if some assignments need a value that could not be lowered."""
    for expr in everything_under(assignments):
        if expr.op == "unsupported":
            raise Unsupported(expr.param)


def walk[Node](
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = operator.attrgetter("args")
) -> Iterator[Node]:
    """Each expression under `roots` once, after its children."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(list(children(expr))))


def values_of(assignments: Iterable[Assignment]) -> list[Expr]:
    """The expressions that some assignments write."""
    return [value for assignment in assignments for _, value in assignment.elements]


def source_of_copy(assignment: Assignment) -> Buffer | None:
    """The buffer that an assignment's elements copy, if they do nothing else."""
    sources = {
        value.param if value.op == "load" and value.args == index else None
        for index, value in assignment.elements
    }
    source = sources.pop() if len(sources) == 1 else None
    return source if source and source.shape == assignment.buffer.shape else None


def guarded_cases(expr: Expr) -> list[tuple[Guard, Expr]]:
    """The two cases of a choice; none of any other expression."""
    if expr.op != "select":
        return []
    condition, chosen, otherwise = expr.args
    return [(Guard(condition, True), chosen), (Guard(condition, False), otherwise)]


def unless_copied(assignment: Assignment) -> dict[Buffer, Guard]:
    """The buffers that a wide assignment may only copy, each with when it does anything else."""
    if not (assignment.buffer.wide and assignment.elements):
        return {}
    ((index, value),) = assignment.elements
    return {
        source: guard._replace(holds=not guard.holds)
        for guard, case in guarded_cases(value)
        if not guard.condition.free
        and (source := source_of_copy(Assignment(assignment.buffer, [(index, case)])))
    }


def needs(expr: Expr) -> Index:
    """An expression's operands and, if it reads a temporary, the expressions that fill that."""
    fill = expr.param.fill if expr.op == "load" else None
    return (*(fill.exprs if fill else ()), *expr.args)


def everything_under(assignments: Iterable[Assignment]) -> Iterator[Expr]:
    """Every expression that some assignments need, those that fill temporaries included."""
    return walk(values_of(assignments), needs)
