"""Taking two steps in one pass over the state, where storing it is what a step costs.

That is so for the matrices of least squares, and for a long trace that decays while a few of its
elements are added to. The operations are the same, so no result changes by a bit.
"""

import functools
from collections.abc import Sequence

from tdjax.engines.fused.expressions import (
    Assignment,
    Expr,
    Index,
    Patch,
    Tensor,
    Unsupported,
    everything_under,
    require_supported,
    source_of_copy,
    walk,
)
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.lowering import Lowered, split_unread
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.primitives import lower
from tdjax.engines.program import Program

# A pass over fewer elements costs less than the longer code of a pair.
_LONG = 256
_MAX_COMPARISONS = 1024


def two_steps(program: Program, plan: Plan) -> list[Assignment]:
    """The assignments that take two steps; none unless that pays."""
    lowered = plan.lower(program)
    needed = list(everything_under(split_unread(lowered.step)[0]))
    fills = (expr.param.fill for expr in needed if expr.op == "load" and expr.param.fill)
    patched = [fill for fill in fills if fill.patches]
    if not (any(map(_is_long_pass, patched)) if patched else _only_accumulates(lowered, needed)):
        return []
    graph = _PairGraph(plan.limit, plan.varying, plan.patches)
    loads, count = lowered.loads(graph, program), len(program.inputs)
    try:
        between = [_fenced(graph, result) for result in lower(graph, program.step, loads)]
        graph.first_step = False
        results = lower(graph, program.step, [*loads[:count], *between])
        found = list(map(graph.assign, lowered.carry, results))
        require_supported(found)
    except (Unsupported, RecursionError):
        return []
    return found


def _is_long_pass(fill: Assignment) -> bool:
    shape = fill.buffer.shape
    return len(shape) == 1 and shape[0] >= _LONG and not source_of_copy(fill)


def _only_accumulates(lowered: Lowered, needed: list[Expr]) -> bool:
    """Whether the state is mostly matrices that no sum reads."""
    changed = (a.buffer for a in lowered.step if source_of_copy(a) is not a.buffer)
    matrices = {buffer for buffer in changed if buffer.wide and len(buffer.shape) > 1}
    sums = [expr for expr in needed if expr.op == "reduce"]
    summed = any(expr.op == "load" and expr.param in matrices for expr in walk(sums))
    return any(min(matrix.shape) > 16 for matrix in matrices) and not summed


def _fenced(graph: Graph, tensor: Tensor) -> Tensor:
    """Keep a product from fusing into the next step, which would round it differently."""
    if tensor.dtype.kind != "f" or tensor.stored is tensor:
        return tensor
    return Tensor(tensor.shape, tensor.dtype, lambda index: graph.op("fence", tensor.at(index)))


class _PairGraph(Graph):
    """Never stores the vectors that the first step passes over and patches.

    The second step's pass ignores those patches, and the few elements that it gets wrong are then
    set right. An element read alone is compared with each patch to see whether that changed it.
    """

    first_step = True
    _comparisons = 0

    @functools.cached_property
    def _ignored(self) -> dict[Expr, list[Expr]]:
        """For each value in a pass that ignores patches, the positions where it may be wrong."""
        return {}

    def patch(self, base: Tensor, patches: Sequence[Patch] = (), over: Index = ()) -> Tensor:
        if len(base.shape) != 1 or not patches:
            return super().patch(base, patches)
        every = (self.var(base.shape[0], "pass"),)
        if base.at(every).op == "load":
            return super().patch(base, patches)
        if self.first_step:
            at = functools.partial(self._element, base, patches, every)
            return Tensor(base.shape, base.dtype, at)
        wrong = (place for expr in walk([base.at(every)]) for place in self._ignored.get(expr, ()))
        always = self.const(True, bool)
        mends = [Patch((i,), base.at((i,)), always, None, ()) for i in dict.fromkeys(wrong)]
        return super().patch(base, [*mends, *patches], every)

    def _element(self, base: Tensor, patches: Sequence[Patch], every: Index, index: Index) -> Expr:
        if any(patch.over for patch in patches) or (index[0].free and index != every):
            raise Unsupported("it would compare positions inside a loop")
        value = self.op("fence", base.at(index))
        if index == every:
            self._ignored.setdefault(value, []).extend(patch.index[0] for patch in patches)
            return value
        for patch in patches:
            hit = self.op("and", patch.lands, self.op("eq", patch.index[0], index[0]))
            if hit.op == "const" and not hit.param:
                continue
            self._comparisons += 1
            if self._comparisons > _MAX_COMPARISONS:
                raise Unsupported("it would compare too many positions")
            new = self.op("fence", patch.value)
            new = self.op("fence", self.op(patch.combine, value, new)) if patch.combine else new
            value = self.op("select", hit, new, value)
        return value
