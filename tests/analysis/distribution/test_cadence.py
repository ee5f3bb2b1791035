import numpy as np
import pytest

import tdjax
from tdjax import ETD, TD, Averaged, Batched, Thinned, analysis, problems, schedules
from tests.analysis.cases import on_chain
from tests.analysis.distribution.cases import (
    along_problems,
    assert_standard_normal,
    every_path,
    random_problem,
)

INTEREST = np.array([1, 0.5, 1.5, 1, 0.8])
CASES = {
    "iid": ("iid", lambda learner: learner),
    "batched": ("iid", lambda learner: Batched(learner, 3)),
    "thinned": ("markov", lambda learner: Thinned(learner, 2)),
    "averaged": ("markov", lambda learner: Averaged(learner, 20)),
}


def sticky(seed, sampling):
    """A random problem that mixes slowly enough for the kind of sampling to matter."""
    case = random_problem(seed)
    transitions = 0.4 * case.transitions + 0.6 * np.eye(5)[:, None]
    return case.problem.replace(transitions=transitions, sampling=sampling)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_exact_moments_match_simulation_on_random_problems(case):
    sampling, wrap = CASES[case]
    problem = along_problems(sticky(seed, sampling) for seed in range(6))
    learner, at = wrap(TD(0.05, interest=INTEREST)), [3, 7, 21, 100]
    runs = tdjax.simulate(problem, learner, seeds=4000, steps=100, at=at, record="weights")
    scores = analysis.compare(runs, analysis.exact_moments(problem, learner, at))
    assert_standard_normal(scores.mean_weights)
    assert_standard_normal(scores.covariance)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", CASES)
def test_limit_laws_are_those_of_the_exact_moments(case, seed):
    (sampling, wrap), late = CASES[case], [10**8]
    problem, learner = sticky(seed, sampling), wrap(TD(1e-4, interest=INTEREST))
    exact = analysis.exact_moments(problem, learner, late)
    predicted = analysis.asymptotic_covariance(problem, learner, at=late)
    np.testing.assert_allclose(predicted, exact.covariance, atol=4e-3 * predicted.max().item())
    if case != "averaged":
        bias = exact.mean_weights[0] - tdjax.analyze(problem, learner).limit
        np.testing.assert_allclose(analysis.step_size_bias(problem, learner), bias, 3e-3, 1e-9)
        linearised = analysis.linearised_covariance(problem, learner, late)
        np.testing.assert_allclose(linearised, predicted, atol=1e-3 * predicted.max().item())


@pytest.mark.parametrize("case", ["iid", "batched", "thinned"])
def test_the_moments_settle_below_the_largest_step_and_explode_above(case):
    sampling, wrap = CASES[case]
    problem = sticky(0, sampling)
    limit = analysis.max_stable_step(problem, wrap(TD(0.1))).item()
    for share, explodes in ((0.97, False), (1.03, True)):
        errors = analysis.exact_moments(problem, wrap(TD(share * limit)), [450, 900])
        assert (errors.squared_value_error[1] > 2 * errors.squared_value_error[0]) == explodes


def test_under_independent_sampling_the_noise_is_that_of_one_update():
    problem, learner = sticky(0, "iid"), TD(0.01)
    theory, chain, x = tdjax.analyze(problem, learner), problem.chain, problem.dense_features
    values = x @ theory.limit.values
    errors = chain.reward + chain.discount * values[chain.next_state] - values[chain.state]
    weight = theory.stationary.values[chain.state] * chain.probability * chain.ratio**2
    weight = weight * (errors**2 + chain.reward_std**2)
    expected = x[chain.state].T @ (weight[:, None] * x[chain.state])
    np.testing.assert_allclose(analysis.noise_covariance(problem, learner), expected, rtol=1e-10)
    assert (analysis.step_size_bias(problem, learner) == 0).all()
    rarely = analysis.noise_covariance(sticky(0, "markov"), Thinned(learner, 200))
    np.testing.assert_allclose(rarely, expected, rtol=1e-9)


def test_a_given_initial_trace_moves_the_first_independent_update_alone():
    problem = on_chain([[1.0]], discount=0, rewards=[1.0], sampling="iid")
    exact = analysis.exact_moments(problem, TD(0.1, initial_trace=[3.0]), [1, 2])
    np.testing.assert_allclose(exact.mean_weights.squeeze(), [0.3, 0.37])


def test_a_tail_average_with_traces_matches_every_path():
    case = random_problem(1, states=3, off_policy=0.7, acyclic=True)
    learner = ETD(schedules.harmonic(1, 3), case.trace_decay, case.interest)
    exact = analysis.exact_moments(case.problem, Averaged(learner, 1), [1, 2, 3, 4])
    paths = every_path(
        case, lambda discount, ratio, _: (discount * ratio,) * 2, 1 / np.arange(3, 7)
    )
    total = np.zeros((1, 3))
    for index, (chance, _, weights) in enumerate(paths):
        total = np.repeat(total, len(weights) // len(total), axis=0) + (index > 0) * weights
        mean = total / index if index else weights
        np.testing.assert_allclose(exact.mean_weights[index], chance @ mean, atol=1e-12)
        expected = np.cov(mean.T, aweights=chance, bias=True)
        np.testing.assert_allclose(exact.covariance[index], expected, atol=1e-12)


@pytest.mark.parametrize("start", [0, 700])
def test_leaps_of_an_average_agree_with_single_steps(start):
    problem, at = sticky(0, "markov"), [10, 700, 701, 1500, 3000]
    leaps = analysis.exact_moments(problem, Averaged(TD(0.02), start), at)
    steps = analysis.exact_moments(problem, Averaged(TD(schedules.power(0.02, 1, 0)), start), at)
    for name in steps.data_vars:
        np.testing.assert_allclose(leaps[name], steps[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "learner", "message"),
    [
        (analysis.max_stable_step, Batched(TD(0.1), 2), "sampling='iid'"),
        (analysis.step_size_bias, Batched(TD(0.01, 0.5), 2), "has traces"),
        (analysis.step_size_bias, TD(schedules.harmonic(1, 1)), "is a schedule"),
        (analysis.step_size_bias, tdjax.LSTD(), "LSTD"),
        (
            lambda p, one: analysis.exact_moments(p, one, 9),
            Averaged(Thinned(TD(0.1), 2)),
            "averages",
        ),
    ],
)
def test_what_has_no_theory_is_refused(function, learner, message):
    with pytest.raises(ValueError, match=message):
        function(problems.garnet(5, features=2), learner)
