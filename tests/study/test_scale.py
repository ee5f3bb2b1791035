import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tdjax
from tdjax.study.batching import windows
from tdjax.study.sinks import quantile_sketch, seed_statistics
from tests.study import cases
from tests.study.cases import LEARNERS, assert_same, run


def test_batches_change_no_number(work):
    whole = run(seeds=200, steps=20)
    assert len(work.chunks) == 2
    size = run(LEARNERS["ETD"], seeds=200, steps=20).nbytes
    work.chunks.clear()
    assert_same(
        run(LEARNERS["ETD"], seeds=200, steps=20, memory=1.2 * size),
        whole.sel(learner="ETD", drop=True),
    )
    assert len(work.chunks) > 3


def test_batches_change_only_the_rounding_of_xla(path):
    options = {"learner": LEARNERS["ETD"], "engine": "xla", "steps": 60, "seeds": 50}
    with run(stream=path, memory=4000, **options) as streamed:
        cases.assert_close(streamed, run(**options))


def test_seeds_beyond_one_cohort(monkeypatch, path):
    expected, drawn = run(seeds=50), tdjax.sample(cases.PROBLEM, seeds=50, steps=4)
    for module in ("plan.study", "batching.batches", "sample"):
        monkeypatch.setattr(f"tdjax.study.{module}.COHORT", 16)
    cases.assert_close(run(seeds=50), expected)
    cases.assert_close(run(seeds=50, checkpoint=path), expected)
    assert_same(tdjax.sample(cases.PROBLEM, seeds=50, steps=4), drawn)
    cases.assert_close(
        tdjax.replay(cases.PROBLEM, LEARNERS, drawn, record=cases.RECORD), run(seeds=50, steps=4)
    )


@pytest.mark.parametrize("memory", [None, 20_000, 400_000])
def test_a_stream_is_the_file_that_save_writes(path, memory):
    expected = run()
    with run(stream=path, memory=memory) as streamed:
        xr.testing.assert_identical(streamed, expected)
    assert_same(tdjax.rerun(path), expected)


def test_a_stream_of_sweeps_in_different_orders_and_of_other_dtypes(path):
    rates, decays = tdjax.Sweep([0.1, 0.2], name="a"), tdjax.Sweep([0, 0.3, 0.6], name="b")
    learners = {1: tdjax.TD(rates, decays), 2: tdjax.TD(decays, rates)}
    record = {"sign": lambda state: state.weights > 0, "three": lambda state: np.arange(3)}
    options = {"record": record, "steps": 5, "seeds": 3}
    with run(learners, stream=path, memory=3000, **options) as streamed:
        assert_same(streamed, run(learners, **options))


def test_streams_and_summaries_resume_and_extend(tmp_path, work):
    options = {"checkpoint": tmp_path / "checkpoint", "memory": 2e6}
    run(seeds=range(0, 200, 2), steps=100, summary=True, **options)
    work.take()
    with run(seeds=200, stream=tmp_path / "result.nc", **options) as streamed:
        summary = run(seeds=200, summary=True, **options)
        assert work.take() == 3 * (200 * 300 - 100 * 100)
        cases.assert_close(streamed, run(seeds=200))
    assert_same(summary, run(seeds=200, summary=True))


@pytest.mark.parametrize("memory", [None, 1.5e6])
def test_a_summary_is_what_the_records_give(path, memory):
    levels, options = [0, 0.1, 0.5, 0.99, 1], {"seeds": 150, "bound": 1.0}
    full, summary = run(**options), run(summary=levels, memory=memory, **options)
    for name in cases.RECORD:
        cases.assert_close(summary[f"{name}_mean"], full[name].mean("seed"))
        cases.assert_close(summary[f"{name}_variance"], full[name].var("seed", ddof=1))
        quantiles = full[name].quantile(levels, "seed", method="inverted_cdf", skipna=False)
        xr.testing.assert_equal(summary[f"{name}_quantile"].transpose(*quantiles.dims), quantiles)
    fraction = (full.diverged_at <= full.step).mean("seed").transpose(..., "step")
    assert ((fraction > 0) & (fraction < 1)).any()
    cases.assert_close(summary.diverged_fraction, fraction)
    assert (summary.runs == 150).all() and summary.rank_error == 0
    tdjax.save(summary, path)
    assert_same(tdjax.rerun(path), summary)


def sketched(values, levels, pieces, on_disk=False):
    one = quantile_sketch.Sketch(values.shape[:-1], values.shape[-1], on_disk)
    for piece in np.array_split(values, pieces, axis=-1):
        one.add(piece)
    return one.finish(np.array(levels))


@pytest.mark.parametrize("count", [4096, 8191, 8192, 70_001, 2**18])
def test_quantiles_are_within_their_stated_rank(count):
    rng, levels = np.random.default_rng(count), np.linspace(0, 1, 401)
    heavy = np.exp(30 * rng.normal(size=count))
    values = np.array([heavy, np.sort(heavy), rng.standard_cauchy(count), 1e9 + rng.random(count)])
    found = sketched(values, levels, 1)
    for row, quantiles in zip(np.sort(values), found["quantile"].T, strict=True):
        below, reached = (
            np.searchsorted(row, quantiles, side) / count for side in ("left", "right")
        )
        error = quantile_sketch.rank_error(count) + 1e-12
        assert np.all((below <= levels + error) & (reached >= levels - error))
        assert (quantiles[0], quantiles[-1]) == (row[0], row[-1])
    np.testing.assert_allclose(found["mean"], values.mean(axis=1), rtol=1e-11)
    np.testing.assert_allclose(found["variance"], values.var(axis=1, ddof=1), rtol=1e-6)
    np.testing.assert_equal(sketched(values, levels, 37), found)
    np.testing.assert_equal(sketched(values, levels, 5, on_disk=True), found)


@pytest.mark.usefixtures("x64")
def test_a_device_condenses_records_as_the_host_does(monkeypatch):
    values = np.random.default_rng(0).standard_cauchy((2, 7 * 2**14 + 100))
    values[1, [5, 20_000]] = np.inf, np.nan
    levels, sketch = np.linspace(0, 1, 101), quantile_sketch.Sketch((2,), values.shape[1])
    expected, on_host, condense = sketched(values, levels, 1), [], quantile_sketch._condense

    def counting(block, first):
        on_host.append(isinstance(block, np.ndarray))
        return condense(block, first)

    monkeypatch.setattr(quantile_sketch, "_condense", counting)
    for piece in np.split(values, [2**15, 2**16, 3 * 2**15], axis=1):
        sketch.add(jnp.asarray(piece.T), axis=0)
    found = sketch.finish(levels)
    assert on_host and not any(on_host)
    np.testing.assert_equal(found["quantile"], expected["quantile"])
    for name in ("mean", "variance"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-11)


def test_a_summary_takes_records_that_are_left_on_a_device(monkeypatch):
    options = {"learner": LEARNERS["ETD"], "seeds": 9000, "steps": 9, "at": [1, 5], "bound": 0.5}
    expected, take = run(summary=True, **options), seed_statistics._Summariser.take

    def from_device(sink, placement, outputs):
        take(sink, placement, list(map(jnp.asarray, outputs)))

    monkeypatch.setattr(seed_statistics._Summariser, "take", from_device)
    cases.assert_close(run(summary=True, **options), expected)
    late = run(**options).diverged_at.notnull().mean("seed")
    cases.assert_close(expected.final_diverged_fraction, late)
    assert (late > expected.diverged_fraction.sel(step=5)).any()


def test_a_summary_of_many_numbers_keeps_the_default_budget(monkeypatch):
    monkeypatch.setattr("tdjax.study.sinks.base.BATCH_BYTES", 12e6)
    options = {"learner": LEARNERS["TD"], "seeds": 10_000, "steps": 99, "summary": True}
    expected = run(memory=1e9, **options)
    tracemalloc.start()
    try:
        summary, peak = run(**options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12e6 < 8 * 300 * quantile_sketch.numbers_held(10_000)
    assert_same(summary, expected)


@pytest.mark.parametrize("copies", [1, 3000])
def test_overflowed_runs_count_as_large(copies):
    inf, nan = np.inf, np.nan
    rows = [[1, 2, 3, inf, inf], [inf] * 5, [1, 2, 3, 4, nan], [nan] * 5, [1e308] * 5, [0.1] * 5]
    found = sketched(np.repeat(rows, copies, axis=1), [0, 0.5, 1], 2)
    np.testing.assert_equal(found["mean"], [inf, inf, nan, nan, 1e308, 0.1])
    np.testing.assert_equal(found["variance"], [inf, inf, nan, nan, 0, 0])
    expected = [[1, 3, inf], [inf] * 3, [1, 3, nan], [nan] * 3, [1e308] * 3, [0.1] * 3]
    np.testing.assert_equal(found["quantile"].T, expected)


@pytest.mark.parametrize("mode, saved", [("summary", True), ("stream", False)])
@pytest.mark.slow
def test_the_budget_holds_when_records_far_exceed_it(tmp_path, monkeypatch, mode, saved):
    monkeypatch.setattr(windows, "_SLAB_BYTES", 2**18)

    def peak(seeds):
        options = {mode: mode == "summary" or tmp_path / f"{seeds}.nc"}
        options["checkpoint"] = tmp_path / str(seeds) if saved else None
        tracemalloc.start()
        try:
            run(LEARNERS["TD"], seeds=seeds, steps=19, memory=32e6, **options).close()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(16)
    assert peak(150_000) < 32e6 + 40 * 150_000 < 150_000 * 20 * 24


@pytest.mark.parametrize(
    "options, message",
    [
        ({"seeds": 2**32, "steps": 10**9}, "summary=True.*stream=path"),
        ({"seeds": 1000, "memory": 1e6}, "`memory` allows 1 MB.*summary=True.*stream=path"),
        ({"seeds": 10**6, "memory": 1e6, "summary": True}, "summary of one setting"),
        ({"memory": "2 GB"}, "`memory` must be a real number"),
        ({"summary": [0.5, 2]}, r"`summary\[1\]` is 2"),
        ({"summary": 0}, "`summary` must be"),
        ({"bound": True}, "`bound` is True"),
        ({"dtype": "f,("}, "`dtype`"),
        ({"steps": 10**9, "record": {"learner": "value_error"}}, "learner"),
        ({"steps": 10**9, "learner": dict.fromkeys([1, "1"], tdjax.TD(2**-6))}, "not distinct"),
        (
            {"steps": 10**9, "learner": {n: tdjax.TD(tdjax.Sweep([0.1, n])) for n in (0.2, 0.3)}},
            "different values",
        ),
        ({"summary": []}, "`summary` must be"),
        ({"checkpoint_every": 0}, "`checkpoint_every` is 0"),
        ({"summary": True, "stream": "file"}, "not both"),
        ({"checkpoint": "file", "stream": "./file"}, "different files"),
    ],
)
def test_refusals_come_before_any_work(work, options, message):
    work.before = lambda: pytest.fail("The work began.")
    with pytest.raises(ValueError, match=message):
        run(**options)


def test_a_stream_has_one_writer_and_an_interrupted_one_leaves_nothing(path, work):
    def meddle():
        with pytest.raises(FileExistsError, match="being written by another run"):
            tdjax.save(xr.Dataset(), path)
        raise KeyboardInterrupt

    work.before = meddle
    with pytest.raises(KeyboardInterrupt):
        run(stream=path)
    assert not list(path.parent.iterdir())


def test_a_stream_outlives_a_file_that_takes_its_name(path, work):
    work.before = lambda: path.write_text("mine")
    with pytest.raises(FileExistsError, match="the result is in .*file-2"):
        run(stream=path)
    assert path.read_text() == "mine"
    assert_same(tdjax.load(path.with_name("file-2")), run())


def test_a_stream_larger_than_the_disk_is_refused(path, work):
    with pytest.raises(OSError, match="of the disk is free"):
        run(seeds=10**7, steps=10**6, at=range(10**6), stream=path)
    assert not work.chunks


def test_a_summary_leaves_out_the_checkpoints_other_seeds(path):
    options = {"learner": LEARNERS["ETD"], "summary": True, "bound": 1.0}
    run(seeds=40, checkpoint=path, **options)
    options["seeds"] = range(33, 1, -2)
    cases.assert_close(run(checkpoint=path, **options), run(**options))
