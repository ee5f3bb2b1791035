import functools

import numpy as np
import optax
import pytest
import scipy.linalg

import tdjax
from tdjax import ETD, TD, Sweep, analysis, problems, schedules
from tdjax.analysis.distribution.asymptotics import lyapunov
from tests.analysis.cases import on_chain
from tests.analysis.distribution.cases import (
    along_problems,
    assert_standard_normal,
    at_limits,
    heavy_then_light,
    many,
    random_problem,
)

STEPS, SEEDS = 10_000, 400
# One weight, with A = -1/2 and Σ = 4.
SCALAR = on_chain([[1.0]], discount=0.5, reward_std=2.0)


@functools.cache
def study(scale, offset, exponent):
    """ETD on the random problems from their limits, with step sizes in units of 1 / κ."""
    problem, settings = many()
    gaps = tdjax.analyze(problem, ETD(0.1, **settings)).spectral_gap.values
    learner = ETD(schedules.power(along_problems(scale / gaps), offset, exponent), **settings)
    problem, at = at_limits(problem, learner), [STEPS // 4, STEPS]
    record = ["weights", "mean_weights", "distance_to_limit"]
    runs = tdjax.simulate(problem, learner, seeds=SEEDS, steps=STEPS, at=at, record=record)
    return problem, learner, runs


@pytest.mark.parametrize("schedule", [(2, 100, 1), (0.5, 100, 0.6), (0.003, 1, 0)])
@pytest.mark.slow
def test_covariances_match_simulation_on_random_problems(schedule):
    problem, learner, runs = study(*schedule)
    for prediction in (
        analysis.asymptotic_covariance(problem, learner, at=[STEPS]),
        analysis.asymptotic_covariance(problem, learner, at=[STEPS], averaged=True),
        analysis.linearised_covariance(problem, learner, runs.step),
    ):
        assert_standard_normal(analysis.compare(runs, prediction)[prediction.name])


@pytest.mark.parametrize("schedule", [(2, 100, 1), (0.5, 100, 0.6), (0.003, 1, 0)])
def test_rates_match_simulation_on_random_problems(schedule):
    problem, learner, runs = study(*schedule)
    rate = analysis.convergence_rate(problem, learner)
    change = (runs.distance_to_limit**2 * (schedule[1] + runs.step) ** rate).diff("step")
    assert_standard_normal(change.mean("seed") / change.std("seed") * SEEDS**0.5)


def test_the_rate_below_the_threshold_is_that_of_the_exact_moments():
    learner = TD(schedules.harmonic(0.4, 1))
    errors = analysis.exact_moments(SCALAR, learner, [1500, 3000]).squared_value_error
    rate = analysis.convergence_rate(SCALAR, learner).item()
    assert rate == pytest.approx(0.4)
    assert np.log2(errors[0] / errors[1]).item() == pytest.approx(rate, abs=0.005)


def test_one_weight_has_closed_forms():
    harmonic = TD(schedules.harmonic(Sweep([0.5, 1, 4]), 10))
    limit = analysis.asymptotic_covariance(SCALAR, harmonic)
    assert limit.attrs["accuracy"] == "asymptotic"
    np.testing.assert_allclose(limit.squeeze(), [np.inf, np.inf, 16 * 4 / 3])
    averaged = analysis.asymptotic_covariance(SCALAR, harmonic, averaged=True)
    np.testing.assert_allclose(averaged.squeeze(), [np.inf, np.inf, 16 * 4 / 3])
    np.testing.assert_allclose(analysis.convergence_rate(SCALAR, harmonic), [0.5, 1, 1])
    slower = {"power": TD(schedules.power(3, 1, 0.7)), "constant": TD(0.01)}
    np.testing.assert_allclose(analysis.asymptotic_covariance(SCALAR, slower), 4)
    np.testing.assert_allclose(analysis.asymptotic_covariance(SCALAR, slower, averaged=True), 16)
    np.testing.assert_allclose(analysis.convergence_rate(SCALAR, slower), [0.7, 0])


def test_rates_without_noise_with_infinite_noise_and_without_stability():
    theta, schedule = problems.theta_to_two_theta(), schedules.harmonic(20, 200)
    gap = tdjax.analyze(theta, ETD(0.1)).spectral_gap.item()
    assert analysis.convergence_rate(theta, ETD(schedule)).item() == pytest.approx(40 * gap)
    assert analysis.convergence_rate(theta, TD(schedule)).item() == pytest.approx(-8)
    assert analysis.convergence_rate(theta, TD(0.1)) == -np.inf
    assert analysis.asymptotic_covariance(theta, ETD(schedule)) == 0
    assert analysis.asymptotic_covariance(theta, TD(schedule)) == np.inf
    noisy = theta.replace(reward_std=1)
    assert np.isnan(analysis.convergence_rate(noisy, ETD(schedule)))
    assert analysis.asymptotic_covariance(noisy, ETD(schedule)) == np.inf
    assert list(analysis.linearised_covariance(noisy, ETD(0.1), [0, 9]).squeeze()) == [0, np.inf]
    cycle = on_chain(np.roll(np.eye(3), 1, 1), [[1], [2], [0.3]], rewards=[1, 0, -2])
    assert analysis.convergence_rate(cycle, TD(schedules.power(1, 1, 0.4))) == 0.8


def test_infinite_noise_spares_the_weights_that_it_does_not_reach():
    limit = analysis.asymptotic_covariance(heavy_then_light(reward_std=[1, 2]), ETD(0.1))
    np.testing.assert_allclose(limit, [[np.inf, np.nan], [np.nan, 2]])
    bootstrapping = heavy_then_light(reward_std=[1, 2], discount=[[0.9, 0], [0.5, 0]])
    assert np.isinf(analysis.asymptotic_covariance(bootstrapping, TD(0.1, [1, 0]))).all()


def test_dependent_features_give_the_covariance_of_independent_ones():
    case = random_problem(0, count=4)
    span = np.linalg.svd(case.features).Vh[:2]
    reduced = case.problem.replace(features=case.features @ span.T, initial_weights=[0, 0])
    learner = ETD(schedules.harmonic(20, 10), case.trace_decay, case.interest)
    ours, theirs = (analysis.asymptotic_covariance(p, learner) for p in (case.problem, reduced))
    np.testing.assert_allclose(ours, span.T @ theirs.values @ span, rtol=1e-9)


def test_a_constraint_changes_nothing_unless_it_binds():
    limit = analysis.asymptotic_covariance(SCALAR, tdjax.Constrained(TD(0.1), Sweep([1, 10])))
    np.testing.assert_allclose(limit.squeeze(), [np.nan, 4])


def test_lyapunov_matches_scipy_over_a_wide_spectrum():
    rng = np.random.default_rng(0)
    drift = np.triu(rng.normal(size=(3, 5, 5)), 1) / 10 - np.diag(np.logspace(-4, 1, 5))
    source = np.broadcast_to(np.eye(5), drift.shape)
    expected = [scipy.linalg.solve_continuous_lyapunov(a, -np.eye(5)) for a in drift]
    np.testing.assert_allclose(lyapunov(drift, source), expected, rtol=1e-8)


@pytest.mark.parametrize(
    "step_size", [0.1, schedules.harmonic(5, 20), optax.cosine_decay_schedule(0.5, 200)]
)
@pytest.mark.parametrize(
    "problem",
    [
        problems.garnet(8, features=4, rank=3, reward_std=1),
        # Its A is a Jordan block.
        on_chain(np.roll(np.eye(3), 1, 1), discount=[0, 1, 1], reward_std=1),
    ],
)
def test_the_linearised_covariance_is_its_recursion(problem, step_size, x64):
    learner, at = TD(step_size), [0, 1, 7, 150]
    drift = tdjax.analyze(problem, learner).A.values
    noise = analysis.noise_covariance(problem, learner).values
    times = np.arange(150.0)
    expected = [0 * noise]
    for size in np.asarray(step_size(times)) if callable(step_size) else 0 * times + step_size:
        gain = np.eye(len(drift)) + size * drift
        expected.append(gain @ expected[-1] @ gain.T + size**2 * noise)
    linearised = analysis.linearised_covariance(problem, learner, at)
    assert linearised.attrs["accuracy"] == "approximate"
    np.testing.assert_allclose(linearised, np.array(expected)[at], atol=1e-11)


@pytest.mark.parametrize(
    ("step_size", "message"),
    [
        (optax.constant_schedule(0.1), "decay is not known"),
        (schedules.power(1, 1, 2), "finite sum"),
    ],
)
def test_step_sizes_without_a_limit_law_are_refused(step_size, message):
    for function in (analysis.asymptotic_covariance, analysis.convergence_rate):
        with pytest.raises(ValueError, match=message):
            function(SCALAR, TD(step_size))
