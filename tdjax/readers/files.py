"""Opens a user's file: its options, its text, or the NumPy arrays in it. Nothing is unpickled."""

import contextlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

from tdjax._base import checks

if TYPE_CHECKING:
    from scipy import sparse

type FilePath = str | os.PathLike[str]
type Matrix = np.ndarray | sparse.csr_array

NUMPY_SUFFIXES = (".npy", ".npz")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


class Options(TypedDict, total=False):
    """The options of a reader, for files that do not make everything plain."""

    key: str
    encoding: str
    separator: str
    decimal: str
    skip_rows: int
    header: bool
    index: bool | int
    columns: Sequence[str]
    first_state: int
    first_action: int


_ALLOWED = {
    "separator": (",", ";", "\t", " ", "|"),
    "decimal": (".", ","),
    "header": (True, False),
    "first_state": (0, 1),
    "first_action": (0, 1),
}


def _checked(name: str, value: Any) -> Any:
    checks.one_of(name, "option", Options.__annotations__)
    if name in ("skip_rows", "index"):
        return checks.whole(int(value) if isinstance(value, bool) else value, name)
    if name in _ALLOWED and value not in _ALLOWED[name]:
        raise ValueError(f"`{name}` is {value!r}; expected one of {_ALLOWED[name]}.")
    texts = value if name == "columns" and isinstance(value, list | tuple) else [value]
    if name not in _ALLOWED and not all(isinstance(text, str) for text in texts):
        raise ValueError(f"`{name}` is {value!r}; expected text.")
    return bool(value) if name == "header" else value


@contextlib.contextmanager
def reading(path: FilePath, options: Mapping[str, Any]) -> Iterator[tuple[Path, Options]]:
    """Check a reader's arguments, and put the file's name before whatever is found wrong."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`path` must be the name of a file; got {path!r:.80}.")
    try:
        given = {name: _checked(name, one) for name, one in options.items() if one is not None}
        yield Path(path), cast(Options, given)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def is_numpy(path: Path) -> bool:
    """Whether a file is NumPy's rather than text. Other formats are refused."""
    suffix = path.suffix.lower()
    if suffix not in NUMPY_SUFFIXES + TEXT_SUFFIXES:
        raise ValueError(
            f"Files ending in {suffix!r} are not read. Save it as CSV, .npy or .npz; text files "
            f"end in {', '.join(TEXT_SUFFIXES)}."
        )
    return suffix in NUMPY_SUFFIXES


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """A file's text, with any kind of line end as a newline."""
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f"It is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or for "
            'a table give its `encoding`, such as "utf-16" or "cp1252".'
        ) from None
    except LookupError:
        raise ValueError(f"`encoding` is {encoding!r}, which is not a text encoding.") from None


def read_numpy(path: Path) -> Any:
    """A .npy file's array, a SciPy sparse array, or a dict of named arrays."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                names = loaded.dtype.names
                return {name: loaded[name] for name in names} if names else loaded
            if {"format", "shape", "data"} <= set(loaded):
                from scipy import sparse

                return sparse.load_npz(path)
            return dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            cause = "it holds Python objects or other data" if "pickle" in str(error) else error
            raise ValueError(
                f"It cannot be read as NumPy arrays of numbers: {cause}. Pickles are never loaded."
            ) from None


def pick(loaded: Any, options: Options, name: str | None) -> Any:
    """One array of a NumPy file: that of `key`, else that called `name`, else the only one."""
    if isinstance(loaded, dict):
        if "key" in options:
            name = checks.one_of(options["key"], "`key`", loaded)
        if name not in loaded and len(loaded) != 1:
            raise ValueError(f"It holds the arrays {list(loaded)}; say which with `key`.")
        loaded = loaded[name] if name in loaded else next(iter(loaded.values()))
    if isinstance(loaded, np.ndarray):
        checks.reals(loaded, name or "array", ranks=(loaded.ndim,))
    return loaded
