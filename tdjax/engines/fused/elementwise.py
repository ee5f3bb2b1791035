"""The primitives that compute each element of a result from the same element of the operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tdjax.engines.fused.call import ANYTHING, NUMBERS, Call, Rule
from tdjax.engines.fused.elementary import ELEMENTARY
from tdjax.engines.fused.expressions import Expr, Tensor, Unsupported
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.indexing import broadcast
from tdjax.engines.fused.normal_quantile import erf_inv

_FUNCTIONS = {**ELEMENTARY, "erf_inv": erf_inv}

# The primitives that are one operation of `arithmetic`, under the kinds of dtype that they take.
_OPERATIONS = {
    ANYTHING: "eq ne",
    NUMBERS: "lt le gt ge max min",
    "iuf": "add sub div rem neg",
    "biu": "and or xor not",
    "iu": "shift_left shift_right_logical shift_right_arithmetic clz population_count",
    "if": "abs",
    "f": "sqrt floor ceil",
}


def shared_once(call: Call) -> list[Tensor]:
    """The operands. Shared ones that meet one that varies are computed once for all lanes."""
    graph = call.graph
    if not graph.varying or all(graph.varying.isdisjoint(graph.reads(arg)) for arg in call.args):
        return call.args
    shared = (graph.is_shared(arg.shape, graph.reads(arg)) for arg in call.args)
    return [graph.store(arg) if once else arg for arg, once in zip(call.args, shared, strict=True)]


def _each(call: Call, function: Callable[..., Expr]) -> Tensor:
    args = [broadcast(call.graph, arg, call.out.shape) for arg in shared_once(call)]
    return call.result(lambda index: function(call, *(arg.at(index) for arg in args)))


def elementwise(function: Callable[..., Expr], kinds: str, params: str = "") -> Rule:
    """The rule that applies `function(call, *elements)` at each index."""
    return Rule(lambda call: _each(call, function), params, kinds)


def _operation(name: str, kinds: str) -> Rule:
    return elementwise(lambda call, *elements: call.graph.op(name, *elements), kinds)


def _convert(call: Call, x: Expr) -> Expr:
    return call.graph.op("convert", x, dtype=call.out.dtype)


def _multiply(call: Call, a: Expr, b: Expr) -> Expr:
    """With `out_dtype`, JAX converts the factors first."""
    return call.graph.op("mul", _convert(call, a), _convert(call, b))


@functools.cache
def _traced(name: str, dtype: np.dtype, arity: int) -> Any:
    with jax.enable_x64():
        return jax.make_jaxpr(_FUNCTIONS[name])(*[jax.ShapeDtypeStruct((), dtype)] * arity)


def _function(name: str, call: Call, *elements: Expr) -> Expr:
    args = [Tensor.of(_convert(call, x)) for x in elements]
    return call.lower(_traced(name, call.out.dtype, len(args)), args)[0].at(())


def _pow(call: Call) -> Tensor:
    if call.out.dtype.kind != "f":
        raise Unsupported("it uses `pow` on integers")
    return _each(call, functools.partial(_function, "pow"))


def _integer_pow(call: Call, base: Expr) -> Expr:
    op, exponent = call.graph.op, call.params["y"]
    result = call.graph.const(1, base.dtype)
    for bit in bin(abs(exponent))[2:]:
        result = op("mul", op("mul", result, result), base if bit == "1" else 1)
    return op("div", 1, result) if exponent < 0 else result


def _select(call: Call, which: Expr, *cases: Expr) -> Expr:
    op, result = call.graph.op, cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = which if which.dtype.kind == "b" else op("ge", which, number)
        result = op("select", chosen, case, result)
    return result


def _sign(call: Call, x: Expr) -> Expr:
    op = call.graph.op
    return op("select", op("gt", x, 0), 1, op("select", op("lt", x, 0), -1, x))


def _clamp(call: Call, low: Expr, x: Expr, high: Expr) -> Expr:
    return call.graph.op("min", call.graph.op("max", x, low), high)


def in_total_order(graph: Graph, x: Expr) -> Expr:
    """A whole number that sorts as `x` does: -0 before 0, NaN beyond the infinity of its sign."""
    if x.dtype.kind != "f":
        return x
    op, bits = graph.op, graph.op("bitcast", x, dtype=f"i{x.dtype.itemsize}")
    return op("select", op("lt", bits, 0), op("xor", bits, np.iinfo(bits.dtype).max), bits)


def _compare_totally(name: str, call: Call, *elements: Expr) -> Expr:
    return call.graph.op(name, *(in_total_order(call.graph, x) for x in elements))


def _bitcast(call: Call) -> Tensor:
    if call.args[0].dtype.itemsize != call.out.dtype.itemsize:
        raise Unsupported("it bitcasts between types of different sizes")
    return _each(call, lambda call, x: call.graph.op("bitcast", x, dtype=call.out.dtype))


def _round(call: Call, x: Expr) -> Expr:
    to_even = call.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return call.graph.op("roundeven" if to_even else "round", x)


RULES: dict[str, Rule] = {
    **{n: _operation(n, kinds) for kinds, names in _OPERATIONS.items() for n in names.split()},
    **{name: elementwise(functools.partial(_function, name), "f") for name in _FUNCTIONS},
    **{
        f"{name}_to": elementwise(functools.partial(_compare_totally, name), NUMBERS)
        for name in ("lt", "le")
    },
    "pow": Rule(_pow, kinds="iuf"),
    "mul": elementwise(_multiply, "iuf", "out_dtype"),
    "add_any": _operation("add", "iuf"),
    "square": elementwise(lambda call, x: call.graph.op("mul", x, x), "iuf"),
    "rsqrt": elementwise(lambda call, x: call.graph.op("div", 1, call.graph.op("sqrt", x)), "f"),
    "is_finite": elementwise(
        lambda call, x: call.graph.op("lt", call.graph.op("abs", x), np.inf), "f"
    ),
    "clamp": elementwise(_clamp, NUMBERS),
    "integer_pow": elementwise(_integer_pow, "iuf", "y"),
    "select_n": elementwise(_select, ANYTHING),
    "sign": elementwise(_sign, "iuf"),
    "convert_element_type": elementwise(_convert, NUMBERS, "new_dtype weak_type"),
    "bitcast_convert_type": Rule(_bitcast, "new_dtype", "iuf"),
    "round": elementwise(_round, "f", "rounding_method"),
}
