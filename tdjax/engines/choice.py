"""Which engine runs a program, and where. The rule is fixed, never a timing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tdjax.engines.devices import Device, device_is_named, host_device, local_devices, together
from tdjax.engines.fused.cpu import CpuRunner, host_target, thread_count
from tdjax.engines.fused.expressions import Unsupported
from tdjax.engines.fused.gpu.driver import GpuError, gpu_of
from tdjax.engines.fused.gpu.runner import GpuRunner
from tdjax.engines.fused.gpu.self_check import GpuLost, checked_kernel
from tdjax.engines.jaxprs import largest_factor
from tdjax.engines.program import Program
from tdjax.engines.runner import Chunk, Runner
from tdjax.engines.xla import XlaRunner

ENGINES = ("auto", "fused", "xla")

# A GPU takes about ten times as long as a CPU over one step of one run, so a job with fewer runs
# than this, and fewer numbers in all of their states, ends sooner on the CPU.
_FEW_RUNS, _FEW_NUMBERS = 256, 2**14
# The kernel reads a matrix again for every few runs, which is slow once it outgrows a cache.
_MANY_PRODUCTS, _LARGE_MATRIX = 16, 2**17


class Choice(NamedTuple):
    """A program ready to run, the engine's name, and why it is that one.

    Attributes:
        width: About how many runs take a step in the time that one does.
        speed: A cautious guess at the device's speed, as a multiple of a CPU's.
        step_work, record_work: Rough counts of the operations in one run's step and record.
        holds_records: Whether the runner can leave all of a batch's records on one GPU.
    """

    runner: Runner
    engine: str
    reason: str
    width: int
    speed: float = 1.0
    step_work: float = 0.0
    record_work: float = 0.0
    holds_records: bool = False


def choose(
    engine: str, program: Program, inputs: Sequence[np.ndarray], shape: tuple[int, ...]
) -> Choice:
    """Bind a program to the inputs of a grid of runs, on the engine asked for."""
    # A mistake in the environment's variables is the user's to mend, so it is raised.
    host_target()
    thread_count()
    devices, host, job = local_devices(), host_device(), (program, inputs, shape)
    if devices[0].platform == "cpu" or host is None or engine != "auto":
        return _on(devices, engine, *job)
    runs, numbers = math.prod(shape), sum(aval.size for aval in program.carry)
    if runs < _FEW_RUNS and runs * numbers < _FEW_NUMBERS and not device_is_named():
        cause = f"{runs} runs of this size are too few to fill a GPU"
    else:
        try:
            return _on(devices, engine, *job)
        except GpuLost as error:
            cause = str(error)
    choice = _on([host], engine, *job)
    return choice._replace(reason=f"it runs on the CPU, since {cause}; {choice.reason}")


def _on(
    devices: Sequence[Device],
    engine: str,
    program: Program,
    inputs: Sequence[np.ndarray],
    shape: tuple[int, ...],
) -> Choice:
    on_cpu, rank = devices[0].platform == "cpu", len(shape)
    shared = f"; {len(devices)} devices share the runs" if len(devices) > 1 else ""

    def choice(runners: Sequence[Runner], name: str, reason: str) -> Choice:
        sizes = (16, 1) if on_cpu else (1024, 16)
        works, holds = (program.step_work, program.record_work), not (on_cpu or shared)
        return Choice(together(runners), name, reason, *sizes, *works, holds)

    def on_xla() -> list[XlaRunner]:
        return [XlaRunner(program, inputs, rank, device) for device in devices]

    if engine == "xla":
        return choice(on_xla(), "xla", "it was asked for" + shared)
    fused, left = for_kernel(program, math.prod(shape))
    try:
        if on_cpu:
            # Its threads use every core, however many devices JAX counts them as.
            runner = CpuRunner(fused, inputs, shape)
            layout, unobservable = str(runner.plan), left or runner.unobservable
            runners = [_observed_by_xla(runner, on_xla()[0]) if unobservable else runner]
        else:
            gpus = list(map(gpu_of, devices))
            kernel, faults = checked_kernel(fused, inputs, shape, gpus)
            layout = f"{kernel.layout}{faults and f' ({faults})'}{shared}"
            unobservable = left or kernel.unobservable
            pairs = zip(gpus, on_xla() if unobservable else [None] * len(gpus), strict=True)
            runners = [GpuRunner(kernel, inputs, rank, *pair) for pair in pairs]
    except Warning:
        raise
    except Exception as error:
        if engine == "fused":
            advice = f'`engine` is "fused", but {failure(error)}. Use "auto" or "xla".'
            foreseen = isinstance(error, Unsupported | GpuError)
            raise ValueError(advice) from (None if foreseen else error)
        if isinstance(error, GpuLost):
            raise
        return choice(on_xla(), "xla", failure(error) + shared)
    reason = f"the step lowers to one kernel, with {layout}"
    if unobservable:
        reason += f"; XLA computes the records, since {unobservable}"
    return choice(runners, "fused", reason)


def for_kernel(program: Program, runs: int) -> tuple[Program, str | None]:
    """The part of a program that the kernel should take, and why if that is not all of it."""
    if runs >= _MANY_PRODUCTS and largest_factor(program.observe) >= _LARGE_MATRIX:
        return program.unobserved, "they multiply by a large matrix"
    return program, None


def failure(error: Exception) -> str:
    """Why there is no kernel, given what was raised in making it."""
    if isinstance(error, Unsupported):
        return f"the step cannot be lowered: {error}"
    if isinstance(error, GpuError):
        return f"the GPU cannot run the kernel: {error}"
    return f"the kernel failed to compile: {type(error).__name__}: {str(error)[:300]}"


def _observed_by_xla(runner: Runner, observer: XlaRunner) -> Runner:
    def run_and_observe(chunk: Chunk) -> None:
        # XLA reads the carry after each segment, but a carry that is not kept must stay as it is.
        if not chunk.keep:
            chunk = chunk._replace(carry=[array.copy() for array in chunk.carry])
        for index in range(len(chunk.lengths)):
            segment = chunk.segments(index, index + 1)
            runner(segment._replace(observed=0, keep=True))
            if segment.observed:
                observer.observe(segment)

    return run_and_observe
