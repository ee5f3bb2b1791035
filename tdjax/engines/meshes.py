"""Runs whose inputs the caller has sharded over a mesh of devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


def _mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def without_explicit_axes[T](function: Callable[..., T], *arrays: Array) -> T:
    """Call a function with the sharding of its insides left to XLA.

    Under explicit sharding, JAX refuses to look up a shared table at each run's own index.
    """
    mesh = _mesh_of(list(map(jax.typeof, arrays)))
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic: Any = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
        )
        return automatic(*arrays)


def over_devices[T](
    compile_for: Callable[[Sequence[Any]], Callable[..., T]],
    avals: Sequence[Any],
    mapped: Sequence[Sequence[bool]],
    shape: Sequence[int],
    devices: int,
) -> Callable[..., T]:
    """Share a grid of runs among the devices of a mesh. XLA cannot split a kernel by itself.

    Args:
        compile_for: Given the types of one device's inputs, returns the function that it runs.
        mapped: For each axis of the grid, whether each input has that axis.
        shape: The grid's. If no axis divides evenly, each device does all the runs.
        devices: How many the computation spans, which serves if the inputs name no mesh.
    """
    mesh = _mesh_of(avals)
    if mesh.empty:
        mesh = AbstractMesh((devices,), ("runs",), (AxisType.Auto,))
    # Inside a `shard_map`, the caller has shared the runs out already.
    names = () if mesh.manual_axes else mesh.auto_axes
    count = math.prod(mesh.shape[name] for name in names)
    axis = next((axis for axis, size in enumerate(shape) if size % count == 0), None)
    if count == 1 or axis is None:
        return compile_for(avals)

    def split_at(position: int) -> PartitionSpec:
        return PartitionSpec(*[None] * position, names)

    specs = tuple(
        split_at(sum(has[number] for has in mapped[:axis])) if split else PartitionSpec()
        for number, split in enumerate(mapped[axis])
    )
    local = [
        jax.ShapeDtypeStruct(NamedSharding(mesh, spec).shard_shape(aval.shape), aval.dtype)
        for aval, spec in zip(avals, specs, strict=True)
    ]
    return jax.shard_map(
        compile_for(local),
        mesh=mesh,
        in_specs=specs,
        out_specs=split_at(axis),
        axis_names=set(names),
        check_vma=False,
    )
