"""Where each buffer lives while a task runs, and how it gets there and back."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tdjax.engines.fused.code import Code, Value, constant, kind_of
from tdjax.engines.fused.expressions import Buffer
from tdjax.engines.fused.operands import Operand, Packed, Slot, Table
from tdjax.engines.fused.plan import Plan

Lane = int | Value

HEADER = ("tasks", "grain", "segments", "observed", "fresh", "keep")
"""The kernel's arguments are int64s: these, the batch's shape, then a row for each operand."""

# Larger buffers go to the heap, since a thread's stack may be small.
_MAX_STACK_BYTES = 2**14
_CACHE_WAY_BYTES, _STAGGER_BYTES = 4096, 5 * 64


class Place(NamedTuple):
    """A buffer's address in each lane, and the bytes between its elements along each axis.

    Attributes:
        interleaved: Whether the lanes' copies of an element are adjacent, so form a vector.
        fixed: Whether nothing writes it while the kernel runs.
        size: The bytes of all the lanes' copies, for a buffer that the kernel owns.
    """

    base: Callable[[Lane], Value]
    strides: tuple[int, ...]
    interleaved: bool = False
    fixed: bool = False
    size: int = 0


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Memory:
    """Hands out places, and notes the operands and the scratch memory that they need.

    Args:
        arguments: A pointer to the kernel's arguments.
        scratch: A pointer to this thread's memory, or None to keep everything on the stack.

    Attributes:
        homes: For each temporary that now uses the memory of another buffer, that buffer.
        side_by_side: The wide buffers that are interleaved, as the narrow ones are.
    """

    def __init__(
        self, code: Code, plan: Plan, rank: int, arguments: Value, scratch: Value | None
    ) -> None:
        self.code, self.plan, self.rank = code, plan, rank
        self.arguments, self.scratch = arguments, scratch
        self.operands: list[Operand] = []
        self.scratch_bytes = 0
        self.homes: dict[Buffer, Buffer] = {}
        self.side_by_side: set[Buffer] = set()
        self._places: dict[object, Place] = {}
        self._pointers: dict[Operand, Callable[[Lane], Value]] = {}
        self._prologue: list[str] = []
        self._coordinates = code.allocate(8 * rank * plan.lanes)

    def alongside(self, plan: Plan) -> "Memory":
        """Stack memory for another layout, in the same kernel."""
        other = Memory(self.code, plan, self.rank, self.arguments, None)
        other.operands = self.operands
        return other

    def argument(self, name: str | int, kind: str = "i64") -> Value:
        """One of the kernel's arguments, by its name in `HEADER` or its position after those."""
        position = HEADER.index(name) if isinstance(name, str) else len(HEADER) + name
        return self.code.load(self.code.offset(self.arguments, 8 * position), kind, fixed=True)

    @contextlib.contextmanager
    def task(self, number: Value) -> Iterator[None]:
        """Locate a task's runs in the batch. Places are valid inside the block."""
        code, plan = self.code, self.plan
        runs = constant(1)
        for axis in plan.lane_axes:
            runs = code.binary("mul", runs, self.argument(axis))
        blocks = code.binary("udiv", code.binary("add", runs, plan.lanes - 1), plan.lanes)
        first = code.binary("mul", code.binary("urem", number, blocks), plan.lanes)
        axes = [axis for axis in plan.task_axes if axis != plan.seed_axis]
        shared = self._unravel(code.binary("udiv", number, blocks), axes)
        with self.each_lane() as lane:
            # Spare lanes repeat the last run, so nothing needs masking.
            run = code.binary("add", first, lane)
            run = code.intrinsic("umin", run, code.binary("sub", runs, 1))
            for axis, index in (shared | self._unravel(run, plan.lane_axes)).items():
                code.store(index, self.coordinate(lane, axis))
        start = len(code.lines)
        yield
        code.lines[start:start] = self._prologue

    def _unravel(self, flat: Value, axes: Sequence[int]) -> dict[int, Value]:
        found = {}
        for axis in reversed(axes[1:]):
            found[axis] = self.code.binary("urem", flat, self.argument(axis))
            flat = self.code.binary("udiv", flat, self.argument(axis))
        return found | dict.fromkeys(axes[:1], flat)

    def coordinate(self, lane: Lane, axis: int) -> Value:
        """The address of a run's position along an axis of the batch."""
        lane = 0 if axis == self.plan.seed_axis else lane
        return self.code.offset(self.code.offset(self._coordinates, lane, 8 * self.rank), 8 * axis)

    def each_lane(self) -> contextlib.AbstractContextManager[Lane]:
        """A loop over the task's runs."""
        return self.code.loop(self.plan.lanes) if self.plan.lanes > 1 else contextlib.nullcontext(0)

    @contextlib.contextmanager
    def _at_start(self) -> Iterator[None]:
        """Write code that runs once, as the task starts."""
        lines, self.code.lines = self.code.lines, self._prologue
        yield
        self.code.lines = lines

    def locate(self, operand: Operand, lane: Lane) -> Value:
        """The address of one run's part of an operand."""
        if operand not in self.operands:
            self.operands.append(operand)
        row = self.rank + self.operands.index(operand) * (self.rank + 1)
        axes = {*self.plan.lane_axes, *self.plan.task_axes}
        if not isinstance(operand, Slot):
            axes &= frozenset().union(*(self.plan.axes[i] for i in operand.reads))
        pointer = self.argument(row, "ptr")
        for axis in sorted(axes):
            index = self.code.load(self.coordinate(lane, axis), "i64")
            pointer = self.code.offset(pointer, index, self.argument(row + 1 + axis))
        return pointer

    def pointers(self, operand: Table | Packed, varies: bool) -> Callable[[Lane], Value]:
        """Each lane's address of an input, worked out once a task."""
        if any(self.plan.seed_axis in self.plan.axes[i] for i in operand.reads):
            return lambda lane: self.locate(operand, lane)
        if operand not in self._pointers:
            code = self.code
            with self._at_start():
                if varies:
                    cells = code.allocate(8 * self.plan.lanes)
                    with self.each_lane() as lane:
                        code.store(self.locate(operand, lane), code.offset(cells, lane, 8))
                    self._pointers[operand] = lambda at: code.load(code.offset(cells, at, 8), "ptr")
                else:
                    shared = self.locate(operand, 0)
                    self._pointers[operand] = lambda _: shared
        return self._pointers[operand]

    def place(self, buffer: Buffer, rows: bool = False) -> Place:
        """Where a buffer is. With `rows`, whole vectors can be read along its last axis."""
        if buffer.source is None:
            buffer = self.homes.get(buffer, buffer)
            if buffer not in self._places:
                self._places[buffer] = self.reserve(buffer, self.interleaves(buffer))
            return self._places[buffer]
        shape = self.plan.padded(buffer.shape) if rows else buffer.shape
        table = Table(buffer, length=shape[-1] if rows else 0)
        base = self.pointers(table, self.plan.varies(buffer))
        return Place(base, c_strides(shape, buffer.dtype.itemsize), fixed=True)

    def interleaves(self, buffer: Buffer) -> bool:
        """Whether the lanes' copies of each element of a state or a temporary are adjacent."""
        chosen = self.homes.get(buffer, buffer) in self.side_by_side
        return not buffer.wide or chosen or (self.plan.side_by_side and self.plan.varies(buffer))

    def staged(self, buffer: Buffer) -> Place:
        """An interleaved copy of an input that differs among the lanes."""
        if buffer not in self._places:
            self._places[buffer] = place = self.reserve(buffer, interleaved=True)
            with self._at_start(), self.each_lane() as lane:
                self.transfer(buffer, place, lane, self.locate(Table(buffer), lane), inward=True)
        return self._places[buffer]

    def reserve(self, buffer: Buffer, interleaved: bool) -> Place:
        """New memory for a buffer's contents."""
        code, itemsize = self.code, buffer.dtype.itemsize
        lanes = self.plan.lanes if self.plan.varies(buffer) else 1
        shape = buffer.shape if interleaved else self.plan.padded(buffer.shape)
        size = max(math.prod(shape), 1) * itemsize
        if lanes > 1 and not interleaved and size >= _CACHE_WAY_BYTES:
            # Runs often touch the same few elements, which must not compete for one cache set.
            size += (_STAGGER_BYTES - size) % _CACHE_WAY_BYTES
        size *= lanes
        # What the lanes share is broadcast to them, which is free from memory but not a register.
        broadcast = buffer.fill is not None and lanes < self.plan.lanes
        stacked = self.scratch is None or (size <= _MAX_STACK_BYTES and not broadcast)
        pointer = code.allocate(size) if stacked else self.allocate(size)
        apart = 0 if lanes == 1 else itemsize if interleaved else size // lanes
        strides = c_strides(shape, itemsize * lanes if interleaved else itemsize)
        return Place(
            lambda lane: code.offset(pointer, lane, apart), strides, interleaved, size=size
        )

    def allocate(self, size: int) -> Value:
        """New bytes of this thread's memory."""
        assert self.scratch is not None
        with self._at_start():
            pointer = self.code.offset(self.scratch, self.scratch_bytes)
        self.scratch_bytes += -(-size // 64) * 64
        return pointer

    def address(self, place: Place, lane: Lane, index: Sequence[Value]) -> Value:
        """The address of one element in one lane."""
        pointer = place.base(lane)
        for position, stride in zip(index, place.strides, strict=True):
            pointer = self.code.offset(pointer, position, stride)
        return pointer

    def copy(self, target: Place, source: Place) -> None:
        """Copy between two places that were reserved alike."""
        self.code.copy(target.base(0), source.base(0), source.size)

    def host_bytes(self, buffer: Buffer) -> int:
        """The size of one run's array outside the kernel."""
        return buffer.nbytes

    def transfer(self, buffer: Buffer, place: Place, lane: Lane, host: Value, inward: bool) -> None:
        """Copy one run's contents of a buffer from, or to, an array in C order at `host`."""
        code, itemsize = self.code, buffer.dtype.itemsize
        outside = Place(lambda _: host, c_strides(buffer.shape, itemsize))
        source, target = (outside, place) if inward else (place, outside)
        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(code.loop(size)) for size in buffer.shape]
            value = code.load(self.address(source, lane, index), kind_of(buffer.dtype))
            code.store(value, self.address(target, lane, index))
