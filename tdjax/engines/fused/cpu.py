"""The fused engine on a CPU: compile the kernel with LLVM, and share its tasks among threads."""

import ctypes
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tdjax._base import checks
from tdjax.engines.fused.cache import cached
from tdjax.engines.fused.code import Code, Value
from tdjax.engines.fused.deferring import defer_totals
from tdjax.engines.fused.emitter import Emitter
from tdjax.engines.fused.expressions import Unsupported
from tdjax.engines.fused.forwarding import forward_loads
from tdjax.engines.fused.kernel import emit_task, pack_arguments
from tdjax.engines.fused.lowering import Lowered, split_unread
from tdjax.engines.fused.memory import Memory
from tdjax.engines.fused.operands import Operand, Slot, aligned
from tdjax.engines.fused.pairing import two_steps
from tdjax.engines.fused.pipelining import draw_ahead, prefetch_rows
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.planning import plan_for_cpu
from tdjax.engines.fused.queueing import QueueEmitter
from tdjax.engines.fused.randomness import partitionable
from tdjax.engines.fused.schedule import Schedule
from tdjax.engines.fused.staggering import stagger
from tdjax.engines.program import Program
from tdjax.engines.runner import Chunk, Runner, swept_axes

# MXCSR's flush-to-zero and denormals-are-zero bits.
_FLUSH_DENORMALS = 0x8040
# Below this many steps of tasks, and this much memory, a thread costs more than it saves.
_MIN_SHARED_STEPS = 10_000
_MIN_SHARED_BYTES = 2**19
_FORWARDED_BYTES = 256

_llvm_lock = threading.Lock()


class Target(NamedTuple):
    """A processor to compile for."""

    triple: str
    name: str
    features: str

    @property
    def register_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


def host_target() -> Target:
    """This processor. The environment variable TDJAX_CPU=avx2 leaves AVX-512 unused."""
    target = _host()
    wanted = checks.one_of(os.environ.get("TDJAX_CPU", "native"), "TDJAX_CPU", ("native", "avx2"))
    if wanted == "avx2" and target.register_bytes == 64:
        return target._replace(name="x86-64-v3", features="+avx2,+fma")
    return target


@functools.cache
def _host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def thread_count() -> int:
    """The cores that this process may use, or the environment variable TDJAX_THREADS."""
    if "TDJAX_THREADS" in os.environ:
        text = os.environ["TDJAX_THREADS"]
        return checks.whole(int(text) if text.isdigit() else text, "TDJAX_THREADS", low=1)
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Source(NamedTuple):
    """A kernel's LLVM IR, and what a call to it needs."""

    text: str
    operands: list[Operand]
    scratch_bytes: int


def _arranged(program: Program, plan: Plan) -> Lowered:
    """The program, with its steps overlapped in whichever way suits them."""
    if plan.seeds == 1 and (pair := two_steps(program, plan)):
        return dataclasses.replace(plan.lower(program), two_steps=pair)
    lowered = defer_totals(program, plan)
    if plan.seeds > 1:
        return lowered
    if plan.forwards:
        return forward_loads(lowered, _FORWARDED_BYTES)
    if plan.staggers:
        lowered = stagger(lowered, plan.varying)
    if plan.draws_ahead:
        ahead = draw_ahead(lowered.step)
        prime, step = prefetch_rows(ahead) if plan.lanes == 1 else ahead
        return dataclasses.replace(lowered, prime=prime, step=step)
    return lowered


def write_kernel(program: Program, plan: Plan, rank: int, target: Target) -> Source:
    """Write a kernel whose threads take tasks from a shared counter until none is left."""
    code, lowered = Code(), _arranged(program, plan)
    names = ("%arguments", "%lengths", "%counter", "%scratch")
    arguments, lengths, counter, scratch = (Value(name, "ptr") for name in names)
    memory = Memory(code, plan, rank, arguments, scratch)
    memory.side_by_side = Schedule(plan, split_unread(lowered.step)[0]).indexed_alike()
    control = code.allocate(4) if target.triple.startswith("x86_64") else None
    if control:
        # Decaying traces pass through the denormals, which are slow. XLA flushes them too.
        code.call("llvm.x86.sse.stmxcsr", "void", 1, control)
        flushing = code.variable(code.binary("or", code.load(control, "i32"), _FLUSH_DENORMALS))
        code.call("llvm.x86.sse.ldmxcsr", "void", 1, flushing)
    tasks, grain = memory.argument("tasks"), memory.argument("grain")
    code.begin(more := code.label())
    first = code.emit(f"atomicrmw add {counter}, {grain} monotonic", "i64")
    with code.when(code.binary("icmp slt", first, tasks), repeat=more):
        last = code.intrinsic("smin", code.binary("add", first, grain), tasks)
        with code.loop(last, first) as number:
            emitter = QueueEmitter(memory, lowered) if plan.seeds > 1 else Emitter(memory)
            emit_task(emitter, lowered, number, lengths)
    if control:
        code.call("llvm.x86.sse.ldmxcsr", "void", 1, control)
    header = f"void @kernel({', '.join(f'ptr noalias {name}' for name in names)})"
    attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
    return Source(code.module(header, attributes), memory.operands, memory.scratch_bytes)


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.name, features=target.features, opt=2, jit=True
    )


def optimise(text: str, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Parse and optimise a module. Return it with the target machine that will compile it."""
    machine = _machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled as it should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module, machine


@functools.lru_cache(maxsize=256)
def _object_code(text: str, target: Target) -> bytes:
    with _llvm_lock:
        module, machine = optimise(text, target)
        return machine.emit_object(module)


@functools.lru_cache(maxsize=256)
def _load(object_code: bytes, target: Target) -> Callable[..., None]:
    with _llvm_lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        address = engine.get_function_address("kernel")
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address)
    function.engine = engine  # pyright: ignore[reportAttributeAccessIssue]  # It owns the code.
    return function


def compile_kernel(text: str, target: Target) -> Callable[..., None]:
    """The function `kernel` of a module, which takes four pointers."""
    return _load(_object_code(text, target), target)


class Binary(NamedTuple):
    """A compiled kernel and what a call to it needs, as the cache keeps it."""

    object_code: bytes
    operands: list[Operand]
    scratch_bytes: int
    unobservable: str | None


def _build(program: Program, plan: Plan, rank: int, target: Target) -> Binary:
    text, operands, scratch_bytes = write_kernel(program, plan, rank, target)
    unobservable = plan.lower(program).unobservable
    return Binary(_object_code(text, target), operands, scratch_bytes, unobservable)


def _once[T](make: Callable[..., T], program: Program, *options: Any) -> T:
    """`make(program, *options)`, from memory or from disk if it has been made before."""
    key = (make.__name__, partitionable(), *options)
    if key not in program.compiled:
        program.compiled[key] = cached((program.fingerprint, key), lambda: make(program, *options))
    return program.compiled[key]


class CpuKernel:
    """A program compiled for a grid of runs, whose inputs differ along `axes`.

    Attributes:
        unobservable: Why the kernel cannot compute the program's outputs, or None if it can.

    Raises:
        Unsupported: If the program cannot be lowered or compiled.
    """

    def __init__(
        self, program: Program, axes: tuple[frozenset[int], ...], shape: tuple[int, ...]
    ) -> None:
        self.rank, target, self.threads = len(shape), host_target(), thread_count()
        try:
            self.plan = _once(
                plan_for_cpu, program, axes, shape, target.register_bytes, self.threads
            )
            self.binary = _once(_build, program, self.plan, self.rank, target)
            self.function = _load(self.binary.object_code, target)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"the compiler failed with {error!r:.200}") from error
        self.unobservable = self.binary.unobservable

    def bind(self, inputs: Sequence[np.ndarray]) -> Runner:
        """The kernel with its inputs laid out. Neither this nor the runner calls JAX."""
        operands = self.binary.operands
        return functools.partial(
            self._run, [o if isinstance(o, Slot) else o.build(inputs, self.rank) for o in operands]
        )

    def _run(self, operands: list[Slot | np.ndarray], chunk: Chunk) -> None:
        shape = chunk.shape
        tasks = self.plan.tasks(shape)
        lengths = np.ascontiguousarray(chunk.lengths, np.int64)
        steps = tasks * self.plan.seeds * (int(lengths.sum()) + 20)
        shared = steps >= _MIN_SHARED_STEPS or self.binary.scratch_bytes >= _MIN_SHARED_BYTES
        threads = min(self.threads, tasks) if shared else 1
        header = {
            "tasks": tasks,
            "grain": max(1, tasks // (max(threads, 1) * 128)),
            "segments": len(lengths),
            "observed": chunk.observed,
            "fresh": chunk.fresh,
            "keep": chunk.keep,
        }
        arrays = [
            getattr(chunk, o.field)[o.number] if isinstance(o, Slot) else chunk.cut(o)
            for o in operands
        ]
        located = [(array.ctypes.data, array.strides[: len(shape)]) for array in arrays]
        arguments, counter = pack_arguments(header, shape, located), ctypes.c_int64(0)

        def work() -> None:
            scratch = aligned([self.binary.scratch_bytes], np.uint8, zeroed=False)
            pointers = arguments.ctypes.data, lengths.ctypes.data, ctypes.addressof(counter)
            self.function(*pointers, scratch.ctypes.data)

        if threads <= 1:
            return work()
        # ctypes releases the GIL. Leaving the block waits for the threads, even on Ctrl-C.
        with ThreadPoolExecutor(threads) as pool:
            others = [pool.submit(work) for _ in range(threads - 1)]
            work()
        for other in others:
            other.result()


class CpuRunner:
    """Runs a program as one kernel on every core.

    Raises:
        Unsupported: If the program cannot be lowered or compiled.
    """

    def __init__(
        self, program: Program, inputs: Sequence[np.ndarray], shape: tuple[int, ...]
    ) -> None:
        kernel = CpuKernel(program, swept_axes(inputs, len(shape)), shape)
        self.plan, self.unobservable = kernel.plan, kernel.unobservable
        self._run = kernel.bind(inputs)

    def __call__(self, chunk: Chunk) -> None:
        self._run(chunk)
