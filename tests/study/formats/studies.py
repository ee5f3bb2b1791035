"""The studies in the stored files. As a script, it writes their files for the tdjax in use."""

import sys
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from scipy import sparse

import tdjax
from tdjax import Problem, Sweep, records

SAVED_AT, STEPS = 20, 40
COMMON = {"seeds": 2, "progress": False}


def small():
    """Off-policy, with noisy rewards, and features that are dependent and far from orthogonal."""
    moves = [[[0.5, 0.5, 0], [0, 0, 1]], [[0, 0.25, 0.75], [1, 0, 0]], [[1, 0, 0], [0, 1, 0]]]
    return Problem.from_arrays(
        moves,
        [1, 0, -2],
        discount=0.75,
        features=[[1, 0.5, 1.5], [0.5, 0.5, 1], [0.25, 1, 1.25]],
        target=[[0.75, 0.25]] * 3,
        behavior=[[0.5, 0.5]] * 3,
        start=[1, 0, 0],
        reward_std=0.5,
        initial_weights=[1, 0, -0.5],
    )


def ring(states=300):
    """Tabular: a lazy walk round a ring."""
    stay = np.eye(states)
    moves = 0.5 * stay + 0.25 * np.roll(stay, 1, axis=1) + 0.25 * np.roll(stay, -1, axis=1)
    rewards = np.arange(states) % 4 - 1.5
    return Problem.from_chain(moves, rewards, discount=0.5, features=stay, start=stay[0])


def wide():
    """Dense features, and enough of them that version 0.2 carries images of the weights."""
    features = (np.arange(30)[:, None] * np.arange(1, 26) ** 2 % 31 - 15) / 64
    return ring(30).replace(features=features, initial_weights=None)


class State(NamedTuple):
    weights: object


class Mine:
    def init(self, weights):
        return State(weights)

    def update(self, state, step):
        change = step.discount * step.next_features - step.features
        error = step.reward + jnp.sum(change * state.weights)
        return State(state.weights + 0.0625 * error * step.features)


def scaled_trace(traces, step):
    return traces.trace * step.reward


def cubes(state):
    return jnp.sum(state.weights**3)


def own_code():
    """The learners that hold code which no file can."""
    return {
        "adam": tdjax.TD(optax.linear_schedule(0.1, 0.01, 30), 0.5, optimizer=optax.adam),
        "mine": Mine(),
        "TraceAverage": tdjax.TraceAverage(tdjax.ETD(0.0625, 0.5), scaled_trace),
    }


def learners():
    """With `own_code`, every learner and wrapper of version 0.1."""
    names = """ETD TreeBackup VTrace ABTD GTD2 ProximalGTD2 TDC HTD TDRC TrueOnlineTD TrueOnlineETD
    LSPE""".split()  # noqa: SIM905
    return {name: getattr(tdjax, name)(0.0625, 0.5) for name in names} | {
        "TD": tdjax.TD(tdjax.schedules.power(0.5, 8, 0.75)),
        "TruncatedETD": tdjax.TruncatedETD(0.0625, 0.5, length=3),
        "ResidualGradient": tdjax.ResidualGradient(0.0625),
        "LSTD": tdjax.LSTD(),
        "ELSTD": tdjax.ELSTD(trace_decay=0.5),
        "wrapped": tdjax.MatrixProduct(tdjax.Constrained(tdjax.TD(0.0625, 0.5), 1.0), start=3),
    }


def format_1():
    own = {"learner": own_code()}
    every = learners() | own_code()
    swept = tdjax.ETD(tdjax.schedules.harmonic(Sweep([1, 2]), 40), 0.5)
    reductions = [records.mean("value_error"), records.max("weights"), records.mean(cubes)]
    errors = ["distance_to_limit", "distance_to_fixed_points", "weight_norm", "followon"]
    objectives = {"TD": tdjax.TD(0.0625), "ETD": tdjax.ETD(0.0625, 0.5)}
    tabular = {"TD": tdjax.TD(0.25), "ETD": tdjax.ETD(0.125, 0.5)}
    single = {"dtype": "float32"}
    return {
        "float64": (small(), every, {"record": "weights"}, own),
        "float32": (small(), every, {"record": "weights", **single}, own),
        "records": (
            small(),
            swept,
            {"record": reductions + errors, **single},
            {"record": records.mean(cubes)},
        ),
        "objective": (small(), objectives, {"record": "projected_bellman_error"}, {}),
        "summary": (small(), swept, {"summary": True, "seeds": 9000}, {}),
        "tabular": (ring(), tabular, {}, {}),
        "wide": (wide(), objectives, {"record": records.mean("value_error")}, {}),
    }


def format_2():
    """The learners, records, problems and environments that version 0.2 added."""
    batched = tdjax.Thinned(tdjax.Batched(tdjax.GEMETD(0.0625), 3), 2)
    added = {
        "NStepTD": tdjax.Averaged(tdjax.NStepTD(0.0625, length=3), start=5),
        "GEMETD": batched,
        "PerturbedETD": tdjax.PerturbedETD(0.0625, 0.5, clip=1.5, perturbation=0.125),
        "TargetNetwork": tdjax.TargetNetwork(tdjax.TD(0.0625), 7),
    }
    walk = ring(30).replace(features=sparse.eye_array(30), discount=1, sampling="iid")
    errors = [records.mean(records.value_error(np.arange(30)), start=15), "weights"]
    pole = tdjax.environments.cart_pole()
    return {
        "learners": (small(), added, {"record": "weights", "dtype": "float32"}, {}),
        "differential": (walk, tdjax.DifferentialTD(0.25), {"record": errors}, {}),
        "environment": (pole, tdjax.TD(0.25, 0.5), {}, {}),
        "images": (wide(), tdjax.ETD(0.0625, 0.5), {"record": "mean_value_error"}, {}),
    }


FORMATS = {"1": format_1, "2": format_2}
"""Each gives studies by name: the problem, the learners, options, and what `rerun` needs."""


def nearly_dependent(steps, **options):
    """A study whose LSTD version 0.1 got wrong. Only its checkpoint is stored."""
    problem = small().replace(
        features=[[1, 1], [1, 1 + 2**-12], [1, 1 - 2**-12]], initial_weights=None
    )
    learners = {"TD": tdjax.TD(0.0625), "LSTD": tdjax.LSTD()}
    return tdjax.simulate(problem, learners, steps=steps, dtype="float32", **COMMON | options)


def simulate(path, steps, **changes):
    problem, learner, options, _ = FORMATS[path.parent.name]()[path.stem]
    at = range(0, steps + 1, 10)
    return tdjax.simulate(problem, learner, steps=steps, at=at, **COMMON | options | changes)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or FORMATS[folder.name]():
        path = folder / f"{name}.nc"
        # The states of many seeds would make a large file. The test adds the other seeds.
        simulate(path, SAVED_AT, seeds=2, checkpoint=path.with_suffix(".checkpoint"))
        tdjax.save(simulate(path, STEPS), path)
