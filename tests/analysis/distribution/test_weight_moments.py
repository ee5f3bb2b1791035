import numpy as np
import optax
import pytest

import tdjax
from tdjax import ETD, TD, Sweep, analysis, problems, schedules
from tdjax.analysis.distribution.lifted_chain import lift
from tdjax.analysis.system.over_sweeps import over_sweeps
from tests.analysis.cases import on_chain
from tests.analysis.distribution.cases import (
    assert_standard_normal,
    every_path,
    many,
    random_problem,
)

GAINS = {
    TD: lambda discount, ratio, target: (0 * ratio, discount * ratio),
    ETD: lambda discount, ratio, target: (discount * ratio, discount * ratio),
    tdjax.TreeBackup: lambda discount, ratio, target: (0 * ratio, discount * target),
    tdjax.VTrace: lambda discount, ratio, target: (0 * ratio, discount * np.minimum(ratio, 1)),
}


def assert_matches_paths(case, kind, *, unroll=False, followon=None, trace=None):
    settings = {"initial_followon": followon, "initial_trace": trace}
    learner = kind(schedules.harmonic(1, 3), case.trace_decay, case.interest, **settings)
    exact = analysis.exact_moments(case.problem, learner, at=[1, 2, 3, 4], unroll=unroll)
    theory = tdjax.analyze(case.problem, learner)
    paths = every_path(case, GAINS[kind], 1 / np.arange(3, 7), followon, trace)
    for index, (chance, _, weights) in enumerate(paths):
        errors = (weights @ case.features.T - theory.true_values.values) ** 2
        expected = {
            "mean_weights": chance @ weights,
            "covariance": np.cov(weights.T, aweights=chance, bias=True),
            "squared_value_error": chance @ errors @ theory.stationary.values,
        }
        for name, value in expected.items():
            np.testing.assert_allclose(exact[name][index], value, rtol=1e-12, atol=1e-12)


def test_moments_without_traces_match_every_path():
    case = random_problem(0, states=3, off_policy=0.7)
    case.trace_decay = np.zeros(3)
    assert_matches_paths(case, TD)


@pytest.mark.parametrize("kind", GAINS)
def test_moments_with_traces_match_every_path(kind):
    case = random_problem(1, states=3, off_policy=0.7, acyclic=True)
    case.trace_decay, case.interest = np.array([0.2, 0.5, 0.7]), np.array([1.5, 0, 0.5])
    assert_matches_paths(case, kind)
    assert_matches_paths(random_problem(2, states=3, off_policy=0.7), kind, unroll=True)


def test_given_initial_traces_move_weights_outside_the_span():
    case = random_problem(3, states=3, acyclic=True)
    assert_matches_paths(case, ETD, followon=2.5)
    assert_matches_paths(case, ETD, followon=0.0, trace=np.array([1.0, -2, 0.5]))


def test_transient_states_move_weights_that_no_others_do():
    case = random_problem(4, states=3, acyclic=True, rank=3)
    case.transitions[1:, :, 0], case.interest = 0, np.ones(3)
    case.transitions /= case.transitions.sum(axis=2, keepdims=True)
    case.problem = case.problem.replace(transitions=case.transitions)
    assert_matches_paths(case, ETD)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_moments_match_simulation_on_random_problems(traced):
    problem, settings = many(acyclic=traced)
    learner = ETD(0.02, **settings) if traced else TD(0.05, interest=settings["interest"])
    at, record = [3, 30, 700], ["weights", "value_error"]
    runs = tdjax.simulate(problem, learner, seeds=2000, steps=700, at=at, record=record)
    exact = analysis.exact_moments(problem, learner, at)
    scores = analysis.compare(runs, exact)
    for name in exact.data_vars:
        assert_standard_normal(scores[name])
        assert scores[f"{name}_meaningful"].mean() > 0.9


@pytest.mark.parametrize(
    ("problem", "kind", "step_size"),
    [
        (problems.collision(), ETD, 2**-8),
        (problems.collision(), TD, 1e-7),
        (problems.collision(), ETD, 2**-5),  # The squares overflow, and the mean does not.
        (problems.baird(), TD, 0.01),
        (problems.boyan(), TD, 0.01),
        (problems.garnet(12, features=4, rank=3, reward_std=1), TD, 0.05),
        (on_chain(np.roll(np.eye(3), 1, 1), rewards=[1, 0, -2], start=[1, 0, 0]), TD, 0.1),
    ],
)
def test_leaps_at_a_constant_step_size_agree_with_single_steps(problem, kind, step_size):
    leaps = analysis.exact_moments(problem, kind(step_size), 2000)
    steps = analysis.exact_moments(problem, kind(schedules.power(step_size, 1, 0)), 2000)
    for name in steps.data_vars:
        ours, theirs = (one[name].values.reshape(len(steps.step), -1) for one in (leaps, steps))
        finite = np.isfinite(theirs).all(axis=1)
        assert (ours[~finite] == np.inf).all()
        size = np.abs(theirs[finite]).max(axis=1, keepdims=True)
        rounding = 1e-12 if len(problem.chain.state) == problem.num_states else 0
        assert (np.abs(ours[finite] - theirs[finite]) <= 1e-8 * size + rounding).all()


def test_a_billion_steps_reach_the_steady_state():
    one = on_chain([[1.0]], discount=0.5, reward_std=2.0)
    exact = analysis.exact_moments(one, TD(0.1), [10**9])
    assert exact.mean_weights.item() == pytest.approx(2, rel=1e-10)
    assert exact.covariance.item() == pytest.approx(0.1**2 * 4 / (1 - 0.95**2), rel=1e-10)
    silent = analysis.exact_moments(problems.theta_to_two_theta(discount=0.5), TD(0.1), [10**9])
    assert silent.squared_value_error.item() < 1e-28
    exploding = analysis.exact_moments(problems.collision(), ETD(2**-5), [10**4, 10**9])
    assert np.isinf(exploding.squared_value_error).all()
    np.testing.assert_allclose(*exploding.mean_weights, rtol=1e-6)


def test_collision_lifts_to_26_states():
    def nodes(system):
        return {"nodes": [lift(system).chain.num_states]}

    for learner in (TD(0.1, 0.9), ETD(0.1), ETD(0.1, 0.5)):
        assert over_sweeps(problems.collision(), learner, nodes)[1]["nodes"] == 26


def test_a_trace_that_goes_round_unchanged_takes_few_values():
    transitions = [[0, 1, 0], [0, 0.5, 0.5], [0, 0, 1]]
    problem = on_chain(transitions, discount=1, start=[1, 0, 0], terminal=[0, 0, 1])
    emphatic = analysis.exact_moments(problem, ETD(0.1, interest=[1, 0, 0]), 50)
    plain = analysis.exact_moments(problem, TD(0.1), 50)
    np.testing.assert_allclose(emphatic.covariance, plain.covariance, atol=1e-14)


def test_the_mean_square_explodes_where_runs_converge():
    problem, learner = problems.theta_to_two_theta(), ETD(schedules.harmonic(20, 200))
    exact = analysis.exact_moments(problem, learner, [20, 100], unroll=True)
    assert exact.squared_value_error[0] > 1e40
    assert exact.squared_value_error[1] == np.inf


def test_sweeps_dicts_and_schedules_line_up_with_single_calls():
    matrices = tdjax.features.random(states=8, features=3, rank=2, count=3)
    problem = problems.collision().replace(features=Sweep(matrices, name="matrix"))
    learners = {"TD": TD(Sweep([0.01, 0.1]), 0.5), "ETD": ETD(optax.constant_schedule(0.01))}
    exact = analysis.exact_moments(problem, learners, 20)
    assert exact.covariance.dims == ("learner", "matrix", "step_size", "step", "feature", "column")
    assert exact.attrs["accuracy"] == "exact"
    assert list(exact.step) == list(range(21))
    for name, learner in (("TD", TD(0.1, 0.5)), ("ETD", ETD(0.01))):
        single = analysis.exact_moments(problem.replace(features=matrices[2]), learner, 20)
        chosen = exact.sel(learner=name, matrix=2, step_size=0.1)
        np.testing.assert_allclose(chosen.covariance, single.covariance, atol=1e-14)


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (ETD(0.1), {"approximate": False}, "follow-on trace takes infinitely many values"),
        (TD(0.1, 0.5), {"approximate": False}, "eligibility trace takes infinitely many values"),
        (TD(0.1, 0.5), {"unroll": True}, "more than 100,000 values"),
        (TD(0.1), {"at": 10**10}, "the limit is 1,000,000,000"),
        (TD(schedules.harmonic(1, 1)), {"at": 10**9}, "with a schedule"),
        (TD(0.1), {"at": [1.5]}, "`at"),
        (TD(0.1), {"at": -1}, "`at`"),
    ],
)
def test_refusals_give_their_reason(learner, options, message):
    with pytest.raises(ValueError, match=message):
        analysis.exact_moments(problems.garnet(10), learner, **{"at": 100} | options)
