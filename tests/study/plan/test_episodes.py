"""Logs of episodes on the corridor 0 -> 1 -> 2 -> goal, which pays 1 at the end."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tdjax
from tdjax.study.plan.trajectory import read_log

CORRIDOR = tdjax.Problem.from_chain(
    np.eye(4)[[1, 2, 3, 3]],
    [0, 0, 1, 0],
    discount=0.9,
    features=np.eye(4),
    start=[1, 0, 0, 0],
    terminal=[0, 0, 0, 1],
)
LOOP = tdjax.Problem.from_chain([[0, 1], [1, 0]], 0.0, discount=0.9, features=np.eye(2))

WHOLE, CUT = [(0, 1), (1, 2), (2, 3)], [(0, 1), (1, 2)]


def log(moves, **columns):
    state, next_state = np.transpose(moves)
    base = {"state": state, "next_state": next_state, "discount": 0.9, "terminal": next_state == 3}
    return pd.DataFrame(base | {"reward": 1.0 * (next_state == 3)} | columns)


@pytest.mark.parametrize(
    "trajectory",
    [
        log(CUT + WHOLE),
        log(CUT + WHOLE, truncated=[0, 1, 0, 0, 0]),
        log([*CUT, (2, 0), *WHOLE, (3, 0)], truncated=[0, 1, 0, 0, 0, 0, 0]),
        log([*CUT, (2, 0), *WHOLE], episode=list("aabbbb")),
        log([*CUT, (2, 0), *WHOLE], episode=list("aaabbb"), truncated=[0, 1, 0, 0, 0, 0]),
        log([*CUT, (1, 1), *WHOLE], reset=[0, 0, 1, 0, 0, 0]),
    ],
)
def test_no_trace_crosses_a_time_limit_and_no_reset_is_learnt(trajectory):
    runs = tdjax.replay(CORRIDOR, tdjax.TD(0.5, 1.0), trajectory, record="weights")
    assert runs.step[-1] == 5
    np.testing.assert_allclose(runs.weights[0, -1], [0.405, 0.45, 0.5, 0])


def test_the_last_step_of_a_cut_episode_bootstraps():
    runs = tdjax.replay(CORRIDOR, tdjax.TD(0.5, 1.0), log(WHOLE + CUT + CUT[:1]), record="trace")
    np.testing.assert_allclose(runs.trace[0, -1], [1, 0, 0, 0])
    columns = read_log(CORRIDOR, log(WHOLE + CUT + CUT[:1])).columns
    assert columns["discount"].values.tolist() == [[0.9, 0.9, 0, 0.9, 0.9, 0.9]]


@pytest.mark.parametrize("marks", [{"episode": [7, 7, 8, 8, 7, 7]}, {"truncated": [0, 1] * 3}])
def test_episodes_that_join_up_are_still_separate(marks):
    trajectory = log([(0, 1), (1, 0)] * 3, **marks)
    runs = tdjax.replay(LOOP, tdjax.ETD(0.01), trajectory, record="followon", at=range(1, 7))
    np.testing.assert_allclose(runs.followon[0], [1, 1.9] * 3)


def test_runs_with_different_numbers_of_resets_each_learn_all_their_steps():
    logs = [log([*WHOLE, (3, 0), *WHOLE, (3, 0)]), log([*CUT, *CUT, *WHOLE, (3, 0)])]
    both = xr.concat([one.rename_axis("step").to_xarray() for one in logs], "seed")
    learner, options = tdjax.TD(0.5, 1.0), {"record": ["weights", "mean_weights"]}
    runs = tdjax.replay(CORRIDOR, learner, both, **options).isel(step=-1, drop=True)
    for seed, one in enumerate(logs):
        alone = tdjax.replay(CORRIDOR, learner, one[one.state != 3], **options)
        alone = alone.isel(seed=0, step=-1, drop=True)
        xr.testing.assert_allclose(runs.isel(seed=seed, drop=True), alone)


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_a_run_stands_still_at_its_end_however_long_its_padding_is(engine, x64):
    """At this step size, learning on from the padding overflows."""
    walk, lengths = tdjax.problems.random_walk(61, jump=9), xr.DataArray([0, 4, 900], dims="seed")
    rows = tdjax.sample(walk, seeds=3, steps=900)
    rows["reward"] += 1
    options = {"at": [0, 3, 4, 5, 900], "record": "weights", "engine": engine}
    size, start = 9.0, np.asarray(walk.initial_weights)
    ended = rows.assign(reset=(rows.step >= lengths).transpose("seed", "step"))
    runs = tdjax.replay(walk, tdjax.TD(size), ended, **options).weights
    expected, x = [start], walk.dense_features
    for step in range(4):
        row, w = rows.isel(seed=1, step=step), expected[-1]
        here, there = x[int(row.state)], x[int(row.next_state)]
        error = float(row.reward) + float(row.discount) * there @ w - here @ w
        expected.append(w + size * error * here)
    np.testing.assert_array_equal(runs[0], [start] * 5)
    np.testing.assert_allclose(runs[1], [expected[t] for t in (0, 3, 4, 4, 4)])


@pytest.mark.parametrize("seed", range(8))
def test_a_sample_is_never_taken_to_have_cuts_or_resets(seed):
    """Rewards are mostly 0, and discounts of 0 end no episode."""
    rng = np.random.default_rng(seed)
    problem = tdjax.Problem.from_chain(
        rng.dirichlet(np.ones(4), 4),
        [0, 0, 0, seed % 2],
        discount=rng.choice([0, 0.9], 4),
        features=np.eye(4),
        start=[0.5, 0.5, 0, 0],
        terminal=[0, 0, seed // 4, 0],
    )
    found = read_log(problem, tdjax.sample(problem, seeds=1, steps=6))
    assert found.length is None and "truncated" not in found.columns


def test_independent_samples_replay_as_they_simulate():
    problem = tdjax.problems.collision().replace(sampling="iid")
    paths = tdjax.sample(problem, seeds=2, steps=50)
    assert (paths.state[:, 1:].values != paths.next_state[:, :-1].values).mean() > 0.5
    xr.testing.assert_allclose(
        tdjax.replay(problem, tdjax.TD(0.1), paths),
        tdjax.simulate(problem, tdjax.TD(0.1), seeds=2, steps=50),
    )


@pytest.mark.parametrize(
    "trajectory, message",
    [
        (
            log([(0, 1), (1, 0), *WHOLE], truncated=[0, 1, 0, 0, 0]),
            r"`next_state\[0, 1\]`.*final_obs",
        ),
        (log(CUT, truncated=[0, 2]), "`truncated.* is 2"),
        (log(CUT, episode=[0, np.nan]), "`episode.* is nan"),
    ],
)
def test_bad_marks_are_refused(trajectory, message):
    with pytest.raises(ValueError, match=message):
        tdjax.replay(CORRIDOR, tdjax.TD(0.1), trajectory)


def test_a_problem_that_cannot_be_sampled_still_lends_its_features():
    apart = tdjax.Problem.from_chain(np.eye(4), 0.0, discount=0.9, features=np.eye(4))
    runs = tdjax.replay(apart, tdjax.TD(0.5, 1.0), log(CUT + WHOLE), record="weights")
    np.testing.assert_allclose(runs.weights[0, -1], [0.405, 0.45, 0.5, 0])
