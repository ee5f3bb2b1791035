import functools

import numpy as np
import pytest

import tdjax
from tdjax import ETD, LSPE, LSTD, TD, Sweep, analysis, problems, schedules
from tests.analysis.cases import on_chain
from tests.analysis.distribution.brute_force import short_episodes, steady_state
from tests.analysis.distribution.cases import along_problems, assert_standard_normal

STEP_SIZE = 1e-5
TRACES = {"trace_decay": np.array([0.3, 0.6, 0.8]), "interest": np.array([1, 0.5, 1.5])}
LINEAR = [
    ETD(STEP_SIZE, **TRACES),
    tdjax.ResidualGradient(STEP_SIZE, interest=TRACES["interest"]),
    *(
        kind(STEP_SIZE, **TRACES, secondary_ratio=2.0)
        for kind in (tdjax.GTD2, tdjax.TDC, tdjax.TDRC, tdjax.HTD, tdjax.ProximalGTD2)
    ),
]
# One weight, with A = -1/2 and Σ = 4.
SCALAR = on_chain([[1.0]], discount=0.5, reward_std=2.0)


@pytest.mark.parametrize("learner", LINEAR, ids=lambda learner: type(learner).__name__)
def test_first_order_terms_match_the_exact_steady_state(learner):
    for problem in map(short_episodes, range(2)):
        mean, covariance, averaged = steady_state(problem, learner)
        limit = analysis.asymptotic_covariance(problem, learner)
        np.testing.assert_allclose(limit, covariance / STEP_SIZE, atol=2e-4 * limit.max().item())
        limit = analysis.asymptotic_covariance(problem, tdjax.Averaged(learner))
        np.testing.assert_allclose(limit, averaged, atol=2e-4 * limit.max().item())
        if isinstance(learner, tdjax.HTD | tdjax.ProximalGTD2):
            with pytest.raises(ValueError, match="bias is known for"):
                analysis.step_size_bias(problem, learner)
            continue
        bias = mean - tdjax.analyze(problem, learner).limit.values
        assert np.abs(bias).max() > 5e-3 * STEP_SIZE
        predicted = analysis.step_size_bias(problem, learner)
        np.testing.assert_allclose(predicted, bias, atol=3e-4 * STEP_SIZE)


@functools.cache
def settled_problems():
    """Random problems with noisy rewards, whose runs start at the limit."""
    cases = [short_episodes(seed).replace(reward_std=1.0) for seed in range(6)]
    limits = [tdjax.analyze(one, TD(0.1, **TRACES)).limit.values for one in cases]
    return along_problems(
        one.replace(initial_weights=limit) for one, limit in zip(cases, limits, strict=True)
    )


@pytest.mark.parametrize(
    "learner",
    [
        tdjax.TrueOnlineTD(schedules.harmonic(5, 100), **TRACES),
        LSTD(**TRACES),
        LSPE(schedules.harmonic(2, 10), **TRACES),
        tdjax.TDC(
            schedules.harmonic(9, 700), **TRACES, secondary_step_size=schedules.power(0.8, 50, 0.4)
        ),
        tdjax.Batched(TD(schedules.harmonic(5, 10), **TRACES), 4),
    ],
    ids=lambda learner: type(learner).__name__,
)
@pytest.mark.slow
def test_limit_laws_match_simulation_on_random_problems(learner):
    problem, at = settled_problems(), [4000]
    runs = tdjax.simulate(problem, learner, seeds=800, steps=4000, at=at, record="weights")
    predicted = analysis.asymptotic_covariance(problem, learner, at=at)
    assert_standard_normal(analysis.compare(runs, predicted).covariance)
    ratio = runs.weights.var("seed").values / np.linalg.diagonal(predicted.values)
    assert ratio.mean() == pytest.approx(1, abs=0.06)


def test_least_squares_has_the_variance_of_a_mean():
    learners = {"plain": LSTD(), "LSPE": LSPE(), "fast": LSTD(step_size=schedules.harmonic(2, 2))}
    np.testing.assert_allclose(
        analysis.asymptotic_covariance(SCALAR, learners).squeeze(), [16, 16, 16 * 4 / 3]
    )
    assert (analysis.convergence_rate(SCALAR, learners) == 1).all()
    slow = LSPE(schedules.harmonic(0.6, 1))
    assert analysis.convergence_rate(SCALAR, slow).item() == pytest.approx(0.6)
    assert analysis.asymptotic_covariance(SCALAR, slow) == np.inf


def test_least_squares_without_noise_is_exact_but_for_its_ridge():
    quiet = SCALAR.replace(reward_std=0)
    learners = {"plain": LSTD(), "ridge": LSTD(regularization=1.0), "LSPE": LSPE()}
    assert list(analysis.convergence_rate(quiet, learners)) == [np.inf, 2, np.inf]
    assert analysis.convergence_rate(problems.baird(), tdjax.ELSTD()) == np.inf


def test_gradient_learners_have_laws_where_td_diverges():
    baird, schedule = problems.baird().replace(reward_std=1.0), schedules.power(0.1, 1, 0.7)
    learners = {"TD": TD(schedule), "GTD2": tdjax.GTD2(schedule), "TDC": tdjax.TDC(schedule)}
    assert list(analysis.convergence_rate(baird, learners)) == [-np.inf, 0.7, 0.7]
    restless = tdjax.TDC(schedule, secondary_step_size=0.01)
    assert "never settles" in analysis.asymptotic_covariance(baird, restless).attrs["note"]
    assert np.isnan(analysis.convergence_rate(baird, restless))


def test_averaging_restores_the_full_rate_unless_a_bias_remains():
    learner = tdjax.Averaged(TD(schedules.power(0.01, 1, Sweep([0, 0.3, 0.7]))))
    problem = short_episodes(0)
    np.testing.assert_allclose(analysis.convergence_rate(problem, learner), [0, 0.6, 1])
    assert (analysis.convergence_rate(problem.replace(sampling="iid"), learner) == 1).all()
    assert (analysis.convergence_rate(SCALAR, learner) == 1).all()


def test_a_tail_average_has_the_same_law_as_a_wrapper_and_as_a_record():
    learner = TD(schedules.harmonic(4, 10))
    wrapped = analysis.asymptotic_covariance(SCALAR, tdjax.Averaged(learner, 500), at=[500, 2000])
    record = analysis.asymptotic_covariance(SCALAR, learner, averaged=True, start=500, at=[2000])
    exact = analysis.exact_moments(SCALAR, tdjax.Averaged(learner, 500), [2000]).covariance
    assert wrapped[1].item() == record.item() == pytest.approx(exact.item(), rel=0.005)
    assert np.isnan(wrapped[0])
    with pytest.raises(ValueError, match="average already"):
        analysis.asymptotic_covariance(SCALAR, tdjax.Averaged(learner), averaged=True)
    with pytest.raises(ValueError, match="needs `averaged=True`"):
        analysis.asymptotic_covariance(SCALAR, learner, start=5)
