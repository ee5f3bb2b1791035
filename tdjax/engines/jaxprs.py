"""Questions about a jaxpr: its primitives, its work, and what each result depends on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

_FACTORISATIONS = ("svd", "eigh", "eig", "schur", "lu", "qr", "geqrf", "cholesky")
# A guess at the turns of a loop whose length is not known.
_TURNS = 100


def _equations(closed: Any) -> Iterator[Any]:
    """Every equation, those of nested calls, loops and branches too."""
    for equation in getattr(closed, "jaxpr", closed).eqns:
        yield equation
        for value in equation.params.values():
            for part in value if isinstance(value, tuple | list) else [value]:
                if hasattr(part, "eqns"):
                    yield from _equations(part)


def primitives_in(closed: Any) -> Iterator[str]:
    """The name of every equation's primitive."""
    return (equation.primitive.name for equation in _equations(closed))


def largest_factor(closed: Any) -> int:
    """The most elements in an operand of a matrix product."""
    products = (e for e in _equations(closed) if e.primitive.name == "dot_general")
    return max((atom.aval.size for e in products for atom in e.invars), default=0)


def propagate[T](closed: Any, marks: Sequence[frozenset[T]]) -> list[frozenset[T]]:
    """Given marks on the arguments, the marks of all those that can affect each result."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = {id(var): mark for var, mark in zip(jaxpr.invars, marks, strict=True)}
    for equation in jaxpr.eqns:
        given = [known.get(id(var), frozenset()) for var in equation.invars]
        if equation.primitive.name == "jit":
            found = propagate(equation.params["jaxpr"], given)
        else:
            found = [frozenset().union(*given)] * len(equation.outvars)
        known.update(zip(map(id, equation.outvars), found, strict=True))
    return [known.get(id(var), frozenset()) for var in jaxpr.outvars]


def results_behind(closed: Any) -> list[frozenset[int]]:
    """For each result, the positions of the other results from which it is computed."""
    jaxpr = getattr(closed, "jaxpr", closed)
    positions = [frozenset([number]) for number in range(len(jaxpr.outvars))]
    return _behind(jaxpr, [frozenset()] * len(jaxpr.invars), positions)


def _behind(
    jaxpr: Any, marks: Sequence[frozenset[int]], positions: Sequence[frozenset[int]]
) -> list[frozenset[int]]:
    """The same inside a call, given what lies behind its arguments and which results it makes."""
    none: frozenset[int] = frozenset()
    position = dict(zip(map(id, jaxpr.outvars), positions, strict=True))
    behind = dict(zip(map(id, jaxpr.invars), marks, strict=True))
    for equation in jaxpr.eqns:
        given = [position.get(id(var), none) | behind.get(id(var), none) for var in equation.invars]
        found = [none.union(*given)] * len(equation.outvars)
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            made = [position.get(id(var), none) for var in equation.outvars]
            found = _behind(getattr(inner, "jaxpr", inner), given, made)
        behind.update(zip(map(id, equation.outvars), found, strict=True))
    return [behind.get(id(var), none) for var in jaxpr.outvars]


def work(jaxpr: Any) -> float:
    """A rough count of the operations in one call of a jaxpr, open or closed."""
    total = 0.0
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        values = jax.tree.leaves(list(params.values()))
        if inner := [work(value) for value in values if hasattr(value, "eqns")]:
            total += sum(inner) * (_TURNS if name == "while" else params.get("length", 1))
        size = max((math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars), default=0)
        shape = getattr(equation.invars[0].aval, "shape", ()) if equation.invars else ()
        if name == "dot_general":
            size *= math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
        elif name in _FACTORISATIONS:
            size = 30 * math.prod(shape) * max(shape[-1:], default=1)
        elif name.startswith("scatter"):
            size = 4 * math.prod(equation.invars[2].aval.shape)
        elif name == "sort":
            size *= 10 * math.log2(size + 1)
        # Views and broadcasts are counted where they are used.
        total += size if size and name not in ("broadcast_in_dim", "reshape", "squeeze") else 0
    return total
