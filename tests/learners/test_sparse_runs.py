"""Learners that keep or skip work on sparse features, against a plain scan on dense ones."""

import chex
import jax
import numpy as np
import pytest

import tdjax
from tdjax import TD, Sweep, problems
from tdjax._base import sparse
from tdjax.features import Sparse
from tdjax.rollout.environments import for_stepping
from tdjax.rollout.step import prepared

STEPS, SIZE = 150, 60
GARNET = problems.garnet(states=20, features=2, off_policy=0.5)
PROBLEM = GARNET.replace(
    features=np.random.default_rng(0).normal(size=(20, SIZE))
    * tdjax.features.random_binary(20, SIZE, active=3, seed=0),
    initial_weights=np.linspace(-1, 1, SIZE),
)
LEARNERS = {
    "n-step": lambda size: tdjax.NStepTD(size, length=5),
    "n-step in batches": lambda size: tdjax.Batched(tdjax.NStepTD(size, length=20), 4),
    "thinned": lambda size: tdjax.Thinned(tdjax.TDC(size), 3),
    "proximal": tdjax.ProximalGTD2,
    "target": lambda size: tdjax.TargetNetwork(TD(size), 7),
    "clipped": lambda size: tdjax.Constrained(tdjax.ClippedETD(size, clip=1.5), 4.5),
}


def dense_scan(learner, seed):
    def step(carry, _):
        env, transition = PROBLEM.step(carry[0])
        assert not isinstance(transition.features, Sparse)
        return (env, learner.update(carry[1], transition)), None

    start = PROBLEM.reset(jax.random.key(seed)), learner.init(PROBLEM.initial_weights)
    return jax.lax.scan(step, start, length=STEPS)[0][1]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in LEARNERS]
    + [pytest.param(name, "float32", marks=pytest.mark.slow) for name in ("thinned", "proximal")],
)
def test_simulate_steps_on_sparse_rows_and_learns_the_same(name, dtype, x64):
    learner = LEARNERS[name](Sweep([0.01, 0.05]) if dtype == "float32" else 0.05)
    stepping = for_stepping(PROBLEM, prepared(learner, PROBLEM))
    assert isinstance(stepping.step(stepping.reset(jax.random.key(0)))[1].features, Sparse)
    runs = tdjax.simulate(
        PROBLEM, learner, seeds=9, steps=STEPS, record="weights", dtype=dtype, engine="fused"
    )
    found = runs.weights.values[..., -1, :].reshape(-1, SIZE)[-1]
    expected = dense_scan(LEARNERS[name](0.05), seed=8).weights
    np.testing.assert_allclose(found, expected, atol=1e-12 if dtype == "float64" else 1e-5)


def test_run_returns_the_pending_features_as_init_lays_them_out(x64):
    learner = LEARNERS["n-step"](0.05)
    found, expected = tdjax.run(PROBLEM, learner, jax.random.key(2), STEPS), dense_scan(learner, 2)
    chex.assert_trees_all_close(found, expected, atol=1e-12)


def test_a_users_learner_may_give_dense_features_to_n_step_td(x64):
    inner = LEARNERS["n-step"](0.05)

    class Filling:
        takes_sparse, init = True, staticmethod(inner.init)

        def update(self, state, step):
            return inner.update(state, step._replace(features=step.features.dense()))

    found = tdjax.run(PROBLEM, Filling(), jax.random.key(2), STEPS, engine="xla")
    np.testing.assert_allclose(found.weights, dense_scan(inner, 2).weights, atol=1e-12)


def test_the_values_at_a_repeated_index_are_clipped_together():
    vector = Sparse(np.array([3, 1, 3, 3]), np.array([2.0, -5, 2, -1]), 16)
    clipped = sparse.clip(vector, 2.5)
    assert isinstance(clipped, Sparse)
    np.testing.assert_array_equal(clipped.dense()[:4], [0, -2.5, 0, 2.5])
