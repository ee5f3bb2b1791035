"""Steps taken in pairs give the bits of single ones."""

import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax.engines.fused import cpu
from tests.engines.fused.cases import assert_same, program_of, reference_steps, run_kernel

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def paired(monkeypatch):
    """Whether each kernel made since takes its steps in pairs."""
    found, two_steps = [], cpu.two_steps
    monkeypatch.setenv("TDJAX_CACHE_DIR", "")
    monkeypatch.setattr(cpu, "two_steps", lambda *a: found.append(two_steps(*a)) or found[-1])
    return found


def added(w, e, at):
    gain, e = 0.3 - w[at].sum(), 0.9 * e
    return (w + gain * e).at[at].add(gain), e.at[at].add(w[at] * 0.5)


def replaced(w, e, at):
    return (w + 0.1 * e).at[at].max(e[at]), (0.9 * e).at[at].set(1.0).at[at[0]].mul(w[5])


def dropped(w, e, at):
    return (w - 0.1 * e).at[at + 295].add(w[-1], mode="drop"), e


def summed(w, e, at):
    return (0.9 * w).at[at].add(e.sum()), (0.5 * e).at[at].add(0.01)


def reversed_(w, e, at):
    return (0.9 * w[::-1]).at[at].add(1.0), e


@pytest.mark.parametrize(
    "update, runs, pairs",
    [(added, 9, 1), (replaced, 1, 1), (dropped, 3, 1), (summed, 3, 0), (reversed_, 1, 0)],
)
def test_patches_that_overlap(update, runs, pairs, paired):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(runs, 300)), rng.integers(3, 8, (runs, 7, 3), np.int32)

    def init(w, _):
        return w, w / 3, jnp.uint32(0)

    def step(now, _, places):
        w, e, time = now
        return *update(w, e, places[time]), time + 1

    program = program_of(init, step, inputs)
    whole, _ = run_kernel(program, inputs, [7])
    assert list(map(bool, paired)) == [pairs]
    assert_same(whole, run_kernel(program, inputs, [1] * 7)[0])
    assert_same(whole, reference_steps(init, step, inputs, 7), 1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_trace_over_tiles(dtype, paired):
    coding = tdjax.features.tile_coding(8, 4, (-1.2, -0.07), (0.5, 0.07))
    job = tdjax.environments.mountain_car(coding, discount=0.95), tdjax.ETD(1e-3, 0.8)
    options = {"seeds": 3, "steps": 301, "record": ["weights", "trace"], "dtype": dtype}
    whole = tdjax.simulate(*job, at=[301], **options)
    assert list(map(bool, paired)) == [True]
    assert whole.equals(tdjax.simulate(*job, at=range(302), **options).sel(step=[301]))
    plain = tdjax.simulate(*job, at=[301], engine="xla", **options)
    np.testing.assert_allclose(whole.weights, plain.weights, atol=100 * np.finfo(dtype).eps)
