"""Values at the edges of JAX's semantics, and what the compiler must decline."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdjax.engines.fused import cpu
from tdjax.engines.fused.expressions import Unsupported, everything_under
from tdjax.engines.fused.graph import Graph
from tdjax.engines.fused.primitives import RULES, lower
from tests.engines.fused.cases import assert_same, fused, reference

pytestmark = pytest.mark.usefixtures("x64")


def test_constants_of_64_bits_fold_exactly():
    def mix(_):
        u = jnp.uint64
        z = u(42) + u(0x9E3779B97F4A7C15)
        z = (z ^ (z >> u(30))) * u(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> u(27))) * u(0x94D049BB133111EB)
        top = u(2**64 - 1)
        return jnp.stack([z ^ (z >> u(31)), top & u(255), top - u(1), jnp.maximum(top, u(1))])

    # The first is SplitMix64's first output for the seed 42.
    expected = [0xBDD732262FEB6E95, 255, 2**64 - 2, 2**64 - 1]
    assert fused(mix, np.zeros(1))[0].tolist() == expected


def test_a_product_in_a_wider_dtype():
    a = np.array([0.1, 3e38, 1], np.float32)
    product = fused(lambda x: lax.mul(x, x, out_dtype=np.float64), a)
    np.testing.assert_array_equal(product, a.astype(float) ** 2, strict=True)


def test_zeros_keep_their_signs():
    def extremes(a, b):
        long = jnp.tile(jnp.stack([a, b]), 20)
        vectors = [long, long[:4], long[:7]]
        reduced = [f(v) for v in vectors for f in (jnp.max, jnp.min, jnp.sum, lambda v: v @ -v)]
        return [lax.max(a, b), lax.min(a, b), lax.max(a, 0.0), lax.min(-0.0, b), *reduced]

    a, b = np.array([0.0, 0.0, -0.0, -0.0]), np.array([0.0, -0.0, 0.0, -0.0])
    assert_same(fused(extremes, a, b), reference(extremes, a, b))


@pytest.mark.parametrize("size, runs", [(5, 19), (37, 3)])
def test_sorting_orders_ties_zeros_and_nans_as_xla_does(size, runs):
    def ordered(m, whole):
        return {
            "rows": jnp.sort(m),
            "columns": jnp.argsort(m, axis=0, descending=True),
            "two keys": lax.sort((whole, m[0], m[1] > 0), num_keys=2),
            "top": [lax.top_k(m, 3), lax.top_k(whole, 2)],
        }

    rng = np.random.default_rng(size)
    m = rng.choice([0.0, -0.0, 1, 1, -2, 3.5, np.inf, -np.inf, np.nan, -np.nan], (runs, 2, size))
    whole = rng.choice(np.array([0, 3, 255], np.uint8), (runs, size))
    assert_same(fused(ordered, m, whole), reference(ordered, m, whole))


def test_positions_fill_a_narrow_index():
    values = np.eye(128)[[0, 5, 127]]
    assert fused(lambda v: lax.argmax(v, 0, np.int8), values).tolist() == [0, 5, 127]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_of_reals_are_exact(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.integers(info.minexp + 2 * info.nmant, info.maxexp - 1, (2, 3000))
    exponents[:, :1500] = rng.integers(-9, 60, (2, 1500))
    a, b = np.ldexp(rng.uniform(-2, 2, (2, 3000)), exponents).astype(dtype)
    a[:500] = np.nextafter(b[:500] * rng.integers(1, 99, 500).astype(dtype), 0)
    assert_same(fused(lax.rem, a, b), np.fmod(a, b))


def reason(function, *inputs):
    with pytest.raises(Unsupported) as error:
        fused(function, *inputs)
    return str(error.value)


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda v: lax.argmax(jnp.tile(v, 50), 0, np.int8), "150 positions in int8"),
        (lambda v: lax.exp(v, accuracy=lax.Tolerance(atol=0.1)), "the option accuracy"),
        (lambda v: lax.dot(v, v, precision="F64_F64_F64"), "algorithm"),
        (lambda v: lax.dot(v, v, preferred_element_type=np.float32), "float64 in float32"),
        (lambda v: v.at[0].apply(jnp.sin), "a function at scattered places"),
        (lambda v: (v * 1j).astype(bool), "complex128"),
        (lambda v: lax.platform_dependent(v, cpu=jnp.sin, default=jnp.cos), "kind of device"),
    ],
)
def test_what_a_rule_does_not_know_is_declined(function, words):
    assert words in reason(function, np.ones((2, 3)))


def test_a_new_parameter_of_any_primitive_is_declined():
    for name, rule in RULES.items():
        with pytest.raises(Unsupported, match="the option novel=None"):
            rule.require(name, {"novel": None}, [])
    traced = jax.make_jaxpr(lax.neg)(1.0)
    traced.jaxpr.eqns[0].params["saturate"] = True
    graph = Graph(16)
    buffer = graph.buffer(traced.in_avals[0], [0], 0)
    (result,) = lower(graph, traced, [graph.load(buffer, ())])
    (expr,) = everything_under([graph.assign(buffer, result)])
    assert expr.op == "unsupported"
    assert "`neg` the option saturate=True" in expr.param


def test_a_reason_gives_the_users_line():
    line = inspect.currentframe().f_lineno + 4

    @jax.jit
    def tail(v):
        return lax.erfc(v)[1]

    text = reason(lambda v: 2 * tail(v), np.ones((2, 3)))
    assert f"`erfc` at test_edges.py:{line}:" in text
    assert text.endswith("tail)")


def test_a_fault_in_the_compiler_declines_the_step(monkeypatch):
    monkeypatch.setattr(cpu, "write_kernel", lambda *_: ("not LLVM", [], 0))
    assert "the compiler failed with RuntimeError" in reason(jnp.cos, np.ones(2))
