"""Results for traces with infinitely many values, from finer and finer chains of rounded ones."""

from collections.abc import Callable

import numpy as np

from tdjax.analysis.distribution.followon_grid import followon_grid, followon_range
from tdjax.analysis.distribution.lifted_chain import MAX_LIFTED_OUTCOMES, Lift
from tdjax.analysis.distribution.quantised_chain import quantise
from tdjax.analysis.system.systems import System
from tdjax.markov.resolvent import DIRECT_STATES
from tdjax.markov.sums import require_at_most

MAX_ROUNDED = 3_000_000
"""The problem's outcomes × rank², which is the cost of one step of its moments."""

# The finest chain costs this much, or three times as much if it is a grid of F.
_WORK = 1_000_000
# It has at least this many times the outcomes of the problem itself.
_LEAST_GROWTH = 3
# Chains of these shares of that size are tried first, in case their error is small enough.
_EFFORTS = (1 / 24, 1 / 10, 1 / 4)
# A grid's error is about its change from one of half the points; this leaves a margin.
_GRID_FACTOR = 1.2
# Grids of fewer points can agree with one another by chance.
_LEAST_POINTS = 64
_TOLERANCE = 1e-5


def refine[Result](
    system: System,
    compute: Callable[[Lift], Result],
    change: Callable[[Result, Result], np.ndarray],
    *,
    steps: int | None,
    enough: float,
) -> tuple[Result, np.ndarray]:
    """Approximate a result for a batch of one, and estimate its relative error.

    Args:
        system: The batch.
        compute: The result on a lifted chain.
        change: How far the result on a coarse chain, the second, is from that on a fine one.
        steps: The length of the run, or None if only its steady state matters.
        enough: The estimated error at which to stop refining.
    """
    traces, chain = system.traces, system.chain
    cost, what = len(chain.state) * system.rank**2, "outcomes × rank², and traces to be rounded"
    require_at_most(cost, MAX_ROUNDED, what)
    scalar = not traces.trace_gain.any() and system.learner.initial_trace is None
    limits = followon_range(traces, steps) if scalar else None
    outcomes = max(
        _WORK * (1 + 2 * scalar) // max(system.rank, 1) ** 2, _LEAST_GROWTH * len(chain.state)
    )
    sizes = np.array([DIRECT_STATES, min(outcomes, MAX_LIFTED_OUTCOMES)])
    plain = np.array([chain.num_states, len(chain.state) * (1 + scalar)])

    def attempt(effort: float) -> tuple[Result, np.ndarray, bool]:
        """The result, its error, and whether a finer chain is needless."""
        nodes, room = map(int, effort * sizes)
        points = int(min(effort * sizes / plain))
        if limits is not None and points >= _LEAST_GROWTH:
            low, high, nearer = limits
            fine = followon_grid(traces, low, high, points)
            coarse, factor = followon_grid(traces, low, nearer, (points + 1) // 2), _GRID_FACTOR
        else:
            fine, coarse, factor = quantise(system, nodes, room, early=steps is not None)
        result, other = (compute(one._replace(tolerance=_TOLERANCE)) for one in (fine, coarse))
        error = factor * change(result, other)
        # Moments that overflow on a coarse chain would on a finer one too.
        return result, error, factor < np.inf and not (np.isfinite(error) & (error > enough)).any()

    least = _LEAST_POINTS if scalar else _LEAST_GROWTH
    for effort in _EFFORTS:
        if min(effort * sizes / plain) >= least and (found := attempt(effort))[2]:
            return found[:2]
    return attempt(1)[:2]
