"""Saving, streaming and checkpoints on a file system that has no locks."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

import tdjax
from tdjax.study.storage.sqlite import Store
from tests.study.cases import assert_same, child, run


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(monkeypatch, request):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    def open_file(file, name, *arguments, **options):
        if isinstance(name, str | os.PathLike) and options.get("locking") is not False:
            refuse()
        opened(file, name, *arguments, **options)

    opened = h5py.File.__init__
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(h5py.File, "__init__", open_file)


def test_results_are_written_and_read(path, no_locks):
    tdjax.save(run(steps=5), path)
    assert_same(tdjax.load(path), run(steps=5))
    with run(stream=path, overwrite=True) as streamed:
        assert_same(streamed, run())
    assert os.listdir(path.parent) == ["file"]


def test_two_writers_lose_nothing(path, work, no_locks):
    other = run(steps=5)
    work.before = lambda: path.exists() or tdjax.save(other, path)
    with pytest.raises(FileExistsError, match="the result is in .*file-2"):
        run(stream=path)
    assert_same(tdjax.load(path), other)
    assert_same(tdjax.load(path.with_name("file-2")), run())


def test_a_checkpoint_resumes_and_has_one_user(path, work, no_locks):
    def meddle():
        with pytest.raises(ValueError, match="in use by another run.*delete .*file.tdjax-lock"):
            run(checkpoint=path)

    work.before = lambda: work.chunks or meddle()
    run(checkpoint=path, steps=100)
    work.take()
    resumed = run(checkpoint=path)
    assert work.take() == 3 * 16 * 200 and os.listdir(path.parent) == ["file"]
    assert_same(resumed, run())


# SQLite asks the C library for its locks, by either of two names, out of reach of Python.
NO_LOCKS = """
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
int refusing(int file, int command, long argument) __asm__("fcntl64");
int refusing(int file, int command, long argument) {
    if (command != F_GETLK && command != F_SETLK)
        return syscall(SYS_fcntl, file, command, argument);
    errno = ENOLCK;
    return -1;
}
int also(int, int, long) __asm__("fcntl") __attribute__((alias("fcntl64")));
"""


def reopen_after_a_kill(path):
    if not os.fork():
        store = Store(Path(path))
        store.write("piece", [b"saved"]), store.commit(), store.write("piece", [bytes(2**23)])
        os._exit(0)
    os.wait()
    assert Path(f"{path}.tdjax-lock").exists()
    assert Store(Path(path)).read("piece") == b"saved"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="It preloads C code.")
@pytest.mark.slow
def test_a_save_that_was_cut_short_is_undone(path, tmp_path, monkeypatch):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library := tmp_path / "no_locks.so"]
    subprocess.run(command, input=NO_LOCKS, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with child(reopen_after_a_kill, path) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
