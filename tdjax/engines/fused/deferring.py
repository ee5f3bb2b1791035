"""Taking a running total of long vectors after a step has written them, rather than within it.

A mean or a maximum over time reads the new weights. Within the step, each of its sums would work
them out again, and would keep the step from being staggered.
"""

import dataclasses

from tdjax.engines.fused.expressions import Assignment, Buffer, everything_under
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.lowering import Lowered
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.primitives import lower
from tdjax.engines.fused.rewriting import state_read_by
from tdjax.engines.jaxprs import results_behind
from tdjax.engines.program import Program


def defer_totals(program: Program, plan: Plan) -> Lowered:
    """The lowered program, with what can wait moved from its `step` to its `totals`."""
    lowered, results = plan.lower(program), program.step.jaxpr.outvars
    pairs = zip(lowered.carry, results_behind(program.step), strict=True)
    behind = {number for buffer, numbers in pairs if not buffer.wide for number in numbers}
    loads = (expr for expr in everything_under(lowered.step) if expr.op == "load")
    patched = any(load.param.fill and load.param.fill.patches for load in loads)
    # Stand-ins tell a vector's new contents from its old.
    new = {n: dataclasses.replace(lowered.carry[n]) for n in behind if lowered.carry[n].wide}
    if patched or not new:
        return lowered
    graph = Graph(plan.limit, plan.varying, plan.patches)
    given = {results[n]: graph.load(buffer, results[n].aval.shape) for n, buffer in new.items()}
    values = lower(graph, program.step, lowered.loads(graph, program), given=given)
    short = [graph.assign(b, v) for b, v in zip(lowered.carry, values, strict=True) if not b.wide]
    totals = _sinks(short, lowered.step, set(new.values()))
    waiting = {assignment.buffer for assignment in totals}
    step = [assignment for assignment in lowered.step if assignment.buffer not in waiting]
    real = {buffer: lowered.carry[n] for n, buffer in new.items()}
    if real.keys().isdisjoint(state_read_by(totals)):
        return lowered
    for expr in list(everything_under(totals)):
        if expr.op == "load":
            expr.param = real.get(expr.param, expr.param)
    return dataclasses.replace(lowered, step=step, totals=totals)


def _sinks(found: list[Assignment], step: list[Assignment], new: set[Buffer]) -> list[Assignment]:
    """The most of `found` that read only each other and `new`, and that the rest never read."""
    reads = {assignment: state_read_by([assignment]) for assignment in found}
    while True:
        own = {assignment.buffer for assignment in found}
        needed = state_read_by(a for a in step if a.buffer not in own)
        kept = [a for a in found if a.buffer not in needed and reads[a] <= own | new]
        if kept == found:
            return found
        found = kept
