"""Running plain JAX functions in the CPU kernel, and under `vmap` for comparison."""

import jax
import jax.numpy as jnp
import numpy as np

from tdjax.engines.fused.cpu import CpuRunner
from tdjax.engines.program import trace
from tdjax.engines.runner import Chunk


def long_sort(v):
    """`jnp.sort`, in a form that the kernel declines."""
    return jnp.sort(jnp.pad(v, (0, 600), constant_values=jnp.inf))[: len(v)]


def program_of(init, step, inputs, observe=lambda *_: {}, rank=1):
    avals = [jax.ShapeDtypeStruct(array.shape[rank:], array.dtype) for array in inputs]
    return trace(lambda given: init(*given), lambda given, now: step(now, *given), observe, avals)


def run_kernel(program, inputs, lengths=(1,), observed=0, rank=1):
    """The carry and the outputs. Each input has `rank` leading axes, of the grid or of length 1."""
    grid = np.broadcast_shapes(*(array.shape[:rank] for array in inputs))
    carry = [np.zeros((*grid, *aval.shape), aval.dtype) for aval in program.carry]
    outputs = [np.zeros((*grid, observed, *aval.shape), aval.dtype) for aval in program.outputs]
    runner, window = CpuRunner(program, inputs, grid), tuple(slice(0, size) for size in grid)
    assert runner.unobservable is None
    runner(Chunk(window, carry, outputs, np.array(lengths), observed, True, True))
    return carry, outputs


def fused(function, *inputs):
    """The results of `function` for each run, computed as one step of the kernel."""
    shapes = jax.eval_shape(function, *(array[0] for array in inputs))

    def zeros(*_):
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    carry, _ = run_kernel(program_of(zeros, lambda _, *given: function(*given), inputs), inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), carry)


def reference(function, *inputs):
    """The same from XLA."""
    runs = max(map(len, inputs))
    inputs = [np.broadcast_to(array, (runs, *array.shape[1:])) for array in inputs]
    return jax.tree.map(np.asarray, jax.jit(jax.vmap(function))(*inputs))


def reference_steps(init, step, inputs, count):
    """The carry that XLA reaches in `count` steps."""

    def steps(*given):
        return jax.lax.fori_loop(0, count, lambda _, now: [*step(now, *given)], [*init(*given)])

    return reference(steps, *inputs)


def assert_same(ours, theirs, tolerance=0.0):
    """Compare pytrees. Without a tolerance, zeros must have the same sign too."""
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    for (path, mine), other in pairs:
        name = jax.tree_util.keystr(path)
        if mine.dtype.kind == "f" and tolerance:
            np.testing.assert_allclose(mine, other, tolerance, tolerance, err_msg=name, strict=True)
            continue
        np.testing.assert_array_equal(mine, other, err_msg=name, strict=True)
        if mine.dtype.kind == "f":
            zero = other == 0
            np.testing.assert_array_equal(np.signbit(mine[zero]), np.signbit(other[zero]), name)
