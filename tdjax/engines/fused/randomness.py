"""The primitives under `jax.random`, with the bits that JAX's Threefry generator gives.

The distributions are ordinary arithmetic on these bits. Each element is an expression of its own,
so a draw that nothing uses is never computed.
"""

import math
from typing import Any

import jax
import numpy as np

from tdjax._base.threefry import threefry
from tdjax.engines.fused.call import KEY, Call, Rule
from tdjax.engines.fused.elementwise import elementwise
from tdjax.engines.fused.expressions import Expr, Tensor, Unsupported
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.indexing import flat_index

_WORD = np.dtype(np.uint32)


def partitionable() -> bool:
    """JAX's option `jax_threefry_partitionable`, which changes the bits of splits and draws."""
    return bool(jax.config.jax_threefry_partitionable)  # pyright: ignore


def _operator(name: str) -> Any:
    def apply(self: "_Word", other: Any) -> "_Word":
        operand = other.expr if isinstance(other, _Word) else other
        return _Word(self.graph, self.graph.op(name, self.expr, operand))

    return apply


class _Word:
    """An expression with the operators that `threefry` uses."""

    def __init__(self, graph: Graph, expr: Expr) -> None:
        self.graph, self.expr = graph, expr

    __add__, __xor__, __or__ = _operator("add"), _operator("xor"), _operator("or")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_logical")


def _halves(graph: Graph, key: Expr) -> list[Expr]:
    high = graph.op("shift_right_logical", key, 32)
    return [graph.op("convert", half, dtype=_WORD) for half in (high, key)]


def _joined(graph: Graph, *words: Expr) -> Expr:
    high, low = (graph.op("convert", word, dtype=KEY) for word in words)
    return graph.op("or", graph.op("shift_left", high, 32), low)


def _encrypt(graph: Graph, key: Expr, left: Expr, right: Expr) -> list[Expr]:
    block = (graph.op("convert", word, dtype=_WORD) for word in (left, right))
    words: list[Any] = [_Word(graph, word) for word in (*_halves(graph, key), *block)]
    encrypted: Any = threefry((words[0], words[1]), words[2], words[3])
    return [word.expr for word in encrypted]


def _stream(graph: Graph, key: Expr, position: Expr, length: int) -> Expr:
    """One of `length` words without `jax_threefry_partitionable`.

    The counters 0, 1, ... are padded with a 0 to an even number, and the two halves encrypted.
    """
    op, half = graph.op, -(-length // 2)
    early = op("lt", position, half)
    left = op("select", early, position, op("sub", position, half))
    right = op("add", left, half)
    right = op("select", op("lt", right, length), right, 0)
    return op("select", early, *_encrypt(graph, key, left, right))


def _for_each_key(element: Any, params: str) -> Rule:
    """The rule that gives each key an array, from `element(call, key, position, size)`."""

    def apply(call: Call) -> Tensor:
        (keys,), shape = call.args, call.params["shape"]
        rank, size = len(keys.shape), math.prod(shape)
        if size >= 2**30:
            raise Unsupported(f"it draws {size:,} random numbers at once")
        return call.result(
            lambda at: element(
                call, keys.at(at[:rank]), flat_index(call.graph, at[rank:], shape), size
            )
        )

    return Rule(apply, params, "k")


def _split(call: Call, key: Expr, position: Expr, size: int) -> Expr:
    graph, op = call.graph, call.graph.op
    if call.partitionable:
        return _joined(graph, *_encrypt(graph, key, graph.const(0), position))
    places = (op("add", op("mul", position, 2), word) for word in (0, 1))
    return _joined(graph, *(_stream(graph, key, place, 2 * size) for place in places))


def _bits(call: Call, key: Expr, position: Expr, size: int) -> Expr:
    graph, op, width = call.graph, call.graph.op, call.params["bit_width"]
    if call.partitionable:
        words = _encrypt(graph, key, graph.const(0), position)
        bits = _joined(graph, *words) if width == 64 else op("xor", *words)
    elif width == 64:
        places = position, op("add", position, size)
        bits = _joined(graph, *(_stream(graph, key, place, 2 * size) for place in places))
    else:
        share = 32 // width
        word = _stream(graph, key, op("div", position, share), -(-size // share))
        shift = op("convert", op("mul", op("rem", position, share), width), dtype=_WORD)
        bits = op("shift_right_logical", word, shift)
    return op("convert", bits, dtype=call.out.dtype)


def _fold_in(call: Call, key: Expr, data: Expr) -> Expr:
    return _joined(call.graph, *_encrypt(call.graph, key, call.graph.const(0), data))


def _seed(call: Call, seed: Expr) -> Expr:
    """A seed of 32 bits or fewer leaves the first word 0, even if it is negative."""
    op = call.graph.op
    return op(
        "convert", seed if seed.dtype.itemsize == 8 else op("convert", seed, dtype=_WORD), dtype=KEY
    )


def _wrap(call: Call) -> Tensor:
    graph, (words,) = call.graph, call.args
    return call.result(
        lambda at: _joined(graph, *(words.at((*at, graph.const(i))) for i in (0, 1)))
    )


def _unwrap(call: Call) -> Tensor:
    graph, (keys,) = call.graph, call.args
    return call.result(
        lambda at: graph.op("select", graph.op("eq", at[-1], 0), *_halves(graph, keys.at(at[:-1])))
    )


# The results' dtype names the generator, so `impl` has been checked before a rule is applied.
RULES: dict[str, Rule] = {
    "random_seed": elementwise(_seed, "iu", "impl"),
    "random_wrap": Rule(_wrap, "impl", "u"),
    "random_unwrap": Rule(_unwrap, kinds="k"),
    "random_fold_in": elementwise(_fold_in, "kiu"),
    "random_split": _for_each_key(_split, "shape"),
    "random_bits": _for_each_key(_bits, "shape bit_width"),
}
