"""How runs are laid out in vector registers: a fixed rule over shapes, never a timing."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tdjax.engines.fused.expressions import Buffer, Expr, Unsupported, everything_under
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.lowering import Lowered, lower_program, split_unread
from tdjax.engines.fused.pipelining import MIN_PREFETCHED_BYTES
from tdjax.engines.fused.products import as_product
from tdjax.engines.fused.schedule import Schedule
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

# Cycles that a step spends waiting for the one before, however many runs it holds.
_LATENCY, _SCATTERED_LATENCY = 40, 300
_REGISTERS, _SPARE_REGISTERS = 32, 4
_MAX_LANE_READS = 512
_PATCH_CYCLES = 10

_MAX_STATE_BYTES = 2**26
# The state that each of a core's caches holds. Rows of dense features take half of the first.
_CACHE_BYTES, _SECOND_CACHE_BYTES, _OUTER_CACHE_BYTES = 40_000, 2**19, 2**22
_MAX_STAGED_BYTES = 2**20


class Plan(NamedTuple):
    """The layout of one task, which advances `lanes` runs together.

    Attributes:
        axes: For each input, the axes of the grid along which it differs.
        lane_axes: The axes of the grid whose runs share a task.
        task_axes: The other axes longer than 1.
        width: The reals in one vector register.
        limit: The longest axis of an array that is unrolled.
        permutes: Whether small tables can be looked up with AVX-512's permutes.
        striped: Whether matrices have a layout of their own, so stay out of packed rows.
        forwards: Whether a step keeps what it has gathered for the next.
        patches: Whether long arrays are scattered to in place.
        draws_ahead: Whether the sampling runs one step ahead of the updates.
        staggers: Whether long vectors are written in the loop that takes the next step's sums.
    """

    axes: tuple[frozenset[int], ...]
    lane_axes: tuple[int, ...]
    task_axes: tuple[int, ...]
    lanes: int
    width: int
    limit: int
    permutes: bool
    striped: bool = False
    forwards: bool = False
    patches: bool = False
    draws_ahead: bool = False
    staggers: bool = False

    def __str__(self) -> str:
        return f"{self.lanes} {'runs' if self.lanes > 1 else 'run'} at a time on each thread"

    def varies(self, value: Expr | Buffer) -> bool:
        """Whether a value can differ among the runs of a task."""
        return any(map(self._input_varies, value.reads))

    @property
    def varying(self) -> frozenset[int]:
        """The inputs that differ among the runs of a task."""
        return frozenset(filter(self._input_varies, range(len(self.axes))))

    def _input_varies(self, number: int) -> bool:
        return self.lanes > 1 and not self.axes[number].isdisjoint(self.lane_axes)

    def lower(self, program: Program) -> Lowered:
        """The program, lowered for this layout."""
        return lower_program(program, self.limit, self.varying, self.patches)

    def tasks(self, shape: Sequence[int]) -> int:
        """How many tasks a grid of runs makes."""
        blocks = -(-math.prod(shape[axis] for axis in self.lane_axes) // self.lanes)
        return blocks * math.prod(shape[axis] for axis in self.task_axes)

    def vector_length(self, size: int) -> int:
        """The lanes of the vectors that run along an axis."""
        return min(self.width, power_of_two(size))

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A wide array's shape in memory, where each row is whole vectors."""
        length = self.vector_length(shape[-1])
        return (*shape[:-1], -(-shape[-1] // length) * length)

    def can_permute(self, table: Buffer, axis: int) -> bool:
        """Whether a column of a table fits in few enough registers to look up by permutes."""
        size = table.dtype.itemsize
        registers = 8 if len(table.shape) == 1 else 2
        fits = size >= 4 and table.shape[axis] * size <= 64 * registers
        return self.permutes and fits and self.lanes >= 4 and not self.varies(table)

    def can_stage(self, table: Buffer) -> bool:
        """Whether a task should copy its runs' tables side by side, to read them as vectors."""
        return self.lanes * math.prod(table.shape) * table.dtype.itemsize <= _MAX_STAGED_BYTES


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def plan_for_cpu(
    program: Program,
    axes: tuple[frozenset[int], ...],
    shape: tuple[int, ...],
    register_bytes: int,
    threads: int,
) -> Plan:
    """Choose the layout for a grid of runs on a processor with vector registers of this size."""
    sizes = [aval.size * aval.dtype.itemsize for aval in program.carry]
    if sum(sizes) > _MAX_STATE_BYTES:
        raise Unsupported(f"one run's state takes {sum(sizes):,} bytes")
    reals = [aval for aval in program.carry if aval.dtype.kind == "f"]
    width = register_bytes // max(reals, key=lambda a: a.size).dtype.itemsize if reals else 8
    real_axes = [axis for axis, size in enumerate(shape) if size > 1]
    counts = sorted({1, 2, len(real_axes) - 1, len(real_axes)} - {-1, 0})
    subsets = [subset for count in counts for subset in itertools.combinations(real_axes, count)]
    most = (4 if register_bytes == 64 else 8) * width
    lane_counts = [1 << bits for bits in range(1, most.bit_length())]

    def layout(lane_axes: tuple[int, ...], lanes: int, limit: int) -> Plan:
        task_axes = tuple(axis for axis in real_axes if axis not in lane_axes)
        return Plan(
            axes, lane_axes, task_axes, lanes, width, limit, register_bytes == 64, patches=True
        )

    def best(limit: int, patched: _Patched, fewest: int = 1) -> Plan:
        carry = list(map(Graph(limit).buffer, program.carry, program.reads))
        choices = [((), 1), *itertools.product(subsets, lane_counts)]
        plans = (layout(lane_axes, lanes, limit) for lane_axes, lanes in choices if lanes >= fewest)
        return min(plans, key=lambda plan: _estimate(plan, carry, patched, shape, threads))

    limit = _ALONG_ROWS if _solves_a_large_system(program) else _ACROSS_RUNS
    patched = _patched(best(limit, _Patched((), False)), program)
    plan = best(limit, patched)
    if plan.lanes < width <= shape[-1] and _multiplies(plan, program):
        plan = best(limit, patched, fewest=width)
    gathers, arithmetic = _count(plan, program)
    scalar = plan.lanes == 1 and not patched.after_a_pass
    if scalar or gathers > max(_MAX_GATHERS, arithmetic // _USES_OF_A_GATHER):
        plan = best(_ALONG_ROWS, patched)
    else:
        plan = _narrowed(plan, program)._replace(forwards=gathers > 0)
    # One stream of draws is a chain of dependent loads. Running it ahead pays beside long updates.
    carry = plan.lower(program).carry
    one_stream = not any(buffer.dtype.kind != "f" and plan.varies(buffer) for buffer in carry)
    tables = (aval.size * aval.dtype.itemsize for aval in program.inputs if aval.ndim == 2)
    prefetches = plan.lanes == 1 and max(tables, default=0) >= MIN_PREFETCHED_BYTES
    wide = (buffer for buffer in carry if buffer.wide)
    return plan._replace(
        draws_ahead=one_stream and (prefetches or plan.lanes >= 4 * width),
        staggers=plan.lanes == 1 or all(map(plan.varies, wide)),
    )


def _solves_a_large_system(program: Program) -> bool:
    entries = max((aval.size for aval in program.carry if aval.ndim > 1), default=0)
    solves = program.record_work > _STEPS_IN_A_SOLVE * program.step_work
    return solves and entries > _MAX_SOLVED_ENTRIES


def _narrowed(plan: Plan, program: Program) -> Plan:
    """The plan with fewer lanes, where the step's own operations show that more do harm."""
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
    size = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in state)
    while (registers := plan.lanes // plan.width) > 1:
        spills = sweeps and live * registers > _REGISTERS - _SPARE_REGISTERS
        hides_sampling = len(own) * registers >= len(exprs) - len(own)
        most = _MAX_LANE_READS // (2 if size * plan.lanes > _OUTER_CACHE_BYTES else 1)
        if not (spills and hides_sampling) and reads * plan.lanes <= most:
            break
        plan = plan._replace(lanes=plan.lanes // 2)
    return plan


class _Patched(NamedTuple):
    """The wide arrays of the carry, by their numbers, of which a step changes single elements.

    Attributes:
        only: Those of which it writes no more than that.
        after_a_pass: Whether it also writes some of them whole.
    """

    only: Collection[int]
    after_a_pass: bool


def _patched(plan: Plan, program: Program) -> _Patched:
    lowered = plan.lower(program)
    schedule = Schedule(plan, split_unread(lowered.step)[0])
    whole = schedule.written_whole()
    only = [i for i, buffer in enumerate(lowered.carry) if buffer.wide and buffer not in whole]
    return _Patched(only, not whole.isdisjoint(schedule.homes.values()))


def _multiplies(plan: Plan, program: Program) -> bool:
    """Whether a step has a product with a matrix, which whole registers of runs can share."""
    loads = (expr for expr in everything_under(plan.lower(program).step) if expr.op == "load")
    return any(load.param.fill and as_product(load.param.fill) for load in loads)


def _estimate(
    plan: Plan, carry: list[Buffer], patched: _Patched, shape: tuple[int, ...], threads: int
) -> float:
    """Rough cycles for one step of every run. Integer state stands for the work of sampling."""
    registers = -(-plan.lanes // plan.width)
    cycles, live, memory, total = 0.0, 0, 0, 0
    for number, buffer in enumerate(carry):
        size, varies = math.prod(buffer.shape), plan.varies(buffer)
        vectors = -(-size // plan.width)
        total += size * buffer.dtype.itemsize * (plan.lanes if varies else 1)
        if number in patched.only:
            cycles += _PATCH_CYCLES * (plan.lanes if varies else 1)
        elif buffer.dtype.kind != "f":
            cycles += size * (1.5 * plan.lanes if varies else 2)
        elif not varies and (plan.lanes > 1 or not patched.after_a_pass):
            cycles += 1.5 * vectors
        elif buffer.wide:
            cycles += 2 * vectors * plan.lanes
            memory += size * buffer.dtype.itemsize * plan.lanes
        else:
            cycles += 1.25 * size * registers
            live += size * registers
    # Seeds that do not sample are replaying logs, and too many streams defeat the prefetcher.
    samples = any(buffer.dtype.kind != "f" and plan.varies(buffer) for buffer in carry)
    if len(shape) - 1 in plan.lane_axes and not samples:
        cycles *= max(plan.lanes / 8, 1)
    spilled = max(live - _REGISTERS, 0) / _REGISTERS if registers > 1 else 0
    near = _CACHE_BYTES if patched.after_a_pass else _CACHE_BYTES // 2
    cycles *= 1 + 0.12 * spilled + 0.5 * (memory > near) + (memory > _SECOND_CACHE_BYTES)
    cycles += _SCATTERED_LATENCY if patched.after_a_pass else _LATENCY
    if plan.lanes > 1 and total > _MAX_STATE_BYTES:
        return math.inf
    return -(-plan.tasks(shape) // threads) * (cycles + 0.01 * plan.lanes)


def _count(plan: Plan, program: Program) -> tuple[int, int]:
    """The elements of matrices that a step fetches a lane at a time, and its real arithmetic."""
    gathers = arithmetic = 0
    for expr in everything_under(plan.lower(program).step):
        if expr.dtype.kind == "f":
            arithmetic += {"add": 1, "sub": 1, "mul": 1, "fma": 2}.get(expr.op, 0)
        if expr.op == "load" and len(expr.args) > 1 and not expr.free:
            moving = [axis for axis, index in enumerate(expr.args) if plan.varies(index)]
            if moving:
                gathers += not plan.can_permute(expr.param, moving[0])
            elif expr.param.source is not None and plan.varies(expr.param):
                gathers += not plan.can_stage(expr.param)
    return gathers, arithmetic
