"""Making expressions: equal ones are shared, constants are folded, and long arrays are stored."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tdjax.engines.fused import bounds
from tdjax.engines.fused.expressions import (
    BOOL,
    COMPARISONS,
    INDEX,
    Assignment,
    Buffer,
    Expr,
    Index,
    Patch,
    Tensor,
    Unsupported,
    require_dtype,
    walk,
)

# Past this many elements an array is looped over, however short its axes.
_MAX_UNROLLED = 320
_MAX_EXPRESSIONS = 60_000

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "max": max,
    "min": min,
    "convert": int,
}


class Graph:
    """Makes expressions, sharing equal ones and folding integer constants.

    Args:
        limit: The longest axis that is unrolled. Longer ones become vector loops.
        varying: The inputs that differ among the lanes. An array that reads none of them has
            vectors along it even if it is short, as its lanes have nothing else to hold.
        patches: Whether long arrays are scattered to in memory, by a `Patch` for each update.

    Attributes:
        loops: Whether the function being lowered may hold a `Loop`.
    """

    def __init__(
        self, limit: int, varying: frozenset[int] = frozenset(), patches: bool = False
    ) -> None:
        self.limit, self.varying, self.patches = limit, varying, patches
        self.loops = False
        self._known: dict[Any, Expr] = {}

    def _make(self, op: str, dtype: Any, args: Index, param: Any = None, key: Any = None) -> Expr:
        dtype = np.dtype(dtype)
        key = (op, dtype, args, param if key is None else key)
        if key not in self._known:
            if len(self._known) > _MAX_EXPRESSIONS:
                raise Unsupported(f"it unrolls to over {_MAX_EXPRESSIONS:,} operations")
            free = frozenset().union(*(arg.free for arg in args))
            reads = frozenset().union(*(arg.reads for arg in args))
            self._known[key] = expr = Expr(op, dtype, args, param, free, reads)
            if dtype.kind in "biu":
                expr.bounds = _bounds(expr)
            if op == "var":
                expr.free = frozenset([expr])
            elif op == "reduce":
                expr.free -= {param[1]}
            elif op == "load":
                expr.reads |= param.reads
        return self._known[key]

    def const(self, value: Any, dtype: Any = INDEX) -> Expr:
        number = np.asarray(value).astype(dtype)
        return self._make("const", dtype, (), number.item(), number.tobytes())

    def var(self, size: int, role: Any = None) -> Expr:
        """A loop variable. Those of one size and `role` are the same; with no role it is new."""
        return self._make("var", INDEX, (), size, (size, object() if role is None else role))

    def unsupported(self, reason: str, dtype: Any) -> Expr:
        """A value that stops the lowering, but only if the results depend on it."""
        return self._make("unsupported", dtype, (), reason)

    def op(self, name: str, *operands: Expr | float, dtype: Any = None) -> Expr:
        """Apply an operation. Plain numbers take the dtype of the last operand that has one."""
        own = [operand.dtype for operand in operands if isinstance(operand, Expr)][-1]
        args = tuple(x if isinstance(x, Expr) else self.const(x, own) for x in operands)
        dtype = np.dtype(dtype or (BOOL if name in COMPARISONS else own))
        known: list[Any] = [arg.param if arg.op == "const" else None for arg in args]
        if name == "select" and known[0] is not None:
            return args[1] if known[0] else args[2]
        if name == "select" and args[1] is args[2]:
            return args[1]
        if name in ("convert", "bitcast") and own == dtype:
            return args[0]
        if name == "convert" and own.kind == dtype.kind == "f" and known[0] == 0:
            return self.const(known[0], dtype)
        if name == "convert" and dtype == BOOL:
            return self.op("ne", args[0], 0)
        if name == "mul" and 1 in known:
            return args[1 - known.index(1)]
        if own.kind == "f" and name in ("add", "sub") and "mul" in (args[0].op, args[1].op):
            return self._multiply_add(*args, subtract=name == "sub")
        if own.kind != "f":
            if None not in known and name in _FOLDS:
                # Python's integers are exact, and the conversion to `dtype` then wraps as JAX does.
                exact = _FOLDS[name](*known)
                return self.const(exact if dtype.kind == "f" else exact % 2**64, dtype)
            if name == "add" and 0 in known:
                return args[1 - known.index(0)]
            if name in ("div", "rem") and None not in known and min(known) >= 0 and known[1]:
                return self.const(divmod(*known)[name == "rem"], dtype)
            if name in ("eq", "ne") and args[0] is args[1]:
                return self.const(name == "eq", dtype)
            for low, high in (args, args[::-1]) if name in ("max", "min") else ():
                if low.bounds and high.bounds and low.bounds[1] <= high.bounds[0]:
                    return high if name == "max" else low
        result = self._make(name, dtype, args)
        only = result.bounds and result.bounds[0] == result.bounds[1]
        return self.const(result.bounds[0], dtype) if result.bounds and only else result

    def _multiply_add(self, a: Expr, b: Expr, subtract: bool) -> Expr:
        """Fuse here rather than leave it to LLVM, whose choice depends on the code around.

        The addend comes first, so that it is emitted first: a chain then holds fewer registers.
        """
        if a.op == "mul":
            return self.op("fma", self.op("neg", b) if subtract else b, *a.args)
        left, right = b.args
        return self.op("fma", a, self.op("neg", left) if subtract else left, right)

    def clamp(self, index: Expr, last: int) -> Expr:
        """An integer of any dtype as an index from 0 to `last`."""
        if last == 0:
            return self.const(0)
        if index.dtype.kind == "i":
            index = self.op("max", index, 0)
        if last < np.iinfo(index.dtype).max:
            index = self.op("min", index, last)
        return self.op("convert", index, dtype=INDEX)

    def is_wide(self, shape: Sequence[int]) -> bool:
        return max(shape, default=1) > self.limit or math.prod(shape) > _MAX_UNROLLED

    def is_shared(self, shape: Sequence[int], reads: Iterable[int]) -> bool:
        """Whether an array is the same in every lane, and long enough to fill much of a vector."""
        return bool(self.varying) and max(shape, default=1) > 3 and self.varying.isdisjoint(reads)

    def reads(self, tensor: Tensor) -> frozenset[int]:
        """The inputs that an array's first element reads, which is a guide to the others."""
        first = tuple(self.const(0) for _ in tensor.shape)
        return frozenset() if 0 in tensor.shape else tensor.at(first).reads

    def reduce(self, name: str, size: int, term: Callable[[Expr], Expr], loop: bool) -> Expr:
        """Combine `term(0)` to `term(size - 1)`, in a loop or unrolled."""
        if loop and size > 1:
            var = self.var(size)
            body = term(var)
            return self._make("reduce", body.dtype, (body,), (name, var))
        terms = [term(self.const(i)) for i in range(size)]
        # Chains fuse into multiply-adds; several of them keep the latency short.
        ways = 4 if size >= 8 else 2 if size >= 4 else 1
        combine = functools.partial(self.op, name)
        if name == "add" and size > 1:
            # JAX's sums start from 0, so that they are never -0. With a product, this is free.
            terms[ways] = combine(0, terms[ways])
        parts = [functools.reduce(combine, terms[i::ways]) for i in range(ways)]
        while len(parts) > 1:
            parts = [*parts[2:], combine(*parts[:2])]
        return parts[0]

    def buffer(self, aval: Any, reads: Iterable[int], source: Any = None) -> Buffer:
        """Memory for an array with the shape and dtype of `aval`."""
        require_dtype(aval.dtype)
        shape = tuple(size for size in aval.shape if size != 1)
        wide = self.is_wide(shape) or self.is_shared(shape, reads)
        return Buffer(shape, np.dtype(aval.dtype), frozenset(reads), wide, source)

    def load(self, buffer: Buffer, shape: Sequence[int]) -> Tensor:
        """A buffer's contents, with the axes of length 1 that `shape` has."""

        def at(index: Index) -> Expr:
            kept = tuple(i for i, size in zip(index, shape, strict=True) if size != 1)
            if isinstance(buffer.source, np.ndarray) and all(i.op == "const" for i in kept):
                table = buffer.source.reshape(buffer.shape)
                return self.const(table[tuple(i.param for i in kept)], buffer.dtype)
            return self._make("load", buffer.dtype, kept, buffer)

        tensor = Tensor(shape, buffer.dtype, at)
        tensor.stored = tensor
        return tensor

    def assign(self, buffer: Buffer, tensor: Tensor, over: Index = ()) -> Assignment:
        """Spell out the writing of `tensor` to `buffer`, by default over its shape's variables."""
        if buffer.wide and 0 not in buffer.shape:
            indices = [over or tuple(self.var(n, axis) for axis, n in enumerate(buffer.shape))]
        else:
            indices = [tuple(map(self.const, index)) for index in np.ndindex(buffer.shape)]

        def value(index: Index) -> Expr:
            rest = iter(index)
            return tensor.at(tuple(self.const(0) if n == 1 else next(rest) for n in tensor.shape))

        return Assignment(buffer, [(index, value(index)) for index in indices])

    def store(self, tensor: Tensor) -> Tensor:
        """Keep a wide array in a temporary, so that loops which reread it do not recompute it."""
        # A mask made of indices is cheaper to recompute, and often folds away.
        if tensor.stored is not None or (tensor.dtype.kind != "f" and not self.reads(tensor)):
            return tensor.stored or tensor
        if (buffer := self.buffer(tensor, self.reads(tensor))).wide:
            fill = self.assign(buffer, tensor)
            values = [value for _, value in fill.elements if value.op not in ("load", "const")]
            # The first element may be the only one that the lanes share, as a bias feature is.
            if values and self.buffer(tensor, values[0].reads).wide:
                buffer.fill, buffer.reads = fill, values[0].reads
                tensor.stored = self.load(buffer, tensor.shape)
        return tensor.stored or tensor

    def patch(self, base: Tensor, patches: Sequence[Patch] = (), over: Index = ()) -> Tensor:
        """A temporary that holds `base`, with some of its elements then changed."""
        buffer = self.buffer(base, ())
        buffer.wide = True
        buffer.fill = fill = self.assign(buffer, base, over)
        fill.patches = list(patches)
        buffer.reads = frozenset().union(*(expr.reads for expr in fill.exprs))
        return self.load(buffer, base.shape)

    def extract(self, part: Tensor, source: Tensor) -> Tensor:
        """Copy a wide part out of an array of the state, which a patch may then overwrite."""
        if not self.patches or not self.is_wide(part.shape) or 0 in part.shape + source.shape:
            return part
        first = source.at(tuple(self.const(0) for _ in source.shape))
        loaded = (expr.param for expr in walk([first]) if expr.op == "load")
        size = math.prod(source.shape)
        in_state = any(b.source is None and math.prod(b.shape) >= size for b in loaded)
        return self.patch(part) if in_state else part


def _bounds(expr: Expr) -> tuple[int, int]:
    if expr.op == "const":
        return int(expr.param), int(expr.param)
    # A loop variable is left unbounded, since the last vector of a loop runs past its end.
    operands = [] if expr.op in ("load", "reduce") else [arg.bounds for arg in expr.args]
    return bounds.of_operation(expr.op, expr.dtype, operands)
