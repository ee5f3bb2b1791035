"""The layouts that only sweeps have: seeds taken in turn, and long vectors side by side."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tdjax
from tdjax import Sweep, problems, schedules
from tdjax.engines.fused import cpu, planning
from tdjax.engines.fused.plan import Plan
from tdjax.engines.fused.queueing import QueueEmitter
from tests.engines.fused.cases import assert_same, program_of, run_kernel
from tests.engines.test_agreement import emphatic_loop, random_problem

SIZES = Sweep(np.geomspace(1e-3, 2e-2, 7), name="size")


@pytest.fixture
def plans(monkeypatch):
    """The plans that are used, made for one thread with AVX-512's registers on any processor."""
    made = []

    def plan_for_cpu(program, axes, shape, register_bytes, _):
        plan = planning.plan_for_cpu(program, axes, shape, 64, 1)
        made.append(plan._replace(permutes=register_bytes == 64))
        return made[-1]

    monkeypatch.setattr(cpu, "plan_for_cpu", plan_for_cpu)
    monkeypatch.setattr(cpu, "_once", lambda make, *arguments: make(*arguments))
    return made


def simulate(problem, learner, **options):
    # Neither the seeds nor the stretches between records fill whole blocks.
    options = {"seeds": 29, "steps": 150, "at": [0, 1, 2, 70, 150], "progress": False} | options
    return tdjax.simulate(problem, learner, **options)


@pytest.mark.parametrize(
    "learner, dtype",
    [
        (tdjax.ETD(schedules.power(SIZES, 3, 0.7), Sweep([0.2, 0.9], name="decay")), "float64"),
        (tdjax.TD(SIZES), "float32"),
    ],
)
def test_queued_draws_change_no_bit(learner, dtype, plans, monkeypatch):
    problem = random_problem(9, 5)
    options = {"record": ["weights", "trace", "mean_value_error"], "dtype": dtype}
    queued = simulate(problem, learner, **options)
    assert plans[0].seeds > 1
    monkeypatch.setattr(cpu, "plan_for_cpu", lambda *_: plans[0]._replace(seeds=1, seed_axis=-1))
    xr.testing.assert_equal(queued, simulate(problem, learner, **options))


def test_queued_draws_resume_from_the_carry_with_other_axes_between_tasks(plans, monkeypatch):
    problem = Sweep([random_problem(9, 4, seed) for seed in range(2)], name="problem")
    whole = simulate(problem, tdjax.TD(SIZES, 0.5), record="weights", engine="xla")
    run = cpu.CpuKernel._run

    def in_two_calls(kernel, operands, chunk):
        carry = [np.zeros((*chunk.shape, *a.shape), a.dtype) for a in carried]
        nothing = {"lengths": np.array([0]), "observed": 0, "keep": True}
        run(kernel, operands, chunk._replace(carry=carry, **nothing))
        run(kernel, operands, chunk._replace(carry=carry, fresh=False))

    build, carried = cpu._build, []
    monkeypatch.setattr(cpu, "_build", lambda p, *a: carried.extend(p.carry) or build(p, *a))
    monkeypatch.setattr(cpu.CpuKernel, "_run", in_two_calls)
    parts = simulate(problem, tdjax.TD(SIZES, 0.5), record="weights")
    assert plans[0].seeds > 1 and len(plans[0].task_axes) == 2
    xr.testing.assert_allclose(parts, whole, rtol=1e-10, atol=1e-12)


SHAPES = [(), (), (2,), (3, 2), (6,), (18,), (18, 2)]


def read_somehow(rng, array, indices):
    """One number from an array of the state: at a fixed or a drawn place, or through a loop."""
    if not array.ndim:
        return array
    index = indices[rng.integers(len(indices))]
    return [
        lambda: array.ravel()[-1],
        lambda: array[index % len(array)].sum(),
        lambda: array.ravel()[(jnp.arange(18) + index) % array.size].sum() / 18,
    ][rng.integers(3)]()


@pytest.mark.parametrize("seed", range(4 + int(os.environ.get("TDJAX_FUZZ", 0))))
def test_random_states_are_the_same_with_queued_draws(seed, monkeypatch, x64):
    table = np.random.default_rng(seed).normal(size=(1, 1, 5, 3))
    inputs = np.linspace(0.1, 0.9, 7)[:, None], np.arange(6, dtype=np.uint32)[None], table

    def init(setting, key, _):
        return key, [jnp.zeros(shape) for shape in SHAPES], [jnp.full(s, setting) for s in SHAPES]

    def step(now, setting, _, table):
        rng, (key, shared, own) = np.random.default_rng(seed), now
        key = key * 69069 + 1
        drawn, by_lane = key >> 20, (own[0] * 1000).astype(jnp.uint32)

        def mixed(array, sources, indices):
            picked = (sources[i] for i in rng.integers(len(sources), size=2))
            total = sum(read_somehow(rng, source, indices) for source in picked)
            total += table[drawn % 5, rng.integers(3)]
            return jnp.abs(0.5 * array + 0.1 * total + np.arange(array.size).reshape(array.shape))

        shared_now = [mixed(a, shared[: rng.integers(2, 6)], [drawn]) for a in shared]
        sources = [*shared, *shared_now, *own]
        return key, shared_now, [setting * mixed(a, sources, [drawn, by_lane]) for a in own]

    def carry(**changes):
        plan = Plan(axes, (0,), (1,), 8, 8, 16, False, patches=True)._replace(**changes)
        monkeypatch.setattr(cpu, "plan_for_cpu", lambda *_: plan)
        return run_kernel(program_of(init, step, inputs, rank=2), inputs, [3, 0, 150], rank=2)[0]

    axes, beside = cpu.swept_axes(inputs, 2), bool(seed % 2)
    assert_same(carry(seeds=4, seed_axis=1, side_by_side=beside), carry(side_by_side=beside))


def test_n_step_returns_that_a_sweep_shares(plans):
    problem, learner = random_problem(9, 3), tdjax.NStepTD(SIZES, length=3)
    ours, theirs = (
        simulate(problem, learner, record="weights", engine=e) for e in ("fused", "xla")
    )
    assert plans[0].seeds > 1
    xr.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


class Drift:
    """An environment that splits a key, keeps a flag, and reads a table."""

    initial_weights = np.zeros(3)

    def reset(self, key):
        return key, jnp.zeros(2), jnp.array(False)

    def step(self, env):
        key, place, flag = env
        key, own = jax.random.split(key)
        moved = 0.5 * place + jax.random.normal(own, (2,), place.dtype)
        reward = jnp.array([1.0, -2.0, 0.5])[jax.random.randint(own, (), 0, 3)]
        features = (jnp.append(x, 1) for x in (place, moved))
        transition = tdjax.Transition(next(features), reward, 0.9, next(features), truncated=flag)
        return (key, moved, moved[0] > 1), transition


def test_run_queues_draws_when_its_keys_are_the_outer_axis(plans, monkeypatch, x64):
    used, task = [], QueueEmitter.task
    monkeypatch.setattr(QueueEmitter, "task", lambda *a: used.append(a[0].held) or task(*a))

    def sweep(engine):
        def one(key, size):
            return tdjax.run(Drift(), tdjax.TD(size, 0.5), key, 100, engine=engine).weights

        keys = jax.random.split(jax.random.key(0), 11)
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(keys, jnp.asarray(SIZES.values))

    np.testing.assert_allclose(sweep("fused"), sweep("xla"), rtol=1e-9)
    assert used and plans[-1].seed_axis == 0


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-11), ("float32", 1e-4)])
def test_long_vectors_side_by_side_against_numpy(dtype, tolerance, plans):
    problem, sizes = random_problem(30, 19, reward_std=0.0), np.geomspace(1e-3, 2e-2, 15)
    learner = tdjax.ETD(Sweep(sizes, name="size"), 0.5)
    record = ["weights", "mean_value_error"]
    result = simulate(problem, learner, seeds=2, record=record, dtype=dtype).sel(seed=1)
    assert plans[-1].side_by_side
    path = tdjax.sample(problem, seeds=[1], steps=150).sel(seed=1)
    theory = tdjax.analyze(problem, tdjax.TD(0.1))
    for number, size in enumerate(sizes):
        history = emphatic_loop(problem, path, lambda _, a=size: a, np.full(30, 0.5), np.ones(30))
        errors = (history[1:] @ problem.features.T - theory.true_values.values) ** 2
        mean = np.sqrt(errors @ theory["stationary"].values).mean()
        own = result.isel(size=number)
        np.testing.assert_allclose(own.weights, history[own.step], tolerance, tolerance)
        np.testing.assert_allclose(own.mean_value_error[-1], mean, tolerance)


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-4)])
def test_swept_matrices_lie_side_by_side_in_narrow_registers(dtype, tolerance, monkeypatch):
    made = []

    def plan_for_cpu(program, axes, shape, *_):
        made.append(planning.plan_for_cpu(program, axes, shape, 32, 1))
        return made[-1]

    monkeypatch.setattr(cpu, "plan_for_cpu", plan_for_cpu)
    monkeypatch.setattr(cpu, "_once", lambda make, *arguments: make(*arguments))
    matrices = Sweep(np.random.default_rng(0).normal(size=(15, 9, 6)) / 3, name="matrix")
    problem, learner = random_problem(9, 6).replace(features=matrices), tdjax.ETD(0.01, 0.5)
    ours, theirs = (
        simulate(problem, learner, record="weights", dtype=dtype, engine=e)
        for e in ("fused", "xla")
    )
    assert made[0].side_by_side and made[0].staggers and made[0].seeds > 1
    xr.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def test_a_few_step_sizes_share_their_sampling(plans):
    learner = tdjax.TD(Sweep(np.geomspace(1e-3, 1e-2, 5), name="size"), 0.5)
    simulate(problems.garnet(60, features=6), learner, record="weights", seeds=64)
    assert plans[-1].lane_axes == (0,)
