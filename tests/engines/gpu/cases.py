"""Studies on which the engines must agree: emulated in the tests, and on a GPU in benchmarks/.

Each is a function of `dtype` and `engine` that returns a dataset.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

import tdjax
from tdjax import Sweep, records, schedules
from tdjax.engines.fused.gpu import runner, self_check
from tdjax.engines.fused.gpu.layouts import Layout
from tdjax.study.batching import driver
from tdjax.study.sinks import in_memory
from tests.engines.fused.cases import long_sort
from tests.learners.reference import EXAMPLES, episodic_problem

PROBLEM, ETD = episodic_problem(), tdjax.ETD(schedules.harmonic(2, 50), 0.5)
_RNG = np.random.default_rng(0)


def garnet(states, features):
    matrix = np.random.default_rng(0).normal(size=(states, features)) / np.sqrt(features)
    return tdjax.problems.garnet(states=states, seed=0).replace(features=matrix)


def study(problem, learner, record="weights", **options):
    # 37 seeds fill one warp and part of another.
    defaults = {"seeds": 37, "steps": 120, "at": [60, 120], "record": record, "progress": False}
    return functools.partial(tdjax.simulate, problem, learner, **defaults | options)


def in_pieces(case):
    """The same study, cut into several batches, chunks and launches."""

    def run(**options):
        with (
            mock.patch.object(in_memory, "BATCH_BYTES", 2**14),
            mock.patch.dict(driver._FIRST_SPEED, fused=1e5, xla=1e5),
            mock.patch.object(runner.GpuRunner, "record_bytes", 2**15),
            mock.patch.object(runner, "_PIECE_BYTES", 2**10),
        ):
            return case(**options)

    return run


def on_lanes(case, lanes):
    """The same study, with each run on this many threads of a GPU however short its vectors."""

    def run(**options):
        with mock.patch.object(self_check, "layouts", lambda *_: [Layout(lanes, True)]):
            return case(**options)

    return run


def _replayed(**options):
    paths = tdjax.sample(PROBLEM, seeds=5, steps=120)
    return tdjax.replay(PROBLEM, ETD, paths, record="weights", **options)


def _tiny_steps(**options):
    """Each update is far below a float32 weight's last bit, so only a compensated sum moves."""
    problem = PROBLEM.replace(initial_weights=np.ones(4))
    runs = study(problem, tdjax.TD(2e-8), seeds=3, steps=20_000, at=[20_000])(**options)
    return runs.assign(weights=runs.weights - 1)


def _in_jit(dtype, engine):
    """`run` over step sizes and keys, in a function that has 64-bit types only if it needs them."""

    def one(step_size, key):
        learner, options = tdjax.ETD(step_size, 0.5), {"record": "weights", "at": [3, 30]}
        state, curves = tdjax.run(problem, learner, key, 50, engine=engine, **options)
        return state.weights, curves["weights"]

    problem = garnet(9, 10)
    with jax.enable_x64(dtype == "float64"):
        grid = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))
        last, curves = grid(jnp.array([0.01, 0.1]), jax.random.split(jax.random.key(0), 37))
        dims = "step_size", "seed", "step", "feature"
        return xr.Dataset(
            {"last": (dims[:2] + dims[3:], np.array(last)), "curves": (dims, np.array(curves))}
        )


def _tabular(**options):
    problem = tdjax.problems.garnet(states=4096, seed=0)
    problem = problem.replace(features=tdjax.features.tabular(4096))
    return study(problem, tdjax.TD(0.1), seeds=5)(**options)


def _middle(state):
    return long_sort(state.weights)[1]


UNLOWERED = ["weights", {"middle": _middle}]
_ERRORS = ["weight_norm", "value_error", "projected_bellman_error", "distance_to_limit"]
_RECORDS = [*_ERRORS, "distance_to_fixed_points", "followon", "emphasis", "trace"]
_RECORDS += [records.mean("value_error"), records.mean("weights"), records.max("weight_norm")]
_STEPS, _MATRICES = Sweep([0.01, 0.02, 0.04]), Sweep(_RNG.normal(size=(5, 6, 4)) / 2)
_SWEPT = PROBLEM.replace(features=_MATRICES), tdjax.ETD(_STEPS, 0.5)
_COSINE = optax.warmup_cosine_decay_schedule(0, 0.05, 5, 100)

LEARNERS = {
    name: study(PROBLEM, example.learner(schedules.harmonic(2, 50)), example.records)
    for name, example in EXAMPLES.items()
}
STUDIES = {
    "records": study(PROBLEM, ETD, _RECORDS, at=None),
    "errors of C and b": study(PROBLEM, tdjax.ELSTD(trace_decay=0.5), ["C_error", "b_error"]),
    "a record left to XLA": in_pieces(study(PROBLEM, ETD, UNLOWERED, seeds=150)),
    "divergence": study(PROBLEM, tdjax.TD(Sweep([0.02, 1e30])), "followon"),
    "matrices and step sizes": study(*_SWEPT),
    "problems": study(Sweep([episodic_problem(seed) for seed in range(3)]), ETD, seeds=1),
    "batches and chunks": in_pieces(study(*_SWEPT, seeds=70, at=range(0, 121, 3))),
    "many runs": study(PROBLEM, ETD, seeds=2**15 + 3, steps=10, at=[10]),
    "no steps": study(PROBLEM, ETD, steps=0, at=[0]),
    "a power law": study(PROBLEM, tdjax.ETD(schedules.power(0.3, 5, 0.7))),
    "an optax schedule": study(PROBLEM, tdjax.TD(_COSINE)),
    "1 feature": study(garnet(9, 1), ETD),
    "7 features": study(garnet(9, 7), ETD),
    "a large table": study(garnet(600, 17), ETD),
    "100 features": in_pieces(study(garnet(30, 100), ETD, ["weights", "value_error"])),
    "a mean error, 40 features": study(garnet(50, 40), ETD, "mean_value_error"),
    "LSTD, 19 features": study(garnet(30, 19), tdjax.LSTD(), ["C", "b"]),
    "tiny steps": _tiny_steps,
    "sample": functools.partial(tdjax.sample, PROBLEM, seeds=37, steps=50),
    "replay": _replayed,
    "independent sampling": study(garnet(30, 12).replace(sampling="iid"), tdjax.TD(0.1)),
    "a cart-pole": study(tdjax.environments.cart_pole(), tdjax.TD(1e-3, 0.5)),
    "Mountain Car's tiles": study(tdjax.environments.mountain_car(), tdjax.TD(0.01), seeds=5),
    "tiles with traces": study(tdjax.environments.mountain_car(), tdjax.TD(0.01, 0.9), seeds=5),
    "run under jit and vmap": _in_jit,
    "4,096 sparse features": _tabular,
    "records, 40 features": study(garnet(50, 40), ETD, _RECORDS),
    "sweeps, 20 features": study(garnet(30, 20), tdjax.TDC(_STEPS, Sweep([0.0, 0.9]))),
    "1,024 features": study(garnet(40, 1024), ETD, ["weights", "value_error"]),
    "ELSTD, 64 features": study(garnet(80, 64), tdjax.ELSTD(), ["C", "b"]),
    "summaries": study(
        PROBLEM, ETD, "value_error", seeds=2**16 + 9, steps=9, at=[4, 9], summary=True
    ),
}
CASES = LEARNERS | STUDIES

TOLERANCES = {"float64": 1e-9, "float32": 2e-3}


def difference(ours, theirs):
    """The largest difference between two datasets, relative to each variable's largest value."""
    worst = 0.0
    for name in theirs.data_vars:
        a, b = ours[name].values.astype(float), theirs[name].values.astype(float)
        finite = np.isfinite(b)
        if not np.array_equal(np.isfinite(a), finite):
            return np.inf
        scale = np.abs(b[finite]).max(initial=1e-100)
        worst = max(worst, np.abs(a[finite] - b[finite]).max(initial=0) / scale)
    return worst
