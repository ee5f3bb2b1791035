"""The layouts in which a GPU reads its inputs, made on the host or, inside `jit`, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tdjax.engines.fused.expressions import Buffer
from tdjax.engines.fused.operands import Packed, Table


@dataclass(frozen=True)
class Striped(Table):
    """An array as rows along the axis `last`, cut into stripes: (stripe, row, `length` columns)."""

    def build(self, inputs: Sequence[np.ndarray], rank: int) -> np.ndarray:
        return self.cut(self.rows.build(inputs, rank), rank)

    @property
    def rows(self) -> Table:
        """The same array with whole rows, padded to a whole number of stripes."""
        stripes = -(-self.buffer.shape[self.last] // self.length)
        return Table(self.buffer, self.last, stripes * self.length)

    def cut[Array: (np.ndarray, jax.Array)](self, rows: Array, rank: int) -> Array:
        stripes = rows.shape[-1] // self.length
        return rows.reshape(*rows.shape[:rank], -1, stripes, self.length).swapaxes(-3, -2)


def build_in_jax(operand: Table | Packed, inputs: Sequence[jax.Array], rank: int) -> jax.Array:
    """The bytes of `operand.build`, from traced inputs."""

    def contents(buffer: Buffer) -> jax.Array:
        if isinstance(buffer.source, int):
            array = inputs[buffer.source]
            return array.reshape(array.shape[:rank] + buffer.shape)
        return jnp.asarray(buffer.source, buffer.dtype).reshape((1,) * rank + buffer.shape)

    def padded(array: jax.Array, length: int) -> jax.Array:
        return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, length - array.shape[-1])])

    if isinstance(operand, Striped):
        return operand.cut(build_in_jax(operand.rows, inputs, rank), rank)
    if isinstance(operand, Table):
        array, last = contents(operand.buffer), operand.last
        if not operand.length:
            return array
        return padded(jnp.moveaxis(array, rank + last if last >= 0 else -1, -1), operand.length)
    columns = [
        contents(buffer)[(..., *(slice(None) if i is None else i for i in index))]
        for buffer, index in operand.columns
    ]
    shape = jnp.broadcast_shapes(*(column.shape for column in columns))
    words = [jnp.broadcast_to(column, shape)[..., None].view(jnp.uint32) for column in columns]
    return padded(jnp.concat(words, axis=-1), operand.row_bytes // 4)
