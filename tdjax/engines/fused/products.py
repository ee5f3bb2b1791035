"""Multiplying the vectors of a task's runs by one matrix, all at once.

Run by run, each multiply-add loads its own piece of the matrix, which seldom stays in the cache.
With the vectors transposed, so that a register holds one element of every run, a piece serves all.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tdjax.engines.fused import arithmetic
from tdjax.engines.fused.code import Value, constant, kind_of
from tdjax.engines.fused.expressions import Assignment, Buffer, Expr, walk

if TYPE_CHECKING:
    from tdjax.engines.fused.memory import Memory, Place
    from tdjax.engines.fused.plan import Plan

# A shorter vector, or fewer runs, do not repay the transposition.
_SHORTEST, _FEWEST_RUNS = 17, 4


class Product(NamedTuple):
    """The sum over j of vector[j] matrix[j, i]; if `triangular`, over j ≥ i alone."""

    vector: Buffer
    matrix: Buffer
    triangular: bool


def as_product(fill: Assignment) -> Product | None:
    """The product that fills a temporary, if it is one of a long vector and an input."""
    if not (fill.buffer.fill and fill.elements) or fill.patches:
        return None
    own, total = fill.elements[0]
    if len(own) != 1 or total.op != "reduce" or total.dtype.kind != "f":
        return None
    (term,), (name, var) = total.args, total.param
    if triangular := term.op == "select":
        mask, term, otherwise = term.args
        compared = tuple(map(_unconverted, mask.args))
        if (mask.op, compared, otherwise.op, otherwise.param) != ("le", (*own, var), "const", 0):
            return None
    loaded = {factor.args: factor.param for factor in term.args if factor.op == "load"}
    vector, matrix = loaded.get((var,)), loaded.get((var, *own))
    if (name, term.op) != ("add", "mul") or not vector or not matrix or var.param < _SHORTEST:
        return None
    fits = vector.wide and vector.source is None and matrix.source is not None
    whole = (vector.shape, matrix.shape) == ((var.param,), (var.param, own[0].param))
    return Product(vector, matrix, triangular) if fits and whole else None


def _unconverted(index: Expr) -> Expr:
    widened = index.op == "convert" and index.dtype.kind in "iu" and index.dtype.itemsize >= 4
    return index.args[0] if widened else index


def summed_products(plan: "Plan", exprs: Sequence[Expr]) -> set[Buffer]:
    """The products that only sums read, which need not be transposed back."""
    loads = (expr.param for expr in exprs if expr.op == "load" and expr.param.fill)
    found = {buffer for buffer in loads if _suited(plan, buffer.fill)}
    alone: set[Expr] = set()
    for total in (expr for expr in exprs if found and expr.op == "reduce"):
        inside = walk(total.args, lambda expr: expr.args if expr.free else ())
        state = [e for e in inside if e.free and e.op == "load" and e.param.source is None]
        alone.update(state if all(load.param in found for load in state) else ())
    return found - {expr.param for expr in exprs if expr.op == "load" and expr not in alone}


def _suited(plan: "Plan", fill: Assignment) -> Product | None:
    product = as_product(fill)
    if not product or plan.lanes < _FEWEST_RUNS or plan.varies(product.matrix):
        return None
    return product if plan.varies(product.vector) and fill.buffer.shape[0] >= plan.width else None


def multiply(memory: "Memory", fill: Assignment, target: "Place") -> bool:
    """Fill a temporary in this way if it suits, and say whether it did."""
    code, plan = memory.code, memory.plan
    if not (product := _suited(plan, fill)):
        return False
    vector, matrix, triangular = product
    (terms, length), kind = matrix.shape, kind_of(vector.dtype)
    # Two registers of runs share each load of the matrix, and their sums fill half the registers.
    lanes, outputs = min(plan.lanes, 2 * plan.width), 8 if plan.permutes else 4
    source, table = memory.place(vector), memory.place(matrix, rows=True)
    factors, sums = _columns(memory, vector, source), _columns(memory, fill.buffer, target)

    def add_term(cells: list[Value], lane: Value, j: Value, first: Value) -> None:
        factor = code.load(memory.address(factors, lane, [j]), kind, lanes)
        for i, cell in enumerate(cells):
            at = memory.address(table, 0, [j, code.binary("add", first, i)])
            pair = factor, code.load(at, kind, fixed=True)
            before = code.load(cell, kind, lanes)
            code.store(
                arithmetic.apply(code, "fma", vector.dtype, vector.dtype, before, *pair), cell
            )

    def block(lane: Value, first: Value, count: int, diagonal: int) -> None:
        """Compute `count` elements of each run's result. `diagonal` terms reach only some."""
        cells = [code.variable(constant(0, kind, lanes)) for _ in range(count)]
        for j in range(diagonal):
            add_term(cells[: j + 1], lane, code.binary("add", first, j), first)
        with code.loop(terms, code.binary("add", first, diagonal) if triangular else 0) as j:
            add_term(cells, lane, j, first)
        for i, cell in enumerate(cells):
            place = memory.address(sums, lane, [code.binary("add", first, i)])
            code.store(code.load(cell, kind, lanes), place)

    _transpose(memory, vector, source, factors, inward=True)
    with code.loop(plan.lanes, step=lanes) as lane:
        whole = (min(length, terms) if triangular else length) // outputs * outputs
        with code.loop(whole, step=outputs) as first:
            block(lane, first, outputs, outputs * triangular)
        for start in range(whole, length, outputs):
            diagonal = min(max(terms - start, 0), outputs) * triangular
            block(lane, constant(start), min(outputs, length - start), diagonal)
    _transpose(memory, fill.buffer, target, sums, inward=False)
    return True


def _columns(memory: "Memory", vector: Buffer, place: "Place") -> "Place":
    """Memory in which the runs' copies of each element of a vector are adjacent."""
    padded = dataclasses.replace(vector, shape=memory.plan.padded(vector.shape))
    return place if place.interleaved else memory.reserve(padded, interleaved=True)


def _transpose(
    memory: "Memory", vector: Buffer, rows: "Place", columns: "Place", inward: bool
) -> None:
    if rows is columns:
        return
    code, plan, kind = memory.code, memory.plan, kind_of(vector.dtype)
    lanes, width = min(plan.lanes, plan.width), plan.width
    with code.loop(plan.lanes, step=lanes) as lane, code.loop(vector.shape[0], step=width) as first:
        runs = [memory.address(rows, code.binary("add", lane, n), [first]) for n in range(lanes)]
        places = [
            memory.address(columns, lane, [code.binary("add", first, n)]) for n in range(width)
        ]
        sources, length, targets = (runs, width, places) if inward else (places, lanes, runs)
        parts = code.transpose([code.load(source, kind, length) for source in sources])
        for part, target in zip(parts, targets, strict=True):
            code.store(part, target)
