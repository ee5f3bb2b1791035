"""Least squares on ill-conditioned features, against the same span made orthonormal."""

import jax
import numpy as np
import pytest

import tdjax
from tdjax import Sweep, features
from tests.learners import reference

STATES, STEPS = 50, 100_000
PLACES = np.linspace(0, 1, STATES)[:, None]
WALK = np.zeros((STATES, STATES))
for jump in range(-5, 6):
    WALK[np.arange(STATES), np.clip(np.arange(STATES) + jump, 0, STATES - 1)] += 1 / 11
POLYNOMIAL = features.polynomial(9).matrix(PLACES)
RADIAL = features.radial(np.linspace(0, 1, 10)[:, None], 0.3).matrix(PLACES)
DEPENDENT = np.column_stack([POLYNOMIAL[:, :9], POLYNOMIAL[:, 1] - POLYNOMIAL[:, 8]])


def walk(matrix):
    rewards = np.sin(20 * PLACES[:, 0])
    return tdjax.Problem.from_chain(WALK, rewards, discount=0.9, features=matrix)


def final(problem, learner, record, steps=STEPS, **options):
    options |= {"seeds": 1, "steps": steps, "at": [steps], "progress": False}
    return tdjax.simulate(problem, learner, record=record, **options).squeeze()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.slow
def test_no_real_direction_is_dropped(dtype):
    matrices, ranks = [POLYNOMIAL, RADIAL, DEPENDENT], [10, 10, 9]
    bases = [
        np.linalg.svd(X)[0][:, :10] * (np.arange(10) < r)
        for X, r in zip(matrices, ranks, strict=True)
    ]
    expected = final(walk(Sweep(bases)), tdjax.ELSTD(trace_decay=0.5), "value_error")
    found = final(walk(Sweep(matrices)), tdjax.ELSTD(trace_decay=0.5), "value_error", dtype=dtype)
    assert found.value_error.dtype == dtype
    np.testing.assert_allclose(found.value_error, expected.value_error, rtol=1e-4)


def test_lspe_with_a_tiny_ridge_ends_at_the_fixed_point_in_float32():
    problem = walk(Sweep([POLYNOMIAL, RADIAL]))
    expected = tdjax.analyze(problem, tdjax.LSTD())
    found = final(problem, tdjax.LSPE(regularization=1e-14), "value_error", dtype="float32")
    np.testing.assert_allclose(found.value_error, expected.value_error, rtol=0.05)


@pytest.mark.parametrize("name", ["ELSTD", "LSPE"])
def test_the_state_reads_as_on_the_problems_own_features(name, x64):
    example, problem = reference.EXAMPLES[name], reference.episodic_problem()
    X = np.array(problem.features)
    X[:, 2], X[:, 3] = X[:, 0] + 1e-4 * X[:, 2], X[:, 0] - X[:, 1]
    problem = problem.replace(features=X)
    state = tdjax.run(problem, example.learner(0.1), jax.random.key(0), 60)
    assert isinstance(state, tdjax.WhitenedState)
    expected = example.expected(problem, reference.drawn_steps(problem, 0, 60), 0.1)
    for record, value in expected.items():
        np.testing.assert_allclose(getattr(state, record), value, rtol=1e-5, atol=1e-10)


def test_a_constraint_and_an_average_act_on_the_users_weights():
    learner = tdjax.Averaged(tdjax.Constrained(tdjax.LSPE(), 0.5))
    found = final(walk(POLYNOMIAL), learner, ["weights", "iterate", "value_error"], steps=200)
    np.testing.assert_allclose(np.linalg.norm(found.iterate), 0.5)
    theory = tdjax.analyze(walk(POLYNOMIAL), tdjax.TD(0.1))
    errors = POLYNOMIAL @ found.weights.values - theory.true_values.values
    np.testing.assert_allclose(found.value_error, np.sqrt(errors**2 @ theory.stationary.values))


@pytest.mark.parametrize(
    "matrix", [features.random(STATES, 2), np.column_stack([PLACES, PLACES + 1e-4])]
)
def test_regularization_is_a_ridge_on_the_sums(matrix):
    learner, steps = tdjax.LSTD(regularization=Sweep([1e-3, 2.0])), 30
    found = final(walk(matrix), learner, ["weights", "C", "b"], steps)
    for ridge in (1e-3, 2.0):
        one = found.sel(regularization=ridge)
        system = ridge * np.eye(matrix.shape[1]) - steps * one.C.values
        np.testing.assert_allclose(one.weights, np.linalg.solve(system, steps * one.b), rtol=1e-7)
