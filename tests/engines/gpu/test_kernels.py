"""The GPU's kernels: their threads run in lockstep on the CPU, and their PTX is assembled."""

import ctypes
import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import tdjax
from tdjax import Sweep
from tdjax.engines import choice
from tdjax.engines.fused.expressions import Unsupported
from tdjax.engines.fused.gpu import launch, layouts, ptx
from tdjax.engines.fused.gpu.layouts import Layout
from tdjax.engines.fused.gpu.runner import GpuRunner
from tdjax.engines.program import trace
from tdjax.engines.runner import Chunk, swept_axes
from tdjax.engines.xla import XlaRunner
from tests.engines.gpu.cases import CASES, ETD, TOLERANCES, difference, garnet, on_lanes, study
from tests.engines.gpu.emulator import (
    EmulatedGpu,
    assemble,
    emulated,
    emulated_gpus,
    find_ptxas,
    job_of,
)
from tests.engines.test_primitives import on_integers, on_reals

needs_ptxas = pytest.mark.skipif(
    sys.platform != "linux" and not find_ptxas(), reason="the extra `test` has ptxas on Linux"
)


@pytest.mark.parametrize(
    "name, dtype, lanes",
    [
        ("records", "float64", 1),
        pytest.param("batches and chunks", "float64", 1, marks=pytest.mark.slow),
        pytest.param("LSTD, 19 features", "float64", 8, marks=pytest.mark.slow),
        ("replay", "float64", 1),
        ("a large table", "float32", 4),
        pytest.param("tiny steps", "float32", 1, marks=pytest.mark.slow),
        ("100 features", "float64", 32),
        pytest.param("a mean error, 40 features", "float64", 8, marks=pytest.mark.slow),
        ("4,096 sparse features", "float64", 1),
    ],
)
def test_threads_agree_with_xla(name, dtype, lanes):
    found, gpu = emulated(CASES[name], dtype=dtype)
    assert str(Layout(lanes, True)) in found.engine_reason
    assert difference(found, CASES[name](dtype=dtype, engine="xla")) <= TOLERANCES[dtype]
    if find_ptxas():
        assert "for 'sm_80'" in assemble(gpu.launches[0].text, "sm_80")


@pytest.mark.parametrize("name", ["LSPE", "TruncatedETD"])
def test_learners_agree_with_xla_on_lanes(name):
    found, _ = emulated(on_lanes(CASES[name], 2))
    assert difference(found, CASES[name](engine="xla")) <= TOLERANCES["float64"]


def results(runner, program, shape, *chunks):
    """The carry and the outputs after some chunks, each given by its segments' lengths."""
    carry = [np.zeros((*shape, *a.shape), a.dtype) for a in program.carry]
    outputs = [np.zeros((*shape, 1, *a.shape), a.dtype) for a in program.outputs]
    window = tuple(slice(0, size) for size in shape)
    for number, steps in enumerate(chunks):
        runner(Chunk(window, carry, outputs, np.array([steps]), 1, number == 0, True))
    return [*carry, *outputs]


def on_layout(program, inputs, shape, layout, spoil=lambda text: text):
    kernel, gpu = (
        ptx.kernel_for(program, swept_axes(inputs, len(shape)), shape, layout),
        EmulatedGpu(),
    )
    kernel = kernel._replace(text=spoil(kernel.text))
    assert kernel.unobservable is None
    gpu.load(kernel.text)
    return GpuRunner(kernel, inputs, len(shape), gpu)


def tangle(size, runs=9):
    """A program that reads its long arrays in every way, and its inputs."""
    rng = np.random.default_rng(size)
    inputs = [rng.normal(size=(runs, size)), rng.normal(size=(1, size, size)) / size]

    def init(given):
        return {
            "v": given[0],
            "m": given[1] + given[0][None],
            "rows": jnp.zeros((3, size)),
            "at": 0,
        }

    def step(given, now):
        v, m, rows = now["v"], now["m"], now["rows"]
        mixed = (m @ v + v @ m) / size + given[1] @ v + v[::-1] + jnp.roll(v, 1) + rows.sum(axis=0)
        return {
            "v": mixed / jnp.abs(mixed).max() + v[now["at"]] / 9,
            "m": (m.T + jnp.outer(v, rows[1])) / 2 + jnp.diag(m)[None] / 9,
            "rows": rows.at[now["at"] % 3].set(v / 2),
            "at": jnp.argmax(v),
        }

    def observe(_, now):
        v = now["v"]
        return {"head": v[:-2], "count": (v > 0).sum(), "any": (v > 0.9).any(), "least": v.min()}

    return trace(init, step, observe, [array[0] for array in inputs]), inputs, (runs,)


@pytest.mark.parametrize("size, lanes", [(5, 2), (19, 16)])
def test_lanes_serve_every_kind_of_access(x64, monkeypatch, size, lanes):
    monkeypatch.setattr(launch, "_THREADS_TO_FILL", 1)
    program, inputs, shape = job = tangle(size)
    found = results(on_layout(*job, Layout(lanes, True)), program, shape, 3, 2)
    expected = results(XlaRunner(program, inputs, 1), program, shape, 5)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_parts_too_long_for_registers_are_looped_over(x64):
    inputs = [np.random.default_rng(0).normal(size=(3, 301))]
    program = trace(
        lambda given: given[0],
        lambda given, v: v[::-1] / jnp.sqrt(v @ v) + given[0] * jnp.arange(301),
        lambda _, v: {"v": v},
        [inputs[0][0]],
    )
    found = results(on_layout(program, inputs, (3,), Layout(4, True)), program, (3,), 1, 2)
    expected = results(XlaRunner(program, inputs, 1), program, (3,), 3)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-10)


def test_spare_threads_do_not_advance_the_last_run_twice(x64):
    inputs = [np.arange(8.0)[None]]
    program = trace(
        lambda by: by[0], lambda by, v: v + by[0], lambda _, v: {"v": v}, [inputs[0][0]]
    )
    found = results(on_layout(program, inputs, (3,), Layout(2, True)), program, (3,), 1, 1)
    np.testing.assert_array_equal(found[0], np.tile(3 * inputs[0], (3, 1)))


def test_each_run_has_its_own_scratch_memory():
    # Threads without shuffles run one after another here, so sharing it would change no result.
    class Watching(EmulatedGpu):
        def launch(self, launch, stream=None):
            super().launch(launch)
            _, start, size = map(int, launch.parameters[:3])
            self.used = {
                ctypes.string_at(start + run * size, size).count(0) > 0 for run in range(6)
            }

    with emulated_gpus(kind=Watching) as (gpu,):
        CASES["4,096 sparse features"](engine="fused", seeds=6)
    assert gpu.used == {True}


def test_the_emulator_shows_a_missing_barrier(x64):
    def spoil(text):
        return re.sub(r"call void @llvm.nvvm.bar.warp.sync.*", "", text)

    program, _, shape = job = tangle(5)
    right, wrong = (on_layout(*job, Layout(2, True), how) for how in (str, spoil))
    assert not np.allclose(*(results(runner, program, shape, 2)[3] for runner in (right, wrong)))


def test_running_ahead_changes_no_bit_wherever_the_chunks_end(x64):
    problem = garnet(9, 6).replace(reward_std=0.5)
    program, _, shape = job = job_of(study(problem, tdjax.ETD(tdjax.schedules.power(1, 9, 0.7))))
    ahead, plain = (on_layout(*job, Layout(2, pipelined)) for pipelined in (True, False))
    assert len(ahead.kernel.text) > 2 * len(plain.kernel.text)
    expected = results(plain, program, shape, 30)
    for chunks in [(30,), (0, 1, 4, 5, 0, 9, 11)]:
        for ours, theirs in zip(results(ahead, program, shape, *chunks), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@needs_ptxas
@pytest.mark.parametrize(
    "states, features, lanes",
    [
        (7, 8, (2, 1)),
        (64, 16, (4, 2)),
        (1000, 64, (16, 8)),
        (1000, 256, (32, 32)),
        (1000, 1024, (32, 32)),
    ],
)
@pytest.mark.slow
def test_the_state_stays_in_registers(x64, states, features, lanes):
    program, inputs, shape = job_of(study(garnet(states, features), ETD, "value_error"))
    program, _ = choice.for_kernel(program, 4096)
    chosen = [layouts.layouts(program, runs)[0] for runs in (4096, 65536)]
    assert chosen == [Layout(count, True) for count in lanes]
    for layout in set(chosen):
        text = ptx.kernel_for(program, swept_axes(inputs, 1), shape, layout).text
        assert "0 bytes stack frame, 0 bytes spill stores" in assemble(text, "sm_90")
        # The steps store nothing, read through the read-only cache, and never wait to divide.
        blocks = re.split(r"^\$L\w+:", ptx.to_ptx(text), flags=re.M)
        loop = max((block for block in blocks if "xor." in block), key=lambda b: b.count("fma."))
        assert "nc.v2.b64" in loop and "nc.v4.b32" in loop and "nc.b32" not in loop
        assert "st." not in loop and loop.count("ld.global") == loop.count("ld.global.nc")
        assert features == 1024 or not re.search(r"ld.global.*(div|rcp)\.", loop, re.S)


@pytest.mark.parametrize("learner", [tdjax.ELSTD(), tdjax.LSPE(0.1)])
def test_least_squares_fits_with_64_features(x64, learner):
    program, inputs, shape = job_of(study(garnet(70, 64), learner, "trace"))
    assert layouts.layouts(program, 10**6)[0] == Layout(32, True)
    kernel = ptx.kernel_for(program, swept_axes(inputs, 1), shape, Layout(32, True))
    assert kernel.shared_bytes and not kernel.scratch_bytes


def test_a_matrix_too_large_to_transpose_in_shared_memory_is_refused(x64):
    with pytest.raises(Unsupported, match="a step takes .* bytes of a warp's shared memory"):
        on_layout(*tangle(80), Layout(32, True))


@needs_ptxas
def test_every_operation_has_exact_gpu_instructions(x64):
    """LLVM ends the process on an operation that a GPU lacks, such as its own `pow`."""
    kinds = {"f4": on_reals, "f8": on_reals, "i4": on_integers, "u1": on_integers}
    kinds["i8"] = on_integers
    inputs = [np.ones(2, dtype) for dtype in kinds]

    def observe(given, _):
        results = (f(a[0], a[1]) for f, a in zip(kinds.values(), given, strict=True))
        return {f"{i} {name}": v for i, part in enumerate(results) for name, v in part.items()}

    program = trace(lambda _: jnp.zeros(()), lambda _, carry: carry, observe, inputs)
    kernel = ptx.kernel_for(program, (frozenset(),) * len(inputs), (1,), Layout(1, True))
    assert kernel.unobservable is None
    assert "for 'sm_90'" in assemble(kernel.text, "sm_90")
    assert not re.search(r"\.(approx|full|ftz)\b", ptx.to_ptx(kernel.text))


def test_step_sizes_vary_within_a_warp_and_matrices_do_not(x64, monkeypatch):
    monkeypatch.setattr(ptx, "_write", lambda thread, layout, plan, *_: plan.task_axes)
    problem = garnet(7, 2).replace(features=Sweep(np.ones((3, 7, 2))))
    program, inputs, _ = job_of(study(problem, tdjax.TD(Sweep([0.1, 0.2]))))
    assert ptx._make(program, Layout(1, True), True, swept_axes(inputs, 3), (True,) * 3) == (
        0,
        2,
        1,
    )
