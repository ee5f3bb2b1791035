"""Scatters into long arrays of the state: right in every order of reads and writes, and no copy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdjax.engines.fused.lowering import split_unread
from tdjax.engines.fused.planning import plan_for_cpu
from tdjax.engines.fused.schedule import Schedule
from tdjax.engines.runner import swept_axes
from tests.engines.fused.cases import assert_same, program_of, reference, run_kernel

pytestmark = pytest.mark.usefixtures("x64")

SIZE = 83


def sparse(a, b, i, v):
    return a.at[i].add(0.1 * (1 - jnp.sum(a[i] * v)) * v), b


def kahan(a, b, i, v):
    b = b.at[i].add(v * a[i[::-1]])
    owed, old = b[i], a[i]
    new = old + owed / 4
    return a.at[i].set(new), b.at[i].set(owed - (new - old))


def combined(a, b, i, v):
    a = a.at[i].subtract(v, mode="clip").at[i + 1].mul(0.5).at[i].max(b[i])
    return a, b.at[i].min(jnp.sum(a[i]))


def ring(a, b, i, v):
    oldest = lax.dynamic_slice(a, i[:1], (20,))
    a = lax.dynamic_update_slice(a, oldest[::-1] + v[0], (i[0] + 3,))
    return a, b.at[i[0]].set(jnp.sum(oldest) / 9 + a[i[-1]])


def unread(a, b, i, v):
    return sparse(a, b, i, v)[0], jnp.zeros_like(b).at[i].add(a[i])


def two_passes(a, b, i, v):
    b = (0.9 * b).at[i].add(v)
    return a - 0.1 * jnp.sum(a[i]) * b, b


def one_pass(a, b, i, v):
    new_a, new_b = a + 0.1 * b, 0.9 * b - 0.1 * a
    return new_a.at[i].set(new_a[i] + new_b[i]), new_b.at[i].add(v)


def old_array_kept(a, b, i, v):
    return a.at[i].add(v), a


def swapped(a, b, i, v):
    return b.at[i].add(v), a.at[i].add(a[::-1].at[i].add(1.0)[i])


def old_read_after_new(a, b, i, v):
    new = a.at[i].add(v)
    return new, b.at[i].add(a[jnp.argmax(new)] + jnp.sum(a * new) / SIZE)


def moved(a, b, i, v):
    return a[::-1].at[i].add(v), (b + jnp.roll(b, 1)).at[i].add(v)[::-1]


def only_looked_at(a, b, i, v):
    return a, b.at[i].add(a.at[i].add(v)[i])


def forked(a, b, i, v):
    return (a / 2).at[i].add(v), (a / 3).at[i].add(b[i])


def chained(a, b, i, v):
    b = (0.9 * b).at[i].add(v)
    return (a - b).at[i].add(v), b


def then_moved(a, b, i, v):
    return a.at[i].add(v)[::-1], lax.dynamic_update_slice(b, a[:21], (0,))


# Each step, and how many of its two arrays a step may write whole.
STEPS = {sparse: 0, kahan: 0, combined: 0, ring: 0, unread: 0, two_passes: 2, one_pass: 2}
TANGLED = [old_array_kept, swapped, old_read_after_new, moved, only_looked_at]
TANGLED += [forked, chained, then_moved]


def build(updates, active, runs, shared=False):
    """A program that applies each update to a pair of its own, at indices that repeat and stray."""
    rng = np.random.default_rng(active)
    indices = rng.integers(-9, SIZE + 9, (1 if shared else runs, 5, active))
    indices[..., -1] = indices[..., 0]
    inputs = [rng.normal(size=(runs, 2, SIZE)), indices, rng.normal(size=(runs, active)) / active]

    def init(start, *_):
        return 0, {update.__name__: tuple(start) for update in updates}

    def step(carry, _, indices, v):
        time, pairs = carry
        return time + 1, {f.__name__: f(*pairs[f.__name__], indices[time], v) for f in updates}

    def expected(*given):
        return lax.fori_loop(0, 5, lambda _, carry: step(carry, *given), init(*given))

    return program_of(init, step, inputs), inputs, expected


@pytest.mark.parametrize(
    "updates, active, runs, shared",
    [
        ([*STEPS, *TANGLED], 3, 2, False),
        ([sparse, kahan, unread, one_pass, old_read_after_new], 70, 3, False),
        ([sparse, kahan, ring, unread], 4, 19, False),
        ([sparse, kahan, combined, unread], 2, 19, True),
    ],
)
def test_every_order_of_reads_and_writes(updates, active, runs, shared):
    program, inputs, expected = build(updates, active, runs, shared)
    ours, _ = run_kernel(program, inputs, lengths=[0, 1, 4, 0])
    theirs = reference(expected, *inputs)
    assert_same(jax.tree.unflatten(jax.tree.structure(theirs), ours), theirs, 1e-10)


@pytest.mark.parametrize("active", [1, 40])
@pytest.mark.parametrize("update", STEPS)
def test_nothing_is_copied(update, active):
    program, inputs, _ = build([update], active, 8)
    plan = plan_for_cpu(program, swept_axes(inputs, 1), (8,), 64, 1)
    lowered = plan.lower(program)
    schedule = Schedule(plan, split_unread(lowered.step)[0])
    whole = {buffer for buffer in schedule.written_whole() if buffer.shape == (SIZE,)}
    assert whole <= set(lowered.carry)
    assert len(whole) == STEPS[update]


def test_runs_that_share_their_indices_share_vectors():
    for shared in (True, False):
        program, inputs, _ = build([kahan], 4, 8, shared)
        plan = plan_for_cpu(program, swept_axes(inputs, 1), (8,), 64, 1)
        assert len(Schedule(plan, plan.lower(program).step).indexed_alike()) == 2 * shared


def test_no_order_of_scatters_overwrites_an_input_or_the_state_under_a_record():
    def step(now, table, i):
        return now.at[i].add(table.at[i].add(1.0)[i])

    def observe(given, now):
        return {"changed": now.at[given[1]].set(-1.0)}

    table, i = np.arange(9.0 * SIZE).reshape(9, SIZE), np.array([[5, 70]])
    program = program_of(lambda table, _: 0 * table, step, [table, i], observe)
    (state,), (changed,) = run_kernel(program, [table.copy(), i], lengths=[1, 1], observed=2)
    touched = np.isin(np.arange(SIZE), i)
    np.testing.assert_array_equal(state, 2 * (table + 1) * touched)
    np.testing.assert_array_equal(changed[:, 1], np.where(touched, -1, state))


def matrices(m, i, v):
    rows = m.at[i[0]].set(m[i[1]] + 1)
    return {
        "rows": rows.at[i].add(rows[i[::-1]]),
        "block": m.at[i[:, None], i[None]].add(jnp.outer(v, v)),
        "column": m.at[:, i[0]].mul(v[0]),
        "mapped": jax.vmap(lambda row, j, x: row.at[j].add(x))(m[: len(i)], i, v),
        "short": jax.vmap(lambda row, j: row.at[j].subtract(v))(m[:2, :4], jnp.stack([i, -i]) % 5),
    }


@pytest.mark.parametrize("runs", [1, 6])
def test_rows_blocks_and_mapped_scatters(runs):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(runs, 9, 21)), rng.integers(-3, 11, (runs, 5))]
    inputs.append(rng.normal(size=(runs, 5)))

    def step(carry, _, i, v):
        return {name: matrices(carry["rows"] / 2, i, v)[name] + carry[name] for name in carry}

    ours, _ = run_kernel(program_of(matrices, step, inputs), inputs)
    theirs = reference(lambda *given: step(matrices(*given), *given), *inputs)
    assert_same(dict(zip(sorted(theirs), ours, strict=True)), theirs, 1e-13)


@pytest.mark.parametrize("settings", [1, 16])
def test_a_ring_of_short_vectors_is_written_a_row_at_a_time(settings):
    inputs = np.ones((settings, 1)), np.arange(32, dtype=np.uint32)[None]

    def init(size, key):
        return jnp.zeros(4), jnp.zeros((9, 4)), key

    def step(now, size, _):
        w, ring, key = now
        ring = ring.at[key % 9].set(jnp.arange(4.0) * key)
        return w + size * ring[(key + 1) % 9], ring, key * 69069 + 1

    program, shape = program_of(init, step, inputs, rank=2), (settings, 32)
    plan = plan_for_cpu(program, swept_axes(inputs, 2), shape, 32, 2)
    lowered = plan.lower(program)
    assert lowered.carry[1] not in Schedule(plan, lowered.step).written_whole()
