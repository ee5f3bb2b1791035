import numpy as np
import pytest

import tdjax
from tdjax import ETD, TD, Sweep, analysis, problems
from tests.analysis.cases import on_chain
from tests.analysis.distribution.cases import (
    COUNT,
    along_problems,
    assert_standard_normal,
    many,
    random_problem,
)


def kronecker_radius(problem, interest, step_size):
    """The spectral radius of L[s', s] = Σ p G ⊗ G for TD(0), written out."""
    chain, features = problem.chain, problem.features
    features = features @ np.linalg.svd(features).Vh[: np.linalg.matrix_rank(features)].T
    states, rank = features.shape
    blocks = np.zeros((states, rank**2, states, rank**2))
    for k, (here, there) in enumerate(zip(chain.state, chain.next_state, strict=True)):
        change = chain.discount[k] * features[there] - features[here]
        update = chain.ratio[k] * interest[here] * np.outer(features[here], change)
        gain = np.eye(rank) + step_size * update
        blocks[there, :, here] += chain.probability[k] * np.kron(gain, gain)
    return np.abs(np.linalg.eigvals(blocks.reshape(states * rank**2, -1))).max()


@pytest.mark.parametrize("seed", range(COUNT))
def test_the_limit_is_where_the_radius_first_reaches_one(seed):
    case = random_problem(seed, off_policy=0.6, count=4, rank=1 + seed % 3)
    limit = analysis.max_stable_step(case.problem, TD(0.1, interest=case.interest)).item()
    assert kronecker_radius(case.problem, case.interest, limit) == pytest.approx(1, abs=1e-9)
    for share in (0.1, 0.5, 0.8, 0.99):
        assert kronecker_radius(case.problem, case.interest, share * limit) < 1


@pytest.mark.slow
def test_with_traces_the_moments_settle_below_the_limit_and_explode_above():
    problem, settings = many(acyclic=True)
    limits = analysis.max_stable_step(problem, ETD(0.1, **settings)).values
    for share, explodes in ((0.95, False), (1.05, True)):
        learner = ETD(along_problems(share * limits), **settings)
        errors = analysis.exact_moments(problem, learner, [100, 200]).squared_value_error
        assert ((errors[:, 1] > 2 * errors[:, 0]) == explodes).all()


def test_at_the_limit_the_simulated_mean_square_neither_grows_nor_shrinks():
    cases = [random_problem(seed, count=2, rank=1) for seed in range(COUNT)]
    # Features of like size keep the variance of the squares small enough to measure them.
    features = np.random.default_rng(0).uniform(0.9, 1.1, (COUNT, 5, 1)) * [0.6, 0.8]
    problem = along_problems(
        case.problem.replace(rewards=0, reward_std=0, features=x, initial_weights=[0.6, 0.8])
        for case, x in zip(cases, features, strict=True)
    )
    limits = analysis.max_stable_step(problem, TD(0.1)).values
    options = {"seeds": 10_000, "steps": 6, "at": [5, 6], "record": "weight_norm"}

    def scores(share):
        runs = tdjax.simulate(problem, TD(along_problems(share * limits)), **options)
        change = (runs.weight_norm**2).diff("step")
        return change.mean("seed") / change.std("seed") * 100

    assert_standard_normal(scores(1))
    assert scores(0.9).mean() < -3


def test_closed_forms_and_ends_of_the_range():
    # One state: the square is multiplied by 1 - 2 α (1 - γ) + α² (1 - γ)² / q.
    limit = analysis.max_stable_step(problems.one_state(0.25), TD(0.1))
    assert limit.item() == pytest.approx(2 * 0.25 / 0.1)
    assert limit.attrs["accuracy"] == "exact"
    assert analysis.max_stable_step(problems.baird(), TD(0.1)) == 0
    assert analysis.max_stable_step(problems.baird(), TD(0.1, interest=0)) == np.inf
    # A tabular cycle multiplies each weight by 1 - α once a turn.
    cycle = on_chain(np.roll(np.eye(3), 1, 1), discount=0)
    assert analysis.max_stable_step(cycle, TD(0.1)).item() == pytest.approx(2)


def test_lingering_in_a_transient_state_counts_only_if_a_run_can_start_there():
    problem = on_chain([[0.25, 0.75], [0, 1]], [[3.0], [1.0]], discount=0)
    assert analysis.max_stable_step(problem, TD(0.1)).item() == pytest.approx(2)
    # There the square is multiplied by (1 - 9 α)² / 4.
    lingering = analysis.max_stable_step(problem.replace(start=[1, 0]), TD(0.1))
    assert lingering.item() == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="transient states"):
        analysis.max_stable_step(problem.replace(start=[1, 0], features=np.eye(2)), TD(0.1))


def test_a_table_on_a_one_way_chain_has_the_limit_of_its_worst_state():
    boyan = problems.boyan().replace(features=np.eye(13))
    assert analysis.max_stable_step(boyan, TD(0.1)).item() == pytest.approx(2)
    collision = problems.collision().replace(features=np.eye(8))
    assert analysis.max_stable_step(collision, TD(0.1)).item() == pytest.approx(1)
    # Turned, the table has the same limit, but as a root too sensitive to find.
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5))).Q
    cycle = on_chain(np.roll(np.eye(5), 1, 1), turn, discount=[0, 1, 1, 1, 1])
    with pytest.raises(ValueError, match="full accuracy"):
        analysis.max_stable_step(cycle, TD(0.1))


def test_etd_on_collision_is_stable_at_its_published_step_size_and_not_far_above():
    limits = analysis.max_stable_step(problems.collision(), ETD(0.1, Sweep([0, 0.9])))
    assert 2**-8 < limits[0] < 2**-6 < limits[1]


def test_unbounded_traces_are_refused_if_only_exact_results_will_do():
    with pytest.raises(ValueError, match="infinitely many values"):
        analysis.max_stable_step(problems.theta_to_two_theta(), ETD(0.1), approximate=False)


def test_a_limit_that_rounding_blurs_in_its_sixth_digit_is_still_given():
    # The spectral radius of the second moments' step is below 1 at 0.99 of this, and above at 1.01.
    found = analysis.max_stable_step(problems.high_variance_rooms(), TD(0.1, 0.5))
    assert found.item() == pytest.approx(0.004267, rel=1e-3)
