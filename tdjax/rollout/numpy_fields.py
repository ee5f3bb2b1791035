"""Letting users' code index its NumPy arrays by a traced state.

The arrays of a pytree become JAX's when it is traced. Those of any other object stay NumPy's,
which refuse a tracer as an index.
"""

import copy
from typing import Any

import jax
import numpy as np

from tdjax._base.checks import is_traced
from tdjax._base.pytree import as_array
from tdjax.learners.wrappers import Wrapper


class _Indexable(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        if any(map(is_traced, jax.tree.leaves(index))):
            return as_array(np.asarray(self))[index]
        return np.asarray(self)[index]


def as_constants[T](tree: T, real: np.dtype) -> T:
    """A pytree whose NumPy arrays can stay NumPy's in a trace, for code that needs their values."""

    def constant(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        with np.errstate(over="ignore"):
            return leaf.astype(real if leaf.dtype.kind == "f" else leaf.dtype).view(_Indexable)

    return jax.tree.map(constant, tree)


def indexable[T](value: T) -> T:
    """A learner or environment; if it is a plain object, a copy whose arrays take tracers."""
    if isinstance(value, Wrapper):
        inner = indexable(value.learner)
        return value if inner is value.learner else value.replace(learner=inner)
    fields = getattr(value, "__dict__", {})
    arrays = {name: a.view(_Indexable) for name, a in fields.items() if type(a) is np.ndarray}
    if not arrays or not jax.tree_util.all_leaves([value]):
        return value
    value = copy.copy(value)
    vars(value).update(arrays)
    return value
