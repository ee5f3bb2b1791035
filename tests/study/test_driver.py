"""Cutting time into chunks of about a second, on a clock that only the work moves."""

import io
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax.engines.choice import Choice
from tdjax.engines.jaxprs import work
from tdjax.study.batching import driver
from tdjax.study.batching.cluster import Team
from tdjax.study.batching.driver import Batch, Driver, progress_bar
from tests.engines.fused.cases import long_sort

AT = np.unique(np.geomspace(1, 10**5, 50).astype(int) - 1)


class Counting:
    """A runner whose runs count their steps, and whose steps and records take simulated time."""

    def __init__(self, step_seconds, record_seconds):
        self.costs, self.now = (step_seconds, record_seconds), 0.0

    def __call__(self, chunk):
        start = np.zeros(chunk.shape, int) if chunk.fresh else chunk.carry[0].copy()
        counts = start[..., None] + np.cumsum(chunk.lengths)
        chunk.outputs[0][..., : chunk.observed] = counts[..., : chunk.observed]
        if chunk.keep:
            chunk.carry[0][...] = counts[..., -1]
        self.now += 1e-4 + start.size * np.dot(self.costs, [chunk.lengths.sum(), chunk.observed])


@pytest.mark.parametrize("record_seconds", [0, 1e-6, 3e-4, 0.02])
@pytest.mark.parametrize("step_seconds", [1e-8, 1e-6])
def test_pauses_are_about_a_second_apart(monkeypatch, step_seconds, record_seconds):
    runner, shape = Counting(step_seconds, record_seconds), (3, 400)
    monkeypatch.setattr(driver.time, "perf_counter", lambda: runner.now)
    # The estimates of the work are half of the truth.
    works = step_seconds * 1e10, record_seconds * driver._FIRST_RECORD_SPEED / 2
    outputs = [np.full((*shape, len(AT)), -1)]
    batch = Batch((slice(0, 3), slice(0, 400)), [np.empty(shape, int)], outputs)
    times, choice = [0.0], Choice(runner, "fused", "", 16, 1, *works)
    for _ in Driver(AT, Team(), progress_bar(1, False), 10, keep=True).advance(choice, batch):
        times.append(runner.now)
        # A checkpoint takes every record up to the batch's step to be there.
        if not batch.fresh:
            assert batch.done == np.searchsorted(AT, batch.step, side="right")
            assert (batch.carry[0] == batch.step).all()
    assert (outputs[0] == AT).all()
    assert np.diff(times).max() < 4
    assert len(times) < 3 * runner.now + (2 * len(AT) if record_seconds > 1e-4 else 10)
    assert runner.now < 1.05 * 1200 * (step_seconds * AT[-1] + record_seconds * len(AT))


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_records_taken_a_few_runs_at_a_time_are_the_same(monkeypatch, engine):
    def ordered(state):
        return long_sort(state.weights)

    arguments = tdjax.problems.baird(), tdjax.TD(0.01)
    options = {"seeds": 4, "steps": 9, "at": [0, 1, 9], "record": ordered, "engine": engine}
    whole = tdjax.simulate(*arguments, **options)
    monkeypatch.setattr(driver, "_LONGEST_RECORD_SECONDS", 0)
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 1e-12)
    np.testing.assert_allclose(tdjax.simulate(*arguments, **options).ordered, whole.ordered, 1e-14)


def test_work_counts_factorisations_products_and_loops():
    def of(function):
        return work(jax.make_jaxpr(function)(np.ones((50, 50), np.float32)))

    assert of(jnp.negative) == 50**2 and of(lambda a: a @ a) == 50**3
    assert of(jnp.linalg.svd) > 10 * 50**3
    assert of(lambda a: jax.lax.scan(lambda c, _: (-c, None), a, length=700)) >= 700 * 50**2


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream, drawn", [(io.StringIO, False), (Terminal, True)])
def test_the_bar_is_not_written_to_a_log(monkeypatch, stream, drawn):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress_bar(100, True) as bar:
        bar.refresh()
        Driver(AT, Team(), bar, 1, keep=True).resumed(Batch((slice(0, 1),), [], [], step=5))
    assert bool(sys.stderr.getvalue()) == drawn


def test_resumed_work_stays_out_of_the_rate(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress_bar(10_000, True) as bar:
        clock = itertools.repeat(bar.start_t + 5)
        bar._time = lambda: next(clock)
        Driver(AT, Team(), bar, 1, keep=True).resumed(Batch((slice(0, 10),), [], [], step=900))
        bar.update(100)
        assert bar.n == 9100 and bar.format_dict["rate"] == pytest.approx(20)
