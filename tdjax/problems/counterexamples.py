"""Small continuing problems on which off-policy learning goes wrong."""

import numpy as np

from tdjax._base import checks
from tdjax._base.sweep import named
from tdjax._base.types import Number
from tdjax.mdp.problem import Problem
from tdjax.problems.parameters import open_probability, sweepable


def baird(*, discount: Number = 0.99) -> Problem:
    """Baird's counterexample, as in Sutton and Barto (2018), section 11.2.

    Seven states and eight features. The dashed action (0) leads to one of the first six states
    and the solid action (1) to the last. The target takes the solid one; the behaviour takes it
    one time in seven. Every reward is 0, yet off-policy TD diverges.
    """
    transitions = np.zeros((7, 2, 7))
    transitions[:, 0, :6], transitions[:, 1, 6] = 1 / 6, 1
    features = np.column_stack([np.diag([2, 2, 2, 2, 2, 2, 1]), [1, 1, 1, 1, 1, 1, 2]])
    return Problem.from_arrays(
        transitions,
        0.0,
        discount=discount,
        features=features,
        target=[[0, 1]] * 7,
        behavior=[[6 / 7, 1 / 7]] * 7,
        initial_weights=[1, 1, 1, 1, 1, 1, 10, 1],
    )


def theta_to_two_theta(*, discount: Number = 0.9, reward: Number = 0.0) -> Problem:
    """The θ → 2θ problem of Sutton, Mahmood and White (2016).

    Two states, whose one feature is 1 and 2. Left (0) leads to the first and right (1) to the
    second. The target goes right, and the behaviour either way with equal probability.
    """
    return Problem.from_arrays(
        np.tile(np.eye(2), (2, 1, 1)),
        named(reward, "reward"),
        discount=discount,
        features=[[1], [2]],
        target=[[0, 1]] * 2,
        behavior=[[0.5, 0.5]] * 2,
        initial_weights=[1],
    )


def five_state_chain() -> Problem:
    """The five-state chain of Sutton, Mahmood and White (2016).

    Left (0) and right (1) move one state, or stay at an end. Every step pays 1, and arriving at
    either end has discount 0. The target goes right; the behaviour goes left two times in three.
    """
    arrivals = np.clip(np.arange(5)[:, None] + np.array([[-1, 1]]), 0, 4)
    return Problem.from_arrays(
        np.eye(5)[arrivals],
        1.0,
        discount=[0, 1, 1, 1, 0],
        features=[[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]],
        target=[[0, 1]] * 5,
        behavior=[[2 / 3, 1 / 3]] * 5,
    )


@sweepable("q")
def one_state(q: float = 0.5, *, discount: Number = 0.9, reward: Number = 1.0) -> Problem:
    """The one-state problem of Yu (2015), Remark A.1.

    Both actions stay in the state. The target takes the first, which the behaviour takes with
    probability `q`. The follow-on trace is unbounded if q < γ, and has infinite variance if q ≤ γ².
    The remark concerns the traces alone; here the feature is 1 and every step pays `reward`.
    """
    q = checks.reals(q, "q", low=0, high=1, positive=True)
    return Problem.from_arrays(
        np.ones((1, 2, 1)),
        named(reward, "reward"),
        discount=discount,
        features=[[1]],
        target=[[1, 0]],
        behavior=[[q, 1 - q]],
    )


@sweepable("p", "epsilon", "discount")
def kolter(p: float = 0.7, *, epsilon: float = 0.001, discount: Number = 0.99) -> Problem:
    """The two-state example of Kolter (2011), where TD's fixed point can be arbitrarily bad.

    Action a leads to state a. The target is uniform and its values are (1, 1.05); the feature is
    (1, 1.05 + `epsilon`). The behaviour spends a share `p` of its time in the first state. With
    the defaults for the rest, TD(0)'s error has a pole near p = 0.711 and it is unstable above it.
    """
    p = open_probability(p, "p")
    gamma = checks.reals(discount, "discount", low=0, high=1)
    values = np.array([1, 1.05])
    return Problem.from_arrays(
        np.tile(np.eye(2), (2, 1, 1)),
        values - gamma * values.mean(),
        discount=gamma,
        features=[[1], [1.05 + checks.reals(epsilon, "epsilon")]],
        behavior=[[p, 1 - p]] * 2,
    )
