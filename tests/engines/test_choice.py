"""Falling back to XLA."""

import functools

import numpy as np
import pytest

import tdjax
from tdjax.engines import choice
from tdjax.engines.fused import cpu

CASE = functools.partial(
    tdjax.simulate, tdjax.problems.baird(), tdjax.TD(0.01), seeds=4, steps=9, record="weights"
)


@pytest.mark.parametrize("error", [KeyError("out_dtype"), RuntimeError("LLVM IR parsing error")])
def test_any_failure_to_compile_falls_back_with_the_reason(monkeypatch, error):
    def broken(*_):
        raise error

    monkeypatch.setattr(choice, "CpuRunner", broken)
    runs = CASE()
    assert runs.engine == "xla" and f"{type(error).__name__}: {error}" in runs.engine_reason
    np.testing.assert_array_equal(runs.weights, CASE(engine="xla").weights)
    with pytest.raises(ValueError, match='`engine` is "fused", but the kernel failed') as raised:
        CASE(engine="fused")
    assert raised.value.__cause__ is error


def test_a_bad_environment_variable_is_not_a_reason_to_fall_back(monkeypatch):
    monkeypatch.setenv("TDJAX_THREADS", "many")
    with pytest.raises(ValueError, match="TDJAX_THREADS"):
        CASE()


def test_xla_takes_the_records_that_multiply_by_a_large_matrix():
    features = np.random.default_rng(0).normal(size=(401, 370)) / 20
    problem = tdjax.problems.random_walk(401).replace(
        features=features, initial_weights=features[0]
    )
    options = {"steps": 30, "at": [0, 7, 30], "record": ["value_error", "weights"]}
    many = tdjax.simulate(problem, tdjax.TD(0.1), seeds=16, **options)
    assert many.engine == "fused" and "large matrix" in many.engine_reason
    few = tdjax.simulate(problem, tdjax.TD(0.1), seeds=3, **options)
    assert "XLA" not in few.engine_reason
    np.testing.assert_allclose(many.value_error[:3], few.value_error, rtol=1e-12)


@pytest.mark.parametrize(("learner", "unrolled"), [(tdjax.LSTD(), False), (tdjax.LSPE(), True)])
def test_a_solve_for_twelve_weights_is_not_unrolled(learner, unrolled, monkeypatch):
    plans, write_kernel = [], cpu.write_kernel
    monkeypatch.setenv("TDJAX_CACHE_DIR", "")
    monkeypatch.setattr(cpu, "write_kernel", lambda *a: plans.append(a[1]) or write_kernel(*a))
    problem = tdjax.problems.garnet(13, features=12)
    assert tdjax.simulate(problem, learner, seeds=16, steps=5).engine == "fused"
    assert [plan.limit >= 12 for plan in plans] == [unrolled]
