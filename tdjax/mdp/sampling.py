"""Drawing transitions: tables built on the host, and the pure functions that read them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tdjax._base.pytree import Pytree, lookup, static
from tdjax._base.sweep import Sweep, grid_of, select, settings
from tdjax.markov.chain import Chain, compact
from tdjax.markov.structure import start_distribution
from tdjax.mdp import prng
from tdjax.mdp.alias import alias_table, bits_needed


class Env(NamedTuple):
    """Where a run is: its state, and its generators for transitions and for reward noise."""

    state: Array
    generator: prng.Generator
    noise: prng.Generator | None


class Picker(NamedTuple):
    """An alias table as 32-bit columns, with the states that each slot and its alias lead to.

    Where every row has 2^bits slots, `alias` is None: how it differs from the slot is in the low
    bits of `alias_state`. The four columns then make one 16-byte load.
    """

    cut_high: Any
    cut_low: Any
    alias: Any
    next_state: Any
    alias_state: Any

    def pick(
        self, row: Array | int, place: Array, high: Array, low: Array, bits: int | None = None
    ) -> tuple[Array, Array]:
        """The slot that the 64-bit draw (high, low) takes, and its state.

        The draw has landed at `place` in the row that starts at slot `row`. Every column is read
        there, so that the next step waits for only one load.
        """
        slot = row + place
        # A draw is within 2⁶³ of its slot's cut, so the sign of their difference compares them.
        borrow = (low < lookup(self.cut_low, slot)).astype(jnp.uint32)
        below = (high - lookup(self.cut_high, slot) - borrow).astype(jnp.int32) < 0
        other = lookup(self.alias_state, slot)
        if bits is None:
            alias = lookup(self.alias, slot)
        else:
            alias = row + (place ^ (other & ((1 << bits) - 1)))
            other = (other >> bits).astype(jnp.int32)
        return jnp.where(below, slot, alias), jnp.where(below, lookup(self.next_state, slot), other)

    def packed(self, bits: int) -> "Picker":
        """The same table of equal rows, with `alias` moved into `alias_state`."""
        difference = self.alias ^ np.arange(self.alias.shape[-1], dtype=np.uint32)
        return self._replace(
            alias=None, alias_state=self.alias_state.astype(np.uint32) << bits | difference
        )


class Tables(Pytree):
    """All that sampling needs of a chain. A column that is the same in every slot is a number.

    Attributes:
        start: Picks the first state; and every state, if they are `independent`.
        outcome: Picks an outcome, in a row of slots for each state.
        bits: Every row has 2^bits slots; None if rows differ.
        row_start, row_shift: Where rows differ, each one's first slot and 32 less its bits.
    """

    start: Picker
    outcome: Picker
    action: Any
    reward: Any
    discount: Any
    ratio: Any
    target_prob: Any
    reward_std: Any
    row_start: Any
    row_shift: Any
    bits: int | None = static()
    independent: bool = static()

    def reset(self, key: Array) -> Env:
        """Draw the first state."""
        generator, noise = prng.generators(key)
        generator, state = self._draw_state(generator)
        return Env(state, generator, None if self.reward_std is None else noise)

    def _draw_state(self, generator: prng.Generator) -> tuple[prng.Generator, Array]:
        generator, high, low = prng.next_pair(generator)
        bits = len(self.start.alias).bit_length() - 1
        return generator, self.start.pick(0, high >> (32 - bits), high, low)[1]

    def step(self, env: Env, dtype: Any) -> tuple[Env, dict[str, Array]]:
        """Draw one outcome. Return it under the field names of `Transition`."""
        generator, high, low = prng.next_pair(env.generator)
        if self.bits is None:
            row, shift = lookup(self.row_start, env.state), lookup(self.row_shift, env.state)
        else:
            # The state is never larger, but saying so spares each lookup its own test of the slot.
            last = (len(self.outcome.cut_high) >> self.bits) - 1
            row = jnp.minimum(env.state.astype(jnp.uint32), last) << self.bits
            shift = 32 - self.bits
        slot, next_state = self.outcome.pick(row, high >> shift, high, low, self.bits)
        drawn = {name: lookup(getattr(self, name), slot, dtype) for name in _REAL_COLUMNS}
        noise = env.noise
        if noise is not None:
            noise, normal = prng.next_normal(noise, dtype)
            drawn["reward"] += lookup(self.reward_std, slot, dtype) * normal
        drawn |= {"state": env.state, "action": lookup(self.action, slot), "next_state": next_state}
        if self.independent:
            generator, next_state = self._draw_state(generator)
        return Env(next_state, generator, noise), drawn


_REAL_COLUMNS = ("reward", "discount", "ratio", "target_prob")


def build_tables(chains: Any, path_dims: tuple[str, ...]) -> Tables:
    """Build the tables of a chain, or of a sweep of chains.

    Only the dimensions `path_dims` change the states that a seed visits. The alias tables span
    those alone, so runs that differ in the others can share their sampling.
    """
    grid = grid_of(chains)
    paths = select(chains, {dim: 0 for dim in grid.dims if dim not in path_dims})
    path_grid = grid_of(paths)
    distinct: list[Chain] = list(np.ravel(settings(paths)))
    counts = np.array([np.bincount(chain.state) for chain in distinct])
    bits = bits_needed(counts).max(axis=0)
    # Equal rows save a lookup; take them unless that more than doubles a large table.
    equal = len(bits) << bits.max() <= max(2 * np.sum(1 << bits), 1024)
    bits = np.full_like(bits, bits.max()) if equal else bits

    def over_paths(column: np.ndarray) -> Any:
        return Sweep.over(column.reshape(*path_grid.shape, -1), path_grid.coords)

    def joined(name: str, of: list[Chain]) -> np.ndarray:
        return np.concatenate([getattr(chain, name) for chain in of])

    outcome, entries = _picker(
        joined("probability", distinct), joined("next_state", distinct), counts, bits
    )
    action = over_paths(joined("action", distinct)[entries].astype(np.int32))
    starts = np.array([start_distribution(chain) for chain in distinct])
    start_counts = np.count_nonzero(starts, axis=1)[:, None]
    start_bits = bits_needed(start_counts).max(axis=0)
    start, _ = _picker(starts[starts > 0], np.nonzero(starts)[1], start_counts, start_bits)

    # Each slot's outcome within its own chain, then within all the chains end to end.
    sizes = counts.sum(axis=1)
    within = grid.align(over_paths(entries - (np.cumsum(sizes) - sizes)[:, None]))
    every: list[Chain] = list(np.ravel(settings(chains)))
    sizes = np.array([len(chain.state) for chain in every])
    entries = within + (np.cumsum(sizes) - sizes).reshape(*grid.shape, 1)

    def column(name: str) -> Any:
        numbers = [compact(getattr(chain, name)) for chain in every]
        if all(number.ndim == 0 for number in numbers):
            return Sweep.over(np.reshape(numbers, grid.shape), grid.coords)
        return Sweep.over(joined(name, every)[entries], grid.coords)

    noisy = any(compact(chain.reward_std).any() for chain in every)
    return Tables(
        start=jax.tree.map(over_paths, start),
        outcome=jax.tree.map(over_paths, outcome.packed(int(bits[0])) if equal else outcome),
        action=action,
        **{name: column(name) for name in _REAL_COLUMNS},
        reward_std=column("reward_std") if noisy else None,
        row_start=None if equal else (np.cumsum(1 << bits) - (1 << bits)).astype(np.uint32),
        row_shift=None if equal else (32 - bits).astype(np.uint32),
        bits=int(bits[0]) if equal else None,
        independent=distinct[0].independent,
    )


def _picker(
    probability: np.ndarray, next_state: np.ndarray, counts: np.ndarray, bits: np.ndarray
) -> tuple[Picker, np.ndarray]:
    """One alias table for each row of `counts`, and the entry that each slot stands for."""
    table = alias_table(probability, counts.ravel(), np.tile(bits, len(counts)))
    cut, alias, entry = (column.reshape(len(counts), -1) for column in table)
    words = (cut >> np.uint64(32), cut, alias % cut.shape[1])
    high, low, alias = (word.astype(np.uint32) for word in words)
    state = next_state[entry].astype(np.int32)
    return Picker(high, low, alias, state, np.take_along_axis(state, alias, axis=1)), entry
