"""Files that earlier versions wrote must load, rerun and resume to the numbers that those gave."""

import contextlib
import shutil
from pathlib import Path

import pytest
import xarray as xr

import tdjax
from tests.study.formats import studies

FILES = sorted(Path(studies.__file__).parent.glob("*/*.nc"))
# The files named for a dtype have every learner.
_MARKED = [pytest.param(p, marks=[pytest.mark.slow] * p.stem.startswith("float")) for p in FILES]
each_file = pytest.mark.parametrize("path", _MARKED, ids=lambda p: f"{p.parent.name}-{p.stem}")


def assert_as_stored(result, path):
    stored = tdjax.load(path)
    tolerance = 2e-4 if stored.attrs["dtype"] == "float32" else 1e-9
    assert set(result) == set(stored)
    for name in stored["learner"].values if "learner" in stored.dims else [None]:
        pair = [one if name is None else one.sel(learner=name) for one in (result, stored)]
        xr.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance)


@each_file
def test_results_rerun_and_checkpoints_resume(path, tmp_path, work):
    *_, options, own_code = studies.FORMATS[path.parent.name]()[path.stem]
    assert_as_stored(tdjax.rerun(path, progress=False, **own_code), path)
    whole = work.take()
    checkpoint = shutil.copy(path.with_suffix(".checkpoint"), tmp_path)
    redefined = (path.parent.name, path.stem) == ("1", "objective")
    with pytest.warns(match="goes on with that meaning") if redefined else contextlib.nullcontext():
        assert_as_stored(studies.simulate(path, studies.STEPS, checkpoint=checkpoint), path)
    seeds = options.get("seeds", 2)
    assert work.take() == whole - whole * 2 * studies.SAVED_AT // (seeds * studies.STEPS)


def test_a_learner_that_version_0_1_got_wrong_starts_again(tmp_path, work):
    stored = FILES[0].with_name("nearly_dependent.checkpoint")
    options = {"checkpoint": shutil.copy(stored, tmp_path)}
    with pytest.warns(match="LSTD starts again from step 0"):
        resumed = studies.nearly_dependent(studies.STEPS, **options)
    assert work.take() == 2 * (2 * studies.STEPS - studies.SAVED_AT)
    assert resumed.attrs["tdjax"] == f"0.1.0 | {tdjax.__version__}"
    xr.testing.assert_equal(studies.nearly_dependent(studies.STEPS, **options), resumed)
    assert work.take() == 0
    xr.testing.assert_allclose(resumed, studies.nearly_dependent(studies.STEPS), rtol=1e-5)
