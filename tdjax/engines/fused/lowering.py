"""A whole program as assignments to buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tdjax.engines.fused.expressions import (
    Assignment,
    Buffer,
    Tensor,
    Unsupported,
    everything_under,
    require_supported,
    unless_copied,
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
        totals: What must be assigned after each `step`, and after `finish`.
    """

    inputs: list[Buffer]
    carry: list[Buffer]
    init: list[Assignment] = field(default_factory=list)
    step: list[Assignment] = field(default_factory=list)
    observe: list[Assignment] = field(default_factory=list)
    unobservable: str | None = None
    two_steps: list[Assignment] = field(default_factory=list)
    prime: list[Assignment] = field(default_factory=list)
    start: list[Assignment] = field(default_factory=list)
    finish: list[Assignment] = field(default_factory=list)
    totals: list[Assignment] = field(default_factory=list)

    def loads(self, graph: Graph, program: Program) -> list[Tensor]:
        """The contents of the inputs and of the carry."""
        pairs = zip([*self.inputs, *self.carry], [*program.inputs, *program.carry], strict=True)
        return [graph.load(buffer, aval.shape) for buffer, aval in pairs]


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
    lowered = Lowered(inputs, list(map(graph.buffer, program.carry, program.reads)))
    loads = lowered.loads(graph, program)

    def assignments(jaxpr: Any, targets: list[Buffer]) -> list[Assignment]:
        try:
            results = lower(graph, jaxpr, loads[: len(jaxpr.in_avals)])
            found = list(map(graph.assign, targets, results))
        except RecursionError:
            raise Unsupported("its chain of array operations is too long") from None
        require_supported(found)
        return found

    lowered.init = assignments(program.init, lowered.carry)
    lowered.step = assignments(program.step, lowered.carry)
    lowered.step = _with_early_copies(graph, lowered.step)
    # A step with a loop of unknown length would spoil the estimates that size the chunks.
    graph.loops = graph.patches
    try:
        outputs = [graph.buffer(aval, range(len(inputs))) for aval in program.outputs]
        lowered.observe = assignments(program.observe, outputs)
    except Unsupported as error:
        lowered.unobservable = str(error)
    return lowered


def _with_early_copies(graph: Graph, step: list[Assignment]) -> list[Assignment]:
    """Put what a patching step only sometimes writes into temporaries.

    Those can be filled before the patches, which then need no copy of what they change.
    """
    loaded = (expr.param for expr in everything_under(step) if expr.op == "load")
    if not any(buffer.fill and buffer.fill.patches for buffer in loaded):
        return step

    def early(assignment: Assignment) -> Assignment:
        temporary = replace(buffer := assignment.buffer)
        temporary.fill = Assignment(temporary, assignment.elements)
        return graph.assign(buffer, graph.load(temporary, buffer.shape))

    return [early(a) if a.buffer in unless_copied(a) else a for a in step]


def split_unread(
    step: list[Assignment], totals: Sequence[Assignment] = ()
) -> tuple[list[Assignment], list[Assignment]]:
    """The assignments that every step must make, and those to wide arrays that no step reads."""
    read = {expr.param for expr in everything_under([*step, *totals]) if expr.op == "load"}
    unread = [a for a in step if a.buffer.wide and a.buffer not in read]
    return [a for a in step if a not in unread], unread
