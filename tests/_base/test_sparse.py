import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tdjax._base.summation import add
from tdjax.features import Sparse

X = Sparse(jnp.array([3, 0, 3, 3]), jnp.array([1.0, 2, 4, 0]), 5)
Y = Sparse(jnp.array([3, 1, 2, 4]), jnp.array([-1.0, 8, 0, 1]), 5)
W = jnp.arange(1.0, 6)


def expressions(x, y):
    change = 0.5 * y - x
    return [x @ W, W @ x, x @ y, change @ W, change @ change, W + 2 * change, x - W, W - x * W[1]]


class TestOperators(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_they_mean_what_they_do_for_arrays(self):
        np.testing.assert_array_equal(X.dense(), [2, 0, 0, 5, 0])
        found = self.variant(expressions)(X, Y)
        chex.assert_trees_all_equal(found, self.variant(expressions)(X.dense(), Y.dense()))


@pytest.mark.parametrize(
    "attempt", [lambda: X * W, lambda: X * Y, lambda: X + 1, lambda: X @ W[:4], lambda: jnp.abs(X)]
)
def test_any_other_use_fails(attempt):
    with pytest.raises(TypeError):
        attempt()


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_gives_nan(index):
    vector = Sparse(jnp.array([3, 0, 3, index]), X.values, 5)
    assert np.isnan(vector @ W)
    assert np.isnan(vector.dense()).any()


@pytest.mark.parametrize("beside", [[], [np.zeros(5, np.float32)]])
def test_a_float32_sum_is_compensated_at_repeated_indices(beside):
    def step(_, carry):
        return add(*carry, 2.0**-27 * X, *beside)

    total, _ = jax.lax.fori_loop(0, 2**12, step, (W, jnp.zeros(5)))
    np.testing.assert_array_equal(total, W + 2.0**-15 * X.dense())
