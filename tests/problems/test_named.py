"""The named problems against the values that their sources publish."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tdjax import ETD, TD, Sweep, analyze, problems, records, simulate
from tdjax._base.sweep import grid_of, select
from tests import chains


@pytest.mark.parametrize("name", problems.NAMED)
def test_every_named_problem_builds_with_no_arguments(name):
    assert problems.NAMED[name] is getattr(problems, name)
    assert_allclose(chains.matrix(problems.NAMED[name]()).sum(axis=1), 1)


def test_theta_to_two_theta():
    problem = problems.theta_to_two_theta()
    assert_allclose(analyze(problem, TD(0.1)).A, [[0.2]])
    assert_allclose(analyze(problem, ETD(0.1)).state_emphasis, [0.5, 9.5])


def test_five_state_chain():
    problem = problems.five_state_chain()
    assert_array_equal(chains.stationary(problem).round(2), [0.52, 0.26, 0.13, 0.06, 0.03])
    assert_allclose(chains.values(problem), [4, 3, 2, 1, 1])
    assert analyze(problem, ETD(0.1)).value_error < analyze(problem, TD(0.1)).value_error


def test_one_state_has_the_second_moment_gain_of_the_remark():
    chain = problems.one_state(0.3, discount=0.8).chain
    assert chain.probability @ (chain.discount * chain.ratio) ** 2 == pytest.approx(0.8**2 / 0.3)


def test_baird():
    problem = problems.baird()
    assert_allclose(chains.stationary(problem), 1 / 7)
    assert_array_equal(problem.features @ [1, 1, 1, 1, 1, 1, 4, -2], 0)
    assert_array_equal(problem.features @ problem.initial_weights, [3] * 6 + [12])
    assert analyze(problem, TD(0.1)).stability == "unstable"
    assert analyze(problem, ETD(0.1)).value_error < 1e-9


def test_kolter_has_a_pole():
    assert_allclose(chains.values(problems.kolter(discount=0.5)), [1, 1.05])
    assert_allclose(chains.stationary(problems.kolter(0.2)), [0.2, 0.8])
    theory = analyze(problems.kolter(Sweep([0.5, 0.7113, 0.7115])), TD(0.1))
    assert theory.stability.values.tolist() == ["stable", "stable", "unstable"]
    assert theory.value_error[0] < 0.01 < 1 < theory.value_error[1]


def test_boyan():
    theory = analyze(problems.boyan(), TD(0.1, trace_decay=Sweep([0, 0.4, 1])))
    assert_allclose(theory.limit, [[-24, -16, -8, 0]] * 3, atol=1e-10)
    longer = problems.boyan(98, features=25)
    assert_allclose(longer.features @ np.linspace(-194, 0, 25), chains.values(longer), atol=1e-10)


def test_rank_deficient_boyan():
    problem = problems.rank_deficient_boyan()
    assert analyze(problem, TD(0.1)).feature_rank == 3
    assert_allclose(
        chains.matrix(problem)[[0, 1, 5], :5], [[1 / 15] * 5, np.eye(5)[0], [0, 0, 0, 0.8, 0.2]]
    )


def test_the_19_state_walk_has_evenly_spaced_values():
    assert_allclose(chains.values(problems.random_walk()), np.arange(-9, 10) / 10, atol=1e-12)


def test_the_1000_state_walk_has_the_published_visits():
    percent = 100 * chains.stationary(problems.long_random_walk())
    assert_array_equal(percent[[498, 499, 500]].round(2), [0.17, 1.37, 0.17])
    assert_allclose(percent[[0, -1]], 0.0147, atol=1e-4)


def test_the_off_policy_walk_follows_the_gamblers_ruin():
    problem = problems.off_policy_random_walk()
    wins = (1 - (2 / 3) ** np.arange(1, 6)) / (1 - (2 / 3) ** 6)
    assert_allclose(chains.values(problem), 2 * wins - 1)
    assert_allclose(chains.stationary(problem), np.array([1, 2, 3, 2, 1]) / 9)
    assert_allclose(
        problems.off_policy_random_walk(features="inverted").features, (1 - np.eye(5)) / 2
    )
    dependent = problems.off_policy_random_walk(features="dependent").features
    assert_array_equal(dependent > 0, [[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]])
    assert_allclose(np.linalg.norm(dependent, axis=1), 1)


def test_collision():
    problem = problems.collision(matrices=50)
    assert_allclose(chains.stationary(problem), np.array([2, 4, 6, 8, 8, 4, 2, 1]) / 35)
    assert_allclose(chains.values(problem), 0.9 ** np.arange(8)[::-1])
    assert_array_equal(problem.features.values.sum(axis=2), np.full((50, 8), 3))


@pytest.mark.slow
def test_collision_gives_the_errors_of_the_published_study():
    learners = {"TD(0)": TD(2**-5), "TD(1)": TD(2**-9, 1), "ETD(0)": ETD(2**-8)}
    problem, record = problems.collision(matrices=50), [records.mean("value_error")]
    runs = simulate(problem, learners, seeds=8, steps=20_000, at=[20_000], record=record)
    errors = runs.mean_value_error.mean(["seed", "step"])
    # The study drew its own 50 matrices, and its errors are read from a figure.
    tolerance = 3 * errors.std("matrix") * np.sqrt(2 / 50) + 0.005
    assert (abs(errors.mean("matrix") - [0.32, 0.10, 0.125]) < tolerance).all()


@pytest.mark.parametrize(
    ("subtask", "hallway", "size"),
    [
        (0, (5, 1), 26),
        (1, (1, 5), 26),
        (2, (1, 5), 26),
        (3, (5, 8), 26),
        (4, (5, 8), 31),
        (5, (8, 4), 31),
        (6, (8, 4), 21),
        (7, (5, 1), 21),
    ],
)
def test_rooms_values_fall_with_the_distance_to_the_hallway(subtask, hallway, size):
    problem, interest = problems.rooms(subtask), problems.rooms_interest(subtask)
    distance = np.abs(problems.rooms_positions() - hallway).sum(axis=1)
    assert interest.sum() == size
    assert_allclose(chains.values(problem), interest * 0.9 ** (distance - 1.0), atol=1e-12)
    assert_array_equal(problem.features.sum(axis=1), 4 * interest)
    assert_allclose(chains.stationary(problem), 1 / 104)


@pytest.mark.parametrize("learner", [TD, ETD])
def test_rooms_needs_no_interest(learner):
    subtasks = Sweep(range(8))
    problem = problems.rooms(subtasks)
    stated = analyze(problem, learner(0.1, 0.5, interest=problems.rooms_interest(subtasks)))
    assert_allclose(analyze(problem, learner(0.1, 0.5)).A, stated.A, atol=1e-14)


def test_high_variance_rooms_changes_the_behaviour_in_four_cells():
    problem = problems.high_variance_rooms()
    state, action = np.nonzero(problem.chain.behavior == 0.97)
    assert problems.rooms_positions()[state].tolist() == [[1, 8], [8, 8], [1, 1], [8, 1]]
    assert action.tolist() == [3, 1, 3, 1]
    assert problem.chain.ratio.max() == pytest.approx(100)
    assert_allclose(chains.values(problem), chains.values(problems.rooms()), atol=1e-12)


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (problems.one_state, {"q": [0.2, 0.6], "reward": [1, 2], "discount": [0.1, 0.9]}),
        (problems.kolter, {"p": [0.2, 0.6], "epsilon": [0, 1], "discount": [0.1, 0.9]}),
        (problems.random_walk, {"jump": [1, 2], "target_right": [0, 1], "behavior_right": [0.3]}),
        (problems.rooms, {"subtask": [6, 1], "discount": [0.1, 0.9]}),
        (problems.garnet, {"rank": [1, 2], "discount": [0.1, 0.9], "discount_spread": [0, 1]}),
    ],
)
def test_parameters_can_be_swept(build, parameters):
    swept = build(**{name: Sweep(values) for name, values in parameters.items()})
    assert {dim: list(labels) for dim, labels in grid_of(swept).coords.items()} == parameters
    for index in grid_of(swept).points():
        expected = build(**{name: parameters[name][at] for name, at in index.items()})
        chains.assert_same_chain(select(swept.chain, index), expected.chain)
        assert_array_equal(select(swept.features, index), expected.features)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("one_state", "q", 0),
        ("kolter", "p", 1),
        ("boyan", "features", 14),
        ("random_walk", "features", "invertd"),
        ("random_walk", "jump", 10**9),
        ("rooms", "subtask", 8),
        ("rooms", "subtask", 0.5),
        ("collision", "matrices", 0),
        ("garnet", "branching", 31),
        ("garnet", "states", 10**9),
        ("garnet", "off_policy", 2),
        ("garnet", "seed", -1),
    ],
)
def test_bad_parameters_are_named(name, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        problems.NAMED[name](**{argument: value})
