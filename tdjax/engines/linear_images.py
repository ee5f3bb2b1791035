"""Evaluating a jaxpr together with the images of its vectors under linear maps.

If a vector is made from others by sums and scalar multiples, then its image is made from theirs in
the same way, whatever the scalars depend on. No product with a map's matrix is needed.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tdjax.engines.extend import evaluate

_SUMS = {"add": operator.add, "sub": operator.sub, "neg": operator.neg}


class Imaged(NamedTuple):
    """An array, and what is known of it.

    Attributes:
        images: Its image under each map, or None if those are not known. A zero's are scalars.
        repeated: The scalar that it repeats, if it is the broadcast of one.
    """

    value: Any
    images: tuple[Any, ...] | None = None
    repeated: Any = None

    @property
    def scalar(self) -> Any:
        """The value of every element, or None if they may differ."""
        return self.repeated if np.shape(self.value) else self.value


def with_images(closed: Any, args: Sequence[Imaged], maps: int) -> list[Imaged]:
    """The results of a closed jaxpr, each with its images under `maps` maps if they follow."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(Imaged, closed.consts), strict=True))
    known.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Imaged:
        if not hasattr(atom, "val"):
            return known[atom]
        return Imaged(atom.val, None if np.any(atom.val) else (0.0,) * maps)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name == "jit" and any(operand.images for operand in operands):
            results = with_images(equation.params["jaxpr"], operands, maps)
        else:
            values = evaluate(equation, [operand.value for operand in operands])
            results = [_result(name, value, operands) for value in values]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _result(name: str, value: Any, operands: list[Imaged]) -> Imaged:
    def mapped(function: Callable[..., Any], vectors: Sequence[Imaged]) -> Imaged:
        each = [vector.images for vector in vectors if vector.images]
        return Imaged(value, tuple(map(function, *each)) if len(each) == len(vectors) else None)

    match name, operands:
        case "broadcast_in_dim", [one] if one.scalar is not None:
            return Imaged(value, one.images, one.scalar)
        case "convert_element_type", [one] if not value.shape or value.dtype == one.value.dtype:
            return one._replace(value=value)
        case _ if not np.shape(value):
            return Imaged(value)
        case "add" | "sub" | "neg", _:
            return mapped(_SUMS[name], operands)
        case "mul", [factor, vector] if factor.scalar is not None:
            return mapped(lambda image: factor.scalar * image, [vector])
        case "mul", [vector, factor] if factor.scalar is not None:
            return mapped(lambda image: image * factor.scalar, [vector])
        case "div", [vector, divisor] if divisor.scalar is not None:
            return mapped(lambda image: image / divisor.scalar, [vector])
        case "select_n", [which, *cases] if which.scalar is not None and len(cases) == 2:
            return mapped(lambda no, yes: jnp.where(which.scalar, yes, no), cases)
    return Imaged(value)
