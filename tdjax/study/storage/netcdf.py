"""Results as netCDF files, with the study that they came from in a group of their own."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tdjax._base import packing
from tdjax._base.memory import require_memory
from tdjax.study.batching import interrupts
from tdjax.study.batching.windows import slab_windows
from tdjax.study.plan import arguments
from tdjax.study.storage import atomic_write, hdf5, locks, provenance
from tdjax.study.storage.migration import FORMAT_VERSION, require_readable, upgraded

if TYPE_CHECKING:
    import xarray as xr

FilePath = str | os.PathLike[str]

GROUP = "tdjax_study"

_MANY_SEEDS = 2**16
_FILE_ATTRS = ("format_version", "original_names")
# What netCDF forbids in a name: slashes, control characters, and punctuation or space at an end.
_FORBIDDEN = re.compile(r"[/\x00-\x1f\x7f]|^[^\w\x80-\U0010ffff]| $")


def save(result: "xr.Dataset", path: FilePath, *, overwrite: bool = False) -> None:
    """Write a dataset as netCDF. The file appears whole or not at all.

    A result of `simulate` is saved with its study, so that `restore` and `rerun` work from the
    file. Variables may be added to it. One that has been sliced or altered is saved as numbers
    alone, with a warning.

    Args:
        result: Any dataset.
        path: The file to write. Its folder is made if need be.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: If `path` exists, unless `overwrite` is set.
    """
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise ValueError(f"`result` must be an xarray.Dataset; got {type(result).__name__}.")
    claim = provenance.verified(result)
    with atomic_write.replacing(
        arguments.file_path(path, "path"), overwrite, result.nbytes
    ) as partial:
        write_dataset(result, partial, netcdf_names(result))
        untouched = claim is not None and len(claim.names) == len(result.variables)
        seal(partial, claim, claim.checksum if claim and untouched else None)
    if claim is None and provenance.claimed(result):
        warnings.warn(
            f"{str(path)!r} is saved without its study, so it cannot be rerun or restored: the "
            "result was sliced, joined or altered after its run. Save the whole result too, and "
            "join ranges of seeds with `tdjax.combine`. `result.drop_encoding()` saves the numbers "
            "alone without this warning.",
            stacklevel=2,
        )


def load(path: FilePath, *, lazy: bool = False) -> "xr.Dataset":
    """Read a file that `save` wrote, and check it against its checksum.

    Args:
        path: The file to read.
        lazy: Whether to read numbers only when they are used. They are then not checked.

    Raises:
        ValueError: If the file is damaged, or its numbers or labels have been edited.
    """
    with contextlib.ExitStack() as stack:
        result, checksum = _open(path, stack)
        if lazy:
            result.set_close(stack.pop_all().close)
            return result
        with reading(path):
            require_memory(result.nbytes, "it", "Load it with `lazy=True`.")
            result.set_close(None)
            _require_intact(result.load(), checksum)
        return result


@contextlib.contextmanager
def checked(path: FilePath, most_loaded: int = 0) -> Iterator["xr.Dataset"]:
    """Open a file, having read it through once to check it. Past `most_loaded` bytes it is lazy."""
    with contextlib.ExitStack() as stack:
        result, checksum = _open(path, stack)
        with reading(path):
            _require_intact(result.load() if result.nbytes <= most_loaded else result, checksum)
        yield result


def _require_intact(result: "xr.Dataset", checksum: str | None) -> None:
    if checksum is not None and checksum != provenance.checksum(result):
        raise ValueError(
            "it fails its checksum, so it has been altered or damaged since it was saved. "
            "`xarray.open_dataset` reads it as it is."
        )


def _open(path: FilePath, stack: contextlib.ExitStack) -> tuple["xr.Dataset", str | None]:
    """A file's dataset, unread, and the checksum that it should have if tdjax wrote it."""
    import h5py
    import xarray as xr

    path = arguments.file_path(path, "path")
    # Reports a missing or forbidden file in the usual way.
    with path.open("rb") as raw:
        # By default HDF5 locks a file that it reads, and fails where it cannot.
        driver: dict[str, Any] = {} if locks.work_on(raw) else {"locking": False}
    if not h5py.is_hdf5(path):
        raise ValueError(f"{str(path)!r} is not a netCDF-4 file, as tdjax writes them.")
    open_dataset = functools.partial(xr.open_dataset, path, engine="h5netcdf", driver_kwds=driver)
    with reading(path):
        hdf5.require_sound_heaps(path)
        with h5py.File(path, **driver) as file:
            version, sealed = file.attrs.get("format_version", [1]), GROUP in file
            seeds = _seed_range(file)
        require_readable(version := np.ravel(version)[0], "it")
        opened = stack.enter_context(open_dataset(cache=False, drop_variables=list(seeds)))
        names = json.loads(opened.attrs.get("original_names", "{}"))
        result = opened.assign_coords(seeds).rename(names)
        result.attrs = {k: v for k, v in result.attrs.items() if k not in _FILE_ATTRS}
        if not sealed:
            return result, None
        with open_dataset(group=GROUP) as group:
            marks, buffer = group.attrs, group["arrays"].values.tobytes()
        if len(buffer) or "study" in marks:
            if marks["study_checksum"] != _digest(marks["study"], buffer):
                raise ValueError("its study fails its checksum")
            origin = provenance.Origin(upgraded(packing.unpack(marks["study"], buffer), version))
            names = json.loads(marks.get("result_names", "null")) or list(result.variables)
            provenance.attach(result, provenance.Claim(origin, marks["result_checksum"], names))
        return result, marks.get("file_checksum") or marks["result_checksum"]


def _seed_range(file: Any) -> dict[str, Any]:
    """A great many evenly spaced seeds as a range, which takes no memory."""
    import pandas as pd

    seeds = file.get("seed")
    if seeds is None or seeds.ndim != 1 or seeds.dtype != np.int64 or len(seeds) <= _MANY_SEEDS:
        return {}
    first, stride = int(seeds[0]), int(seeds[1] - seeds[0]) or 1
    guess = range(first, first + stride * len(seeds), stride)
    parts = (part for (part,) in slab_windows(seeds.shape, seeds.dtype))
    even = all(np.array_equal(seeds[p], arguments.spelled_out(guess[p])) for p in parts)
    return {"seed": pd.RangeIndex(guess.start, guess.stop, stride)} if even else {}


@contextlib.contextmanager
def reading(source: FilePath) -> Iterator[None]:
    """Report whatever is wrong with the contents of a file as a ValueError that names it."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{str(source)!r} cannot be read: {error}") from error


def netcdf_names(result: "xr.Dataset") -> dict[str, str]:
    """For each name in a dataset that netCDF forbids, one that it allows."""
    names = list(dict.fromkeys([*result.variables, *result.dims]))
    taken, renamed = {GROUP, *names}, {}
    for name in names:
        if isinstance(name, str) and (not name or name == GROUP or _FORBIDDEN.search(name)):
            allowed = _FORBIDDEN.sub("_", name) or "_"
            while allowed in taken:
                allowed += "_"
            taken.add(renamed.setdefault(name, allowed))
    return renamed


@interrupts.deferring()
def write_dataset(result: "xr.Dataset", path: Path, renamed: dict[str, str]) -> None:
    """Write the numbers and labels."""
    present = {old: new for old, new in renamed.items() if old in result or old in result.dims}
    result = result.drop_encoding().rename(present).assign_attrs(format_version=FORMAT_VERSION)
    if renamed:
        result.attrs["original_names"] = json.dumps({new: old for old, new in renamed.items()})
    # NaN is a value here, so nothing is masked on the way back.
    floats = [name for name, variable in result.variables.items() if variable.dtype.kind == "f"]
    with hdf5.Target(path) as file:
        result.to_netcdf(
            file, engine="h5netcdf", encoding={n: {"_FillValue": None} for n in floats}
        )


def seal(
    path: Path, study: provenance.Claim | provenance.Origin | None, checksum: str | None
) -> None:
    """Add its checksum and its study to a file that `write_dataset` began.

    Args:
        study: An `Origin` if the study gave everything in the file.
        checksum: That of the whole file, or None to find it by reading the file.
    """
    import xarray as xr

    if checksum is None:
        with load(path, lazy=True) as written:
            checksum = provenance.checksum(written)
            if isinstance(study, provenance.Origin):
                study = provenance.Claim(study, checksum, list(written.variables))
    marks, buffer = {"file_checksum": checksum}, b""
    if isinstance(study, provenance.Claim):
        text, buffer = packing.pack(study.origin.description())
        marks |= {"study": text, "study_checksum": _digest(text, buffer)}
        marks |= {"result_checksum": study.checksum, "result_names": json.dumps(study.names)}
    group = xr.Dataset({"arrays": ("byte", np.frombuffer(buffer, np.uint8))}, attrs=marks)
    with interrupts.deferring(), hdf5.Target(path) as file:
        group.to_netcdf(file, mode="a", group=GROUP, engine="h5netcdf")


def _digest(text: str, buffer: bytes) -> str:
    return packing.digest(text.encode(), buffer)
