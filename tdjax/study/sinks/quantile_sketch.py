"""The mean, variance and quantiles of many streams of numbers, in memory that hardly grows.

Quantiles come from the merging buffers of Munro and Paterson (1980): two sorted buffers whose
values each stand for w numbers give every other value to one, where each stands for 2w. That moves
any rank by at most w, whatever the distribution, so heavy tails and infinities cost nothing.

The costly part, `_condense`, takes NumPy or JAX arrays. So records on a GPU are condensed there,
and those on the host by all the cores, each on a few streams that fit in its cache.
"""

import functools
import math
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from tdjax._base.memory import in_words
from tdjax.engines.fused.cpu import thread_count
from tdjax.study.batching.windows import Window, shrink, windows

BUFFER = 4096
"""The length of a buffer."""

BLOCK = 2 * BUFFER
"""Numbers are condensed this many at a time. With fewer, the quantiles are exact."""

# A thread works on at most this many numbers at a time; fewer are not worth starting one for.
_GROUP_NUMBERS = 2**16
# A device condenses up to 2³ blocks into one buffer before the host sees them.
_DEVICE_LEVELS = 3


def rank_error(count: int) -> float:
    """The most by which the level of a quantile of `count` numbers can be off."""
    return (count // BLOCK).bit_length() / BLOCK


def numbers_held(count: int) -> int:
    """How many numbers a sketch holds for one stream: a block, and a buffer of each weight."""
    return min(count, BLOCK) + BUFFER * (count // BLOCK).bit_length()


class _Moments(NamedTuple):
    """Of some numbers: their mean, their mean squared distance from it, and their extremes."""

    mean: Any
    spread: Any
    least: Any
    most: Any


def _sorted(rows: Any) -> Any:
    """Sort along the last axis, with NaN last. A NumPy array is sorted in place."""
    if isinstance(rows, jax.Array):
        return rows.sort(stable=False)
    rows.sort()
    return rows


def _moments(rows: Any) -> _Moments:
    """The moments of each sorted row."""
    xp, count = rows.__array_namespace__(), rows.shape[-1]
    least, most = rows[..., 0], rows[..., -1]
    # Dividing first keeps the sum of large finite numbers finite. Clipping keeps the mean of
    # equal numbers from rounding away from them.
    shares = xp.broadcast_to(xp.full(count, 1 / count), rows.shape)
    mean = xp.clip(xp.vecdot(rows, shares), least, most)
    centred = rows - mean[..., None]
    return _Moments(mean, xp.vecdot(centred, centred) / count, least, most)


def _merged(earlier: Any, later: Any) -> Any:
    """One sorted buffer that stands for two. The errors of its halves have opposite signs."""
    xp = earlier.__array_namespace__()
    return _sorted(xp.concat([earlier[..., 1::2], later[..., ::2]], axis=-1))


def _condense(values: Any, odd: int) -> tuple[_Moments, Any]:
    """The moments of 2^k blocks, and one buffer for them. `odd` is the first's number modulo 2."""
    rows = _sorted(values.reshape(*values.shape[:-1], -1, BLOCK))
    buffers = [rows[..., i, 1 - (odd + i) % 2 :: 2] for i in range(rows.shape[-2])]
    while len(buffers) > 1:
        buffers = list(map(_merged, buffers[::2], buffers[1::2]))
    return _moments(rows), buffers[0]


@functools.partial(jax.jit, static_argnames=("odd", "axis", "size"))
def _condense_on_device(
    values: jax.Array, start: int, odd: int, axis: int, size: int
) -> tuple[_Moments, jax.Array]:
    part = jax.lax.dynamic_slice_in_dim(values, start, size, axis)
    return _condense(jax.numpy.moveaxis(part, axis, -1).astype(np.float64), odd)


class Sketch:
    """Streams of `count` numbers each, in an array of the given shape.

    They are taken a block at a time, so the results do not depend on how they arrive. With
    `on_disk`, what is held of them lies in a temporary file.
    """

    def __init__(self, shape: tuple[int, ...], count: int, on_disk: bool = False) -> None:
        self.shape, self.count, self.seen = shape, count, 0
        self.held = (_temporary_array if on_disk else _array)((*shape, numbers_held(count)))
        self.moments = _Moments(*(np.full(shape, first) for first in (0.0, 0.0, np.nan, -np.inf)))

    def add(self, values: np.ndarray | jax.Array, axis: int = -1) -> None:
        """Take more numbers of each stream, which lie along `axis`."""
        axis, start = axis % values.ndim, 0
        if isinstance(values, jax.Array):
            start = self._add_on_device(values, axis)
            values = np.asarray(jax.lax.slice_in_dim(values, start, None, axis=axis))
        values = np.moveaxis(values, axis, -1)

        def add_group(group: Window) -> None:
            held, rest, seen = self.held()[group], values[group], self.seen
            while rest.shape[-1]:
                block, filled = divmod(seen, BLOCK)
                taken = min(rest.shape[-1], BLOCK - filled)
                held[..., filled : filled + taken] = rest[..., :taken]
                rest, seen = rest[..., taken:], seen + taken
                if filled + taken == BLOCK:
                    self._merge(group, block, *_condense(held[..., :BLOCK], block % 2))

        self._each_group(add_group, values.shape[-1])
        self.seen += values.shape[-1]

    def _add_on_device(self, values: jax.Array, axis: int) -> int:
        """Take the whole blocks that `values` begins with, and return how many numbers that is."""
        blocks = values.shape[axis] // BLOCK
        size = BLOCK << min(max(blocks.bit_length() - 1, 0), _DEVICE_LEVELS)
        # Buffers merge as the digits of a binary counter do, so a stretch must be aligned.
        starts = range(0, 0 if self.seen % size else values.shape[axis] - size + 1, size)
        for start in starts:
            first = self.seen // BLOCK
            condensed = _condense_on_device(values, start, first % 2, axis, size)
            moments, buffer = jax.device_get(condensed)

            def merge(group: Window, first: int = first, found: Any = (moments, buffer)) -> None:
                self._merge(group, first, _Moments(*(m[group] for m in found[0])), found[1][group])

            self._each_group(merge, BLOCK)
            self.seen += size
        return len(starts) * size

    def _each_group(self, work: Callable[[Window], None], length: int) -> None:
        """Do `work`, which reads `length` numbers of each stream, on a few streams at a time."""
        streams = math.prod(self.shape)
        threads = min(thread_count(), streams * length // _GROUP_NUMBERS + 1)
        size = min(_GROUP_NUMBERS // min(self.count, BLOCK), -(-streams // threads))
        # NumPy releases the GIL. Overflowed runs are data here, not errors.
        with ThreadPoolExecutor(threads) as pool:
            quietly = np.errstate(all="ignore")(work)
            groups = windows(self.shape, shrink(self.shape, size))
            list((pool.map if threads > 1 else map)(quietly, groups))

    def _merge(self, group: Window, first: int, moments: _Moments, buffer: np.ndarray) -> None:
        """Take in what `_condense` made of some blocks, numbered from `first`."""
        held, blocks = self.held()[group], moments.mean.shape[-1]
        for block in range(blocks):
            self._pool(group, _Moments(*(m[..., block] for m in moments)), 1 / (first + block + 1))
        level = blocks.bit_length() - 1
        while first >> level & 1:
            buffer, level = _merged(_buffer(held, level), buffer), level + 1
        _buffer(held, level)[...] = buffer

    def _pool(self, group: Window, new: _Moments, share: float) -> None:
        """Join the moments so far with those of new numbers, which are `share` of the total."""
        old = _Moments(*(moment[group] for moment in self.moments))
        least, most = np.fmin(old.least, new.least), np.maximum(old.most, new.most)
        mean, spread = new.mean, new.spread
        if share < 1:
            spread = share * spread + (1 - share) * (old.spread + share * (mean - old.mean) ** 2)
            mean = (share * mean + (1 - share) * old.mean).clip(least, most)
        for moment, value in zip(self.moments, (mean, spread, least, most), strict=True):
            moment[group] = value

    def finish(self, levels: np.ndarray) -> dict[str, np.ndarray]:
        """The mean, the sample variance, and along a new first axis the quantiles."""
        count, (blocks, filled) = self.seen, divmod(self.seen, BLOCK)
        ranks = np.maximum(np.ceil(levels * count - 1e-6), 1).astype(np.int64)
        present = [level for level in range(blocks.bit_length()) if blocks >> level & 1]
        weights = np.repeat([1, *(2 << k for k in present)], [filled, *[BUFFER] * len(present)])
        quantiles = np.empty((*self.shape, len(levels)))

        def finish_group(group: Window) -> None:
            held, found = self.held()[group], quantiles[group]
            rest = _sorted(held[..., :filled])
            if filled:
                self._pool(group, _moments(rest), filled / count)
            if not blocks:
                found[...] = rest[..., ranks - 1]
            for stream in np.ndindex(held.shape[:-1]) if blocks else ():
                values = np.concatenate(
                    [rest[stream], *(_buffer(held[stream], k) for k in present)]
                )
                order = np.argsort(values)
                found[stream] = values[order[np.cumsum(weights[order]).searchsorted(ranks)]]

        self._each_group(finish_group, len(weights))
        mean, spread, least, most = self.moments
        quantiles = np.moveaxis(quantiles, -1, 0)
        quantiles[ranks == 1], quantiles[ranks == count] = least, most
        with np.errstate(over="ignore"):
            variance = spread * (count / (count - 1) if count > 1 else np.nan)
        # The spread of numbers among which some are infinite is infinite, though inf - inf is NaN.
        infinite = (np.isinf(least) | np.isinf(most)) & ~np.isnan(most)
        return {
            "mean": mean,
            "variance": np.where(infinite, np.inf, variance),
            "quantile": quantiles,
        }


def _buffer(held: np.ndarray, level: int) -> np.ndarray:
    """The place of the buffer that stands for 2^level blocks."""
    return held[..., BLOCK + level * BUFFER : BLOCK + (level + 1) * BUFFER]


def _array(shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
    array = np.empty(shape)
    return lambda: array


def _temporary_array(shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """An array in a file. Each call maps it afresh, so only the part in use takes memory."""
    size, folder = 8 * math.prod(shape), tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise ValueError(
            f"The summary needs {in_words(size)} beyond its `memory`, and {in_words(free)} is free "
            f"in {folder!r}. Record less, put fewer steps in `at`, or set TMPDIR to a larger disk."
        )
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)

    def mapped() -> np.ndarray:
        return np.frombuffer(mmap.mmap(file.fileno(), size)).reshape(shape)

    weakref.finalize(mapped, file.close)
    return mapped
