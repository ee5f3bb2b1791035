"""The kernel for a GPU, with each run's state in the registers of one thread or of several."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

from tdjax.engines.fused.cache import cached
from tdjax.engines.fused.code import Code, Value, constant
from tdjax.engines.fused.cpu import Target, optimise
from tdjax.engines.fused.expressions import (
    Assignment,
    Expr,
    Unsupported,
    everything_under,
    values_of,
)
from tdjax.engines.fused.forwarding import forward_loads
from tdjax.engines.fused.gpu.fitting import PLAN, Thread, one_lane, whole_run
from tdjax.engines.fused.gpu.layouts import Layout
from tdjax.engines.fused.gpu.thread_emitter import Steps, ThreadEmitter
from tdjax.engines.fused.gpu.thread_memory import Seat, ThreadMemory, in_global_memory
from tdjax.engines.fused.kernel import emit_task
from tdjax.engines.fused.lowering import Lowered
from tdjax.engines.fused.memory import HEADER
from tdjax.engines.fused.operands import Operand
from tdjax.engines.fused.pipelining import Pipelined, divide_ahead, draw_ahead
from tdjax.engines.fused.plan import Plan
from tdjax.engines.program import Program

ENTRY = "tdjax_runs"

# The driver compiles PTX for any later GPU, and no newer instruction would be used.
OLDEST_CAPABILITY = 7.0
_TARGET = Target("nvptx64-nvidia-cuda", f"sm_{OLDEST_CAPABILITY * 10:.0f}", "")
_MAX_PARAMETERS = 512
# The state, and rows of features kept for the next step, that fit in a thread's registers.
_REGISTER_BYTES = 700
# The most state with which the steps' loop, and then a record's, can be unrolled without spills.
_UNROLLED_BYTES, _CROWDED_BYTES = 350, 520
# Left alone, the assembler fills spare registers with loads that it has moved forward. A thread
# that holds at most this much is kept to half of them, so that 65,536 threads fit a GPU at once.
# The lanes of a run hold more besides, and would spill.
_HALF_OF_THE_REGISTERS, _HALF_OF_A_LANES = 310, 210
# A step of up to this many operations is taken `_UNROLLED` times a turn of the loop.
_SHORT_STEP, _UNROLLED = 450, 4


class Kernel(NamedTuple):
    """A kernel's LLVM IR, and what a launch needs.

    Its parameters are the address of the segments' lengths, the address of the scratch memory,
    `scratch_bytes`, the bits of each input in `by_value`, and then those of `pack_arguments`.

    Attributes:
        unobservable: Why it cannot compute the records, if it cannot.
        shared_bytes, scratch_bytes: The shared and the global memory that each run works in.
    """

    text: str
    layout: Layout
    by_value: list[int]
    operands: list[Operand]
    unobservable: str | None
    shared_bytes: int
    scratch_bytes: int


def kernel_for(
    program: Program,
    axes: tuple[frozenset[int], ...],
    shape: tuple[int, ...],
    layout: Layout,
    on_host: bool = True,
) -> Kernel:
    """The kernel for a grid of runs, whose inputs differ along `axes`.

    Args:
        on_host: Whether the inputs' values will be known to the code that launches it.

    Raises:
        Unsupported: If the program cannot be lowered, or is too large for the layout.
    """
    key = (layout, on_host, axes, tuple(size > 1 for size in shape))
    if key not in program.compiled:
        program.compiled[key] = cached((program.fingerprint, key), lambda: _make(program, *key))
    return program.compiled[key]


def _make(
    program: Program,
    layout: Layout,
    on_host: bool,
    axes: tuple[frozenset[int], ...],
    long: tuple[bool, ...],
) -> Kernel:
    thread = whole_run(program) if layout.lanes == 1 else one_lane(program, layout.lanes)
    # Neighbouring runs differ along the last of these axes. Where that changes no lookup, as in a
    # sweep of step sizes, a warp's loads are all from one row.
    loads = [e for e in everything_under(thread.lowered.step) if e.op == "load"]
    moving = [e for e in loads if any(index.reads for index in e.args)]
    scattered = {axis for expr in moving for i in expr.reads for axis in axes[i]}
    order = sorted(itertools.compress(itertools.count(), long), key=lambda a: a not in scattered)
    scalars = (e.param.source for e in loads if not e.args and e.dtype.kind == "f")
    by_value = sorted({i for i in scalars if on_host and isinstance(i, int) and not axes[i]})
    plan = PLAN._replace(axes=axes, task_axes=tuple(order))
    return _write(thread, layout, plan, len(long), by_value)


def _pipeline(lowered: Lowered, pipelined: bool) -> tuple[Lowered, Steps]:
    """Arrange the step for speed. Every value is computed by the same operations as before."""
    state = sum(buffer.nbytes for buffer in lowered.carry if not buffer.wide)
    lowered = forward_loads(lowered, _REGISTER_BYTES - state, partly=True)
    primes, step, count = [lowered.prime], _shallow_first(lowered.step), 0
    if pipelined:
        prime, step = draw_ahead(step)
        primes.append(prime)
        exprs = [expr for expr in everything_under(step) if expr.op != "const"]
        loops = any(expr.free for expr in exprs) or any(a.buffer.wide for a in step)
        if len(exprs) <= _SHORT_STEP and not loops:
            count = _UNROLLED if state <= _UNROLLED_BYTES else 1
    unrolled = divide_ahead(step, count) if count > 1 else Pipelined([], step)
    return dataclasses.replace(lowered, step=step, prime=[]), Steps(primes, unrolled, count)


def _shallow_first(step: list[Assignment]) -> list[Assignment]:
    """Update a trace before the weights: this state's features then make room for the next's."""
    depth: dict[Expr, int] = {}
    for expr in everything_under(step):
        depth[expr] = 1 + max((depth[arg] for arg in expr.args), default=0)

    def lateness(assignment: Assignment) -> tuple[bool, int]:
        deepest = max((depth[value] for value in values_of([assignment])), default=0)
        return not assignment.buffer.shape, deepest

    return sorted(step, key=lateness)


def _write(thread: Thread, layout: Layout, plan: Plan, rank: int, by_value: list[int]) -> Kernel:
    code, lanes = Code(), layout.lanes
    block, size, within = (
        code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", 1)
        for name in ("ctaid", "ntid", "tid")
    )
    seated = code.cast("zext", code.binary("udiv", within, lanes), "i64")
    each = code.cast("zext", code.binary("udiv", size, lanes), "i64")
    number = code.binary("add", code.binary("mul", code.cast("zext", block, "i64"), each), seated)
    shared = code.cast("addrspacecast", Value("@shared", "ptr addrspace(3)"), "ptr")
    lengths, scratch = (in_global_memory(code, Value(n, "i64")) for n in ("%lengths", "%scratch"))
    seat = Seat(
        thread.deal,
        code.binary("urem", within, lanes),
        code.offset(shared, seated, thread.shared_bytes),
        code.offset(scratch, number, Value("%scratch_bytes", "i64")) if thread.in_scratch else None,
    )
    memory = ThreadMemory(code, plan, rank, seat)
    lowered, steps = _pipeline(thread.lowered, layout.pipelined)
    last = code.binary("sub", memory.argument("tasks"), 1)
    # A shuffle needs its whole warp, so spare threads repeat the last run rather than leave.
    with code.when(code.binary("icmp sle", number, last) if lanes == 1 else constant(1, "i1")):
        task = code.intrinsic("smin", number, last)
        emit_task(ThreadEmitter(memory, steps, by_value), lowered, task, lengths)
    count = len(HEADER) + rank + len(memory.operands) * (rank + 1)
    names = ["lengths", "scratch", "scratch_bytes", *(f"input{index}" for index in by_value)]
    names += [f"a{position}" for position in range(count)]
    if len(names) > _MAX_PARAMETERS:
        raise Unsupported(f"it has {len(memory.operands)} arrays, too many for a GPU's kernel")
    code.declarations.add("@shared = external addrspace(3) global [0 x i8], align 16")
    header = f"ptx_kernel void @{ENTRY}({', '.join(f'i64 %{n}' for n in names)})"
    held = sum(assignment.buffer.nbytes for assignment in lowered.step)
    light = held <= (_HALF_OF_THE_REGISTERS if lanes == 1 else _HALF_OF_A_LANES)
    if held > _CROWDED_BYTES:
        code.declarations.add(r'module asm ".pragma \22nounroll\22;"')
    text = code.module(header, '"nvvm.maxnreg"="128"' if light else "")
    sizes = thread.shared_bytes, memory.scratch_bytes
    return Kernel(text, layout, by_value, memory.operands, lowered.unobservable, *sizes)


@functools.lru_cache(maxsize=256)
def to_ptx(text: str) -> str:
    """Compile a kernel's IR."""

    def assembly() -> str:
        module, machine = optimise(text, _TARGET)
        return machine.emit_assembly(module)

    return cached(("ptx", text), assembly)
