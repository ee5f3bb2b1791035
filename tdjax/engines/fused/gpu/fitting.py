"""Lowering a program for one GPU thread, and refusing what does not fit in its memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tdjax.engines.fused.expressions import Assignment, Unsupported
from tdjax.engines.fused.gpu import layouts
from tdjax.engines.fused.gpu.layouts import WARP
from tdjax.engines.fused.gpu.spreading import Deal, Shared, Spreader
from tdjax.engines.fused.lowering import Lowered, lower_program, split_unread
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.schedule import Schedule
from tdjax.engines.program import Program

MAX_THREAD_BYTES = 2**13
"""The most state that a thread keeps. Its registers hold 1 KiB, and the rest goes to memory
that the driver reserves for every thread that the GPU can hold, whatever is launched."""

MAX_SHARED_BYTES = 48 * 2**10
"""The shared memory that every GPU gives a block."""

# The longest axes to unroll, in the order tried. An array that is looped over leaves registers.
_LIMITS = (64, 16)

PLAN = Plan((), (), (), lanes=1, width=1, limit=_LIMITS[0], permutes=False, striped=True)
"""To the emitter, a GPU thread is a processor without vectors."""


class Thread(NamedTuple):
    """The program of one thread, and whether its long arrays go to global scratch memory."""

    lowered: Lowered
    deal: Deal
    shared_bytes: int = 0
    in_scratch: bool = False


def _is_sparse(program: Program) -> bool:
    """Whether the state is long, and a step touches only a few of its elements."""
    if layouts.vector_length(program) <= _LIMITS[0]:
        return False
    needed, _ = split_unread(lower_program(program, _LIMITS[1], patches=True).step)
    schedule = Schedule(PLAN, needed)
    passes = (math.prod(buffer.shape) for buffer in schedule.written_whole())
    return bool(schedule.homes) and max(passes, default=0) <= _LIMITS[0]


def whole_run(program: Program) -> Thread:
    """The program of a thread that has a run to itself, with as much in registers as can be."""
    sparse, state = _is_sparse(program), layouts.state_bytes(program)
    if not sparse:
        _require_room(state, "one run's state")
    try:
        lowered = lower_program(program, _LIMITS[0], patches=True)
    except Unsupported:
        lowered = lower_program(program, _LIMITS[1], patches=True)
    if sparse and state > MAX_THREAD_BYTES:
        return Thread(lowered, Deal(1, 1), in_scratch=True)
    _require_room(_temporary_bytes([*lowered.init, *lowered.step]), "a step's scratch memory")
    try:
        _require_room_to_observe(lowered.observe)
    except Unsupported as error:
        lowered = dataclasses.replace(lowered, observe=[], unobservable=str(error))
    return Thread(lowered, Deal(1, 1))


def one_lane(program: Program, lanes: int) -> Thread:
    """The program of one of the threads that share a run."""
    if _is_sparse(program):
        raise Unsupported("a step changes too few weights to share them out")
    length, deal = layouts.vector_length(program), layouts.deal_for(program, lanes)
    _require_room(layouts.state_bytes(program) // lanes, f"a {lanes}th of one run's state")
    short = min(length - 1, _LIMITS[1])
    whole, spreader, shared = lower_program(program, short), Spreader(deal, short, length), [0]

    def spread(assignments: Sequence[Assignment], what: str) -> list[Assignment]:
        own = spreader.spread(assignments)
        # An odd number of stripes puts the copies of a warp's runs in different banks.
        size = spreader.shared_bytes
        size = size | 16 if size and lanes < WARP else size
        if (total := size * WARP // lanes) > MAX_SHARED_BYTES:
            raise Unsupported(
                f"{what} takes {total:,} bytes of a warp's shared memory, which holds "
                f"{MAX_SHARED_BYTES:,}"
            )
        _require_room(_temporary_bytes(own), f"{what}'s scratch memory")
        shared.append(size)
        return own

    carry = list(map(spreader.part, whole.carry))
    init, step = spread(whole.init, "the first state"), spread(whole.step, "a step")
    try:
        observe, unobservable = spread(whole.observe, "a record"), whole.unobservable
        _require_room_to_observe(observe)
    except Unsupported as error:
        observe, unobservable, shared = [], str(error), shared[:3]
    return Thread(
        Lowered(whole.inputs, carry, init, step, observe, unobservable), deal, max(shared)
    )


def _require_room(size: int, what: str) -> None:
    if size > MAX_THREAD_BYTES:
        raise Unsupported(
            f"{what} takes {size:,} bytes, and a GPU thread keeps at most {MAX_THREAD_BYTES:,}"
        )


def _require_room_to_observe(observe: Sequence[Assignment]) -> None:
    _require_room(sum(assignment.buffer.nbytes for assignment in observe), "one run's record")
    _require_room(_temporary_bytes(observe), "a record's scratch memory")


def _temporary_bytes(assignments: Sequence[Assignment]) -> int:
    schedule = Schedule(PLAN, assignments)
    buffers = {schedule.home(e.param) for e in schedule.exprs if e.op == "load"}
    return sum(b.nbytes for b in buffers if b.fill and not isinstance(b, Shared))
