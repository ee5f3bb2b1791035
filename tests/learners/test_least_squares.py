"""The least-norm solve, and rounding over long runs with dependent features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax.learners.least_norm import least_norm_solution

RNG = np.random.default_rng(0)
DEPENDENT = RNG.normal(size=(10, 3)) @ RNG.normal(size=(3, 5))
NULL = np.linalg.svd(DEPENDENT)[2][3:]
REWARDS, CYCLE = RNG.normal(size=10), np.roll(np.eye(10), 1, axis=1)


def cycle(features):
    """A deterministic chain: no sampling noise hides rounding, and rounding errors repeat."""
    return tdjax.Problem.from_arrays(CYCLE[:, None], REWARDS, discount=0.9, features=features)


def fixed_point(X):
    return -np.linalg.pinv(X.T @ (0.9 * CYCLE @ X - X), 1e-10) @ X.T @ REWARDS


def final(problem, learner, steps):
    return jax.jit(lambda: tdjax.run(problem, learner, jax.random.key(0), steps))()


def test_solution_is_the_pseudo_inverses_at_every_rank_in_one_batch(x64):
    rng = np.random.default_rng(1)
    ranks = np.arange(60) % 6
    matrices = np.array([rng.normal(size=(5, r)) @ rng.normal(size=(r, 5)) for r in ranks])
    vectors = rng.normal(size=(60, 5))
    expected = np.einsum("kij,kj->ki", np.linalg.pinv(matrices, 1e-12), vectors)
    found = least_norm_solution(matrices, vectors, np.full(60, 1e-14))
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-11)


def test_weights_are_zero_before_any_update_and_nan_after_overflow(x64):
    state = tdjax.LSTD().init(jnp.ones(5))
    np.testing.assert_array_equal(state.weights, 0)
    assert np.isnan(state._replace(C=state.C.at[0, 1].set(jnp.inf)).weights).all()


@pytest.mark.parametrize(
    ("learner", "dtype", "steps", "tolerance"),
    [
        (tdjax.LSTD(), "float64", 10**8, 1e-10),
        (tdjax.LSTD(), "float32", 2 * 10**7, 2e-6),
        (tdjax.LSPE(), "float32", 4 * 10**6, 1e-4),
    ],
)
@pytest.mark.slow
def test_weights_stay_least_norm_over_a_long_run(learner, dtype, steps, tolerance):
    options = {"record": ["weights"], "at": [steps], "dtype": dtype, "progress": False}
    runs = tdjax.simulate(cycle(DEPENDENT), learner, seeds=1, steps=steps, **options)
    weights = runs.weights.values.ravel()
    np.testing.assert_allclose(weights, fixed_point(DEPENDENT), atol=tolerance, rtol=0)
    assert np.abs(NULL @ weights).max() < min(tolerance, 5e-6)


def test_repeating_rounding_errors_of_a_tiny_constant_step_are_not_taken_for_rank(x64):
    X, steps = DEPENDENT, 300_000
    C, b = X.T @ (0.9 * CYCLE @ X - X) / 10, X.T @ REWARDS / 10
    state = final(cycle(X), tdjax.LSTD(step_size=1e-9, initial_C=C, initial_b=b), steps)
    np.testing.assert_allclose(state.weights, fixed_point(X), atol=1e-8)


@pytest.mark.parametrize("X", [np.random.default_rng(3).normal(size=(10, 5)), DEPENDENT])
def test_the_scale_of_a_feature_does_not_change_the_values(X, x64):
    scaled = X * np.logspace(-6, 6, 5)[None, :]
    values = scaled @ np.asarray(final(cycle(scaled), tdjax.LSTD(), 1000).weights)
    np.testing.assert_allclose(values, X @ fixed_point(X), atol=1e-7)


def test_nearly_dependent_features_are_kept_apart(x64):
    z = np.linspace(-1, 1, 10)
    X = np.stack([z, z + 1e-5], axis=1)
    basis = np.stack([z, np.ones(10)], axis=1)
    values = X @ np.asarray(final(cycle(X), tdjax.LSTD(), 1000).weights)
    np.testing.assert_allclose(values, basis @ fixed_point(basis), rtol=1e-3)


def test_a_feature_that_is_rounding_noise_gets_no_weight(x64):
    X = np.column_stack([DEPENDENT[:, :2], 1e-17 * np.sin(np.arange(10))])
    weights = final(cycle(X), tdjax.LSTD(), 100).weights
    np.testing.assert_allclose(weights, [*fixed_point(X[:, :2]), 0], atol=1e-10)


def lspe_weights(X, steps, dtype="float64"):
    options = {"record": ["weights"], "at": [steps], "dtype": dtype, "progress": False}
    return tdjax.simulate(cycle(X), tdjax.LSPE(), seeds=1, steps=steps, **options).weights.squeeze()


@pytest.mark.parametrize(("dtype", "scale"), [("float64", 1e9), ("float32", 1e4)])
def test_lspe_takes_large_features(dtype, scale):
    weights = lspe_weights(scale * DEPENDENT, 10**4, dtype)
    np.testing.assert_allclose(scale * weights, fixed_point(DEPENDENT), atol=1e-3)


def test_lspe_does_not_learn_the_rounding_of_float32_features():
    weights = lspe_weights(np.float32(DEPENDENT), 10**6)
    np.testing.assert_allclose(weights, fixed_point(DEPENDENT), atol=1e-4)


def test_lspe_does_not_take_a_small_float32_feature_for_rounding():
    X = np.float32(DEPENDENT[:, :3] * [1e6, 1e3, 1])
    values = X @ lspe_weights(X, 10**5).values
    np.testing.assert_allclose(values, DEPENDENT @ fixed_point(DEPENDENT), atol=1e-3)


def test_the_jax_layer_keeps_every_direction_that_rounding_leaves(x64):
    z = np.linspace(-1, 1, 10)
    X, basis = np.stack([z, z + 2e-7], axis=1), np.stack([z, np.ones(10)], axis=1)
    # As an argument of `jit`, the problem cannot offer whitened features.
    run = jax.jit(lambda problem: tdjax.run(problem, tdjax.LSTD(), jax.random.key(0), 1000))
    values = X @ np.asarray(run(cycle(X)).weights)
    np.testing.assert_allclose(values, basis @ fixed_point(basis), rtol=0.15)


def test_the_derivative_of_a_rank_deficient_solution_is_the_pseudo_inverses(x64):
    rng = np.random.default_rng(2)
    left, right, change = rng.normal(size=(3, 5, 2))
    vector, noise = rng.normal(size=5), np.full((), 1e-14)

    def matrix(shift):
        return (left + shift * change) @ (right + shift * change).T

    found = jax.grad(lambda shift: least_norm_solution(matrix(shift), vector, noise)[0])(0.0)
    ahead, behind = (np.linalg.pinv(matrix(shift), 1e-12)[0] @ vector for shift in (1e-6, -1e-6))
    np.testing.assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-6)
