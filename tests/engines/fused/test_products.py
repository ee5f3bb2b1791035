"""Products of many runs' vectors with one matrix, whole or triangular, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from tdjax.engines.fused import products
from tests.engines.fused.cases import fused

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    "terms, length, runs, dtype, processor",
    [
        (24, 24, 16, "f8", "native"),
        (75, 75, 19, "f4", "native"),
        (67, 90, 9, "f8", "native"),
        (90, 21, 8, "f8", "avx2"),
    ],
)
def test_products_of_any_shape(terms, length, runs, dtype, processor, monkeypatch):
    def three(v, m):
        j, i = jnp.indices(m.shape, sparse=True)
        whole, triangular = (v + 1) @ m, jnp.sum(jnp.where(i <= j, m * (v - 1)[:, None], -0.0), 0)
        return 2 * whole, 2 * triangular, jnp.max((2 * v) @ m - m[0])

    used, multiply = [], products.multiply
    monkeypatch.setattr(products, "multiply", lambda *a: used.append(multiply(*a)) or used[-1])
    monkeypatch.setenv("TDJAX_CPU", processor)
    monkeypatch.setenv("TDJAX_CACHE_DIR", "")
    rng = np.random.default_rng(0)
    v, m = (rng.normal(size=size).astype(dtype) for size in [(runs, terms), (1, terms, length)])
    whole, triangular, largest = fused(three, v, m)
    assert sum(used) >= 3
    tolerance = 1000 * np.finfo(dtype).eps
    np.testing.assert_allclose(whole, 2 * (v + 1) @ m[0], atol=tolerance)
    np.testing.assert_allclose(triangular, 2 * (v - 1) @ np.tril(m[0]), atol=tolerance)
    np.testing.assert_allclose(largest, (2 * v @ m[0] - m[0, 0]).max(axis=1), atol=tolerance)
