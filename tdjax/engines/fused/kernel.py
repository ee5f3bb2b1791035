"""One task of a kernel: fetch some runs, step them through every segment, and put them back."""

from collections.abc import Sequence

import numpy as np

from tdjax.engines.fused.code import Value
from tdjax.engines.fused.emitter import Emitter
from tdjax.engines.fused.expressions import Buffer
from tdjax.engines.fused.lowering import Lowered
from tdjax.engines.fused.memory import HEADER
from tdjax.engines.fused.operands import Slot

# A longer array is never held in registers, even by a GPU's group of lanes.
_MAX_REGISTER_BYTES = 2**14


def emit_task(emitter: Emitter, lowered: Lowered, number: Value, lengths: Value) -> None:
    """Write the code of task `number`. `lengths` points to each segment's steps, as int64s."""
    code, memory = emitter.code, emitter.memory

    def exchange(
        field: str, buffers: Sequence[Buffer], inward: bool, position: Value | int = 0
    ) -> None:
        # Loops over lanes index memory, which would keep the buffers out of registers.
        spares = {
            buffer: memory.reserve(buffer, memory.interleaves(buffer))
            for buffer in buffers
            if not buffer.wide or memory.host_bytes(buffer) <= _MAX_REGISTER_BYTES
        }
        for buffer, spare in () if inward else spares.items():
            memory.copy(spare, memory.place(buffer))
        with memory.each_lane() as lane:
            for slot, buffer in enumerate(buffers):
                start = memory.locate(Slot(field, slot), lane)
                host = code.offset(start, position, memory.host_bytes(buffer))
                place = spares.get(buffer) or memory.place(buffer)
                memory.transfer(buffer, place, lane, host, inward)
        for buffer, spare in spares.items() if inward else ():
            memory.copy(memory.place(buffer), spare)

    def flag(name: str, test: str = "ne") -> Value:
        return code.binary(f"icmp {test}", memory.argument(name), 0)

    with emitter.task(number):
        with emitter.each_seed(starting=True):
            with code.when(flag("fresh")):
                emitter.run(lowered.init)
            with code.when(flag("fresh", "eq")):
                exchange("carry", lowered.carry, inward=True)
        with code.loop(memory.argument("segments")) as segment:
            steps = code.load(code.offset(lengths, segment, 8), "i64", fixed=True)
            emitter.advance(lowered, steps)
            observed = code.binary("icmp slt", segment, memory.argument("observed"))
            with code.when(observed), emitter.each_seed():
                emitter.run(lowered.observe)
                outputs = [assignment.buffer for assignment in lowered.observe]
                exchange("outputs", outputs, inward=False, position=segment)
        with code.when(flag("keep")), emitter.each_seed():
            exchange("carry", lowered.carry, inward=False)


def pack_arguments(
    header: dict[str, int], shape: Sequence[int], operands: Sequence[tuple[int, Sequence[int]]]
) -> np.ndarray:
    """Lay out a kernel's arguments. Each operand is its address and its strides over the batch."""
    rows = [number for address, strides in operands for number in (address, *strides)]
    return np.array([*(header[name] for name in HEADER), *shape, *rows], np.int64)
