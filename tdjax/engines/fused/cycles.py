"""A rough model of the time that a layout takes on a CPU, by which layouts are compared.

The constants are cycles of a Zen 5 core, fitted to timings of the layouts of random sweeps. Where
a plan has no permutes, and so half the registers, the corrections were fitted on a Zen 3.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tdjax.engines.fused.expressions import Buffer
from tdjax.engines.fused.plan import Plan

REGISTERS = 32
MAX_STATE_BYTES = 2**26

# What a step spends waiting for the one before, however many runs it holds.
_LATENCY, _SWEEP_LATENCY, _SCATTERED_LATENCY = 40, 25, 300
_PATCH = 10
# The state that each of a core's caches holds. Rows of dense features take half of the first.
_CACHE_BYTES, _SECOND_CACHE_BYTES = 40_000, 2**19
# A finite problem's sampler: the operations that its integer state stands for, and the cycles to
# queue one draw for a vector of seeds.
_PLAIN_SAMPLING, _PLAIN_DRAW = 85, 130
# Without AVX-512: what draws that are not queued add to a sweep, and the state at which taking
# seeds in turn has its full cost.
_SCALAR_SAMPLING, _COPIED_BYTES = 1.2, 2**13


class Work(NamedTuple):
    """What the time of a step depends on, apart from the layout.

    Attributes:
        patched: The numbers of the carry's wide arrays that a step does not write whole.
        after_a_pass: Whether it changes single elements of one that it has written whole.
        rows: The input matrices of which it reads a row.
        factors: Those by which it multiplies a vector.
        entries: How many entries of short matrices it multiplies by, unrolled.
        shared: How many operations of sampling are the same along some axes of the grid.
        sampling: The most of those along any axis but the seeds'. It is 0 if nothing is swept,
            and if the step scatters, which then costs more than its sampling.
    """

    carry: Sequence[Buffer]
    patched: Collection[int] = ()
    after_a_pass: bool = False
    rows: Collection[Buffer] = ()
    factors: Collection[Buffer] = ()
    entries: int = 0
    shared: Callable[[tuple[int, ...]], int] = lambda _: 0
    sampling: int = 0


def samples_in_lanes(plan: Plan, carry: Sequence[Buffer]) -> bool:
    """Whether the runs of a task draw different random numbers."""
    return any(buffer.dtype.kind != "f" and plan.varies(buffer) for buffer in carry)


def is_sweep(plan: Plan, work: Work) -> bool:
    """Whether the runs of a task are settings that share one stream of random numbers."""
    return work.sampling > 0 and plan.lanes > 1 and not samples_in_lanes(plan, work.carry)


def state_bytes(plan: Plan, carry: Sequence[Buffer]) -> int:
    """Of the runs that a task advances together."""
    return sum(buffer.nbytes * (plan.lanes if plan.varies(buffer) else 1) for buffer in carry)


def cycles(plan: Plan, work: Work, shape: tuple[int, ...], threads: int) -> float:
    """For one step of every run."""
    if plan.lanes > 1 and state_bytes(plan, work.carry) > MAX_STATE_BYTES:
        return math.inf
    samples, sweep = samples_in_lanes(plan, work.carry), is_sweep(plan, work)
    if samples and not plan.permutes and plan.lanes > _most_sampled(plan, work):
        return math.inf
    shared = max(work.shared(plan.lane_axes) - _PLAIN_SAMPLING, 0) if sweep else 0
    own = max(work.sampling - _PLAIN_SAMPLING, 0) - shared
    total, live, memory = _updating(plan, work, sweep)
    total += 0.2 * own * plan.registers + (_reading(plan, work, samples) if work.sampling else 0)
    # Seeds that do not sample are replaying logs, and too many streams defeat the prefetcher.
    if len(shape) - 1 in plan.lane_axes and not (samples or sweep):
        total *= max(plan.lanes / 8, 1)
    spilled = max(live - REGISTERS, 0) / REGISTERS if plan.registers > 1 else 0
    near = _CACHE_BYTES if work.after_a_pass or plan.side_by_side else _CACHE_BYTES // 2
    total *= 1 + 0.12 * spilled + 0.5 * (memory > near) + (memory > _SECOND_CACHE_BYTES)
    if not sweep:
        total += _SCATTERED_LATENCY if work.after_a_pass else _LATENCY
    else:
        # Scalar sampling, vector arithmetic and the wait for the last step largely overlap.
        total = math.hypot(total, _SWEEP_LATENCY, 2 * shared * (plan.seeds == 1))
        total = (total + _LATENCY * (memory > 0)) * (1.1 if plan.lanes < plan.width else 1)
        # Two settings that share a plain sampler save too little to repay their empty lanes.
        total *= 2 if math.prod(shape[axis] for axis in plan.lane_axes) == 2 and not shared else 1
    if plan.seeds > 1:
        copying = 1 + 0.25 * min(memory / (1 if plan.permutes else _COPIED_BYTES), 1)
        total *= copying * min(plan.seeds, shape[plan.seed_axis])
        total += _PLAIN_DRAW + 0.8 * shared
    elif sweep and not plan.permutes:
        total *= _SCALAR_SAMPLING
    return -(-plan.tasks(shape) // threads) * (total + 0.01 * plan.lanes)


def _most_sampled(plan: Plan, work: Work) -> int:
    """The lanes that 16 registers can sample for. Each spill takes one of the scarce stores."""
    return 16 if any(buffer.wide for buffer in work.carry) else max(2 * plan.width, 8)


def _updating(plan: Plan, work: Work, sweep: bool) -> tuple[float, int, int]:
    """The cycles to update the carry, the registers that it holds, and the bytes passed over."""
    total, live, memory = 0.0, 0, 0
    for number, buffer in enumerate(work.carry):
        size, lanes = math.prod(buffer.shape), plan.lanes if plan.varies(buffer) else 1
        vectors, registers = -(-size // plan.width), size * plan.registers
        if number in work.patched:
            total += _PATCH * lanes
        elif buffer.dtype.kind != "f":
            total += 1.5 * size * lanes * (plan.seeds == 1)
        elif lanes == 1 and (plan.lanes > 1 or not work.after_a_pass):
            total += 1.5 * vectors
        elif buffer.wide:
            total += 1.75 * registers if plan.side_by_side else (2 * vectors + 0.4 * sweep) * lanes
            memory += buffer.nbytes * lanes
        else:
            total += (1 if sweep else 1.25) * registers
            live += registers
    return total, live, memory


def _reading(plan: Plan, work: Work, samples: bool) -> float:
    """The cycles to fetch rows from beyond the first cache, and to multiply by matrices."""
    total = 0.75 * work.entries * plan.registers
    for table in work.rows:
        copies = plan.lanes if plan.varies(table) else 1
        size, length = table.nbytes * copies, table.shape[1]
        wait = 5 if size > 1.5 * _SECOND_CACHE_BYTES else 1 if size > _CACHE_BYTES else 0
        # With the draws queued, the processor sees which short rows come next.
        wait *= 0.2 if plan.seeds > 1 and length <= plan.limit else 1
        total += wait * (plan.lanes if samples else copies) * length / plan.width
    for matrix in work.factors:
        together = not plan.varies(matrix) and plan.lanes >= plan.width
        total += math.prod(matrix.shape) * plan.registers * (0.25 if together else 1)
    return total
