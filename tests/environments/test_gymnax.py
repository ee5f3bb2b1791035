import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax import Sweep, environments
from tests import chains

gymnax = pytest.importorskip("gymnax")
pytestmark = pytest.mark.slow


def lean(seen):
    return jnp.where(seen[2] > 0, jnp.array([0.2, 0.8]), jnp.array([0.8, 0.2]))


def pole(**changes):
    fields = {
        "features": lambda seen: seen,
        "discount": 0.9,
        "target": lean,
        "behavior": [0.4, 0.6],
    }
    return environments.from_gymnax("CartPole-v1", **fields | changes)


def test_transitions_are_gymnaxs_own_and_a_time_limit_bootstraps(x64):
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=15)
    drawn = chains.walk(pole(params=params), jax.random.key(0), 3000)

    def reference(seen, action):
        state = env.reset(jax.random.key(0), params)[1]
        state = state.replace(x=seen[0], x_dot=seen[1], theta=seen[2], theta_dot=seen[3])
        _, _, reward, ended, _, info = env.step(jax.random.key(0), state, action, params)
        return info["final_observation"], reward, ended

    arrival, reward, ended = map(np.asarray, jax.vmap(reference)(drawn.features, drawn.action))
    drawn = jax.tree.map(np.asarray, drawn)
    np.testing.assert_allclose(drawn.next_features[~ended], arrival[~ended], atol=1e-14)
    np.testing.assert_array_equal(drawn.reward, reward)
    np.testing.assert_array_equal(drawn.discount, np.where(ended, 0, 0.9))
    lasts = np.flatnonzero(ended | drawn.truncated)
    lengths = np.diff(lasts, prepend=-1)
    assert lengths.max() == 15 and ended.sum() > 20 and drawn.truncated.sum() > 20
    np.testing.assert_array_equal(drawn.truncated[lasts], (lengths == 15) & ~ended[lasts])
    assert np.abs(drawn.features[lasts[:-1] + 1]).max() <= 0.05
    wanted = np.where((drawn.features[:, 2] > 0) == drawn.action, 0.8, 0.2)
    np.testing.assert_allclose(drawn.ratio, wanted / np.array([0.4, 0.6])[drawn.action])
    assert drawn.action.mean() == pytest.approx(0.6, abs=4 * 0.5 / np.sqrt(3000))


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
def test_the_engines_agree_over_a_sweep(name):
    discount = Sweep([0.5, 0.9])
    environment = environments.from_gymnax(name, features=jnp.cos, discount=discount)
    options = {"seeds": 5, "steps": 450, "at": [450], "record": "weights"}
    fused, xla = (
        tdjax.simulate(environment, tdjax.ETD(0.002, 0.5), engine=engine, **options).weights
        for engine in ("fused", "xla")
    )
    np.testing.assert_allclose(fused, xla, rtol=1e-8)
    assert fused.sizes["discount"] == 2 and np.abs(fused).min() > 0.1


def test_values_are_those_of_the_task_without_its_time_limit():
    params = gymnax.make("MountainCar-v0")[1].replace(max_steps_in_episode=3)
    car = environments.from_gymnax("MountainCar-v0", features=jnp.cos, discount=0.5, params=params)
    known = environments.estimate_values(car, states=4, rollouts=2, warm_up=5)
    np.testing.assert_allclose(known.values, -2, rtol=1e-5)


def test_a_run_stops_making_sense_where_the_behaviour_never_tries_a_targets_action():
    def stubborn(seen):
        return jnp.where(abs(seen[2]) < 0.1, jnp.array([0.5, 0.5]), jnp.array([1.0, 0.0]))

    drawn = chains.walk(pole(behavior=stubborn), jax.random.key(0), 100)
    np.testing.assert_array_equal(np.isnan(drawn.ratio), abs(drawn.features[:, 2]) >= 0.1)
    assert np.isnan(drawn.ratio).any()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"behavior": [1, 0]}, "must sometimes take every action"),
        ({"target": lambda seen: jnp.ones(2)}, "`target` sums to 2"),
        ({"target": [0.5, 0.25, 0.25]}, r"`target` has shape \(3,\); expected \(2,\)"),
        ({"features": lambda seen: seen[0]}, r"`features` returns shape \(\)"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        pole(**changes)


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match="continuous actions"):
        environments.from_gymnax("Pendulum-v1", features=jnp.cos, discount=0.9)
