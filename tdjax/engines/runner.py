"""What every engine is asked to do: advance a batch of runs through one chunk of steps."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tdjax._base.jax_settings import own_settings


class Resident:
    """What the engines keep on their devices for one batch, from one chunk to the next.

    Args:
        holds_records: Whether records stay on the device too. Otherwise they are copied to the
            chunks' outputs while later chunks run.

    Attributes:
        states: For each runner, its share of the carry and how to copy that to the host.
        records: If they are held, each chunk's outputs.
    """

    def __init__(self, holds_records: bool = False) -> None:
        self.holds_records = holds_records
        self.states: dict[object, tuple[list[jax.Array], Callable[[], None]]] = {}
        self.records: list[list[jax.Array]] = []
        self._copies: dict[object, Future[None]] = {}

    def copy_later(self, runner: object, copy: Callable[[], None]) -> None:
        """Start a copy, once the runner's last has ended. That bounds the records in waiting."""
        if earlier := self._copies.pop(runner, None):
            earlier.result()
        pool = ThreadPoolExecutor(1)
        self._copies[runner] = pool.submit(copy)
        pool.shutdown(wait=False)

    def fetch(self, carry: bool) -> None:
        """Wait for the records, and with `carry` copy the states to the host as well."""
        while self._copies:
            self._copies.popitem()[1].result()
        for _, copy in self.states.values() if carry else ():
            copy()

    def joined_records(self, axis: int) -> list[jax.Array]:
        """Hand over the held records, joined along the axis of their steps."""
        records, self.records = self.records, []
        with own_settings():
            return [jnp.concat(parts, axis=axis) for parts in zip(*records, strict=True)]


class Chunk(NamedTuple):
    """One stretch of time for a batch of runs. Every array starts with the batch's axes.

    Attributes:
        window: Where the batch lies in the grid of all runs, whose last axis is the seed.
        carry: Read unless `fresh`, and written if `keep`.
        outputs: Written. After the batch's axes comes one for the observations.
        lengths: The steps in each segment. An observation follows each of the first `observed`.
        resident: If given, a runner may keep the carry there in place of `carry`, and may still
            be writing `outputs` when it returns. `Resident.fetch` brings both up to date.
    """

    window: tuple[slice, ...]
    carry: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    lengths: np.ndarray
    observed: int
    fresh: bool
    keep: bool
    resident: Resident | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.window)

    @property
    def holds_records(self) -> bool:
        return self.resident is not None and self.resident.holds_records

    def cut(self, array: np.ndarray) -> np.ndarray:
        """The batch's part of an array over the grid, whose axes of length 1 are broadcast."""
        pairs = zip(self.window, array.shape, strict=False)
        return array[tuple(part if size > 1 else slice(None) for part, size in pairs)]

    def part(self, where: Sequence[slice]) -> "Chunk":
        """The same steps for some of the runs, given by slices of the batch with both ends."""
        pairs = zip(self.window, where, strict=True)
        return self._replace(
            window=tuple(slice(w.start + s.start, w.start + s.stop) for w, s in pairs),
            carry=[array[tuple(where)] for array in self.carry],
            outputs=[array[tuple(where)] for array in self.outputs],
        )

    def segments(self, first: int, end: int) -> "Chunk":
        """The same runs through some of the segments. The carry is kept for those that follow."""
        observed = max(min(end, self.observed) - first, 0)
        where = (*[slice(None)] * len(self.window), slice(first, first + observed))
        return self._replace(
            outputs=[output[where] for output in self.outputs],
            lengths=self.lengths[first:end],
            observed=observed,
            fresh=self.fresh and first == 0,
            keep=self.keep or end < len(self.lengths),
        )


class Runner(Protocol):
    """A program bound to its inputs over a grid of runs."""

    def __call__(self, chunk: Chunk, /) -> None: ...


class DeviceRunner:
    """Base of the runners whose arrays are JAX's. Any thread may call one."""

    record_bytes = 2**28
    """The most records that a call of `advance` makes, unless they are held."""

    def send(self, chunk: Chunk) -> list[jax.Array]:
        """The chunk's carry, copied to the device."""
        raise NotImplementedError

    def advance(
        self, chunk: Chunk, carry: list[jax.Array] | None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The carry and the outputs after a chunk, once they are ready. `carry` is used up."""
        raise NotImplementedError

    def receive_carry(self, carry: Sequence[jax.Array], into: Sequence[np.ndarray]) -> None:
        """Copy a carry to the host."""
        self.receive(carry, into)

    def receive(self, arrays: Sequence[jax.Array], into: Sequence[np.ndarray]) -> None:
        """Copy arrays to host arrays of the same shapes."""
        for array, target in zip(jax.device_get(list(arrays)), into, strict=True):
            target[...] = array

    def __call__(self, chunk: Chunk) -> None:
        whole = chunk._replace(resident=(resident := chunk.resident or Resident()))
        each = sum(output.nbytes for output in whole.segments(0, 1).outputs)
        most = len(chunk.lengths) if whole.holds_records else self.record_bytes // max(each, 1) or 1
        # A new thread does not inherit its parent's JAX settings.
        with own_settings():
            firsts = range(0, max(chunk.observed, 1), most)
            for first, end in itertools.pairwise([*firsts, len(chunk.lengths)]):
                self._take(whole.segments(first, end), resident)
            if chunk.resident is None:
                resident.fetch(carry=True)

    def _take(self, chunk: Chunk, resident: Resident) -> None:
        carry, _ = resident.states.pop(self, (None, None))
        if carry is None and not chunk.fresh:
            carry = self.send(chunk)
        carry, outputs = self.advance(chunk, carry)
        if chunk.keep:
            resident.states[self] = carry, lambda: self.receive_carry(carry, chunk.carry)
        if chunk.observed and resident.holds_records:
            resident.records.append(outputs)
        elif chunk.observed:
            resident.copy_later(self, lambda: self.receive(outputs, chunk.outputs))


def swept_axes(inputs: Sequence[np.ndarray], rank: int) -> tuple[frozenset[int], ...]:
    """For each input, the batch axes along which it differs."""
    return tuple(frozenset(a for a in range(rank) if array.shape[a] > 1) for array in inputs)
