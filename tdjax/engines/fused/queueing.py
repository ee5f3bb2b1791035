"""Sampling for a sweep a block of steps ahead, with a seed in each lane.

The runs of a sweep fill the lanes and share a trajectory, so its sampling would be scalar code,
which can take longer than their updates. Instead a task takes several seeds. It queues a block of
draws for all of them at once, then updates each seed's runs in turn. No result changes by a bit.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from tdjax.engines.fused.code import Value, constant, kind_of
from tdjax.engines.fused.emitter import Emitter
from tdjax.engines.fused.expressions import INDEX, Buffer
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.lowering import Lowered
from tdjax.engines.fused.memory import Memory
from tdjax.engines.fused.pipelining import shared_part
from tdjax.engines.fused.rewriting import assign, load, scalar_like, substituted
from tdjax.engines.fused.staggering import stagger

# The queues share the first cache with the features. Shorter blocks change seeds too often.
_QUEUE_BYTES, _SHORTEST_BLOCK = 2**14, 32


class QueueEmitter(Emitter):
    """Writes the code for a task of `plan.seeds` seeds.

    Attributes:
        sampler: Writes the part of a step that each seed's runs share, for all the seeds at once.
        updates: The rest, which reads each drawn value from its queue at `cursor`.
        count: How many seeds this task has. The last along the axis may have fewer.
        parked: For each buffer that `updates` writes, where every seed's copy waits for its turn.
    """

    def __init__(self, memory: Memory, lowered: Lowered) -> None:
        super().__init__(memory)
        seeds = self.plan.seeds
        self.sampler = Emitter(memory.alongside(self.plan.across_seeds()))
        self.sampling, self.rest, drawn = shared_part(lowered.step, self.plan.varies)
        self.held = {expr: scalar_like(expr) for expr in drawn}
        size = seeds * sum(expr.dtype.itemsize for expr in drawn)
        self.block = max(_QUEUE_BYTES // size, _SHORTEST_BLOCK)
        self.queues = {e: Buffer((self.block * seeds,), e.dtype, frozenset(), True) for e in drawn}
        self.cursor = Buffer((), INDEX, frozenset(), wide=False)
        position = load(self.cursor)
        reads = {expr: load(queue, (position,)) for expr, queue in self.queues.items()}
        onward = assign(self.cursor, Graph(0).op("add", position, seeds))
        self.updates = dataclasses.replace(lowered, step=[*substituted(self.rest, reads), onward])
        if self.plan.staggers:
            self.updates = stagger(self.updates, self.plan.varying)

    @contextlib.contextmanager
    def task(self, number: Value) -> Iterator[None]:
        code, memory, seeds = self.code, self.memory, self.plan.seeds
        total = memory.argument(self.plan.seed_axis)
        groups = code.binary("udiv", code.binary("add", total, seeds - 1), seeds)
        group = code.binary("urem", number, groups)
        left = code.binary("sub", total, code.binary("mul", group, seeds))
        self.count = code.intrinsic("smin", left, constant(seeds))
        with memory.task(code.binary("udiv", number, groups)):
            buffers = (assignment.buffer for assignment in (*self.rest, *self.updates.totals))
            self.parked = {b: memory.allocate(seeds * memory.place(b).size) for b in buffers}
            # The sampler is placed at the first of the runs in the lanes, which all share it.
            flat = constant(0)
            for axis in self.sampler.plan.task_axes:
                index = code.load(memory.coordinate(0, axis), "i64")
                flat = code.binary("add", code.binary("mul", flat, memory.argument(axis)), index)
            own = code.binary("add", code.binary("mul", flat, groups), group)
            with self.sampler.memory.task(own):
                yield

    @contextlib.contextmanager
    def each_seed(self, starting: bool = False) -> Iterator[None]:
        code, memory, axis = self.code, self.memory, self.plan.seed_axis
        # The spare lanes of the last task sample too, so they need a state to start from.
        with code.loop(self.plan.seeds if starting else self.count) as seed:
            index = code.load(self.sampler.memory.coordinate(seed, axis), "i64")
            code.store(index, memory.coordinate(0, axis))
            if starting:
                yield
            self._exchange(seed, parking=starting)
            for buffer in (assignment.buffer for assignment in self.sampling):
                lanes, alone = self.sampler.memory.place(buffer), memory.place(buffer).base(0)
                memory.transfer(buffer, lanes, seed, alone, inward=starting)
            if not starting:
                yield

    def advance(self, lowered: Lowered, steps: Value) -> None:
        code = self.code
        with code.loop(steps, step=self.block) as done:
            length = code.intrinsic("smin", code.binary("sub", steps, done), constant(self.block))
            with code.loop(length) as step:
                self._draw(code.binary("mul", step, self.plan.seeds))
            with code.loop(self.count) as seed:
                code.store(code.cast("trunc", seed, "i32"), self.memory.place(self.cursor).base(0))
                self._exchange(seed, parking=False)
                super().advance(self.updates, length)
                self._exchange(seed, parking=True)

    def _draw(self, position: Value) -> None:
        """Take one step of every seed's sampling, and queue what it draws."""
        code, memory, sampler, seeds = self.code, self.memory, self.sampler, self.plan.seeds
        sampler.run([*self.sampling, *(assign(held, expr) for expr, held in self.held.items())])
        for expr, held in self.held.items():
            lanes = seeds if sampler.plan.varies(held) else 1
            value = code.load(sampler.memory.place(held).base(0), kind_of(expr.dtype), lanes)
            place = memory.address(memory.place(self.queues[expr]), 0, [position])
            code.store(code.splat(value, seeds), place)

    def _exchange(self, seed: Value, parking: bool) -> None:
        """Put the state of one seed's runs away, or take it up."""
        for buffer, start in self.parked.items():
            place = self.memory.place(buffer)
            pair = self.code.offset(start, seed, place.size), place.base(0)
            target, source = pair if parking else reversed(pair)
            self.code.copy(target, source, place.size)
