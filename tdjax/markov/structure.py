"""The structure of a chain: which states it keeps visiting, and how often."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from tdjax.markov.chain import Chain
from tdjax.markov.elimination import Elimination, without_diagonal
from tdjax.markov.resolvent import DIRECT_STATES, matrix_of
from tdjax.markov.sparse_solver import Inaccurate, SparseSolver, reach

_GTH_BLOCK = 48
# Sparse elimination stops here, where the dense one is as quick.
_GTH_CORE = 300


def once_per_chain[T](function: Callable[[Chain], T]) -> Callable[[Chain], T]:
    """Remember a function's result for as long as the chain lives."""
    results = weakref.WeakKeyDictionary[Chain, T]()

    @functools.wraps(function)
    def remembered(chain: Chain) -> T:
        if chain not in results:
            results[chain] = function(chain)
        return results[chain]

    return remembered


def _graph(tails: np.ndarray, heads: np.ndarray, size: int) -> Any:
    return sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(size, size))


def reachable(
    chain: Chain, sources: np.ndarray, along: np.ndarray | bool = True, *, backward: bool = False
) -> np.ndarray:
    """The mask of states that `sources` lead to, in no or more steps.

    Only outcomes that can occur and are in the mask `along` count. With `backward`, it is the
    states that lead to `sources`.
    """
    if sources.all() or not sources.any():
        return sources.copy()
    used = (chain.probability > 0) & along
    tails, heads = (chain.state[used], chain.next_state[used])[:: -1 if backward else 1]
    return reach(_graph(tails, heads, chain.num_states), sources)


def classes(chain: Chain, along: np.ndarray | bool = True) -> np.ndarray:
    """A label for each state, shared by the states that lead to one another."""
    used = (chain.probability > 0) & along
    graph = _graph(chain.state[used], chain.next_state[used], chain.num_states)
    return csgraph.connected_components(graph, connection="strong")[1]


def possible_states(chain: Chain) -> np.ndarray:
    """The mask of states that `start` leads to, or of all states if there is no `start`."""
    if chain.start is None:
        return np.ones(chain.num_states, bool)
    return reachable(chain, chain.start > 0)


def name_states(states: np.ndarray) -> str:
    """Spell a set of state indices for a message."""
    rest = f", ... ({len(states):,} states)" if len(states) > 6 else ""
    return "{" + ", ".join(map(str, states[:6])) + rest + "}"


@once_per_chain
def _closed_classes(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """Each state's class, and a mask of the classes that a run can enter and never leave."""
    label = classes(chain)
    if not label.any():
        return label, np.ones(1, bool)
    tails, heads = label[chain.state], label[chain.next_state]
    closed = np.zeros(label.max() + 1, bool)
    closed[label[possible_states(chain)]] = True
    closed[tails[(chain.probability > 0) & (tails != heads)]] = False
    return label, closed


def _require_no_goal(chain: Chain) -> None:
    """Refuse states that end the task but are not marked terminal, as toolboxes write them.

    A run can enter them, and then no action leaves them or ends the episode. They are one state,
    or several that pay nothing. Where every step pays the same, no state is a goal.
    """
    label, closed = _closed_classes(chain)
    if len(closed) == 1 or np.ptp(chain.reward[chain.probability > 0]) == 0:
        return
    tails, heads, used = label[chain.state], label[chain.next_state], chain.probability > 0
    entering = used & possible_states(chain)[chain.state] & (tails != heads)
    goal = closed & (np.bincount(heads[entering], minlength=len(closed)) > 0)
    goal[tails[(tails != heads) | chain.terminal]] = False
    pays = np.bincount(tails[used & (chain.reward != 0)], minlength=len(closed)) > 0
    goal &= (np.bincount(label) == 1) | ~pays
    if goal.any():
        raise ValueError(
            f"States {name_states(np.flatnonzero(goal[label]))} are absorbing: a run that "
            "arrives stays for ever, so no other state would be learnt or count in an error. If "
            "they end an episode, mark them in the mask `terminal` and give the distribution "
            "`start` in which the next begins. To study them alone, `start` there."
        )


@once_per_chain
def recurrent_states(chain: Chain) -> np.ndarray:
    """The mask of the one closed class that a run ends up in. Several are refused."""
    label, closed = _closed_classes(chain)
    (found,) = np.nonzero(closed)
    if len(found) > 1:
        members = sorted((np.flatnonzero(label == one) for one in found[:4]), key=min)
        names = ", ".join(map(name_states, members)) + (", ..." if len(found) > 4 else "")
        raise ValueError(
            f"The behaviour policy's chain has {len(found):,} closed classes of states, {names}, "
            "so it has no single stationary distribution. Connect them in `transitions`, give a "
            "`start` that leads to only one, or mark them `terminal` if they end an episode."
        )
    _require_no_goal(chain)
    return label == found[0]


def start_distribution(chain: Chain) -> np.ndarray:
    """The distribution of the first state."""
    if chain.start is None or chain.independent:
        return stationary_distribution(chain)
    _require_no_goal(chain)
    return chain.start


@once_per_chain
def stationary_distribution(chain: Chain) -> np.ndarray:
    """The long-run share of time in each state, read-only. Transient states have exactly 0."""
    inside = recurrent_states(chain)
    position = np.cumsum(inside) - 1
    used = inside[chain.state] & (chain.probability > 0)
    tails, heads = position[chain.state[used]], position[chain.next_state[used]]
    matrix = matrix_of(tails, heads, chain.probability[used], int(inside.sum()))
    mass = np.zeros(chain.num_states)
    mass[inside] = gth(matrix) if isinstance(matrix, np.ndarray) else _sparse_stationary(matrix)
    mass.flags.writeable = False
    return mass


def _sparse_stationary(matrix: Any) -> np.ndarray:
    """The stationary distribution of an irreducible chain, in memory that follows its entries."""
    reduced = Elimination(without_diagonal(matrix), np.zeros(matrix.shape[0]), _GTH_CORE)
    size = len(reduced.leak)
    if size <= DIRECT_STATES:
        return reduced.spread(gth(reduced.rates.toarray()))
    leaving = np.maximum(reduced.rates.sum(axis=1), np.finfo(float).tiny)
    jumps = sp.csr_array(sp.diags_array(1 / leaving) @ reduced.rates)
    guess = np.full(size, 1 / size)
    for _ in range(50):
        guess = (guess + guess @ jumps) / 2
    try:
        visits = _visits_between_returns(jumps, guess.argmax())
    except Inaccurate:
        # A short look ahead can mistake a rare state for a popular one; look much further.
        guess = SparseSolver(jumps * (1 - 1e-6)).solve(guess[:, None], backward=False)
        visits = _visits_between_returns(jumps, guess.argmax())
    mass = visits / leaving
    return reduced.spread(mass / mass.sum())


def _visits_between_returns(jumps: Any, state: Any) -> np.ndarray:
    """The expected visits to each state between two to `state`, which had best be popular."""
    home = 1.0 * (np.arange(jumps.shape[0]) == state)
    away = sp.csr_array(jumps @ sp.diags_array(1 - home))
    solver = SparseSolver(away)
    if not solver.finite:
        raise Inaccurate(len(home))
    visits = np.maximum(solver.solve(home[:, None], backward=False)[:, 0], 0)
    # Rare states take their mass from their better-known neighbours.
    for _ in range(20):
        visits = home + visits @ away
    return visits


def gth(matrix: np.ndarray) -> np.ndarray:
    """The stationary distribution of an irreducible chain, overwriting its dense matrix.

    The elimination of Grassmann, Taksar and Heyman (1985) never subtracts, so every mass has
    full relative accuracy, however small, and periodic chains need no care.
    """
    size = len(matrix)
    leaving = np.ones(size)
    for stop in range(size, 1, -_GTH_BLOCK):
        first = max(stop - _GTH_BLOCK, 1)
        # A block's effect on the states before it is put off, and applied as one product.
        for last in range(stop - 1, first - 1, -1):
            done = slice(last + 1, stop)
            matrix[last, :last] += matrix[last, done] @ matrix[done, :last]
            matrix[:last, last] += matrix[:last, done] @ matrix[done, last]
            leaving[last] = max(matrix[last, :last].sum(), np.finfo(float).tiny)
            matrix[last, :last] /= leaving[last]
        matrix[:first, :first] += matrix[:first, first:stop] @ matrix[first:stop, :first]
    mass = np.ones(size)
    with np.errstate(over="ignore", invalid="ignore"):
        for state in range(1, size):
            mass[state] = mass[:state] @ matrix[:state, state] / leaving[state]
    if not (mass.min() > 1e-280 and mass.max() < 1e280):
        mass = _masses_by_logarithms(matrix, leaving)
    return mass / mass.sum()


def _masses_by_logarithms(matrix: np.ndarray, leaving: np.ndarray) -> np.ndarray:
    """GTH's back substitution, for masses whose ratios are beyond the range of float64."""
    logarithms = np.zeros(len(matrix))
    with np.errstate(divide="ignore"):
        for state in range(1, len(matrix)):
            arriving = np.logaddexp.reduce(logarithms[:state] + np.log(matrix[:state, state]))
            logarithms[state] = arriving - np.log(leaving[state])
            # The largest stays 0, where logarithms are most accurate.
            logarithms[: state + 1] -= logarithms[: state + 1].max()
    return np.exp(logarithms)
