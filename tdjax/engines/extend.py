"""All that tdjax takes from the parts of JAX and XLA that may change in any version."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.multihost_utils import live_devices
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.source_info_util import summarize

__all__ = [
    "Primitive",
    "buffer_callback",
    "evaluate",
    "jaxpr_as_fun",
    "live_devices",
    "loop_options",
    "summarize",
]

# On a CPU, XLA hands sums to the library YNNPACK, which takes up to twice as long as XLA's own
# loops over the rows of a batch of runs. This leaves it only the matrix products.
_LOOP_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


@functools.cache
def loop_options() -> dict[str, str]:
    """XLA's options for a loop of steps on a CPU; none if this version refuses them."""
    try:
        jax.jit(lambda: 0, compiler_options=_LOOP_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _LOOP_OPTIONS


def evaluate(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of one equation of a jaxpr."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
