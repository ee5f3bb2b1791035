"""Keeps compiled kernels on disk, so that a later process neither lowers nor compiles them again.

Each entry is one file, which appears whole or not at all and starts with a checksum. So processes
can share the folder without locks, and a damaged entry is simply made again.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import llvmlite
import numpy as np
import platformdirs

from tdjax._base import threefry
from tdjax.engines.digest import digest
from tdjax.engines.fused.randomness import partitionable

MAX_BYTES = 2**28
"""Past this size, the entries that were used longest ago are deleted."""

_SUFFIX = ".tdjax-kernel"
_BLOCK_BYTES = 4096

# Read on import, since the files may be edited while this process runs the old code.
_SOURCES = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(threefry.__file__)]
_COMPILER = digest(
    [sys.version, jax.__version__, llvmlite.__version__, np.__version__]
    + [path.read_bytes() for path in _SOURCES]
)


def folder() -> Path | None:
    """The platform's cache folder, or TDJAX_CACHE_DIR. If that is empty, nothing is cached."""
    chosen = os.environ.get("TDJAX_CACHE_DIR", platformdirs.user_cache_dir("tdjax"))
    return Path(chosen).expanduser() if chosen else None


def cached[T](key: Any, make: Callable[[], T]) -> T:
    """What `make` returns, read from disk if an earlier call had the same `key`.

    Args:
        key: Nested tuples of all that the result depends on, apart from the compiler's own source,
            the versions of its libraries and JAX's options for random bits.
        make: Its result must be picklable. If it raises an error, nothing is stored.
    """
    if (root := folder()) is None:
        return make()
    user = os.getuid() if hasattr(os, "getuid") else None
    path = root / (digest((_COMPILER, user, partitionable(), key)) + _SUFFIX)
    # The cache only saves time, so a full, missing or read-only disk is no reason to stop.
    with contextlib.suppress(OSError), path.open("rb") as file:
        # An entry is code, and only the user's own may run.
        trusted = user in (None, os.fstat(file.fileno()).st_uid)
        checksum, payload = file.read(32), file.read()
        if trusted and checksum == _checksum(path, payload):
            with contextlib.suppress(OSError):
                os.utime(path)
            return pickle.loads(payload)
    value = make()
    with contextlib.suppress(OSError):
        _write(path, pickle.dumps(value))
        _evict(root)
    return value


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _write(path: Path, payload: bytes) -> None:
    if len(payload) > MAX_BYTES // 8:
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With the same suffix, a file that a killed process left half written is evicted in its turn.
    handle, partial = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    with open(handle, "wb") as file:
        file.write(_checksum(path, payload) + payload)
    os.replace(partial, path)


def _evict(root: Path) -> None:
    entries = []
    for path in root.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # Another process got there first.
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += max(status.st_size, _BLOCK_BYTES)
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
