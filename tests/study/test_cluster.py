"""Two real processes under jax.distributed, on the loopback interface."""

import contextlib
import signal
import socket
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import tdjax
from tdjax.study.storage import checkpoint, sqlite
from tests.study import cases
from tests.study.cases import assert_same, child, run, wait_for

LONG = {"seeds": 200, "steps": 200_000, "learner": cases.LEARNERS["ETD"]}
SHORT = {
    "odd": {"seeds": 17},
    "lone": {"seeds": 1},
    "large": {"seeds": 1000},
    "summary": {"seeds": 300, "summary": True, "memory": 3e6},
}


def join(port, rank, **options):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1 + int(rank))
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, **options)
    return int(rank)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def member(port, rank, folder):
    rank, folder = join(port, rank), Path(folder)
    work = cases.Work(pytest.MonkeyPatch())
    for name, options in SHORT.items():
        tdjax.save(run(**options).assign_attrs(updates=work.take()), folder / f"{name}{rank}.nc")
    tdjax.save(run(stream=folder / "stream.nc"), folder / f"stream{rank}.nc")
    run(steps=100, checkpoint=folder / "short")
    tdjax.save(run(seeds=20, checkpoint=folder / "short"), folder / f"extended{rank}.nc")
    tdjax.save(run(seeds=16 + rank, distributed=False), folder / f"apart{rank}.nc")
    with pytest.raises((ValueError, RuntimeError), match="differs from process 0 in `seeds`"):
        run(seeds=16 + rank)
    with pytest.raises((ValueError, RuntimeError), match="different study"):
        run(bound=3, checkpoint=folder / "short")
    with pytest.raises((ValueError, RuntimeError), match="`seeds` is 0"):
        run(seeds=rank)
    checkpoint._SAVING_SHARE, commit = np.inf, sqlite.Store.commit

    def reporting(self):
        commit(self)
        print("saved" if work.updates else "begun")

    sqlite.Store.commit = reporting
    work.take()
    run(checkpoint=folder / "long", checkpoint_every=1e-3, **LONG)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Let the two work, kill the second, and collect what the first says."""
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(child(member, port, r, folder)) for r in range(2))
        wait_for(first, "saved")
        second.kill()
        errors = first.communicate(timeout=60)[1]
    return folder, first.returncode, errors


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.slow
def test_each_takes_a_share_and_gets_the_whole(outcome, work, name):
    results = [tdjax.load(outcome[0] / f"{name}{rank}.nc") for rank in range(2)]
    expected = run(**SHORT[name])
    for result in results:
        assert_same(result, expected)
    assert sum(result.updates for result in results) == work.updates
    assert min(result.updates for result in results) >= work.updates / 3


@pytest.mark.parametrize("rank", range(2))
@pytest.mark.slow
def test_streams_checkpoints_and_separate_studies(outcome, rank):
    for name, seeds in [("stream", 16), ("extended", 20), ("apart", 16 + rank)]:
        assert_same(tdjax.load(outcome[0] / f"{name}{rank}.nc"), run(seeds=seeds))


@pytest.mark.slow
def test_the_survivor_fails_clearly_and_one_process_can_go_on(outcome, work):
    folder, status, errors = outcome
    assert status != 0 and "Process 0 of 2 has lost contact with another" in errors
    resumed = run(checkpoint=folder / "long", **LONG)
    assert 0 < work.take() < 2 * LONG["seeds"] * LONG["steps"]
    assert_same(resumed, run(**LONG))


def straggler(port, rank, folder):
    rank = join(port, rank, shutdown_timeout_seconds=1)
    tdjax.save(run(cases.LEARNERS["TD"]), Path(folder, f"{rank}.nc"))
    # JAX's handler takes this as notice of preemption. Without it, the process would die.
    signal.raise_signal(signal.SIGTERM)
    if rank == 0:
        time.sleep(2.5)
        with pytest.raises(RuntimeError, match="Process 1 .* ended without making this call"):
            run(cases.LEARNERS["TD"])


@pytest.mark.slow
def test_one_may_work_long_after_the_other_has_ended(tmp_path):
    port = free_port()
    with (
        child(straggler, port, 0, tmp_path) as first,
        child(straggler, port, 1, tmp_path) as second,
    ):
        for process in (first, second):
            errors = process.communicate(timeout=120)[1]
            assert process.returncode == 0, errors
