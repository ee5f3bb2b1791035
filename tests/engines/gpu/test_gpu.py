"""Studies on emulated GPUs: what stays on the device, what is checked, and what falls back."""

import functools
import os
import pathlib
import re
import shutil
import subprocess
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tdjax.engines import choice
from tdjax.engines.fused.gpu import self_check
from tdjax.engines.fused.gpu.driver import GpuError
from tdjax.study.batching import driver
from tests.engines.gpu.cases import CASES, ETD, PROBLEM, UNLOWERED, difference, garnet, study
from tests.engines.gpu.emulator import EmulatedGpu, emulated, emulated_gpus

SMALL = study(garnet(7, 8), ETD, seeds=300)


def test_two_gpus_give_what_one_does_with_a_record_left_to_xla():
    case = CASES["a record left to XLA"]
    found, first, second = emulated(case, 2)
    assert len(first.launches) == len(second.launches) > 0
    assert "`sort`" in found.engine_reason
    weights = emulated(study(PROBLEM, ETD, seeds=150))[0].weights
    np.testing.assert_array_equal(found.weights, weights)
    np.testing.assert_array_equal(found.middle, np.sort(weights)[..., 1])


def test_a_record_that_xla_takes_straight_from_the_state_is_not_overwritten():
    found, _ = emulated(study(PROBLEM, ETD, UNLOWERED, seeds=50))
    np.testing.assert_array_equal(found.middle, np.sort(found.weights)[..., 1])


def test_only_the_records_leave_the_device(monkeypatch):
    whole, once = emulated(SMALL)
    monkeypatch.setitem(driver._FIRST_SPEED, "fused", 1e3)
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 1e-9)
    found, gpu = emulated(SMALL)
    np.testing.assert_array_equal(found.weights, whole.weights)
    assert len(gpu.launches) == 120
    assert gpu.downloaded == once.downloaded == 300 * 2 * (8 * 8 + 1)
    # Each launch is told its segments' lengths, and the tables go once.
    assert gpu.uploaded <= once.uploaded + 120 * 16


def test_a_checkpoint_fetches_the_state_from_the_device(tmp_path):
    case = functools.partial(SMALL, checkpoint=tmp_path / "saved")
    emulated(case, steps=60, at=[60])
    resumed, gpu = emulated(case)
    np.testing.assert_array_equal(resumed.weights, emulated(SMALL)[0].weights)
    assert gpu.uploaded > 300 * 2 * 8 * 8


def test_summaries_are_handed_the_records_on_the_device(monkeypatch):
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 1e-9)
    found, gpu = emulated(SMALL, summary=True)
    assert gpu.launches and not gpu.downloaded
    assert difference(found, SMALL(summary=True)) < 1e-12


class Faulty(EmulatedGpu):
    """Spoils the kernels whose IR matches a pattern."""

    def __init__(self, pattern, fault):
        super().__init__()
        self.pattern, self.fault, self.lost = pattern, fault, False

    def spoiled(self, text):
        if self.fault == "shuffle":
            return re.sub(r"(shfl.sync.bfly.i32\(.*), i32 1,", r"\1, i32 2,", text)
        # The first division is in the unrolled loop, which only a stretch of five steps enters.
        return text.replace("fdiv", "fmul", 1) if self.fault == "divide" else text

    def load(self, text):
        if self.fault == "load":
            raise GpuError("CUDA_ERROR_INVALID_PTX")
        super().load(self.spoiled(text) if re.search(self.pattern, text) else text)

    def launch(self, launch, stream=None):
        if re.search(self.pattern, launch.text):
            self.lost = self.fault == "crash"
            if self.fault == "launch":
                raise GpuError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
            launch = launch._replace(text=self.spoiled(launch.text))
        super().launch(launch)

    def wait(self):
        if self.lost:
            raise GpuError("CUDA_ERROR_ILLEGAL_ADDRESS")


@pytest.mark.parametrize(
    "pattern, fault, engine, outcome, cause",
    [
        ("shfl", "shuffle", "fused", "one run on each GPU thread \\(", "differs from the CPU's"),
        ("shfl", "launch", "fused", "one run on each GPU thread \\(", "OUT_OF_RESOURCES"),
        ("urem i64 %v\\d+, 4", "divide", "fused", "threads, one step at a time \\(", "differs"),
        ("", "load", "xla", "the GPU cannot run the kernel", "INVALID_PTX"),
        ("", "crash", "fused", "it runs on the CPU", "ILLEGAL_ADDRESS"),
    ],
)
def test_a_kernel_that_fails_its_check_gives_way(pattern, fault, engine, outcome, cause):
    with (
        emulated_gpus(kind=lambda: Faulty(pattern, fault)),
        pytest.warns(RuntimeWarning, match=cause),
    ):
        found = SMALL()
    assert found.engine == engine and cause in found.engine_reason
    assert re.search(outcome, found.engine_reason)
    assert difference(found, SMALL()) < 1e-12


def test_fused_is_refused_if_no_kernel_passes():
    with (
        emulated_gpus(kind=lambda: Faulty("", "load")),
        pytest.warns(RuntimeWarning),
        pytest.raises(ValueError, match='`engine` is "fused", but .*INVALID_PTX'),
    ):
        SMALL(engine="fused")


def test_a_sound_kernel_is_checked_once():
    with emulated_gpus() as (gpu,):
        assert SMALL().engine_reason.endswith("each run on 2 GPU threads")
        first = len(gpu.launches)
        SMALL()
    assert (first, len(gpu.launches)) == (3, 4)


def test_the_check_allows_rounding_and_overflow_and_nothing_else():
    weights = np.array([[1, 2], [1e-9, 2e-9], [np.inf, 1e30]], np.float32)
    wanted = [weights, weights * np.float32(1e-8), np.arange(3)]

    def changed(number, where, value):
        found = [array.copy() for array in wanted]
        found[number][where] = value
        return self_check.differing(found, wanted, runs=3)

    assert changed(0, (0, 0), 1.0001) is changed(1, 0, -3e-8) is changed(0, 2, np.nan) is None
    assert changed(0, (0, 0), 1.1) == changed(0, (1, 0), 2e-9) == changed(0, (0, 1), np.nan) == 0
    assert changed(2, 1, 0) == 2


def test_small_jobs_go_to_the_cpu_unless_the_gpu_is_asked_for(monkeypatch):
    found, gpu = emulated(SMALL, engine="auto", seeds=30)
    assert found.engine == "fused" and not gpu.loaded
    assert "on the CPU, since 30 runs of this size are too few" in found.engine_reason
    assert emulated(SMALL, engine="fused", seeds=30)[1].launches
    with jax.default_device("cpu"):
        assert emulated(SMALL, engine="auto", seeds=30)[1].launches
    monkeypatch.setattr(choice, "_FEW_NUMBERS", 30 * 16)
    assert emulated(SMALL, engine="auto", seeds=30)[1].launches


def test_what_is_too_large_for_a_warp_goes_to_xla_and_says_why():
    case, reason = study(garnet(3, 20_000), ETD), "state takes 10,0.. bytes.*at most 8,192"
    found, _ = emulated(case, engine="auto", steps=0, at=[0])
    assert found.engine == "xla" and re.search(reason, found.engine_reason)
    with pytest.raises(ValueError, match=f"`engine`.*{reason}"):
        emulated(case)
    record = {"tiled": lambda state: jnp.tile(state.weights, 300)}
    found, _ = emulated(SMALL, record=record)
    assert found.engine == "fused" and "record takes 9,601 bytes" in found.engine_reason
    np.testing.assert_array_equal(found.tiled, np.tile(emulated(SMALL)[0].weights, 300))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_run_launches_the_kernel_on_xlas_buffers(dtype):
    case = CASES["run under jit and vmap"]
    found, gpu = emulated(case, dtype=dtype, checked=True)
    assert gpu.streams == {None, 7}
    assert difference(found, case(dtype=dtype, engine="xla")) < 1e-4


def test_other_accelerators_old_gpus_and_missing_bindings_are_explained(monkeypatch):
    client = types.SimpleNamespace(platform_version="rocm 60000")
    device = mock.Mock(platform="gpu", client=client, device_kind="AMD Instinct")
    monkeypatch.setattr(choice, "local_devices", lambda: [device])
    with pytest.raises(ValueError, match="AMD Instinct, is not a CPU or an NVIDIA GPU"):
        SMALL(engine="fused")
    client.platform_version = "cuda 13000"
    device.compute_capability = "6.1"
    with pytest.raises(ValueError, match="compute capability 6.1, and 7.0 is needed"):
        SMALL(engine="fused")
    device.compute_capability = "10.0"
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ValueError, match='extra "cuda"'):
        SMALL(engine="fused")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.slow
def test_the_driver_is_called_rightly_through_nvidias_bindings(tmp_path):
    here, library = pathlib.Path(__file__).parent, tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, here / "mock_driver.c"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    command = [sys.executable, "-m", "tests.engines.gpu.mock_driver", library]
    subprocess.run(command, cwd=here.parents[2], env=environment, check=True)
