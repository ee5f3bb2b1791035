import contextlib
import os
import re
import resource
import shutil
import signal
import sqlite3
import threading

import numpy as np
import pytest

import tdjax
from tdjax._base import packing
from tdjax._base.recorded_steps import recorded_steps
from tdjax.study.batching import windows
from tdjax.study.storage import checkpoint, sqlite
from tests.study import cases
from tests.study.cases import LEARNERS, assert_same, child, run, wait_for

RUNS = 3  # For each seed: two of ETD and one of TD.
LONG = {"seeds": 2000, "steps": 10_000}


@pytest.fixture
def eager(monkeypatch):
    """Save after every chunk, whatever that costs."""
    monkeypatch.setattr(checkpoint, "_SAVING_SHARE", np.inf)
    return {"checkpoint_every": 1e-7}


def stall_in_third_save(path):
    checkpoint._SAVING_SHARE, commit, saves = np.inf, sqlite.Store.commit, []

    def stalling(self):
        saves.append(self)
        if len(saves) == 3:
            # Enough that SQLite has had to change the file itself.
            self.write("index", [bytes(2**23)])
            print("saving")
            signal.pause()
        commit(self)

    sqlite.Store.commit = stalling
    run(checkpoint=path, **LONG, checkpoint_every=1e-3)


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_saves_resumes_to_the_same_bits(path, work):
    with child(stall_in_third_save, path) as process:
        wait_for(process, "saving")
        with pytest.raises(ValueError, match="in use by another run"):
            run(checkpoint=path, **LONG)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert path.with_name("file-journal").stat().st_size
    resumed = run(checkpoint=path, **LONG)
    assert 0 < work.take() < RUNS * LONG["seeds"] * LONG["steps"]
    assert_same(resumed, run(**LONG))
    assert os.listdir(path.parent) == ["file"]


@pytest.mark.slow
def test_sigterm_saves_and_then_ends_the_process(path, work):
    with child(terminate_in_second_chunk, path) as process:
        assert process.wait() == -signal.SIGTERM
        done = int(process.stdout.read().split()[-1])
    resumed = run(checkpoint=path, **LONG)
    assert work.take() == RUNS * LONG["seeds"] * LONG["steps"] - done
    assert_same(resumed, run(**LONG))


def terminate_in_second_chunk(path):
    patch = pytest.MonkeyPatch()
    work, commit = cases.Work(patch), sqlite.Store.commit
    patch.setattr("tdjax.study.batching.driver.CHUNK_SECONDS", 1e-3)
    patch.setattr(sqlite.Store, "commit", lambda self: (commit(self), print(work.updates)))
    work.before = lambda: work.chunks and os.kill(os.getpid(), signal.SIGTERM)
    run(checkpoint=path, **LONG)


@pytest.mark.parametrize("options", [{}, {"engine": "xla"}, {"dtype": "float32"}])
def test_ctrl_c_loses_no_work(path, work, monkeypatch, options):
    monkeypatch.setattr("tdjax.study.batching.driver.CHUNK_SECONDS", 1e-7)
    options = options | {"learner": LEARNERS["ETD"], "steps": 60, "memory": 300_000, "seeds": 50}
    work.before = lambda: len(work.chunks) % 25 == 7 and signal.raise_signal(signal.SIGINT)
    stops, result = 0, None
    while result is None:
        try:
            result = run(checkpoint=path, **options)
        except KeyboardInterrupt:
            stops += 1
    assert stops > 1 and work.take() == 2 * 50 * 60
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    work.before = lambda: None
    assert_same(result, run(**options))


def test_a_handler_of_the_users_still_gets_the_signal(path, work):
    got = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: got.append(number))
    work.before = lambda: signal.raise_signal(signal.SIGTERM)
    try:
        with pytest.raises(InterruptedError, match="saved and stopped on SIGTERM"):
            run(checkpoint=path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert got == [signal.SIGTERM]


def test_it_works_outside_the_main_thread(path):
    results = []
    thread = threading.Thread(target=lambda: results.append(run(checkpoint=path)))
    thread.start(), thread.join()
    assert_same(results[0], run())


def test_a_disk_that_fills_leaves_the_last_save(path, work, eager):
    options = {"seeds": 4000, "steps": 40, "checkpoint": path}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot be written.*last save stands"):
            run(**options, **eager)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    work.take()
    resumed = run(**options)
    assert 0 < work.take() < RUNS * 4000 * 40
    assert_same(resumed, run(**options | {"checkpoint": None}))


def test_extending_does_only_the_new_work_and_keeps_the_old_answers(path, work):
    calls = [
        ({"seeds": 16, "steps": 700}, 16 * 700),
        ({"seeds": 16, "steps": 700}, 0),
        ({"seeds": 16, "steps": 20_001}, 16 * 19_301),
        ({"seeds": 40, "steps": 20_001}, 24 * 20_001),
        ({"seeds": 16, "steps": 700}, 0),
        ({"seeds": range(45, 10, -3), "steps": 20_001}, 2 * 20_001),
        ({"seeds": [42, 3, 2**32 - 1, 4, 39], "steps": 1000, "at": [10, 1000]}, 1000),
    ]
    for options, updates in calls:
        work.take()
        extended = run(checkpoint=path, **options)
        assert work.take() == RUNS * updates
        cases.assert_close(extended, run(**options))


def test_more_steps_give_the_bits_of_one_call(path):
    run(checkpoint=path, steps=0)
    run(checkpoint=path, steps=123)
    assert_same(run(checkpoint=path, steps=5000), run(steps=5000))


def test_default_steps_nest_and_are_about_a_hundred():
    lengths = sorted({0, 1, 2, *np.random.default_rng(0).lognormal(10, 6, 300).astype(int)})
    before = recorded_steps(None, 0)
    for steps in [n for n in lengths if n < 2**53]:
        at = recorded_steps(None, steps)
        assert set(at[at <= before[-1]]) <= set(before)
        assert (at[0], at[-1]) == (0, steps) and (len(at) == 100 or steps < 1000)
        assert np.all(at[2:] / at[1:-1] <= 2)
        before = at


def test_a_past_step_that_was_not_recorded_is_refused(path):
    run(checkpoint=path, at=[100, 300])
    before = path.read_bytes()
    with pytest.raises(ValueError, match="reached step 300 without recording step 200"):
        run(checkpoint=path, at=[200, 400], steps=400, seeds=20)
    assert path.read_bytes() == before
    assert_same(run(checkpoint=path, at=[300, 400], steps=400), run(at=[300, 400], steps=400))


def test_pieces_that_cut_through_one_runs_records(path, monkeypatch):
    monkeypatch.setattr(windows, "_SLAB_BYTES", 200)
    run(checkpoint=path, seeds=2)
    assert_same(run(checkpoint=path, seeds=2, steps=9000), run(seeds=2, steps=9000))


@pytest.mark.parametrize(
    "change, word",
    [
        ({"problem": cases.problem(discount=np.nextafter(0.75, 1))}, "problem"),
        ({"problem": cases.problem(initial_weights=[0, 1])}, "problem"),
        ({"learner": LEARNERS | {"TD": tdjax.TD(2**-6, 0.1)}}, "learner"),
        ({"learner": LEARNERS | {"TD": LEARNERS["ETD"]}}, "learner"),
        ({"learner": dict(zip("ab", LEARNERS.values(), strict=True))}, "learner"),
        ({"learner": LEARNERS["TD"]}, "learner"),
        ({"learner": LEARNERS["TD"], "record": "weights"}, "learner"),
        ({"bound": 5}, "bound"),
    ],
)
def test_another_studys_checkpoint_is_refused_and_untouched(path, change, word):
    run(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"different study: its `{word}` differs"):
        run(checkpoint=path, **change)
    assert path.read_bytes() == before and os.listdir(path.parent) == ["file"]


@pytest.mark.parametrize("change", [{"record": "value_error"}, {"dtype": "float32"}])
def test_records_and_precision_are_part_of_a_study(path, change):
    run(LEARNERS["ETD"], checkpoint=path)
    with pytest.raises(ValueError, match=f"its `{next(iter(change))}` differs"):
        run(LEARNERS["ETD"], checkpoint=path, **change)


def test_states_of_another_form_are_refused(path):
    run(checkpoint=path)
    with contextlib.closing(sqlite.Store(path)) as store:
        index = packing.from_bytes(store.read("index"))
        index["states"][1].reverse()
        store.write("index", [packing.to_bytes(index)])
        store.commit()
    with pytest.raises(ValueError, match="states in another form"):
        run(checkpoint=path, steps=400)


def test_on_another_machine_rounding_is_no_difference(path, work, monkeypatch):
    run(checkpoint=path)
    monkeypatch.setattr("tdjax.study.storage.description._machine", lambda: "another")
    work.take()
    run(checkpoint=path, problem=cases.problem(discount=np.nextafter(0.75, 1)))
    assert work.take() == 0
    with pytest.raises(ValueError, match="different study"):
        run(checkpoint=path, problem=cases.problem(discount=0.75 + 1e-9))


def test_damage_is_refused_or_has_hit_nothing(path, tmp_path):
    options = {"learner": LEARNERS["TD"], "checkpoint": path}
    expected, good = run(**options), path.read_bytes()
    rng = np.random.default_rng(0)
    damaged = [b"notes", good[:50], good[: len(good) // 2], good[:-4096], good[:-1]]
    for place in [*rng.integers(len(good), size=60), *range(0, 130, 3)]:
        damaged.append(good[:place] + bytes([good[place] ^ 0x10]) + good[place + 1 :])
    refused = {}
    for data in damaged:
        path.write_bytes(data)
        try:
            assert_same(run(**options), expected)
        except (ValueError, PermissionError) as error:
            assert re.search("damaged|format version|readonly", str(error))
            refused[data] = error  # Its traceback must not keep the file locked.
        assert path.read_bytes() == data
    assert list(refused)[:5] == damaged[:5] and len(refused) > 50


@pytest.mark.parametrize(
    "statement, message",
    [
        ("DELETE FROM pieces WHERE name = 'study'", "damaged"),
        ("PRAGMA application_id = 0", "not a checkpoint"),
        ("PRAGMA user_version = 99", "format version 99.*Upgrade"),
    ],
)
def test_other_databases_are_refused(path, statement, message):
    run(checkpoint=path)
    database = sqlite3.connect(path, isolation_level=None)
    database.execute(statement), database.close()
    with pytest.raises(ValueError, match=message):
        run(checkpoint=path)


def test_a_result_or_a_folder_is_no_checkpoint(path):
    tdjax.save(run(), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(checkpoint=path)
    assert path.read_bytes() == before
    with pytest.raises(ValueError, match="`checkpoint`.*folder"):
        run(checkpoint=path.parent)
    with pytest.raises(ValueError, match="`checkpoint` must be the path"):
        run(checkpoint=True)


def test_format_1_can_be_extended(tmp_path, work):
    path = shutil.copy(cases.ROOT / "tests/study/formats/1.checkpoint", tmp_path)
    extended = run(seeds=2, steps=30, checkpoint=path)
    assert work.take() == RUNS * 2 * 20
    cases.assert_close(extended, run(seeds=2, steps=30))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_result_names_every_version_that_computed_it(path, tmp_path, monkeypatch, streamed):
    now, options = tdjax.__version__, {"checkpoint": path, "overwrite": True}
    options["stream"] = tmp_path / "stream.nc" if streamed else None

    def stamp(**changes):
        with run(**options, **changes) as result:
            return result.attrs["tdjax"]

    assert stamp(steps=10) == now
    monkeypatch.setattr(tdjax, "__version__", "9.0")
    assert stamp(steps=10) == stamp(steps=20) == f"{now} | 9.0"
    assert stamp(seeds=range(50, 66)) == "9.0"


def test_steps_past_the_last_record_are_kept_and_rerun(path):
    options = {"at": [2], "steps": 300, "bound": 1.0}
    expected = run(**options)
    assert (expected.diverged_at == 300).any() and list(expected.step) == [2]
    run(checkpoint=path, **options | {"steps": 100})
    assert_same(run(checkpoint=path, **options), expected)
    assert_same(tdjax.rerun(expected), expected)
    with run(stream=path.with_name("stream.nc"), **options) as streamed:
        assert_same(streamed, expected)
    with pytest.raises(ValueError, match="differs from the first in `steps`"):
        tdjax.combine([expected, run(seeds=range(16, 32), **options | {"steps": 100})])
