import numpy as np
import pytest

import tdjax
from tdjax import ETD, TD, analysis, problems
from tdjax.analysis.distribution import lifted_chain, max_stable_step, refinement, weight_moments
from tests.analysis.cases import on_chain
from tests.analysis.distribution.cases import along_problems, assert_standard_normal, random_problem


@pytest.fixture
def small_chains(monkeypatch):
    monkeypatch.setattr(refinement, "DIRECT_STATES", 200)


@pytest.mark.parametrize("learner", [ETD(0.01), ETD(0.01, 0.4)])
@pytest.mark.slow
def test_approximate_moments_match_simulation_on_random_problems(learner, small_chains):
    problem = along_problems(random_problem(seed, states=3).problem for seed in range(4))
    at, record = [2, 20, 150], ["weights", "value_error"]
    runs = tdjax.simulate(problem, learner, seeds=20_000, steps=150, at=at, record=record)
    moments = analysis.exact_moments(problem, learner, at)
    assert moments.attrs["accuracy"] == "approximate" and "rounded" in moments.attrs["note"]
    assert (moments.relative_error[:, 0] == 0).all()
    assert ((moments.relative_error[:, 1:] > 0) & (moments.relative_error[:, 1:] < 0.1)).all()
    scores = analysis.compare(runs, moments)
    for name in ("mean_weights", "covariance"):
        assert_standard_normal(scores[name])
    assert abs(scores.squared_value_error).max() < 4


@pytest.mark.parametrize("learner", [TD(0.1, 0.7), ETD(0.03)])
def test_the_estimated_error_covers_the_true_one(learner, monkeypatch):
    problem, at = problems.boyan(), [60]
    exact = analysis.exact_moments(problem, learner, at).covariance.values[0]
    monkeypatch.setattr(lifted_chain, "_require_few_values", refuse)
    monkeypatch.setattr(weight_moments, "_UNROLLED_STEPS", 2)
    errors = []
    for nodes in (60, 400):
        monkeypatch.setattr(refinement, "DIRECT_STATES", nodes)
        rounded = analysis.exact_moments(problem, learner, at)
        errors.append(np.abs(rounded.covariance.values[0].diagonal() / exact.diagonal() - 1).max())
        assert not errors[-1] > 1.5 * rounded.relative_error.item()
    assert errors[1] < 0.03 and not errors[1] > errors[0]


def refuse(*_):
    raise lifted_chain.TooManyValues


def test_a_trace_that_settles_has_the_largest_step_of_its_final_value():
    # e tends to 1 / (1 - γ λ), and each step then multiplies w by 1 - α (1 - γ) e.
    one = on_chain([[1.0]], discount=0.8)
    for learner, trace in ((TD(0.1, 0.5), 1 / 0.6), (ETD(0.1), 5)):
        limit = analysis.max_stable_step(one, learner)
        assert limit.item() == pytest.approx(2 / (0.2 * trace), rel=1e-4)
        assert limit.attrs["accuracy"] == "approximate"


@pytest.mark.parametrize("learner", [TD(0.1, 0.5), ETD(0.1)])
def test_the_approximate_largest_step_parts_decay_from_growth(learner):
    # Two states in turn with a pause, so that every path of 16 steps can be followed exactly.
    problem = on_chain([[0.5, 0.5], [1, 0]], [[1], [0.7]], rewards=0, discount=0.5)
    problem = problem.replace(initial_weights=[1.0])
    limit = analysis.max_stable_step(problem, learner)
    assert limit.relative_error < 0.01
    for share, grows in ((0.95, False), (1.05, True)):
        sized = learner.replace(step_size=share * limit.item())
        errors = analysis.exact_moments(problem, sized, [12, 16], unroll=True).squared_value_error
        assert (errors[1] > errors[0]) == grows


def test_a_search_finds_the_same_largest_step_as_the_eigenvalue(monkeypatch):
    problem, learner = problems.off_policy_random_walk(), TD(0.1, 0.3)
    direct = analysis.max_stable_step(problem, learner).item()
    monkeypatch.setattr(max_stable_step, "_ROUGH_SIZES", 1)
    assert analysis.max_stable_step(problem, learner).item() == pytest.approx(direct, rel=0.005)


def test_a_problem_too_large_to_round_is_refused():
    problem = problems.garnet(300, features=40)
    with pytest.raises(ValueError, match="traces to be rounded"):
        analysis.max_stable_step(problem, TD(0.1, 0.5))


def test_with_an_unbounded_trace_no_step_is_safe():
    problem = problems.one_state(0.85)
    assert analysis.finite_trace_variance(problem, ETD(0.1))
    limit = analysis.max_stable_step(problem, ETD(0.1))
    assert limit == 0 and "unbounded" in limit.note.item() and limit.attrs["accuracy"] == "exact"
    assert analysis.exact_moments(problem, ETD(0.1), [200], unroll=True).squared_value_error > 1e9


def test_a_trace_of_infinite_variance_is_followed_as_far_as_it_can_be_exactly():
    problem, learner = problems.theta_to_two_theta(), ETD(0.001)
    moments = analysis.exact_moments(problem, learner, [20, 1000])
    unrolled = analysis.exact_moments(problem, learner, [20], unroll=True)
    np.testing.assert_allclose(moments.covariance[:1], unrolled.covariance)
    assert moments.covariance[1].isnull().all() and "infinite variance" in moments.attrs["note"]
