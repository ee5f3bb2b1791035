"""What the XLA engine keeps on its device, and what it leaves out of its loop."""

import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax.engines import extend, xla
from tdjax.engines.program import trace
from tdjax.engines.runner import Chunk, Resident
from tests.engines.gpu.cases import garnet, study


@pytest.mark.parametrize("blocks", [{}, {"cpu": 4}])
def test_the_state_reaches_the_host_only_when_fetched(x64, monkeypatch, blocks):
    monkeypatch.setattr(xla, "_BLOCK_STEPS", blocks)
    inputs = [np.array([[1.0], [2.0]]), np.array([[1.0, 10, 100]])]
    program = trace(
        lambda _: {"sum": jnp.zeros(()), "unread": jnp.zeros(70)},
        lambda by, now: {"sum": now["sum"] + by[0], "unread": jnp.full(70, now["sum"] * by[1])},
        lambda _, now: {"last": now["unread"][0]},
        [array[0, 0] for array in inputs],
    )
    assert xla._unread(program) == [False, True]
    carry, last = [np.full((2, 3), np.nan), np.full((2, 3, 70), np.nan)], np.zeros((2, 3, 4))
    window, resident = (slice(0, 2), slice(0, 3)), Resident()
    whole = Chunk(window, carry, [last], np.array([1, 0, 9, 2]), 4, True, True, resident)
    runner = xla.XlaRunner(program, inputs, 2)
    runner(whole.segments(0, 2))
    runner(whole.segments(2, 4))
    assert np.isnan(carry[0]).all()
    resident.fetch(carry=True)
    np.testing.assert_array_equal(carry[0], np.broadcast_to(12 * inputs[0], (2, 3)))
    np.testing.assert_array_equal(last, (inputs[0] * inputs[1])[..., None] * [0, 0, 9, 11])


@pytest.mark.parametrize("features, decay", [(12, 0.5), (100, 0.0)])
def test_where_the_chunks_end_changes_no_bit(monkeypatch, features, decay):
    monkeypatch.setattr(xla, "_BLOCK_STEPS", {"cpu": 8})
    case = study(garnet(9, features), tdjax.ETD(0.01, decay), engine="xla")
    whole, stepwise = (case(at=at).weights.sel(step=120) for at in ([120], range(121)))
    np.testing.assert_array_equal(whole, stepwise)


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setattr(extend, "_LOOP_OPTIONS", {"xla_no_such_option": ""})
    assert extend.loop_options.__wrapped__() == {}


def test_a_failed_copy_is_raised():
    resident = Resident()
    resident.copy_later("a runner", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        resident.fetch(carry=False)
