import jax
import numpy as np
import pytest
from scipy import sparse

import tdjax
from tdjax import Sweep, environments, features
from tests import chains

walk = jax.jit(chains.walk, static_argnums=2)


def car_step(position, velocity, action):
    velocity = min(
        max(velocity + 0.001 * (action - 1) - 0.0025 * np.cos(3 * position), -0.07), 0.07
    )
    position = max(position + velocity, -1.2)
    return position, 0.0 if position == -1.2 else velocity


def test_mountain_car_steps_as_the_textbook_says(x64):
    car = environments.mountain_car(lambda seen: seen, discount=0.9, exploration=0.3)
    drawn = jax.tree.map(np.asarray, walk(car, jax.random.key(1), 20_000))
    arrivals = np.array(list(map(car_step, *drawn.features.T, drawn.action)))
    ended = arrivals[:, 0] >= 0.5
    np.testing.assert_allclose(drawn.next_features[~ended], arrivals[~ended], atol=1e-15)
    np.testing.assert_array_equal(drawn.discount, np.where(ended, 0, 0.9))
    np.testing.assert_array_equal(drawn.features[1:], drawn.next_features[:-1])
    starts = drawn.next_features[ended]
    assert len(starts) > 50 and not starts[:, 1].any() and np.ptp(starts[:, 0]) > 0.15
    assert np.abs(starts[:, 0] + 0.5).max() <= 0.1
    pumps = drawn.action == np.where(drawn.features[:, 1] < 0, 0, 2)
    np.testing.assert_allclose(drawn.ratio, pumps / 0.8)
    shares = [pumps.mean(), (drawn.action == 1).mean()]
    np.testing.assert_allclose(shares, [0.8, 0.1], atol=4 * 0.4 / np.sqrt(len(pumps)))


@pytest.mark.slow
def test_mountain_car_values_count_the_targets_steps_to_the_goal():
    known = environments.mountain_car(lambda seen: seen, exploration=0.5).evaluation
    for (position, velocity), value in zip(known.features[:50], known.values, strict=False):
        while position < 0.5:
            position, velocity = car_step(position, velocity, 0 if velocity < 0 else 2)
            value += 1
        assert value == 0
    assert known.noise == 0


@pytest.mark.parametrize("trace_decay", [0.0, 0.9])
@pytest.mark.slow
def test_sparse_tiles_learn_what_dense_ones_do_on_both_engines(trace_decay):
    coding = features.tile_coding(4, 4, [-1.2, -0.07], [0.5, 0.07])
    options = {"seeds": 3, "steps": 400, "at": [400], "record": "weights"}
    learner = tdjax.ETD(1e-4, trace_decay)
    thin, thick = (environments.mountain_car(f, exploration=0.1) for f in (coding, coding.__call__))
    found = tdjax.simulate(thin, learner, engine="fused", **options).weights
    expected = tdjax.simulate(thick, learner, engine="xla", **options).weights
    np.testing.assert_allclose(found, expected, rtol=1e-10)
    assert expected.min() < -0.01


@pytest.mark.slow
def test_td_learns_mountain_car_and_its_error_is_taken_on_the_evaluation_states():
    car = environments.mountain_car()
    known, record = car.evaluation, ["value_error", "weights"]
    runs = tdjax.simulate(car, tdjax.TD(0.02), seeds=2, steps=50_000, at=[0, 50_000], record=record)
    assert sparse.issparse(known.features) and runs.engine == "fused"
    errors = known.features @ runs.weights.values[0, -1] - known.values
    assert runs.value_error[0, -1] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert runs.value_error[:, -1].max() < runs.value_error[0, 0] / 5


@pytest.mark.slow
def test_cart_pole_values_agree_with_rollouts():
    pole = environments.cart_pole(discount=0.9)
    exact, rolled = pole.evaluation, environments.estimate_values(pole, states=20, rollouts=200)
    weights, residual = np.linalg.lstsq(exact.features, exact.values)[:2]
    assert residual < 1e-15
    scores = (rolled.values - rolled.features @ weights) / rolled.standard_error
    assert np.abs(scores).max() < 4 and 0.5 < scores.std() < 1.5
    np.testing.assert_allclose(exact.features[:, :-1].std(axis=0), 1, rtol=0.1)


@pytest.mark.slow
def test_off_policy_lstd_finds_the_cart_poles_values_at_each_point_of_a_sweep():
    pole = environments.cart_pole(behavior_std=0.5, target_std=Sweep([0.3, 0.5]))
    runs = tdjax.simulate(pole, tdjax.LSTD(), seeds=4, steps=400_000, at=[0, 400_000])
    first, last = runs.value_error.mean("seed").transpose("step", ...).values
    assert first[1] > 1.1 * first[0]
    assert (last < 0.03 * first).all()


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: environments.cart_pole(discount=1), "`discount` is 1.0; expected a number below"),
        (lambda: environments.cart_pole("prefect"), "Did you mean 'perfect'"),
        (lambda: environments.cart_pole(target_std=0), "`target_std` is 0"),
        (lambda: environments.mountain_car(np.eye(3)), "function of one observation"),
        (lambda: environments.mountain_car(initial_weights=[0]), r"expected \(4096,\)"),
        (lambda: tdjax.analyze(environments.cart_pole(), tdjax.TD(0.1)), "needs a finite model"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
