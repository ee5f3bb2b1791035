"""Both engines against a plain NumPy loop, on random problems of awkward sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tdjax
from tdjax import Sweep, schedules
from tdjax.engines import xla
from tdjax.engines.fused import cpu
from tdjax.study import execution as study
from tests.engines.fused.cases import long_sort


def random_problem(states, features, seed=0, **fields):
    """Episodic, off-policy and noisy, with a discount for each transition and ragged rows."""
    rng = np.random.default_rng(seed)
    transitions = rng.random((states, 2, states)) * (rng.random((states, 2, states)) < 3 / states)
    transitions[np.arange(states), :, (np.arange(states) + 1) % states] += 0.3
    transitions[0] += 0.01
    return tdjax.Problem.from_arrays(
        transitions / transitions.sum(axis=2, keepdims=True),
        rng.normal(size=transitions.shape),
        **{
            "discount": rng.uniform(0.5, 1, transitions.shape),
            "features": rng.normal(size=(states, features)) / np.sqrt(features),
            "target": rng.dirichlet([9, 9], states),
            "behavior": rng.dirichlet([9, 9], states),
            "start": np.arange(states) == 0,
            "terminal": np.arange(states) == states - 1,
            "reward_std": rng.random(states),
            "initial_weights": rng.normal(size=features),
        }
        | fields,
    )


def emphatic_loop(problem, path, step_size, decay, interest):
    """ETD's weights after each step of one seed's trajectory."""
    x, w, e = problem.features, problem.initial_weights, 0.0
    followon = carried = 0.0
    history = [w]
    columns = (path[name].values for name in ("state", "reward", "discount", "ratio", "next_state"))
    for t, (s, reward, discount, ratio, n) in enumerate(zip(*columns, strict=True)):
        followon = carried * followon + interest[s]
        e = decay[s] * carried * e + (decay[s] * interest[s] + (1 - decay[s]) * followon) * x[s]
        w = w + step_size(t) * ratio * (reward + discount * x[n] @ w - x[s] @ w) * e
        carried = discount * ratio
        history.append(w)
    return np.array(history)


def weights(problem, learner, **options):
    options = {"seeds": 5, "steps": 60, "record": "weights", "progress": False} | options
    return tdjax.simulate(problem, learner, **options).weights


@pytest.mark.parametrize(
    "states, features, seeds, steps, engine, processor",
    [
        (5, 4, 17, 80, "xla", "native"),
        (5, 33, 1, 0, "xla", "native"),
        *((*shape, "fused", "native") for shape in [(5, 4, 17, 80), (3, 1, 1, 80), (6, 2, 3, 0)]),
        *((*shape, "fused", "native") for shape in [(90, 3, 40, 80), (40, 33, 17, 80)]),
        *((*shape, "fused", "native") for shape in [(12, 16, 9, 80), (30, 150, 3, 40)]),
        (60, 601, 2, 30, "fused", "native"),
        *(
            (*shape, "fused", "avx2")
            for shape in [(5, 4, 17, 80), (40, 2, 17, 80), (40, 33, 9, 80)]
        ),
    ],
)
def test_weights_match_a_numpy_loop(states, features, seeds, steps, engine, processor, monkeypatch):
    monkeypatch.setenv("TDJAX_CPU", processor)
    problem = random_problem(states, features)
    decay, interest = np.random.default_rng(1).random((2, states))
    learner = tdjax.ETD(schedules.power(0.3, 5, 0.7), decay, interest)
    ours = weights(problem, learner, seeds=seeds, steps=steps, engine=engine)
    paths = tdjax.sample(problem, seeds=seeds, steps=steps, engine="xla" if states == 5 else "auto")
    for seed in range(seeds):
        path = paths.sel(seed=seed)
        history = emphatic_loop(problem, path, lambda t: 0.3 / (5 + t) ** 0.7, decay, interest)
        np.testing.assert_allclose(ours.sel(seed=seed), history[ours.step], rtol=1e-9, atol=1e-12)


def sweeps(features):
    rng = np.random.default_rng(2)
    base, steps = random_problem(9, features), Sweep(np.linspace(0.01, 0.05, 37))
    matrices = Sweep(rng.normal(size=(11, 9, features)) / features)
    return {
        "step sizes": (base, tdjax.ETD(steps, 0.5)),
        "matrices and λ": (base.replace(features=matrices), tdjax.ETD(0.02, Sweep([0, 0.5, 1]))),
        "problems": (
            Sweep([random_problem(9, features, seed) for seed in range(9)]),
            tdjax.TD(0.02),
        ),
        "discounts and behaviours": (
            base.replace(
                discount=Sweep([0.1, 0.5, 0.9]), behavior=Sweep(rng.dirichlet([9, 9], (3, 9)))
            ),
            tdjax.ETD(0.02, interest=Sweep(rng.random((2, 9)))),
        ),
    }


@pytest.mark.parametrize("features, seeds", [(5, 3), pytest.param(21, 1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sweeps(1))
def test_engines_agree_on_sweeps(name, features, seeds):
    problem, learner = sweeps(features)[name]
    fused, reference = (weights(problem, learner, seeds=seeds, engine=e) for e in ("fused", "xla"))
    np.testing.assert_allclose(fused, reference, rtol=1e-9, atol=1e-12)


def test_a_point_of_a_sweep_is_the_run_without_it():
    problem = random_problem(9, 5)
    swept = weights(
        problem.replace(discount=Sweep([0.3, 0.8])), tdjax.ETD(Sweep([0.01, 0.02, 0.04]))
    )
    alone = weights(problem.replace(discount=0.8), tdjax.ETD(0.02))
    assert swept.dims == ("discount", "step_size", "seed", "step", "feature")
    np.testing.assert_allclose(swept.sel(discount=0.8, step_size=0.02), alone, rtol=1e-12)


def test_run_with_a_key_is_that_seed(x64):
    problem, learner, seed = random_problem(5, 4), tdjax.ETD(0.02, 0.5), 2**32 - 1
    state = tdjax.run(problem, learner, jax.random.key(seed), 60)
    np.testing.assert_allclose(
        weights(problem, learner, seeds=[3, seed])[1, -1], state.weights, 1e-9
    )


def test_float32_follows_the_same_paths():
    problem, learner = random_problem(5, 4), tdjax.ETD(0.02, 0.5)
    single = weights(problem, learner, dtype="float32")
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, weights(problem, learner), atol=2e-5)


def test_float32_neither_stalls_nor_drifts_in_the_null_space():
    features = tdjax.features.random(states=10, features=5, rank=3, seed=0)
    problem = tdjax.problems.garnet(states=10, seed=0).replace(features=features, behavior=None)
    learner, steps = tdjax.TD(schedules.harmonic(100, 1000)), 2**25
    single, double = (
        weights(problem, learner, seeds=1, steps=steps, at=[steps], dtype=dtype)
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(single, double, atol=2e-5)


class Normalised(NamedTuple):
    """A user's learner, whose count starts as a Python integer."""

    step_size: float

    class State(NamedTuple):
        weights: jax.Array
        total: float

    def init(self, weights):
        return self.State(weights, 0)

    def update(self, state, t):
        error = t.reward + (t.discount * t.next_features - t.features) @ state.weights
        total = state.total + self.measure(t.features)
        return self.State(
            state.weights + self.step_size / jnp.sqrt(total) * jnp.tanh(error) * t.features, total
        )

    def measure(self, features):
        return 1 + features @ features


class Sorted(Normalised):
    def measure(self, features):
        return 1 + long_sort(features)[1] ** 2


def test_a_users_learner_runs_fused_and_sweeps():
    problem, learner = random_problem(5, 4), Normalised(Sweep([0.1, 0.2], name="rate"))
    runs = tdjax.simulate(problem, learner, seeds=5, steps=60, record="weights")
    assert runs.engine == "fused"
    np.testing.assert_allclose(runs.weights, weights(problem, learner, engine="xla"), rtol=1e-9)


def test_a_step_that_cannot_be_lowered_runs_on_xla_and_says_why():
    runs = tdjax.simulate(random_problem(5, 4), Sorted(0.1), seeds=2, steps=5)
    assert runs.engine == "xla"
    assert "`sort`" in runs.engine_reason
    with pytest.raises(ValueError, match="`engine`.*`sort`"):
        weights(random_problem(5, 4), Sorted(0.1), engine="fused")


def test_a_changed_closure_is_seen():
    rate = [0.01]
    problem, learner = random_problem(5, 4), tdjax.TD(lambda _: rate[0])
    weights(problem, learner)
    rate[0] = 0.01 + 1e-9
    np.testing.assert_allclose(
        weights(problem, learner), weights(problem, tdjax.TD(rate[0])), 1e-13
    )


def test_optax_schedules_run_fused():
    schedule = optax.join_schedules(
        [
            optax.warmup_cosine_decay_schedule(0, 0.05, 5, 20),
            optax.exponential_decay(0.05, 7, 0.5, staircase=True),
        ],
        [20],
    )
    problem, learner = random_problem(5, 4), tdjax.TD(schedule)
    fused, reference = (weights(problem, learner, engine=engine) for engine in ("fused", "xla"))
    np.testing.assert_allclose(fused, reference, rtol=1e-9)


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_new_values_compile_nothing(engine, monkeypatch):
    problem = random_problem(5, 4)
    first = weights(problem, tdjax.ETD(schedules.harmonic(1, 50), 0.5), engine=engine)
    monkeypatch.setattr(cpu, "write_kernel", None)
    monkeypatch.setattr(xla, "jaxpr_as_fun", None)
    monkeypatch.setattr(jax, "make_jaxpr", None)
    changed = problem.replace(features=problem.features[::-1], rewards=np.ones((5, 2, 5)))
    learner = tdjax.ETD(schedules.harmonic(2, 70), 0.25)
    second = weights(changed, learner, steps=999, at=range(1000), engine=engine)
    assert not np.allclose(first[:, -1], second[:, 60])


def test_the_kernel_compiles_for_arm(monkeypatch):
    arm, assembly = cpu.Target("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon"), []

    def compile_for_arm(engine, program, inputs, shape):
        plan = cpu.plan_for_cpu(program, cpu.swept_axes(inputs, len(shape)), shape, 16, 2)
        module, machine = cpu.optimise(cpu.write_kernel(program, plan, len(shape), arm).text, arm)
        assembly.append(machine.emit_assembly(module))
        raise StopIteration

    monkeypatch.setattr(study, "choose", compile_for_arm)
    for features in (2, 40):
        with pytest.raises(StopIteration):
            weights(random_problem(9, features), tdjax.ETD(schedules.power(1, 9, 0.7)), seeds=64)
    assert all("fmla" in text and ".2d" in text for text in assembly)


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_simulate_is_concrete_inside_a_callers_jit(engine):
    problem, learner = random_problem(5, 4), tdjax.ETD(schedules.harmonic(1, 50), 0.5)
    seen = []
    jax.jit(lambda x: seen.append(weights(problem, learner, engine=engine)) or x)(1.0)
    np.testing.assert_array_equal(seen[0], weights(problem, learner, engine=engine))


def test_a_schedule_that_cannot_be_traced_is_explained():
    with pytest.raises(ValueError, match="jnp.where"):
        weights(random_problem(5, 4), tdjax.TD(lambda t: 0.1 if t < 3 else 0.01))


@pytest.mark.parametrize("seeds, dtype", [(1, "float64"), (9, "float64"), (3, "float32")])
@pytest.mark.slow
def test_steps_taken_in_pairs_give_the_bits_of_single_ones(seeds, dtype):
    problem, learner = random_problem(30, 19), tdjax.ELSTD(trace_decay=Sweep([0.3, 0.8]))
    options = {"seeds": seeds, "steps": 41, "record": ["C", "b"], "dtype": dtype}
    paired = tdjax.simulate(problem, learner, at=[41], **options)
    single = tdjax.simulate(problem, learner, at=range(42), **options).sel(step=[41])
    assert paired.equals(single)
    reference = tdjax.simulate(problem, learner, at=[41], engine="xla", **options)
    np.testing.assert_allclose(paired.C, reference.C, atol=100 * np.finfo(dtype).eps)
