"""A whole program as assignments to buffers."""

from dataclasses import dataclass, field
from typing import Any

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Tensor,
    Unsupported,
    everything_under,
    require_supported,
    walk,
)
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.primitives import lower
from tdjax.engines.fused.randomness import partitionable
from tdjax.engines.program import Program


@dataclass(eq=False)
class Lowered:
    """A program's three functions, each as the assignments that it makes at once.

    Attributes:
        two_steps: `step` twice in one pass over the state; empty unless that pays.
        unobservable: Why `observe` could not be lowered and is empty, or None.
        prime: What must be assigned before each stretch of `step`.
        start, finish: If the steps are staggered, the two parts of one. A stretch of n steps is
            then `start`, n - 1 times `step`, and `finish`.
    """

    carry: list[Buffer]
    init: list[Assignment]
    step: list[Assignment]
    observe: list[Assignment]
    unobservable: str | None
    two_steps: list[Assignment]
    prime: list[Assignment] = field(default_factory=list)
    start: list[Assignment] = field(default_factory=list)
    finish: list[Assignment] = field(default_factory=list)


def lower_program(
    program: Program, limit: int, varying: frozenset[int] = frozenset(), patches: bool = False
) -> Lowered:
    """Lower a program, with the options of `Graph`.

    Raises:
        Unsupported: If `init` or `step` cannot be lowered.
    """
    key = ("lowered", limit, varying, patches, partitionable())
    if key not in program.compiled:
        program.compiled[key] = _lower(program, Graph(limit, varying, patches))
    return program.compiled[key]


def _lower(program: Program, graph: Graph) -> Lowered:
    inputs = [graph.buffer(aval, [i], i) for i, aval in enumerate(program.inputs)]
    carry = list(map(graph.buffer, program.carry, program.reads))
    avals = [*program.inputs, *program.carry]
    loads = [graph.load(b, aval.shape) for b, aval in zip([*inputs, *carry], avals, strict=True)]

    def assignments(jaxpr: Any, targets: list[Buffer], twice: bool = False) -> list[Assignment]:
        try:
            results = lower(graph, jaxpr, loads[: len(jaxpr.in_avals)])
            if twice:
                between = [_fenced(graph, result) for result in results]
                results = lower(graph, jaxpr, [*loads[: len(inputs)], *between])
            found = list(map(graph.assign, targets, results))
        except RecursionError:
            raise Unsupported("its chain of array operations is too long") from None
        require_supported(found)
        return found

    init, step = assignments(program.init, carry), assignments(program.step, carry)
    two_steps = assignments(program.step, carry, twice=True) if _only_accumulates(step) else []
    # A step with a loop of unknown length would spoil the estimates that size the chunks.
    graph.loops = graph.patches
    try:
        outputs = [graph.buffer(aval, range(len(inputs))) for aval in program.outputs]
        return Lowered(carry, init, step, assignments(program.observe, outputs), None, two_steps)
    except Unsupported as error:
        return Lowered(carry, init, step, [], str(error), two_steps)


def split_unread(step: list[Assignment]) -> tuple[list[Assignment], list[Assignment]]:
    """The assignments that every step must make, and those to wide arrays that no step reads."""
    read = {expr.param for expr in everything_under(step) if expr.op == "load"}
    unread = [a for a in step if a.buffer.wide and a.buffer not in read]
    return [a for a in step if a not in unread], unread


def _only_accumulates(step: list[Assignment]) -> bool:
    """Whether the state is mostly matrices that no sum reads, so storing them is the cost."""
    changed = (a.buffer for a in step if any(value.op != "load" for _, value in a.elements))
    matrices = {buffer for buffer in changed if buffer.wide and len(buffer.shape) > 1}
    needed = list(everything_under(step)) if matrices else []
    if any(e.op == "load" and e.param.fill and e.param.fill.patches for e in needed):
        return False
    sums = [expr for expr in needed if expr.op == "reduce"]
    summed = any(expr.op == "load" and expr.param in matrices for expr in walk(sums))
    return any(min(matrix.shape) > 16 for matrix in matrices) and not summed


def _fenced(graph: Graph, tensor: Tensor) -> Tensor:
    """Keep a product from fusing into the next step, which would round it differently."""
    if tensor.dtype.kind != "f" or tensor.stored is tensor:
        return tensor
    return Tensor(tensor.shape, tensor.dtype, lambda index: graph.op("fence", tensor.at(index)))
