"""Branching around work that no lane needs: it changes no bit, and the costly work is skipped.

Set TDJAX_FUZZ to a number of further seeds for a longer search.
"""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from tdjax._base.summation import norm
from tdjax.engines.fused import cpu, planning
from tdjax.engines.fused.guards import find_guards
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.schedule import Schedule
from tests.engines.fused.cases import assert_same, program_of, reference_steps, run_kernel

pytestmark = pytest.mark.usefixtures("x64")

SIZE, STEPS = 37, 12
TABLE = np.random.default_rng(0).normal(size=(1, 1, 5, SIZE)) / SIZE**0.5
INPUTS = np.linspace(0.1, 0.9, 5)[:, None], np.arange(11, dtype=np.uint32)[None], TABLE
ALONE = Plan(cpu.swept_axes(INPUTS, 2), (), (0, 1), 1, 4, 3, False, patches=True, branches=True)
SEEDS = ALONE._replace(lane_axes=(1,), task_axes=(0,), lanes=8, limit=16)
SETTINGS = ALONE._replace(lane_axes=(0,), task_axes=(1,), lanes=4)
LAYOUTS = [SEEDS, ALONE, SETTINGS, SETTINGS._replace(seeds=4, seed_axis=1)]


def init(setting, key, table):
    return setting * table[0], table[1], setting, key, jnp.uint32(0)


def random_step(seed):
    """Choices within choices, on conditions that are rare or usual, shared or each run's own."""

    def step(now, setting, _, table):
        rng = np.random.default_rng(seed)
        a, b, s, key, time = now
        index = jnp.stack([key >> 7, key >> 13, time]) % SIZE
        vectors, numbers = [a, b, table[(key >> 9) % 5]], [s, setting]
        flags = [time % 4 == 1, time > 1, (key >> 20) % 16 == 0, (key >> 11) % 2 == 0, s > 0.6]

        def pick(items):
            return items[rng.integers(len(items))]

        def costly(x):
            for _ in range(5):
                x = abs(x) * 0.5 - 0.3
            return x

        for _ in range(16):
            u, v, x, y, flag = *map(pick, (vectors, vectors, numbers, numbers)), pick(flags)
            made = pick(
                [
                    lambda u, v, x, y: 0.5 * u + costly(x) * v,
                    lambda u, v, x, y: u.at[index].add(x * v[index]),
                    lambda u, v, x, y: jnp.where(v > y, costly(u), v),
                    lambda u, v, x, y: costly(x) * y,
                    lambda u, v, x, y: jnp.sum(u * v) / 4,
                    lambda u, v, x, y: u[jnp.argmax(v)] + jnp.sum(v[index]),
                ]
            )(u, v, x, y)
            pool, other = (vectors, u) if made.ndim else (numbers, x)
            pool.append(pick([made, jnp.where(flag, made, other), jnp.where(flag, other, made)]))
            flags.append(numbers[-1] > pick([-0.3, 0.1]))
        pairs = zip(vectors[-2:], (a, b), strict=True)
        a, b = (pick([new, jnp.where(pick(flags), new, old)]) for new, old in pairs)
        return a, b, numbers[-1], key * 69069 + 12345, time + 1

    return step


@pytest.mark.parametrize("seed", range(4 + int(os.environ.get("TDJAX_FUZZ", 0))))
def test_branching_changes_no_bit(seed, monkeypatch):
    step = random_step(seed)
    program = program_of(init, step, INPUTS, rank=2)
    plan = planning.overlapped(LAYOUTS[seed % len(LAYOUTS)], program)

    def carry(plan):
        monkeypatch.setattr(cpu, "plan_for_cpu", lambda *_: plan)
        fresh = program_of(init, step, INPUTS, rank=2)
        return run_kernel(fresh, INPUTS, [STEPS], rank=2)[0]

    branching = carry(plan)
    assert find_guards(Schedule(plan, plan.lower(program).step))
    assert_same(branching, carry(plan._replace(branches=False)))
    expected = reference_steps(init, step, (INPUTS[0][-1], INPUTS[1][0], TABLE[0]), STEPS)
    assert_same([array[-1] for array in branching], expected, 1e-9)


def schedule_of(update):
    def step(now, *_):
        a, b, s, key, time = now
        return *update(a, b, s, jnp.stack([key, time]) % SIZE, time % 4 == 0), key + 1, time + 1

    return Schedule(SEEDS, SEEDS.lower(program_of(init, step, INPUTS, rank=2)).step)


def test_a_norm_takes_its_second_sum_only_near_overflow_or_underflow():
    schedule = schedule_of(lambda a, b, s, *_: (a, b, norm(a)))
    guards = find_guards(schedule)
    assert [expr in guards for expr in schedule.exprs if expr.op == "reduce"] == [False, True]


def test_a_check_for_a_special_value_is_no_branch():
    schedule = schedule_of(lambda a, b, s, *_: (a, b, jnp.where(s > 9, jnp.nan, a @ b)))
    assert not find_guards(schedule)


def periodic_copy(a, b, s, index, due):
    b = jnp.where(due, a, b)
    return a.at[index].add(b[index]), b, s


def minibatch(a, b, s, index, due):
    b = b.at[index].add(a[index])
    return jnp.where(due, a + s * b, a), jnp.where(due, 0, b), s


@pytest.mark.parametrize("update", [periodic_copy, minibatch])
def test_between_its_turns_a_sparse_step_passes_over_nothing(update):
    schedule = schedule_of(update)
    fills = [fill for task in schedule.tasks if isinstance(task, tuple) for fill in task]
    passes = [a for a in schedule.writes([*fills, *schedule.assignments]) if a.buffer.wide]
    assert passes and all(map(schedule.changes_only_if, passes))
