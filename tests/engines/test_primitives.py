"""The lowering of every primitive against JAX, in each layout, on seeded random values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdjax.engines.fused import cpu, primitives
from tdjax.engines.fused.expressions import Unsupported
from tdjax.engines.program import trace
from tdjax.engines.runner import Chunk
from tdjax.engines.xla import XlaRunner
from tests.engines.fused.cases import long_sort
from tests.engines.fused.test_randomness import distributions, keys_and_bits

pytestmark = pytest.mark.usefixtures("x64")

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, np.inf, -np.inf, np.nan, 1e30, -3e9]


def compare(function, *inputs, runs, tolerance=1e-12):
    """Run `function` as one step on both engines. Inputs have a leading axis of `runs` or 1."""
    avals = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in inputs]
    shapes = jax.eval_shape(function, *avals)
    program = trace(
        lambda _: jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes),
        lambda given, _: function(*given),
        lambda _, carry: carry,
        avals,
    )
    results = []
    for runner in (cpu.CpuRunner(program, inputs, (runs,)), XlaRunner(program, inputs, 1)):
        carry = [np.zeros((runs, *aval.shape), aval.dtype) for aval in program.carry]
        outputs = [np.zeros((runs, 1, *aval.shape), aval.dtype) for aval in program.outputs]
        runner(Chunk((slice(0, runs),), carry, outputs, np.array([1]), 1, True, True))
        for kept, output in zip(carry, outputs, strict=True):
            np.testing.assert_array_equal(kept, output[:, 0])
        results.append(carry)
    for name, ours, theirs in zip(program.names, *results, strict=True):
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)


def on_reals(a, b):
    unary = "neg abs sign floor ceil sqrt rsqrt square is_finite exp exp2 expm1 log log1p tanh"
    results = {name: getattr(lax, name)(a) for name in [*unary.split(), "logistic"]}
    results |= {name: getattr(lax, name)(jnp.clip(a, -99, 99)) for name in ("sin", "cos", "tan")}
    binary = "add sub mul div max min pow eq ne lt le gt ge"
    results |= {name: getattr(lax, name)(a, b) for name in binary.split()}
    results |= {f"to {t}": a.astype(t) for t in ("int32", "uint32", "int8", "float32", "bool")}
    results |= {f"power {n}": lax.integer_pow(a, n) for n in (-3, 0, 1, 2, 5)}
    return results | {
        "even": jnp.round(a),
        "away": lax.round(a),
        "clamp": lax.clamp(-jnp.ones_like(a), a, b),
        "bits": lax.bitcast_convert_type(a, f"uint{8 * a.itemsize}"),
        "whole power": lax.pow(a, jnp.int32(3) + (b > 0)),
        "where": jnp.where(a > b, a, 2.0),
        "remainder": lax.rem(a, b),
        "log2": jnp.log2(a),
        "relu": jax.nn.relu(a),
        "copy": lax.optimization_barrier(lax.stop_gradient(jnp.array(a, copy=True))),
        "gradient": jax.grad(lambda v: jnp.sum(v * b + v))(a),
    }


def on_integers(a, b):
    binary = "add sub mul div rem max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
    results = {name: getattr(lax, name)(a, b) for name in binary.split()}
    shifts = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
    results |= {name: getattr(lax, name)(a, b) for name in shifts}
    unary = ("neg", "sign", "clz", "population_count", "bitwise_not")
    results |= {name: getattr(lax, name)(a) for name in unary}
    results |= {f"to {t}": a.astype(t) for t in ("int64", "uint8", "float64", "bool")}
    flags = a > b, a == 0
    return results | {
        "abs": jnp.abs(a),
        "floor": a // 7,
        "flags": (flags[0] & ~flags[1]) ^ (flags[0] < flags[1]),
        "count": flags[0].astype(jnp.float64),
    }


def on_arrays(m, v, i):
    n = len(v)
    picks = jnp.stack([i, i - 1, 2 * i])
    return {
        **{
            f"{name} {axis}": getattr(jnp, name)(m, axis)
            for name in ("sum", "max")
            for axis in (0, 1, None)
        },
        **{
            name: getattr(jnp, name)(v)
            for name in ("min", "prod", "argmax", "argmin", "cumsum", "cumprod")
        },
        "running": lax.cummax(v, reverse=True) + lax.cummin(v),
        "flags": jnp.any(m > 1, 1) ^ jnp.all(m < 1, 1),
        "parity": lax.reduce_xor(v > 0, (0,)),
        "matvec": m @ v,
        "vecmat": m[:, 0] @ m,
        "gram": m @ m.T,
        "batched": jnp.einsum("ij,ij->i", m, m),
        "outer": jnp.outer(v, m[0]) + jnp.eye(n),
        "moved": m.T[::-1, 1::2],
        "reshaped": m.reshape(n, -1),
        "joined": jnp.concatenate([v[1:], m[0], v[:1]]),
        "stacked": jnp.stack(jnp.unstack(m)[::-1], 1),
        "split": jnp.split(m, [1], 1)[1],
        "tiled": jnp.tile(v, 2),
        "padded": lax.pad(m, 0.5, [(1, -1, 1), (0, 2, 0)]),
        "row": m[i],
        "element": (v * 2)[i],
        "gathered": m[:, picks],
        "filled": jnp.take(v, picks, fill_value=-1.0),
        "along": jnp.take_along_axis(m, picks[:, None] % n, 1),
        "table": jnp.asarray(np.arange(40.0) ** 2)[i + 9],
        "window": lax.dynamic_slice(m, (i, i), (2, 1)),
        "patched": lax.dynamic_update_slice(m, v[None, :1], (i, i)),
        "diagonal": jnp.diag(m[:2, :2]) + jnp.diag(v[:2])[1],
        "searched": jnp.searchsorted(jnp.arange(-2.0, 3), jnp.round(v[0]))
        + 9 * jnp.searchsorted(jnp.arange(-2.0, 3), jnp.round(v[1]), "right"),
        "subtracted": v.at[picks].subtract(1.0),
        "set": m.at[i].set(v),
        "scattered": v.at[picks].add(1.0).at[i].mul(3.0).at[0].min(0.0).at[-1].max(0.0),
        "switch": lax.switch(i, [jnp.negative, jnp.abs, jnp.square], v),
        "loop": lax.fori_loop(0, 3, lambda k, c: (c[1] * v + k, c[0]), (v, m[0]))[0],
        "remat": jax.checkpoint(jnp.square)(v),
        "scan": lax.scan(lambda c, row: (c * row, c.sum()), v, m, reverse=True)[1],
    }


@pytest.mark.parametrize("dtype, size, runs", [("f8", (), 91), ("f4", (), 91), ("f8", (91,), 1)])
def test_real_arithmetic(dtype, size, runs):
    rng = np.random.default_rng(0)
    values = rng.permuted(np.tile([*SPECIAL * 4, *rng.normal(size=39) * 3], (2, 1)), axis=1)
    a, b = values.astype(dtype).reshape(2, runs, *size)
    compare(on_reals, a, b, runs=runs, tolerance=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint8"])
def test_integer_arithmetic(dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, -1, 5, -7, 31, 32, 64, info.min, info.max]).astype(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    compare(on_integers, a, b, runs=len(a))


@pytest.mark.parametrize(
    "length, runs, shared",
    [(2, 9, ""), (5, 1, ""), (19, 9, "mi")]
    + [pytest.param(*c, marks=pytest.mark.slow) for c in [(4, 17, "m"), (19, 5, "v"), (75, 2, "")]],
)
def test_array_operations(length, runs, shared):
    rng = np.random.default_rng(length)
    count = {name: 1 if name in shared else runs for name in "mvi"}
    m, v = rng.normal(size=(count["m"], 3, length)), rng.normal(size=(count["v"], length))
    compare(on_arrays, m, v, rng.integers(-5, 7, count["i"]), runs=runs)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_lookups_in_tables_of_every_size(dtype):
    rng = np.random.default_rng(1)
    sizes = (2, 8, 9, 17, 33, 50, 64, 100, 128, 129, 300)
    tables = [rng.normal(size=(1, size)).astype(dtype) for size in sizes]

    def look(index, *tables):
        return {
            str(len(t)): jnp.stack(
                [t[index % len(t)], jnp.asarray(np.arange(len(t)))[index % len(t)]]
            )
            for t in tables
        }

    compare(look, np.arange(300, dtype=np.uint32), *tables, runs=300)


@pytest.mark.parametrize("runs", [1, 9])
def test_arrays_that_read_each_other_are_updated_at_once(runs):
    def step(_, carry):
        a, b, m = carry["a"], carry["b"], carry["m"]
        return {"a": b[::-1] + m[0], "b": a + jnp.roll(b, 1), "m": m.T * 0.5 + b[None, :]}

    start = np.random.default_rng(2).normal(size=(runs, 20, 20))
    program = trace(
        lambda given: {"a": given[0][0], "b": given[0][1], "m": given[0]},
        step,
        lambda *_: {},
        [jax.ShapeDtypeStruct((20, 20), np.float64)],
    )
    carry = [np.zeros((runs, *aval.shape)) for aval in program.carry]
    runner = cpu.CpuRunner(program, [start], (runs,))
    runner(Chunk((slice(0, runs),), carry, [], np.array([3]), 0, True, True))
    expected = {"a": start[:, 0], "b": start[:, 1], "m": start}
    for _ in range(3):
        expected = jax.vmap(step)(None, expected)
    for ours, theirs in zip(carry, expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-13)


def test_every_rule_is_exercised():
    def names(jaxpr):
        for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield equation.primitive.name
            if "jaxpr" in equation.params:
                yield from names(equation.params["jaxpr"])

    real, whole = jnp.ones(()), jnp.ones((), int)
    calls = [(on_reals, real, real), (on_integers, whole, whole)]
    calls.append((on_arrays, jnp.ones((3, 4)), jnp.ones(4), whole))
    calls += [(function, whole) for function in (keys_and_bits, distributions)]
    used = {name for f, *args in calls for name in names(jax.make_jaxpr(f)(*args))}
    # Other names for a call or a copy, and primitives that only some versions of JAX have.
    shared = {primitives.RULES[name].apply for name in ("jit", "copy")}
    missed = {name for name, rule in primitives.RULES.items() if rule.apply not in shared} - used
    newer = {"tile", "stack", "unstack", "log2", "empty", "call_hi_primitive"}
    # test_loops.py has `while`, and newer versions hide the comparisons inside `searchsorted`.
    assert missed <= {*newer, "while", "lt_to", "le_to"}


@pytest.mark.parametrize(
    "function, reason",
    [
        (long_sort, "`sort` on over 512"),
        (lambda v: v.astype(jnp.float16).astype(v.dtype), "float16"),
        (lambda v: lax.while_loop(lambda u: u[0] < 9, lambda u: u + 1, v), "`while`"),
        (lambda v: (jax.debug.print("{}", v), v)[1], "side effects"),
    ],
)
def test_what_is_unknown_is_rejected_before_llvm(function, reason):
    with pytest.raises(Unsupported, match=reason):
        compare(lambda v: {"out": function(v)}, np.ones((2, 3)), runs=2)
