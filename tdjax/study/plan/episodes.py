"""Where the episodes of a log end, and which of its rows are not steps at all.

Every column is an array whose last axis is the step.
"""

from collections.abc import Sequence

import numpy as np

from tdjax._base import checks
from tdjax.markov import structure
from tdjax.markov.chain import Chain

Columns = dict[str, np.ndarray]

MARKS = ("episode", "terminal", "terminated", "truncated", "reset")
"""The columns that say where episodes end."""


def with_episodes(columns: Columns, chains: Sequence[Chain]) -> tuple[Columns, np.ndarray | None]:
    """Put all that a log says about episodes into `discount` and `truncated`, and drop resets.

    Args:
        chains: Those of a finite problem. None of the states is looked at if there are none.

    Returns:
        The columns, and how many rows each run has left if any were dropped. A run's dropped rows
        are replaced by copies of a valid one, at its end.
    """
    columns, shape = dict(columns), columns["discount"].shape
    marks = {name: columns.pop(name) for name in MARKS if name in columns}
    for name in marks.keys() & {"terminal", "terminated"}:
        columns["discount"] = np.where(marks[name], 0.0, columns["discount"])
    cut = np.array(marks["truncated"]) if "truncated" in marks else np.zeros(shape, bool)
    relabelled = None
    if "episode" in marks:
        relabelled = np.zeros(shape, bool)
        relabelled[..., :-1] = marks["episode"][..., 1:] != marks["episode"][..., :-1]
    resets = marks.get("reset")
    if chains and chains[0].independent:
        # No trace links independent samples, even where one happens to start at another's end.
        cut[...] = True
    elif chains:
        joined = columns["state"][..., 1:] == columns["next_state"][..., :-1]
        if resets is None:
            resets = _resets(columns, joined, cut, relabelled, chains)
        if not joined.all():
            cut[..., :-1] |= ~joined
    if relabelled is not None:
        cut |= relabelled
    lengths = None
    if resets is not None and resets.any():
        cut[..., :-1] |= resets[..., 1:]
        lengths, order = np.sum(~resets, axis=-1), np.argsort(resets, axis=-1, kind="stable")
        order = np.where(np.arange(shape[-1]) < lengths[..., None], order, order[..., :1])
        order += np.arange(0, resets.size, shape[-1]).reshape(*shape[:-1], 1)

        def kept(column: np.ndarray) -> np.ndarray:
            return column.reshape(-1, *column.shape[len(shape) :]).take(order, axis=0)

        columns, cut = {name: kept(column) for name, column in columns.items()}, kept(cut)
    # An episode's end clears the traces by itself.
    if cut.any() and (cut := cut & (columns["discount"] != 0)).any():
        columns["truncated"] = cut
    return columns, lengths


def _resets(
    columns: Columns,
    joined: np.ndarray,
    cut: np.ndarray,
    relabelled: np.ndarray | None,
    chains: Sequence[Chain],
) -> np.ndarray | None:
    """The rows that a vector environment spent on resets, from a last state to a first one.

    A row that leaves a terminal state is one. So are the rows after the ends of episodes, if every
    one of them goes on from the last state without reward, and the problem rules one of them out.
    """
    state, next_state, reward = columns["state"], columns["next_state"], columns["reward"]
    final = np.all([_final_states(chain) for chain in chains], axis=0)
    resets = final[state] & (reward == 0) if final.any() else None
    ends = columns["discount"] == 0
    ends |= cut
    if relabelled is not None:
        # A reset may be labelled with the episode before it.
        ends = ends | (relabelled & ~_after(ends))
    if not ends[..., :-1].any() or not joined[ends[..., :-1]].all():
        return resets
    follows = _after(ends)

    def impossible(rows: np.ndarray) -> np.ndarray:
        pairs = state[rows].astype(np.int64) * len(final) + next_state[rows]
        return ~np.isin(pairs, np.concatenate([_moves(chain) for chain in chains]))

    def problem_fits() -> bool:
        return not impossible(~ends & ~follows).any()

    anywhere = np.ones(len(final))
    starts = np.any([anywhere if chain.start is None else chain.start for chain in chains], axis=0)
    was_cut = ends & (columns["discount"] != 0)
    if not (ends[follows].any() or reward[follows].any()):
        restarts = _after(was_cut) & ~starts[state] & starts[next_state]
        if final[state[follows]].any() or (
            (restarts.any() or impossible(follows).any()) and problem_fits()
        ):
            return follows if resets is None else follows | resets
    if was_cut.any() and starts[next_state[was_cut]].all() and problem_fits():
        plausible = np.ones(state.shape, bool)
        plausible[was_cut] = ~impossible(was_cut)
        checks.require(
            plausible,
            "next_state",
            next_state,
            "the state in which the episode was cut off (Gymnasium's `final_obs`), from which the "
            "step bootstraps. This is the next episode's first state",
        )
    return resets


def _after(rows: np.ndarray) -> np.ndarray:
    """The mask of the rows that come after some."""
    later = np.zeros_like(rows)
    later[..., 1:] = rows[..., :-1]
    return later


def _final_states(chain: Chain) -> np.ndarray:
    """The mask of the states that end episodes, in which no run ever stands."""
    if not chain.terminal.any():
        return np.zeros(chain.num_states, bool)
    goes_on = np.bincount(chain.state, ~chain.terminal * chain.probability, chain.num_states)
    pays = np.bincount(chain.state, chain.reward != 0, chain.num_states)
    return (goes_on == 0) & (pays == 0) & ~structure.possible_states(chain)


def _moves(chain: Chain) -> np.ndarray:
    """The pairs of states, each as one number, that a step within an episode can join."""
    possible = (chain.probability > 0) & ~chain.terminal
    return chain.state[possible].astype(np.int64) * chain.num_states + chain.next_state[possible]
