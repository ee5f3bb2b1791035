"""Sharing each chunk's runs among the devices of this process."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from tdjax.engines.runner import Chunk, Runner

type Device = Any
"""A `jax.Device`, which type checkers do not take for a class."""


def local_devices() -> list[Device]:
    """The devices to run on: all of this process's, or what `jax.default_device` names."""
    default = jax.default_device.value
    by_platform = default is None or isinstance(default, str)
    return list(jax.local_devices(backend=default)) if by_platform else [default]


def device_is_named() -> bool:
    """Whether the caller has chosen a device or a platform with `jax.default_device`."""
    return jax.default_device.value is not None


def host_device() -> Device | None:
    """This process's CPU, unless JAX was told to leave it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def shares(chunk: Chunk, count: int) -> list[Chunk]:
    """Cut a chunk into at most `count` that are as equal as can be, and write to its arrays."""
    shape = chunk.shape
    # Among equally even cuts the last axis wins: runs with one seed share their sampling.
    axis = min(reversed(range(len(shape))), key=lambda a: -(-shape[a] // count) / shape[a])
    count = min(count, shape[axis])

    def share(number: int) -> Chunk:
        where = [slice(0, size) for size in shape]
        where[axis] = slice(*(shape[axis] * n // count for n in (number, number + 1)))
        return chunk.part(where)

    return list(map(share, range(count)))


def together(runners: Sequence[Runner]) -> Runner:
    """One runner that gives each of several a share of every chunk, and a thread to wait in."""

    def run(chunk: Chunk) -> None:
        first, *rest = shares(chunk, len(runners))
        # Leaving the block waits for the threads, even on Ctrl-C.
        with ThreadPoolExecutor(len(runners)) as pool:
            others = [pool.submit(*pair) for pair in zip(runners[1:], rest, strict=False)]
            runners[0](first)
        for other in others:
            other.result()

    return run if len(runners) > 1 else runners[0]
