"""The reference engine: `vmap` over a loop, compiled by XLA. It runs any program anywhere."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tdjax._base.jax_settings import own_settings
from tdjax.engines.devices import Device, local_devices
from tdjax.engines.extend import jaxpr_as_fun, loop_options
from tdjax.engines.program import Program
from tdjax.engines.runner import Chunk, DeviceRunner, swept_axes

Axes = Sequence[frozenset[int]]
Arrays = list[jax.Array]

# At each turn of a loop whose length XLA does not know, the host waits for a GPU to test the
# condition. There the steps are taken in blocks of a known length. They are not unrolled: XLA
# would then round a step by its place in the block, and results would depend on the chunks.
_BLOCK_STEPS = {"gpu": 64}
_SHORT_ARRAY = 64


class _Compiled(NamedTuple):
    init: Callable[..., Arrays]
    repeat: Callable[[Arrays, Arrays, Any], Arrays]
    look: Callable[..., Arrays]
    look_at_whole: Callable[[Arrays, Arrays], Arrays]


class XlaRunner(DeviceRunner):
    """Runs a program on one of JAX's devices.

    Each array spans only the batch axes that can affect it, so the runs of a sweep share their
    sampling, and all runs share their clock.
    """

    # These are copied once more on the host, outside any budget for memory.
    record_bytes = 2**20

    def __init__(
        self, program: Program, inputs: Sequence[np.ndarray], rank: int, device: Device = None
    ) -> None:
        self.rank, self.device = rank, device or local_devices()[0]
        self.block = _BLOCK_STEPS.get(self.device.platform)
        self.arrays = inputs
        self.axes = axes = swept_axes(inputs, rank)
        self.carry_axes = [frozenset().union(*(axes[i] for i in read)) for read in program.reads]
        self.output_axes = frozenset().union(*axes)
        self.window, self.inputs = None, []
        options = self.block, self.device.platform == "cpu"
        key = ("xla", rank, axes, *options)
        if key not in program.compiled:
            program.compiled[key] = _compile(program, rank, axes, self.carry_axes, *options)
        self.compiled: _Compiled = program.compiled[key]

    def _put(self, arrays: Sequence[np.ndarray], axes: Axes) -> Arrays:
        # Copies, because JAX may alias host memory and remembers arrays that it has converted.
        return jax.device_put(list(map(np.array, _spanning(arrays, axes, self.rank))), self.device)

    def _enter(self, chunk: Chunk) -> None:
        if chunk.window != self.window:
            self.inputs = self._put(list(map(chunk.cut, self.arrays)), self.axes)
            self.window = chunk.window

    def _absent(self, own: frozenset[int]) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.rank) if axis not in own)

    def send(self, chunk: Chunk) -> Arrays:
        return self._put(chunk.carry, self.carry_axes)

    def receive_carry(self, carry: Sequence[jax.Array], into: Sequence[np.ndarray]) -> None:
        for array, own, target in zip(carry, self.carry_axes, into, strict=True):
            target[...] = np.expand_dims(np.asarray(array), self._absent(own))

    def advance(self, chunk: Chunk, carry: Arrays | None) -> tuple[Arrays, Arrays]:
        self._enter(chunk)
        carry, seen = self.compiled.init(*self.inputs) if carry is None else carry, []
        for index, steps in enumerate(chunk.lengths):
            if steps:
                carry = self.compiled.repeat(self.inputs, carry, steps)
            if index < chunk.observed:
                # Batched solves that run side by side can deadlock XLA's pool of threads.
                seen.append(jax.block_until_ready(self.compiled.look(*self.inputs, *carry)))
        return jax.block_until_ready((carry, self.stacked(chunk, seen)))

    def look(self, chunk: Chunk, carry: Sequence[jax.Array]) -> Arrays:
        """One observation of a carry on this device whose arrays span all of the batch's axes."""
        self._enter(chunk)
        return jax.block_until_ready(self.compiled.look_at_whole(self.inputs, list(carry)))

    def observe(self, chunk: Chunk) -> None:
        """Write a chunk's first observation from its carry on the host."""
        with own_settings():
            self._enter(chunk)
            seen = self.compiled.look(*self.inputs, *self.send(chunk))
            self.receive(self.stacked(chunk, [seen]), chunk.outputs)

    def stacked(self, chunk: Chunk, seen: Sequence[Arrays]) -> list[Any]:
        """Observations as a chunk's outputs."""
        # Stacking in JAX compiles for each count, so records bound for the host are stacked there.
        xp = jnp if chunk.holds_records else np
        absent = self._absent(self.output_axes)
        joined = (xp.stack(parts, len(self.output_axes)) for parts in zip(*seen, strict=True))
        whole = [xp.expand_dims(array, absent) for array in joined]
        return [xp.broadcast_to(a, (*chunk.shape, *a.shape[self.rank :])) for a in whole]


def _spanning(arrays: Sequence[Any], axes: Axes, rank: int) -> list[Any]:
    """Each array without the batch axes along which it does not differ."""
    return [
        array[tuple(slice(None) if axis in own else 0 for axis in range(rank))]
        for array, own in zip(arrays, axes, strict=True)
    ]


def _batched(function: Any, into: Axes, out: Axes) -> Callable[..., Any]:
    for axis in sorted(frozenset().union(*into), reverse=True):
        in_axes, out_axes = ([0 if axis in a else None for a in side] for side in (into, out))
        function = jax.vmap(function, in_axes, out_axes)
    return function


def _unread(program: Program) -> list[bool]:
    """Which arrays of the carry are long and never read by a step, so need only the last one."""
    jaxpr = program.step.jaxpr
    used = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    used |= set(map(id, jaxpr.outvars))
    carry = jaxpr.invars[len(program.inputs) :]
    return [id(var) not in used and var.aval.size > _SHORT_ARRAY for var in carry]


def _compile(
    program: Program, rank: int, axes: Axes, carry_axes: Axes, block: int | None, on_cpu: bool
) -> _Compiled:
    init, step, observe = map(jaxpr_as_fun, (program.init, program.step, program.observe))
    both = [*axes, *carry_axes]
    step = _batched(step, both, carry_axes)
    look = _batched(observe, both, [frozenset().union(*axes)] * len(program.outputs))
    unread = _unread(program)

    def repeat(inputs: Arrays, carry: Arrays, steps: Any) -> Arrays:
        def one(_: Any, now: Arrays) -> Arrays:
            pairs = zip(unread, now, step(*inputs, *now), strict=True)
            return [old if skipped else new for skipped, old, new in pairs]

        def a_block(_: Any, now: Arrays) -> Arrays:
            return jax.lax.fori_loop(0, block, one, now)

        steps -= any(unread)
        if block:
            blocks, steps = divmod(steps, block)
            carry = jax.lax.fori_loop(0, blocks, a_block, carry)
        carry = jax.lax.fori_loop(0, steps, one, carry)
        return step(*inputs, *carry) if any(unread) else carry

    def look_at_whole(inputs: Arrays, carry: Arrays) -> Arrays:
        # Without the copy, a record could be the very array that a kernel goes on to overwrite.
        return list(map(jnp.copy, look(*inputs, *_spanning(carry, carry_axes, rank))))

    start = jax.jit(_batched(init, axes, carry_axes))
    loop = jax.jit(repeat, compiler_options=loop_options() if on_cpu else None)
    return _Compiled(start, loop, jax.jit(look), jax.jit(look_at_whole))
