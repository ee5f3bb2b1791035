"""Sharing runs among devices."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from tdjax.engines.devices import shares, together
from tdjax.engines.runner import Chunk

ON_TWO_DEVICES = """
import functools, jax, numpy as np, tdjax
from tdjax.engines.xla import XlaRunner

used, call = set(), XlaRunner.__call__

def noting(runner, chunk):
    call(runner, chunk)
    used.update(*(array.devices() for array in runner.inputs))

XlaRunner.__call__ = noting
problem, learner = tdjax.problems.baird(), tdjax.TD(tdjax.Sweep([0.01, 0.02, 0.03]))
case = functools.partial(tdjax.simulate, problem, learner, seeds=10, steps=50, record="weights")
with jax.default_device(jax.devices()[1]):
    one = case(engine="xla")
assert used == {jax.devices()[1]}
two = case(engine="xla")
assert used == set(jax.devices()) and "2 devices" in two.engine_reason
np.testing.assert_allclose(two.weights, one.weights, rtol=1e-13)
np.testing.assert_allclose(case(engine="fused").weights, one.weights, rtol=1e-11)
"""


@pytest.mark.slow
def test_two_cpu_devices_give_what_one_does():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-W", "error", "-c", ON_TWO_DEVICES]
    subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], env=environment, check=True)


def counting(shape):
    window = tuple(slice(5, 5 + size) for size in shape)
    return Chunk(window, [np.zeros(shape)], [np.zeros((*shape, 1))], np.array([1]), 1, True, True)


@pytest.mark.parametrize(
    "shape, count, sizes",
    [
        ((7,), 2, [(3,), (4,)]),
        ((2,), 4, [(1,), (1,)]),
        ((1, 1), 2, [(1, 1)]),
        ((4, 6), 2, [(4, 3), (4, 3)]),
        ((6, 1), 2, [(3, 1), (3, 1)]),
        ((4, 3), 2, [(2, 3), (2, 3)]),
    ],
)
def test_shares_are_even_and_cover_each_run_once(shape, count, sizes):
    chunk, grid = counting(shape), np.random.default_rng(0).random((20,) * len(shape))
    assert [share.shape for share in shares(chunk, count)] == sizes

    def add(share):
        share.carry[0] += grid[share.window]
        share.outputs[0] += 1

    together([add] * count)(chunk)
    np.testing.assert_array_equal(chunk.carry[0], grid[chunk.window])
    np.testing.assert_array_equal(chunk.outputs[0], 1)


def test_a_failure_on_another_device_is_raised():
    with pytest.raises(ZeroDivisionError):
        together([lambda _: None, lambda _: 1 / 0])(counting((4,)))
