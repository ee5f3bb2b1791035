import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tdjax
from tdjax._base import packing
from tdjax.study.storage import user_code
from tdjax.study.storage.description import describe_learner, same
from tests.study import cases
from tests.study.cases import assert_same, child, run


class State(NamedTuple):
    weights: object


class Mine:
    def __init__(self, rate):
        self.rate = rate

    def init(self, weights):
        return State(weights)

    def update(self, state, step):
        error = step.reward + (step.discount * step.next_features - step.features) @ state.weights
        return State(state.weights + self.rate * error * step.features)


KINDS = {
    "closure": lambda x: tdjax.TD(lambda t: x / (10 + t)),
    "late drop": lambda x: tdjax.TD(optax.piecewise_constant_schedule(0.1, {10**7 * x: 0.5})),
    "optimizer": lambda x: tdjax.TD(0.1, optimizer=optax.rmsprop(1.0, decay=x / 10)),
    "learner": lambda x: tdjax.Constrained(Mine(x / 100), 5.0),
    "average": lambda x: tdjax.TraceAverage(tdjax.TD(0.1), lambda traces, _: x * traces.trace),
}


def described(kind, x):
    return describe_learner(cases.PROBLEM, KINDS[kind](x))


def print_descriptions(path):
    with open(path, "wb") as file:
        file.write(packing.to_bytes({kind: described(kind, 1.0) for kind in KINDS}))


@pytest.fixture(scope="module")
def from_another_process(tmp_path_factory):
    path = tmp_path_factory.mktemp("fingerprints") / "described"
    with child(print_descriptions, path) as process:
        assert process.wait() == 0, process.stderr.read()
    return packing.from_bytes(path.read_bytes())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_fingerprints_last_across_processes_and_see_changes(kind, from_another_process):
    stored, equal = from_another_process[kind], described(kind, 1.0)
    assert same(stored, equal) and not same(stored, described(kind, 1 + 1e-6))
    # Under another JAX the operations differ, and behaviour decides.
    text, buffer = packing.pack(stored)
    text = text.replace('"jax": "', '"jax": "9').replace('"code": "', '"code": "9')
    stored = packing.unpack(text, buffer)
    assert same(stored, equal) and not same(stored, described(kind, 2.0))


class Holding(NamedTuple):
    held: object

    def init(self, weights):
        return State(weights)

    def update(self, state, step):
        return State(state.weights + step.reward * step.features)


@pytest.mark.parametrize(
    "make", [jax.random.key, lambda x: jnp.full(40, x * 1j), lambda x: jnp.full(40, x, "bfloat16")]
)
def test_a_learner_may_hold_any_dtype(make):
    stored, equal, other = (describe_learner(cases.PROBLEM, Holding(make(x))) for x in (1, 1, 2))
    stored = packing.from_bytes(packing.to_bytes(stored))
    assert same(stored, equal) and not same(stored, other)


class ByState(NamedTuple):
    sizes: object
    in_python: bool
    init = Holding.init

    def update(self, state, step):
        sizes = self.sizes
        sizes = np.float64(sizes.max()) * sizes if self.in_python else sizes.at[0].set(1)
        return State(state.weights + sizes[step.state] * step.features)


@pytest.mark.parametrize("in_python", [False, True])
def test_fields_may_be_read_as_jax_arrays_or_in_python(in_python):
    learners = (ByState(np.array([1, x, 1]), in_python) for x in (0.5, 0.5, 0.25))
    stored, equal, other = (describe_learner(cases.PROBLEM, one)["fingerprint"] for one in learners)
    assert user_code.match(stored, equal) and not user_code.match(stored, other)


def test_a_learner_may_hold_a_key():
    assert_same(run(Holding(jax.random.key(0))), run(Holding(0)))


def test_code_of_ones_own_must_be_passed_again(path):
    def record(power):
        return {"error": "value_error", "mine": lambda state: jnp.sum(state.weights**power)}

    learners = {"TD": cases.LEARNERS["TD"], "mine": Mine(0.1)}
    result = run(learners, record=record(2))
    tdjax.save(pickle.loads(pickle.dumps(result)), path)
    again = {"learner": {"mine": Mine(0.1)}, "record": record(2)}
    assert_same(tdjax.rerun(path, **again), result)
    for change, message in [
        ({"learner": None}, r"learner 'mine' holds code of your own \(Mine\)"),
        ({"record": None}, "record 'mine' holds code of your own.*again as `record`"),
        ({"learner": {"mine": Mine(0.2)}}, "learner 'mine' is not the one"),
        ({"record": record(4)}, "record 'mine' is not the one"),
        ({"learner": {"main": Mine(0.1)}}, "`learner` has 'main'"),
        ({"learner": Mine(0.1)}, "must be a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            tdjax.rerun(path, **again | change)


def test_code_that_changed_after_the_run_is_not_credited_with_it(path, tmp_path):
    learner = Mine(0.1)
    result = run(learner)
    run(learner, checkpoint=tmp_path / "checkpoint")
    learner.rate = 0.2
    with pytest.warns(UserWarning, match="has changed since"):
        tdjax.save(result, path)
    with pytest.raises(ValueError, match="not the one"):
        tdjax.rerun(path, learner=learner)
    with pytest.raises(ValueError, match="its `learner` differs"):
        run(learner, checkpoint=tmp_path / "checkpoint")


@pytest.mark.parametrize(
    "make, first, second",
    [
        (lambda x: lambda t: jnp.where(t == x, 0.0, 0.1), 11, 12),
        (lambda x: lambda t: 0.1 + 0 * jnp.minimum(t, 9).astype(x).astype(t.dtype), "f2", "i4"),
    ],
)
def test_a_change_that_no_probe_reaches_is_seen_in_the_code(make, first, second):
    learners = (tdjax.TD(make(x)) for x in (first, first, second))
    stored, equal, other = (describe_learner(cases.PROBLEM, one) for one in learners)
    assert same(stored, equal) and not same(stored, other)
