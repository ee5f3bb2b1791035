"""Results and checkpoints of environments, sparse features, independent sampling and keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import tdjax
from tdjax import Sweep, environments, records
from tdjax._base import packing
from tdjax.study.storage import serialize
from tdjax.study.storage.description import describe_problem, same
from tests.study import cases
from tests.study.cases import assert_same, run


class Drift:
    """A plain object, whose state holds a typed key."""

    initial_weights = np.zeros(2)

    def __init__(self, pull=0.5, values=(0, 1)):
        self.pull, self.evaluation = pull, environments.Evaluation(np.eye(2), values)

    def reset(self, key):
        return {"key": key, "x": jnp.ones(2)}

    def step(self, env):
        key, draw = jax.random.split(env["key"])
        x = self.pull * env["x"] + jax.random.uniform(draw, (2,))
        return {"key": key, "x": x}, tdjax.Transition(env["x"], x[0], 0.5, x)


class Jittered(NamedTuple):
    """A learner with a key of its own, and a dict for a state."""

    size: float

    def init(self, weights, key):
        return {"weights": weights, "key": key}

    def update(self, state, step):
        key, draw = jax.random.split(state["key"])
        change = self.size * jax.random.uniform(draw) * step.reward * step.features
        return {"weights": state["weights"] + change, "key": key}


@pytest.mark.slow
def test_ones_own_environment_and_learner_resume_rerun_and_combine(path, tmp_path, work):
    options = {"learner": Jittered(0.01), "problem": Drift(), "record": "value_error", "seeds": 4}
    run(checkpoint=path, **options, steps=20)
    work.take()
    resumed = run(checkpoint=path, **options, steps=50)
    assert work.take() == 4 * 30
    tdjax.save(resumed, saved := tmp_path / "result.nc")
    again = {"learner": Jittered(0.01), "problem": Drift()}
    assert_same(tdjax.rerun(saved, **again), resumed)
    both = tdjax.combine([saved, tdjax.rerun(saved, seeds=range(4, 8), **again)])
    assert list(both.seed) == list(range(8))
    with pytest.raises(ValueError, match=r"holds code of your own \(Drift\).*again as `problem`"):
        tdjax.restore(saved)
    for other in (Drift(pull=0.5 + 1e-8), Drift(values=(0, 2))):
        with pytest.raises(ValueError, match="problem is not the one"):
            tdjax.restore(saved, problem=other)
    with pytest.raises(ValueError, match="its `problem` differs"):
        run(checkpoint=path, **options | {"problem": Drift(pull=0.25)})


def through_bytes(tree):
    return packing.from_bytes(packing.to_bytes(tree))


OWN = {
    "mountain car": lambda x: environments.mountain_car(exploration=Sweep([0, x])),
    "cart-pole": lambda x: environments.cart_pole("imperfect", behavior_std=x),
    "value error": lambda x: records.mean(records.value_error(Sweep([[1, x, 0], [0, 0, 1]])), 5),
    "evaluation": lambda x: records.value_error(
        on=environments.Evaluation(sparse.csr_array(np.eye(2)), [0, x])
    ),
    "distance": lambda x: records.distance_to([x, 0]),
}


@pytest.mark.parametrize("name", OWN)
def test_tdjaxs_own_environments_and_records_come_back_whole(name):
    encoded = through_bytes(serialize.encode(OWN[name](0.5)))
    assert not list(serialize.users_own(encoded))
    assert same(serialize.encode(serialize.decode(encoded)), encoded)
    assert not same(serialize.encode(OWN[name](0.25)), encoded)


def test_sparse_features_stay_sparse_and_equal_their_dense_form():
    states = 50_000
    moves = sparse.eye_array(states, k=1) + sparse.eye_array(states, k=1 - states)
    options = {"discount": 0.5, "features": sparse.eye_array(states)}
    encoded = packing.to_bytes(describe_problem(tdjax.Problem.from_chain(moves, 1, **options)))
    restored = serialize.decode_problem(packing.from_bytes(encoded))
    assert len(encoded) < 100 * states and restored.features.nnz == states
    dense = cases.PROBLEM.features
    for scale, equal in [(1, True), (2, False)]:
        other = describe_problem(cases.problem(features=sparse.csr_array(scale * dense)))
        assert same(describe_problem(cases.PROBLEM), other) == equal


def test_sampling_is_a_part_of_the_problem():
    independent = through_bytes(describe_problem(cases.PROBLEM.replace(sampling="iid")))
    assert serialize.decode_problem(independent).sampling == "iid"
    assert not same(independent, describe_problem(cases.PROBLEM))
