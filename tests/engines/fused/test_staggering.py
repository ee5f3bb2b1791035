"""Staggered steps give the bits of plain ones, however time is cut into stretches."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tdjax.engines.fused import cpu
from tdjax.engines.fused.deferring import defer_totals
from tdjax.engines.fused.lowering import lower_program
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.staggering import stagger
from tests.engines.fused.cases import assert_same, program_of, reference_steps, run_kernel

pytestmark = pytest.mark.usefixtures("x64")


def trace_then_weights(w, e, x, s):
    e = 0.5 * e + x
    return w + (s - x @ w) * 0.1 * e, e, s


def old_trace(w, e, x, s):
    return w + (s - x @ w) * 0.1 * e, 0.5 * e + x, s * 0.9


def two_sums(w, e, x, s):
    return w + 0.1 * (x @ e) * x, e + 0.1 * (s - x @ w) * x - 0.1 * w, jnp.max(e)


def sum_of_a_product(w, e, x, s):
    return w * jnp.cos(jnp.sum(w)), e, s


def copy_of_the_old(w, e, x, s):
    return w + 0.1 * (s - x @ e) * (x - w), w, s


def never_read(w, e, x, s):
    return w + 0.1 * (s - x @ w) * x, s * x + w, s + 0.25


def sum_of_the_new(w, e, x, s):
    w = w + 0.1 * (s - x @ w) * x
    return w / jnp.sqrt(w @ w), e, s


def one_element(w, e, x, s):
    return w + 0.1 * (s - x @ w) * x, e, w[3]


def backwards(w, e, x, s):
    return w[::-1] + 0.1 * (s - x @ w) * x, e, s


STAGGERED = [trace_then_weights, old_trace, two_sums, sum_of_a_product, copy_of_the_old, never_read]
DECLINED = [sum_of_the_new, one_element, backwards]


@pytest.mark.parametrize("update", STAGGERED + DECLINED)
def test_staggering_changes_no_bit(update, monkeypatch):
    size, runs = [(21, 5), (150, 1)][(STAGGERED + DECLINED).index(update) % 2]
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(runs, size)), rng.normal(size=(1, 4, size)) / size**0.5

    def init(w, _):
        return w, 2 * w, w[0], jnp.uint32(0)

    def step(now, _, table):
        w, e, s, time = now
        return *update(w, e, table[time % 4], s), time + 1

    program = program_of(init, step, inputs)
    assert bool(stagger(lower_program(program, 16), frozenset()).finish) == (update in STAGGERED)
    whole, _ = run_kernel(program, inputs, [7])
    assert_same(whole, reference_steps(init, step, inputs, 7), 1e-12)
    assert_same(whole, run_kernel(program, inputs, [0, 1, 2, 0, 4])[0])
    monkeypatch.setenv("TDJAX_CACHE_DIR", "")
    monkeypatch.setattr(cpu, "stagger", lambda lowered, _: lowered)
    assert_same(whole, run_kernel(program_of(init, step, inputs), inputs, [7])[0])


def shared_sum_and_own_sum(w, e, x, s):
    return w, e + 0.1 * (1 - x @ e) * x, s * 0.5 + jnp.sum(jnp.sin(s * e))


def shared_trace_backwards(w, e, x, s):
    e = 0.5 * e + x * e[0]
    return w + (s - x @ w) * 0.1 * jnp.cos(e)[::-1], e, s


LAYOUTS = [{}, {"side_by_side": True}, {"side_by_side": True, "seeds": 4, "seed_axis": 1}]
OF_SWEEPS = {trace_then_weights: True, two_sums: True, never_read: True, old_trace: False}
OF_SWEEPS |= {shared_sum_and_own_sum: False, shared_trace_backwards: False}


@pytest.mark.parametrize(
    "update, layout",
    [(trace_then_weights, layout) for layout in LAYOUTS[1:]]
    + list(zip(OF_SWEEPS, itertools.cycle(LAYOUTS))),
)
def test_staggering_a_sweep_changes_no_bit(update, layout, monkeypatch):
    """The settings differ in w and s. They share e, unless an update mixes those into it."""
    size = 7 if layout.get("seeds") else 19
    table = np.random.default_rng(0).normal(size=(1, 1, 5, size)) / size**0.5
    inputs = np.linspace(0.1, 0.9, 7)[:, None], np.arange(3, dtype=np.uint32)[None], table

    def init(setting, key, table):
        return setting * table[0], table[1], setting, key

    def step(now, _, __, table):
        w, e, s, key = now
        return *update(w, e, 2 * table[(key >> 9) % 5], s), key * 69069 + 12345

    def carry(lengths, staggers):
        plan = Plan(axes, (0,), (1,), 8, 4, 3, False, staggers=staggers)._replace(**layout)
        monkeypatch.setattr(cpu, "plan_for_cpu", lambda *_: plan)
        program = program_of(init, step, inputs, rank=2)
        assert bool(stagger(plan.lower(program), plan.varying).finish) == OF_SWEEPS[update]
        return run_kernel(program, inputs, lengths, rank=2)[0]

    monkeypatch.setenv("TDJAX_CACHE_DIR", "")
    axes = cpu.swept_axes(inputs, 2)
    staggered = carry([0, 1, 2, 0, 4], staggers=True)
    assert_same(staggered, carry([7], staggers=False))
    last_seed = inputs[0][:, 0], inputs[1][:, 2], table[0]
    assert_same([a[:, 2] for a in staggered], reference_steps(init, step, last_seed, 7), 1e-12)


# Each gives the next s and total, from the old weights and the new vectors.
TOTALS = {
    "of the weights": lambda old, w, e, s, total: (s, jnp.maximum(total, w @ w)),
    "of the trace": lambda old, w, e, s, total: (s, total + jnp.sum(jnp.abs(e)) * w[2]),
    "at a position": lambda old, w, e, s, total: (s, total + e[jnp.argmax(w)]),
}
NO_TOTALS = {
    "of old weights": lambda old, w, e, s, total: (s, total + old @ w),
    "fed back": lambda old, w, e, s, total: (0.1 * total, jnp.tanh(total + w @ w)),
}


@pytest.mark.parametrize(
    "name, update",
    [(name, trace_then_weights) for name in TOTALS | NO_TOTALS]
    + [("of the trace", never_read), ("of the weights", copy_of_the_old)],
)
def test_totals_are_taken_after_the_step(name, update):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(5, 21)), rng.normal(size=(1, 4, 21)) / 5

    def init(w, _):
        return w, 2 * w, w[0], w[1], jnp.uint32(0)

    def step(now, _, table):
        old, e, s, total, time = now
        w, e, s = update(old, e, table[time % 4], s)
        return w, e, *(TOTALS | NO_TOTALS)[name](old, w, e, s, total), time + 1

    program = program_of(init, step, inputs)
    plan = Plan((frozenset(), frozenset()), (), (), 1, 8, 16, False)
    assert bool(defer_totals(program, plan).totals) == (name in TOTALS)
    whole, _ = run_kernel(program, inputs, [7])
    assert_same(whole, reference_steps(init, step, inputs, 7), 1e-12)
    assert_same(whole, run_kernel(program, inputs, [0, 1, 2, 0, 4])[0])
