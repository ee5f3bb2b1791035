"""Choosing the layout for a CPU: a fixed rule over shapes, never a timing."""

import functools
import itertools
import math
from collections.abc import Iterator

from tdjax.engines.fused.cycles import (
    MAX_STATE_BYTES,
    REGISTERS,
    Work,
    cycles,
    is_sweep,
    samples_in_lanes,
    state_bytes,
)
from tdjax.engines.fused.expressions import (
    Expr,
    Unsupported,
    everything_under,
    needs,
    values_of,
    walk,
)
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.lowering import split_unread
from tdjax.engines.fused.pipelining import MIN_PREFETCHED_BYTES, shared_part
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.products import as_product
from tdjax.engines.fused.scatter import SHORT
from tdjax.engines.fused.schedule import Schedule
from tdjax.engines.fused.staggering import stagger
from tdjax.engines.program import Program

# Axes up to this long are unrolled, one register an element with a run in each lane...
_ACROSS_RUNS = 16
# ...unless that means many gathers; then all but the shortest get vectors along them.
_ALONG_ROWS = 3
_MAX_GATHERS = 12
_USES_OF_A_GATHER = 11
# So they do if a record solves with a matrix of more entries than this. Unrolled, that takes 3 to
# 13 seconds to compile rather than 1, which only a very long study repays. A record counts as a
# solve if it costs over this many steps.
_MAX_SOLVED_ENTRIES, _STEPS_IN_A_SOLVE = 100, 100

_SPARE_REGISTERS = 4
_MAX_LANE_READS = 512
_OUTER_CACHE_BYTES = 2**22
# With more registers of runs side by side, the partial sums of a dot product would spill.
_MAX_SIDE_BY_SIDE = 4
# Without AVX-512, vectors of more than the first lie so; and swept rows up to the second.
_HELD_IN_REGISTERS, _MAX_SWEPT_ROW = 4, 64

# A task that takes seeds in turn copies each one's state in and out, and queues each drawn value.
_SEEDS_IN_TURN, _MAX_PARKED_BYTES, _MAX_QUEUES = (4, 8, 16), 2**14, 32
_KEY_BYTES = 16


def plan_for_cpu(
    program: Program,
    axes: tuple[frozenset[int], ...],
    shape: tuple[int, ...],
    register_bytes: int,
    threads: int,
) -> Plan:
    """Choose the layout for a grid of runs on a processor with vector registers of this size."""
    size = sum(aval.size * aval.dtype.itemsize for aval in program.carry)
    if size > MAX_STATE_BYTES:
        raise Unsupported(f"one run's state takes {size:,} bytes")
    plans, seed_axis = (
        _arrangements(program, axes, shape, register_bytes),
        _seed_axis(program, axes),
    )

    def best(plans: list[Plan], limit: int, work: Work, only_side_by_side: bool = False) -> Plan:
        work = work._replace(carry=list(map(Graph(limit).buffer, program.carry, program.reads)))
        varied = [v for p in plans for v in _variants(p._replace(limit=limit), work, seed_axis)]
        beside = [plan for plan in varied if plan.side_by_side and only_side_by_side]
        return min(beside or varied, key=lambda plan: cycles(plan, work, shape, threads))

    limit = _ALONG_ROWS if _solves_a_large_system(program) else _ACROSS_RUNS
    work = _work(program, best(plans, limit, Work([])), plans, seed_axis)
    plan = best(plans, limit, work)
    if plan.lanes < plan.width <= shape[-1] and work.factors:
        plan = best([p for p in plans if p.lanes >= p.width], limit, work)
    if not plan.permutes and work.sampling and not work.factors:
        # With 16 registers a sweep's state spills. It is better kept in memory from the start.
        beside = best(plans, _ALONG_ROWS, work, only_side_by_side=True)
        if beside.side_by_side and _suits_memory(beside, program):
            return overlapped(beside, program)
    gathers, arithmetic = _count(plan, program)
    scalar = plan.lanes == 1 and not work.after_a_pass
    gathering = gathers > max(_MAX_GATHERS, arithmetic // _USES_OF_A_GATHER) and plan.seeds == 1
    if scalar or gathering or _overlays_a_ring(plan, program):
        plan = best(plans, _ALONG_ROWS, work)
    else:
        alike = (p for p in plans if p.lane_axes == plan.lane_axes)
        lanes = _fitting_lanes(plan, program)
        plan = best([p for p in alike if p.lanes == lanes], limit, work)
        plan = plan._replace(forwards=gathers > 0)
    return overlapped(plan, program)


def overlapped(plan: Plan, program: Program) -> Plan:
    """A layout, with whichever ways to overlap its steps suit it."""
    lowered = plan.lower(program)
    if plan.seeds > 1 and not 0 < len(shared_part(lowered.step, plan.varies)[2]) <= _MAX_QUEUES:
        plan = plan._replace(seeds=1, seed_axis=-1)
    # One stream of draws is a chain of dependent loads. Running it ahead pays beside long updates.
    tables = (aval.size * aval.dtype.itemsize for aval in program.inputs if aval.ndim == 2)
    prefetches = plan.lanes == 1 and max(tables, default=0) >= MIN_PREFETCHED_BYTES
    long = prefetches or plan.registers >= 4
    all_vary = all(plan.varies(buffer) for buffer in lowered.carry if buffer.wide)
    # One sum and one factor for each register of runs fit beside each other; more would spill.
    one_sum = sum(e.op == "reduce" and plan.varies(e) for e in everything_under(lowered.step)) == 1
    return plan._replace(
        draws_ahead=long and not samples_in_lanes(plan, lowered.carry),
        staggers=plan.lanes == 1 or one_sum or (all_vary and not plan.side_by_side),
    )


def _arrangements(
    program: Program, axes: tuple[frozenset[int], ...], shape: tuple[int, ...], register_bytes: int
) -> list[Plan]:
    """Each choice of the axes whose runs share a task, and of how many do."""
    reals = [aval for aval in program.carry if aval.dtype.kind == "f"]
    width = register_bytes // max(reals, key=lambda a: a.size).dtype.itemsize if reals else 8
    real_axes = [axis for axis, size in enumerate(shape) if size > 1]
    counts = sorted({1, 2, len(real_axes) - 1, len(real_axes)} - {-1, 0})
    subsets = [subset for count in counts for subset in itertools.combinations(real_axes, count)]
    most = (4 if register_bytes == 64 else 8) * width
    lane_counts = [1 << bits for bits in range(1, most.bit_length())]
    permutes = register_bytes == 64
    alone = Plan(axes, (), tuple(real_axes), 1, width, 0, permutes, patches=True, branches=True)
    return [alone] + [
        alone._replace(
            lane_axes=subset, task_axes=tuple(a for a in real_axes if a not in subset), lanes=lanes
        )
        for subset, lanes in itertools.product(subsets, lane_counts)
    ]


def _seed_axis(program: Program, axes: tuple[frozenset[int], ...]) -> int | None:
    """The axis of the grid along which the random numbers differ, and only a key does."""
    drawing = (
        r for r, aval in zip(program.reads, program.carry, strict=True) if aval.dtype.kind != "f"
    )
    found = {axis for reads in drawing for number in reads for axis in axes[number]}
    for aval, along in zip(program.inputs, axes, strict=True):
        if aval.dtype.kind == "f" or len(along) > 1 or aval.size * aval.dtype.itemsize > _KEY_BYTES:
            found -= along
    return max(found, default=None)


def _variants(plan: Plan, work: Work, seed_axis: int | None) -> Iterator[Plan]:
    """The plan, and the others that a sweep allows with the same runs in its lanes."""
    yield plan
    if not is_sweep(plan, work) or seed_axis not in plan.task_axes:
        return
    layouts = [plan]
    own = [buffer for buffer in work.carry if buffer.wide and plan.varies(buffer)]
    swept, most = list(filter(plan.varies, work.rows)), _MAX_SIDE_BY_SIDE
    if not (plan.permutes or work.factors) and len(own) > 1:
        # Each vector's factor and sum take registers too, and so does each swept row.
        most = 1 if swept and len(own) > 2 else 2
    fills = plan.width <= plan.lanes <= most * plan.width
    longest = 0 if plan.permutes else _MAX_SWEPT_ROW
    readable = all(plan.can_stage(table) and table.shape[1] <= longest for table in swept)
    if {len(buffer.shape) for buffer in own} == {1} and fills and readable:
        layouts.append(plan._replace(side_by_side=True))
        yield layouts[-1]
    if state_bytes(plan, work.carry) <= _MAX_PARKED_BYTES:
        for layout, seeds in itertools.product(layouts, _SEEDS_IN_TURN):
            yield layout._replace(seeds=seeds, seed_axis=seed_axis)


def _suits_memory(plan: Plan, program: Program) -> bool:
    """Whether vectors side by side beat both registers and vectors along the features."""
    lowered = plan.lower(program)
    longest = max(buffer.shape[0] for buffer in lowered.carry if buffer.wide)
    if longest <= _HELD_IN_REGISTERS or state_bytes(plan, lowered.carry) > _MAX_PARKED_BYTES:
        return False
    # Vectors short enough to unroll gain only if a step can pass over them once.
    return longest > _ACROSS_RUNS or bool(stagger(lowered, plan.varying).finish)


def _work(program: Program, plan: Plan, plans: list[Plan], seed_axis: int | None) -> Work:
    """What a step does, from its lowering for any likely plan."""
    lowered = plan.lower(program)
    schedule = Schedule(plan, split_unread(lowered.step)[0])
    whole = schedule.written_whole()
    patched = [i for i, buffer in enumerate(lowered.carry) if buffer.wide and buffer not in whole]
    loads = [expr for expr in schedule.exprs if expr.op == "load"]
    matrices = [e for e in loads if e.param.source is not None and len(e.args) == 2]
    products = (as_product(load.param.fill) for load in loads if load.param.fill)

    @functools.cache
    def shared(lane_axes: tuple[int, ...]) -> int:
        sweep = plan._replace(lane_axes=lane_axes, lanes=2)
        sampler, _, drawn = shared_part(lowered.step, sweep.varies)
        return sum(expr.op != "const" for expr in walk([*values_of(sampler), *drawn]))

    sweeps = {p.lane_axes for p in plans if len(p.lane_axes) == 1} - {(seed_axis,)}
    sampled = seed_axis is not None and not schedule.homes
    return Work(
        lowered.carry,
        patched,
        after_a_pass=not whole.isdisjoint(schedule.homes.values()),
        rows={load.param for load in matrices if load.args[0].reads and not load.args[0].free},
        factors={product.matrix for product in products if product},
        entries=sum(all(index.op == "const" for index in load.args) for load in matrices),
        shared=shared,
        sampling=max(map(shared, sweeps), default=0) if sampled else 0,
    )


def _solves_a_large_system(program: Program) -> bool:
    entries = max((aval.size for aval in program.carry if aval.ndim > 1), default=0)
    solves = program.record_work > _STEPS_IN_A_SOLVE * program.step_work
    return solves and entries > _MAX_SOLVED_ENTRIES


def _overlays_a_ring(plan: Plan, program: Program) -> bool:
    """Whether each element of a matrix is chosen anew, where in memory one row would be written."""
    matrices = (a for a in plan.lower(program).step if len(a.buffer.shape) > 1)
    return any(
        len(a.elements) > SHORT and all(value.op == "select" for _, value in a.elements)
        for a in matrices
    )


def _fitting_lanes(plan: Plan, program: Program) -> int:
    """The plan's lanes, or fewer where the step's own operations show that more do harm."""
    lowered = plan.lower(program)
    step = split_unread(lowered.step)[0]
    exprs = [expr for expr in everything_under(step) if expr.op != "const"]
    own = [expr for expr in exprs if plan.varies(expr)]
    state = [a.buffer for a in step if plan.varies(a.buffer)]
    live = sum(math.prod(buffer.shape) for buffer in state if not buffer.wide)
    # In a sweep, fewer lanes repeat the shared sampling, but keep the state in registers.
    sweeps = all(buffer.dtype.kind == "f" and not buffer.wide for buffer in state)
    # Each read of a patched array is a load for every lane, and long code outgrows its cache.
    reads = sum(
        e.op == "load" and e.param.wide and e.param.source is None and not e.free for e in own
    )
    size = sum(buffer.nbytes for buffer in state)
    while (registers := plan.lanes // plan.width) > 1:
        spills = sweeps and live * registers > REGISTERS - _SPARE_REGISTERS
        # Without AVX-512's many registers the state spills anyway, and more runs hide the wait.
        spills &= plan.permutes or registers > 4
        hides_sampling = plan.seeds > 1 or len(own) * registers >= len(exprs) - len(own)
        most = _MAX_LANE_READS // (2 if size * plan.lanes > _OUTER_CACHE_BYTES else 1)
        if not (spills and hides_sampling) and reads * plan.lanes <= most:
            break
        plan = plan._replace(lanes=plan.lanes // 2)
    return plan.lanes


def _count(plan: Plan, program: Program) -> tuple[int, int]:
    """The elements of matrices that a step fetches a lane at a time, and its arithmetic on them."""
    gathers = arithmetic = 0
    from_rows: set[Expr] = set()
    for expr in everything_under(plan.lower(program).step):
        if (expr.op == "load" and len(expr.args) > 1) or not from_rows.isdisjoint(needs(expr)):
            from_rows.add(expr)
        if expr.dtype.kind == "f" and expr in from_rows:
            arithmetic += {"add": 1, "sub": 1, "mul": 1, "fma": 2}.get(expr.op, 0)
        if expr.op == "load" and len(expr.args) > 1 and not expr.free:
            moving = [axis for axis, index in enumerate(expr.args) if plan.varies(index)]
            if moving:
                gathers += not plan.can_permute(expr.param, moving[0])
            elif expr.param.source is not None and plan.varies(expr.param):
                gathers += not plan.can_stage(expr.param)
    return gathers, arithmetic
