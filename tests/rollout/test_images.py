"""A mean or maximum of an error, kept by images of the weights, is that of the error itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from scipy import sparse

import tdjax
from tdjax import Sweep, records
from tdjax.engines.linear_images import Imaged, with_images
from tdjax.rollout import step
from tests.engines.gpu.cases import garnet

PROBLEM, TD = garnet(40, 25), tdjax.TD(0.05, 0.5)
BOTH = {"area": "mean_value_error", "worst": "max_objective"}
# With each, how many images are renewed and how many are not.
LEARNERS = {
    "ETD": (tdjax.ETD(0.01, 0.5), (1, 1)),
    "GTD2": (tdjax.GTD2(0.05, 0.5), (1, 0)),
    "true online": (tdjax.TrueOnlineTD(0.05, 0.5), (2, 0)),
    "constrained": (tdjax.Constrained(TD, 0.5), (2, 0)),
    "averaged": (tdjax.Averaged(TD, start=9), (1, 2)),
    "momentum": (tdjax.TD(optax.sgd(0.05, 0.5)), (1, 1)),
    "Adam": (tdjax.TD(optax.adam(0.05)), None),
    "a given trace": (tdjax.TD(0.05, 0.5, initial_trace=np.ones(25)), None),
}


@pytest.fixture
def carried(monkeypatch):
    """What each run that is traced carries."""
    found, first = [], step.first_images

    def spy(*args):
        images = first(*args)
        found.append(images and (len(images.renewed), len(images.others)))
        return images

    monkeypatch.setattr(step, "first_images", spy)
    return found


def errors_of(problem, weights):
    theory = tdjax.analyze(problem, TD)
    gaps = np.asarray(weights, float) @ problem.features.T - theory.true_values.values
    return np.sqrt(gaps**2 @ theory.stationary.values)


@pytest.mark.parametrize("name", LEARNERS)
def test_each_kind_of_update(name, carried):
    learner, expected = LEARNERS[name]
    wanted = ["weights", "objective", BOTH]
    runs = tdjax.simulate(
        PROBLEM, learner, seeds=2, steps=60, at=range(61), record=wanted, engine="xla"
    )
    assert carried[-1] == expected
    area = errors_of(PROBLEM, runs.weights[:, 1:]).cumsum(axis=1) / np.arange(1, 61)
    np.testing.assert_allclose(runs.area[:, 1:], area, rtol=1e-12)
    worst = np.maximum.accumulate(runs.objective.values, axis=1)
    np.testing.assert_allclose(runs.worst, worst, rtol=1e-12)


@pytest.mark.parametrize("states", [40, 24])
def test_sweeps_in_the_kernel(states, carried):
    matrices = np.random.default_rng(0).normal(size=(2, states, 27)) / 5
    problem = garnet(states, 27).replace(features=Sweep(matrices))
    learner = tdjax.ETD(Sweep(np.geomspace(1e-3, 0.02, 8)), 0.5)
    wanted = ["value_error", records.mean("value_error", start=10)]
    options = {"seeds": 5, "steps": 90, "record": wanted, "engine": "fused"}
    runs = tdjax.simulate(problem, learner, at=range(91), **options)
    assert carried == [(1, 1)]
    last = runs.mean_value_error.sel(step=90, drop=True)
    xr.testing.assert_allclose(last, runs.value_error[..., 11:].mean("step"), rtol=1e-12, atol=0)
    whole = tdjax.simulate(problem, learner, at=[90], **options)
    xr.testing.assert_equal(whole.mean_value_error.sel(step=90, drop=True), last)


@pytest.mark.parametrize(
    "learner, dtype, tolerance",
    [(tdjax.TD(0.2, 0.5), "float32", 2e-6), (tdjax.GTD2(0.3), "float64", 1e-13)],
)
def test_no_rounding_is_left_by_huge_weights_or_a_long_run(learner, dtype, tolerance):
    problem = garnet(200, 24).replace(initial_weights=np.full(24, 1e15), discount=0.5)
    steps, record = 10**6, ["weights", records.mean("value_error", start=10**6 - 50)]
    at = range(steps - 49, steps + 1)
    runs = tdjax.simulate(problem, learner, seeds=2, steps=steps, at=at, record=record, dtype=dtype)
    expected = errors_of(problem, runs.weights).mean(axis=1)
    assert (expected < 10).all()
    np.testing.assert_allclose(runs.mean_value_error[:, -1], expected, rtol=tolerance)


@pytest.mark.parametrize(
    "learner, expected, given",
    [
        (tdjax.ETD(0.002, 0.5), (1, 1), sparse.csr_array),
        (tdjax.DifferentialTD(0.02), (1, 0), np.asarray),
        (tdjax.NStepTD(0.02, length=2), None, np.asarray),
    ],
)
def test_tile_coded_features(learner, expected, given, carried):
    rng = np.random.default_rng(0)
    features = np.hstack([np.eye(32)[rng.integers(32, size=100)] for _ in range(4)])
    problem = garnet(100, 2).replace(features=given(features), initial_weights=None)
    problem = problem.replace(discount=1) if isinstance(learner, tdjax.DifferentialTD) else problem
    error = records.value_error(rng.uniform(size=100))
    wanted = [error, records.mean(error)]
    runs = tdjax.simulate(problem, learner, seeds=3, steps=150, at=range(151), record=wanted)
    assert carried == [expected]
    area = runs.value_error[:, 1:].mean("step")
    np.testing.assert_allclose(runs.mean_value_error[:, -1], area, rtol=1e-12)


def test_a_replayed_log(carried):
    log = tdjax.sample(PROBLEM, seeds=2, steps=60)
    runs = tdjax.replay(PROBLEM, TD, log, record=["weights", "mean_value_error"], at=range(61))
    assert carried == [(1, 1)]
    errors = errors_of(PROBLEM, runs.weights[:, 1:])
    assert np.ptp(errors, axis=1).min() > 0.01
    np.testing.assert_allclose(runs.mean_value_error[:, -1], errors.mean(axis=1), rtol=1e-12)


def test_a_resumed_study_has_the_same_bits(tmp_path):
    study = functools.partial(tdjax.simulate, PROBLEM, TD, seeds=3, record="mean_value_error")
    for steps in 13, 77, 200:
        resumed = study(steps=steps, at=[steps], checkpoint=tmp_path / "saved")
    xr.testing.assert_equal(resumed, study(steps=200, at=[200]))


def test_a_run_that_overflows_has_an_infinite_area():
    runs = tdjax.simulate(PROBLEM, tdjax.TD(50.0), seeds=3, steps=2000, record="mean_value_error")
    assert np.isposinf(runs.mean_value_error[:, -1]).all()
    assert runs.mean_value_error.notnull().all()


def test_the_gradient_is_that_of_the_errors(x64):
    def area(size, record):
        options = {"record": {"error": record}, "at": range(1, 31)}
        _, found = tdjax.run(PROBLEM, tdjax.TD(size, 0.5), jax.random.key(0), 30, **options)
        return found["error"].mean() if record == "value_error" else found["error"][-1]

    slopes = [jax.grad(area)(0.05, record) for record in ("mean_value_error", "value_error")]
    np.testing.assert_allclose(*slopes, rtol=1e-10)


def test_a_users_learner_takes_the_product(carried):
    @dataclasses.dataclass(frozen=True)
    class Mine:
        def init(self, weights):
            return {"weights": weights}

        def update(self, state, transition):
            return {"weights": state["weights"] + transition.features}

    runs = tdjax.simulate(PROBLEM, Mine(), seeds=1, steps=1, record=["mean_value_error", "weights"])
    assert not carried
    np.testing.assert_allclose(runs.mean_value_error, errors_of(PROBLEM, runs.weights))


LINEAR = {
    "sums": lambda a, b, s: -(a - b) + a,
    "multiples": lambda a, b, s: (a @ b) * a + b * jnp.sum(a**2) - b / s,
    "a choice": lambda a, b, s: jnp.where(s > 0, a, b) + jnp.where(s < 0, 0, b),
    "zeros": lambda a, b, s: jnp.zeros(4) + jnp.full(4, s) * a,
    "a call": lambda a, b, s: jax.jit(lambda v: v * jnp.linalg.norm(v))(a),
}
NOT_LINEAR = {
    "a shift": lambda a, b, s: a + s,
    "a constant": lambda a, b, s: a + np.arange(4.0),
    "a product": lambda a, b, s: a * b,
    "a quotient": lambda a, b, s: s / a,
    "entrywise choice": lambda a, b, s: jnp.where(a > 0, a, b),
    "a filled choice": lambda a, b, s: jnp.where(s > 0, 1.0, b),
    "a reversal": lambda a, b, s: a[::-1],
    "rounding": lambda a, b, s: a.astype(jnp.float16).astype(a.dtype),
    "a rounded factor": lambda a, b, s: jnp.full(4, s).astype(int).astype(a.dtype) * a,
    "one entry": lambda a, b, s: a.at[0].add(s),
}


@pytest.mark.parametrize("name", LINEAR | NOT_LINEAR)
def test_an_image_is_right_or_unknown(name, x64):
    rng, function = np.random.default_rng(0), (LINEAR | NOT_LINEAR)[name]
    (a, b), matrix, s = jnp.asarray(rng.normal(size=(2, 4))), rng.normal(size=(3, 4)), 0.7
    args = [Imaged(a, (matrix @ a,)), Imaged(b, (matrix @ b,)), Imaged(jnp.asarray(s))]
    (result,) = with_images(jax.make_jaxpr(function)(a, b, s), args, 1)
    np.testing.assert_allclose(result.value, function(a, b, s))
    if name in LINEAR:
        np.testing.assert_allclose(result.images[0], matrix @ result.value)
    else:
        assert result.images is None
