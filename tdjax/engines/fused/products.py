"""Multiplying the vectors of a task's runs by one matrix, all at once.

Run by run, each multiply-add loads its own piece of the matrix, which seldom stays in the cache.
With the vectors transposed, so that a register holds one element of every run, a piece serves all.
"""

from typing import TYPE_CHECKING, NamedTuple

from tdjax.engines.fused import arithmetic
from tdjax.engines.fused.code import Value, constant, kind_of, size_of
from tdjax.engines.fused.expressions import Assignment, Buffer, Expr

if TYPE_CHECKING:
    from tdjax.engines.fused.memory import Memory, Place

# A shorter vector, or fewer runs, do not repay the two transpositions.
_SHORTEST, _FEWEST_RUNS = 65, 4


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


def multiply(memory: "Memory", fill: Assignment, target: "Place") -> bool:
    """Fill a temporary in this way if it suits, and say whether it did."""
    code, plan, product = memory.code, memory.plan, as_product(fill)
    if not product or plan.lanes < _FEWEST_RUNS or plan.varies(product.matrix):
        return False
    vector, matrix, triangular = product
    (terms, length), kind = matrix.shape, kind_of(vector.dtype)
    lanes, width = min(plan.lanes, plan.width), plan.width
    if not plan.varies(vector) or memory.interleaves(vector) or length < width:
        return False
    source, table = memory.place(vector), memory.place(matrix, rows=True)
    stride = lanes * size_of(kind)
    columns = memory.reserve(vector, interleaved=False).base(0)

    def add_term(cells: list[Value], j: Value, first: Value) -> None:
        factor = code.load(code.offset(columns, j, stride), kind, lanes)
        for i, cell in enumerate(cells):
            at = memory.address(table, 0, [j, code.binary("add", first, i)])
            pair = factor, code.load(at, kind, fixed=True)
            before = code.load(cell, kind, lanes)
            code.store(
                arithmetic.apply(code, "fma", vector.dtype, vector.dtype, before, *pair), cell
            )

    def block(runs: list[Value], first: Value, diagonal: int) -> None:
        """Compute one register of each run's result. `diagonal` terms reach only a part of it."""
        cells = [code.variable(constant(0, kind, lanes)) for _ in range(width)]
        for j in range(diagonal):
            add_term(cells[: j + 1], code.binary("add", first, j), first)
        with code.loop(terms, code.binary("add", first, diagonal) if triangular else 0) as j:
            add_term(cells, j, first)
        rows = code.transpose([code.load(cell, kind, lanes) for cell in cells])
        for run, row in zip(runs, rows, strict=True):
            code.store(row, memory.address(target, run, [first]))

    with code.loop(plan.lanes, step=lanes) as lane:
        runs = [code.binary("add", lane, number) for number in range(lanes)]
        with code.loop(terms, step=width) as first:
            rows = [code.load(memory.address(source, run, [first]), kind, width) for run in runs]
            for j, column in enumerate(code.transpose(rows)):
                code.store(column, code.offset(columns, code.binary("add", first, j), stride))
        whole = min(length, terms - terms % width) if triangular else length
        with code.loop(whole, step=width) as first:
            block(runs, first, width * triangular)
        for start in range(-(-whole // width) * width, length, width):
            block(runs, constant(start), max(terms - start, 0))
    return True
