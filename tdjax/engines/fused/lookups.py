"""Reading a table at a different index in each lane, faster than a hardware gather."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from tdjax.engines.fused.code import Value, constant, kind_of, size_of
from tdjax.engines.fused.expressions import Expr
from tdjax.engines.fused.memory import Memory, c_strides
from tdjax.engines.fused.operands import Packed, Table
from tdjax.engines.fused.plan import Plan, power_of_two

_MAX_ROW_BYTES, _MAX_ROWS = 64, 2**29  # So 32 bits can count the 8-byte words of a table.
# A load can put this much into any part of a register, which spares the costly shuffles.
_PIECE_BYTES = 16


def moving_axis(load: Expr) -> int | None:
    """The axis of a load from an input whose index alone is not a constant, if there is one."""
    axes = [axis for axis, index in enumerate(load.args) if index.op != "const"]
    return axes[0] if len(axes) == 1 and load.param.source is not None else None


def packs(plan: Plan, expressions: Iterable[Expr]) -> dict[Expr, list[Expr]]:
    """For each load that is best read from a packed row, the loads in that row, in order."""
    groups = defaultdict(list)
    for expr in expressions:
        if expr.op != "load" or expr.free or (axis := moving_axis(expr)) is None:
            continue
        table, index = expr.param, expr.args[axis]
        if plan.striped and len(table.shape) == 2:
            continue
        as_vector = plan.can_permute(table, axis) if plan.varies(index) else plan.varies(table)
        fits = table.dtype.itemsize >= 4 and table.shape[axis] <= _MAX_ROWS
        # An index that reads no input counts through a log, which is read once and in order.
        if not as_vector and fits and index.reads:
            # Tables that are swept differently stay apart, or their copy would span both sweeps.
            swept = frozenset().union(*(plan.axes[i] for i in table.reads))
            groups[index, table.shape[axis], swept].append(expr)
    found = {}
    for loads in groups.values():
        rows: list[list[Expr]] = [[]]
        for load in sorted(loads, key=lambda load: -load.dtype.itemsize):
            if sum(member.dtype.itemsize for member in [*rows[-1], load]) > _MAX_ROW_BYTES:
                rows.append([])
            rows[-1].append(load)
        found |= {load: row for row in rows if len(row) > 1 for load in row}
    return found


def read_packed(memory: Memory, row: list[Expr], index: Value) -> list[Value]:
    """Load each lane's row whole, and transpose the rows into one vector a column."""
    code = memory.code
    packed = Packed(
        tuple(
            (load.param, tuple(i.param if i.op == "const" else None for i in load.args))
            for load in row
        )
    )
    base = memory.pointers(packed, memory.plan.varies(row[0].param))
    # An address can hold a factor of 8 for nothing. The rest is taken in all the lanes at once.
    words = code.scalars(code.binary("mul", index, packed.row_bytes // 8))
    starts = [code.offset(base(lane), word, 8) for lane, word in enumerate(words)]
    fields = [(packed.offset(number), kind_of(load.dtype)) for number, load in enumerate(row)]
    if index.lanes == 1:
        return [code.load(code.offset(starts[0], at), kind, fixed=True) for at, kind in fields]
    piece = min(packed.row_bytes, _PIECE_BYTES)

    @functools.cache
    def columns(first: int, size: int) -> list[Value]:
        places = (code.offset(start, first) for start in starts)
        return code.transpose(
            [code.load(p, f"i{8 * size}", piece // size, fixed=True) for p in places]
        )

    def field(at: int, kind: str) -> Value:
        size = size_of(kind)
        return code.cast("bitcast", columns(at - at % piece, size)[at % piece // size], kind)

    return [field(at, kind) for at, kind in fields]


def read_permuted(memory: Memory, load: Expr, axis: int, index: Value) -> Value:
    """Look a column up in registers, with AVX-512's one- and two-source permutes."""
    code, buffer = memory.code, load.param
    kind, itemsize = kind_of(buffer.dtype), buffer.dtype.itemsize
    lanes, size = 64 // itemsize, buffer.shape[axis]
    length = max(lanes, power_of_two(size))
    others = [a for a in range(len(buffer.shape)) if a != axis]
    strides = c_strides([*(buffer.shape[a] for a in others), length], itemsize)
    start = sum(load.args[a].param * stride for a, stride in zip(others, strides, strict=False))
    base = memory.pointers(Table(buffer, axis, length), varies=False)(0)
    name = {"double": "df", "float": "sf", "i64": "di", "i32": "si"}[kind]
    two_name = {"double": "pd", "float": "ps", "i64": "q", "i32": "d"}[kind]

    def register(first: int) -> Value:
        return code.load(code.offset(base, start + first * itemsize), kind, lanes, fixed=True)

    def among(first: int, count: int, picks: Value) -> Value:
        if count == lanes:
            return code.call(
                f"llvm.x86.avx512.permvar.{name}.512", kind, lanes, register(first), picks
            )
        if first + count // 2 >= size:
            return among(first, count // 2, picks)
        if count == 2 * lanes:
            sources = register(first), picks, register(first + lanes)
            return code.call(f"llvm.x86.avx512.vpermi2var.{two_name}.512", kind, lanes, *sources)
        upper = code.binary(
            "icmp ne", code.binary("and", picks, count // 2), constant(0, picks.kind)
        )
        return code.select(upper, *(among(first + i, count // 2, picks) for i in (count // 2, 0)))

    results = []
    for part in code.split(index, lanes):
        picks = code.cast("zext", part, f"i{8 * itemsize}")
        picks = code.shuffle([picks], [i if i < part.lanes else part.lanes for i in range(lanes)])
        results.append(code.shuffle([among(0, length, picks)], range(part.lanes)))
    return code.join(results)
