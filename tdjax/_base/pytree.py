"""Frozen dataclasses that JAX can trace through, and arrays on their way into JAX."""

import dataclasses
import functools
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tdjax._base.sweep import Sweep

_DATA = (np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct, Sweep, int, float)


class Fixed(float):
    """A number that is part of a pytree's structure, so traced code sees its value."""


def static(**options: Any) -> Any:
    """Declare a field that is part of the structure: changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


def is_data(leaf: Any) -> bool:
    """Whether a pytree leaf is numbers, rather than a function or a user's own object."""
    return isinstance(leaf, _DATA)


def _is_opaque(value: Any) -> bool:
    """Whether a field holds what JAX cannot trace, such as an optax schedule or optimiser."""
    if isinstance(value, Pytree):
        return False
    # A tracer has an attribute `update` too.
    others = (leaf for leaf in jax.tree.leaves(value) if not is_data(leaf))
    return any(callable(leaf) or hasattr(leaf, "update") for leaf in others)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Pytree:
    """Base of frozen dataclasses whose numeric fields are pytree leaves.

    `__post_init__` checks what users pass. JAX rebuilds instances without it, since it puts
    tracers and placeholders in the fields.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_names, cls._unflatten, cls._flatten
        )

    def _flatten(self) -> tuple[list[Any], Any]:
        children, names, fixed = [], [], []
        for field in dataclasses.fields(self):  # pyright: ignore[reportArgumentType]
            value = getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, Fixed) or _is_opaque(value):
                fixed.append((field.name, value))
            else:
                names.append(field.name)
                children.append(value)
        return children, (tuple(names), tuple(fixed))

    def _flatten_with_names(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, structure = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, structure[0])
        return list(zip(keys, children, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        names, fixed = structure
        instance = object.__new__(cls)
        instance.__dict__.update(zip(names, children, strict=True), **dict(fixed))
        return instance

    def _set(self, **fields: Any) -> None:
        """Store checked fields from `__post_init__`."""
        self.__dict__.update(fields)

    def _with(self, **attributes: Any) -> Self:
        """A copy with some attributes changed, and nothing checked."""
        instance = object.__new__(type(self))
        instance.__dict__.update(self.__dict__, **attributes)
        return instance

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed, checked like the constructor's."""
        return dataclasses.replace(self, **fields)  # pyright: ignore[reportArgumentType]


def as_array(value: Any, dtype: Any = None) -> Array:
    """Bring a field into a JAX computation."""
    if isinstance(value, Sweep):
        raise ValueError(
            f"{value!r} works only in `simulate`, `replay` and the analysis; "
            "in the JAX layer, use `jax.vmap` over the values."
        )
    if isinstance(value, np.ndarray):
        # JAX remembers how it converted an array, whatever the x64 setting then was.
        value = value.astype(jax.dtypes.canonicalize_dtype(dtype or value.dtype))
    return jnp.asarray(value, dtype)


def lookup(table: Any, index: Any, dtype: Any = None) -> Array:
    """Return `table[index]`, or the table itself if it is one number for every index."""
    table = as_array(table, dtype)
    if table.ndim == 0:
        return table
    # An unsigned index needs no wrapping of negative values.
    return lax.dynamic_index_in_dim(table, jnp.asarray(index).astype(jnp.uint32), keepdims=False)


def choose[Tree](condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """One of two pytrees of the same shapes."""
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)
