"""`run` under the caller's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tests.learners.reference import EXAMPLES, drawn_steps, episodic_problem

PROBLEM, KEY = episodic_problem(), jax.random.key(0)


@pytest.mark.parametrize("name", ["ETD", "LSTD"])
def test_vmap_over_seeds_and_step_sizes(name, x64):
    example, sizes = EXAMPLES[name], [0.02, 0.05]

    def one(seed, size):
        return tdjax.run(PROBLEM, example.learner(size), jax.random.key(seed), 40)

    grid = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))
    weights = grid(jnp.arange(2), jnp.array(sizes)).weights
    for seed in range(2):
        steps = drawn_steps(PROBLEM, seed, 40)
        expected = [example.expected(PROBLEM, steps, size)["weights"] for size in sizes]
        np.testing.assert_allclose(weights[seed], expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["ABTD above half", "Constrained", "LSTD"])
@pytest.mark.slow
def test_gradients_match_finite_differences_of_the_numpy_loop(name, x64):
    """Along a path of features of rank 3 in 4, where a plain SVD has no derivative."""
    example, steps = EXAMPLES[name], drawn_steps(PROBLEM, 0, 30)
    mixing = np.random.default_rng(0).normal(size=(2, 3, 4))

    def setup(size, turn):
        features = PROBLEM.features[:, :3] @ (mixing[0] + turn * mixing[1]) / 2
        return PROBLEM.replace(features=features), size

    def loss(point):
        problem, size = setup(*point)
        return jnp.sum(tdjax.run(problem, example.learner(size), KEY, 30).weights ** 2)

    def reference(point):
        problem, size = setup(*point)
        weights = example.expected(problem, steps, size)["weights"]
        return np.sum(weights**2)

    point, h = np.array([0.05, 0.1]), 1e-6
    expected = [(reference(point + d) - reference(point - d)) / (2 * h) for d in h * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(point), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", EXAMPLES)
def test_new_values_do_not_change_a_learners_structure(name):
    learners = [EXAMPLES[name].learner(size).for_problem(PROBLEM) for size in (0.1, 0.2)]
    assert jax.tree.structure(learners[0]) == jax.tree.structure(learners[1])
    assert all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(learners[0]))


def test_new_values_do_not_retrace():
    traced = []

    @jax.jit
    def weights(problem, learner):
        traced.append(None)
        return tdjax.run(problem, learner, KEY, 20).weights

    results = []
    for seed, zeta in enumerate((0, 0.7)):
        problem = episodic_problem(seed)
        inner = tdjax.ABTD(tdjax.schedules.harmonic(1 + seed, 30), zeta)
        results.append(weights(problem, tdjax.Constrained(inner, 2 + seed).for_problem(problem)))
    assert len(traced) == 1
    assert not np.allclose(*results)


def test_abtd_says_what_it_needs_when_the_problem_is_traced():
    with pytest.raises(ValueError, match=r"learner.for_problem\(problem\)` outside"):
        jax.jit(lambda problem: tdjax.run(problem, tdjax.ABTD(0.1), KEY, 1))(PROBLEM)


def test_one_problem_and_learner_serve_both_precisions_in_turn():
    learner, found = EXAMPLES["ETD"].learner(0.03), []
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            found.append(
                np.asarray(jax.jit(lambda: tdjax.run(PROBLEM, learner, KEY, 30))().weights)
            )
    with jax.enable_x64():
        expected = EXAMPLES["ETD"].expected(PROBLEM, drawn_steps(PROBLEM, 0, 30), 0.03)["weights"]
    assert [weights.dtype for weights in found] == [np.float32, np.float64, np.float32]
    np.testing.assert_allclose(found[1], expected, rtol=1e-12)
    np.testing.assert_array_equal(found[0], found[2])


@pytest.mark.parametrize("kind", [tdjax.TD, tdjax.TDC, tdjax.TrueOnlineETD, tdjax.ResidualGradient])
def test_float32_steps_below_one_ulp_still_add_up(kind):
    """As at the end of a very long run: every step is too small to change a weight by itself."""
    X, start = np.array([[1.0, 2.0]]), np.array([2.0, 1.0])
    problem = tdjax.Problem.from_arrays(
        np.ones((1, 1, 1)), 5.0, discount=0.0, features=X, initial_weights=start
    )
    weights = jax.jit(lambda: tdjax.run(problem, kind(1e-8), KEY, 100_000))().weights
    expected = start + X[0] * (1 - (1 - 5e-8) ** 100_000) / 5
    np.testing.assert_allclose(weights, expected, rtol=1.5e-7)


@pytest.mark.parametrize("steps", [-1, 2.5, "10"])
def test_bad_step_counts_are_refused(steps):
    with pytest.raises(ValueError, match="`steps`"):
        tdjax.run(PROBLEM, tdjax.TD(0.1), KEY, steps)
