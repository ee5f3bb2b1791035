from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax import environments, records


class Coin(NamedTuple):
    """Heads pays 1. The behaviour is fair, the target takes heads 3 times in 4, and γ is 1/2."""

    hold: Any = jnp.asarray
    cut: Any = None
    initial_weights: Any = np.zeros(1)

    def reset(self, key):
        return self.hold(key)

    def step(self, key):
        key, toss = jax.random.split(key)
        heads, one = jax.random.bernoulli(toss), jnp.ones(1)
        return key, tdjax.Transition(one, 1.0 * heads, 0.5, one, 0.5 + heads, truncated=self.cut)


@pytest.mark.parametrize("hold", [jnp.asarray, jax.random.key_data])
@pytest.mark.slow
def test_importance_sampled_values_are_unbiased_with_an_honest_standard_error(hold):
    known = environments.estimate_values(Coin(hold), states=200, rollouts=95, warm_up=1)
    assert known.values.mean() == pytest.approx(1.5, abs=4 * known.noise / np.sqrt(200))
    assert known.values.std() == pytest.approx(known.noise, rel=0.2)


def test_a_return_that_is_cut_short_is_refused():
    with pytest.raises(ValueError, match="time limit.*under_target"):
        environments.estimate_values(Coin(cut=True), states=2, rollouts=2, warm_up=1)


def test_errors_need_an_evaluation_or_a_model():
    options = {"seeds": 2, "steps": 0, "engine": "xla"}
    with pytest.raises(ValueError, match="neither a finite model nor an `evaluation`"):
        tdjax.simulate(Coin(), tdjax.TD(0.1), **options)
    with pytest.raises(ValueError, match="'bellman_error' needs a finite model"):
        tdjax.simulate(Coin(), tdjax.TD(0.1), record="bellman_error", **options)
    known = environments.Evaluation([[1], [1]], [1, 3], weighting=[3, 1])
    runs = tdjax.simulate(Coin(), tdjax.TD(0.1), record=records.value_error(on=known), **options)
    np.testing.assert_allclose(runs.value_error, np.sqrt(3))
    with pytest.raises(ValueError, match=r"`values` has shape \(3,\); expected \(2,\)"):
        environments.Evaluation([[1], [1]], [1, 2, 3])


@pytest.mark.slow
def test_an_estimate_is_kept_until_anything_that_a_step_reads_changes():
    pay = [1.0]

    class Paid(Coin):
        def step(self, key):
            key, transition = Coin.step(self, key)
            return key, transition._replace(reward=pay[0] * transition.reward)

    def estimate():
        return environments.estimate_values(Paid(), states=3, rollouts=4, warm_up=1)

    first = estimate()
    assert estimate() is first
    pay[0] = 2.0
    np.testing.assert_allclose(estimate().values, 2 * first.values)
