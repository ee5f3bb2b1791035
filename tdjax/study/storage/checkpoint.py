"""The batches of a study, saved on disk, from which a study is resumed or extended.

Its pieces are the study's description, an index, each cohort's seeds, and for each batch the
state that it has reached and the records of each stretch between saves. Records are only ever
added, so every call that a checkpoint has served can be answered from it again.
"""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tdjax._base import packing
from tdjax.study.batching.batches import Batches, BatchLimit, versions_in_use
from tdjax.study.batching.cluster import Team
from tdjax.study.batching.driver import Batch
from tdjax.study.batching.interrupts import Stopped
from tdjax.study.batching.windows import Window, extent, slab_windows, slabs, spans
from tdjax.study.plan.arguments import Seeds, spelled_out
from tdjax.study.plan.job import Job
from tdjax.study.plan.study import Study
from tdjax.study.storage.description import difference
from tdjax.study.storage.migration import (
    FORMAT_1_VERSIONS,
    upgraded,
    was_miscomputed,
    with_old_meanings,
)
from tdjax.study.storage.serialize import Description
from tdjax.study.storage.sqlite import Store

# Saves are spaced so that they take at most about this fraction of the time.
_SAVING_SHARE = 1 / 40


class Unrecorded(ValueError):
    """A checkpoint is of the right study, but has passed a step that is now wanted."""


def study_in(path: Path) -> Description | None:
    """The study of a checkpoint, or None if there is none yet. The rest of the file is not read.

    Raises:
        ValueError: If the file is in use, or is damaged, or is not a checkpoint.
    """
    stored = _peek(path, _study_in)
    return packing.from_bytes(stored) if stored else None


def _peek(path: Path, read: Callable[[Store], bytes]) -> bytes:
    """What `read` takes from a checkpoint; nothing if there is no file yet."""
    if not path.exists():
        return b""
    with contextlib.closing(Store(path)) as store:
        return read(store)


def _study_in(store: Store) -> bytes:
    stored = store.read("study")
    return stored and packing.to_bytes(upgraded(packing.from_bytes(stored), store.version))


def as_begun(study: Study, path: Path, team: Team) -> Study:
    """The study, with the records and the kind of state that its checkpoint was begun with."""

    def stored() -> Description | None:
        return packing.from_bytes(team.lead(lambda: packing.to_bytes(study_in(path))))

    if begun := team.lead(lambda: _peek(path, lambda store: store.read("index"))):
        study = dataclasses.replace(study, images=packing.from_bytes(begun).get("images", False))
    return with_old_meanings(study, stored, f"The checkpoint {str(path)!r}")


class Checkpoint(Batches):
    """Batches whose progress is saved to a file, and restored from it.

    Only the first process of a team touches the file.

    Attributes:
        progress: By name, for each batch: the `step` reached, the steps recorded in each of its
            `stretches`, and the `versions` of the libraries that have worked on it.
        signals: Those that have arrived, on which the study is saved and stopped.
    """

    keeps_state = True

    def __init__(
        self,
        path: Path,
        seconds: float,
        study: Study,
        description: Description,
        jobs: Sequence[Job],
        limits: Sequence[BatchLimit],
        team: Team,
        signals: list[int],
    ) -> None:
        super().__init__(study.seeds, limits, team)
        self.path, self.seconds, self.at, self.signals = path, seconds, study.observed, signals
        self.study, self.description = study, description
        self.states = [[f"{a.dtype}{list(a.shape)}" for a in job.program.carry] for job in jobs]
        self.progress: dict[str, dict[str, Any]] = {}
        self.recalled: list[dict[str, str]] = []
        self.order = None if isinstance(study.seeds, range) else np.argsort(study.seeds)
        self.saved, self.unsaved, self.cost, self.due = 0, False, 0.0, 0.0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.team.rank == 0:
                self.store = stack.enter_context(contextlib.closing(Store(self.path)))
                self.store.check()
            stored = self.team.lead(lambda: _study_in(self.store))
            self.widths = []
            if stored:
                self._resume(packing.from_bytes(stored))
            else:
                self._write_tree("study", self.description)
            self._enrol()
            # A disk that cannot be written fails now, not after the first stretch of work.
            self._commit()
            yield
            self._commit()

    def _resume(self, stored: Description) -> None:
        name = f"The checkpoint {str(self.path)!r}"
        if differing := difference(stored, self.description):
            raise ValueError(
                f"{name} is of a different study: its {differing} differs. It has been left as it "
                "is; give another `checkpoint`."
            )
        index = packing.from_bytes(self._read("index"))
        self.tiles, self.widths, self.progress = index["tiles"], index["widths"], index["batches"]
        for job, (then, now) in enumerate(zip(index["states"], self.states, strict=True)):
            if then != now:
                self._start_again(job, name)
        for job in range(len(self.limits)):
            for placement in self.placements(job):
                if entry := self.progress.get(placement.name):
                    past = self.at[self.at <= entry["step"]]
                    recorded = np.concatenate([[-1], *entry["stretches"]])
                    for step in np.setdiff1d(past, recorded)[:1]:
                        raise Unrecorded(
                            f"{name} has reached step {entry['step']:,} without recording step "
                            f"{step:,}. Give an `at` whose earlier steps it has recorded, or "
                            "another `checkpoint`."
                        )

    def _start_again(self, job: int, name: str) -> None:
        """Forget a job whose state has changed form, if its saved numbers are known to be wrong."""
        label, learner = list(self.study.learners.items())[job]
        batches = [key for key in self.progress if key.startswith(f"job {job} ")]
        format_1 = not any("versions" in self.progress[key] for key in batches)
        if not (format_1 and was_miscomputed(self.study, learner)):
            raise ValueError(
                f"{name} holds the learners' states in another form than they now have. Resume it "
                "with the versions of tdjax and optax that wrote it, or give another `checkpoint`."
            )
        warnings.warn(
            f"{name} is from tdjax 0.1, whose least-squares learners dropped real directions of "
            f"these features. So {label or type(learner).__name__} starts again from step 0.",
            stacklevel=8,
        )
        self.progress = {key: self.progress[key] for key in self.progress.keys() - batches}

    def _enrol(self) -> None:
        """Put the seeds that are new in cohorts of their own."""
        known = np.zeros(len(self.seeds), bool)
        for number in range(len(self.widths)):
            places = self.cohort(number)[1]
            known[places[places >= 0]] = True
        for first in range(0, len(self.seeds), self.cohort_size):
            part = slice(first, first + self.cohort_size)
            if len(new := spelled_out(self.seeds[part])[~known[part]]):
                self._write(f"cohort {len(self.widths)}", new.astype("<u4"))
                self.widths.append(self.widths_for(len(new)))

    def cohort(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        seeds = np.frombuffer(self._read(f"cohort {number}"), "<u4").astype(np.int64)
        return seeds, _places(seeds, self.seeds, self.order)

    def versions(self) -> dict[str, str]:
        now = versions_in_use()
        earlier = {key: [one[key] for one in self.recalled if one[key] != now[key]] for key in now}
        return {key: " | ".join([*dict.fromkeys(earlier[key]), now[key]]) for key in now}

    def recall(self, name: str, batch: Batch) -> None:
        if entry := self.progress.get(name):
            self.recalled += entry.setdefault("versions", [FORMAT_1_VERSIONS])
            for number, steps in enumerate(entry["stretches"]):
                self._recall_stretch(f"{name} stretch {number}", steps, batch)
            batch.step, batch.fresh = min(entry["step"], int(self.at[-1])), False
            batch.done = int(np.searchsorted(self.at, batch.step, side="right"))
            for index, array in enumerate(() if batch.finished else batch.carry):
                for window, slab in self._slabs(f"{name} state {index}", array.shape, array.dtype):
                    array[window] = slab
        self.saved = batch.done
        if signal := max(self.team.everyone(max(self.signals, default=0))):
            self._commit()
            raise Stopped(signal)

    def _recall_stretch(self, name: str, steps: np.ndarray, batch: Batch) -> None:
        axis, places = len(batch.shape), _places(steps, self.at, None)
        for index, output in enumerate(batch.outputs if places.max() >= 0 else ()):
            shape = (*batch.shape, len(steps), *output.shape[axis + 1 :])
            for window, slab in self._slabs(f"{name} output {index}", shape, output.dtype):
                for source, target in spans(places[window[axis]]):
                    where = (*window[:axis], target, *window[axis + 1 :])
                    output[where] = slab[(*[slice(None)] * axis, source)]

    def pause(self, name: str, batch: Batch) -> None:
        votes = self.team.everyone([max(self.signals, default=0), time.monotonic() >= self.due])
        signal, due = map(max, zip(*votes, strict=True))
        if (signal or due or batch.finished) and not batch.fresh:
            self._note(name, batch)
        if signal or due:
            self._commit()
        if signal:
            raise Stopped(signal)

    def _note(self, name: str, batch: Batch) -> None:
        """Write a batch's state and its new records."""
        started = time.monotonic()
        batch.fetch()
        entry = self.progress.setdefault(name, {"stretches": [], "versions": []})
        if (versions := versions_in_use()) not in entry["versions"]:
            entry["versions"].append(versions)
        outputs = batch.recorded(self.saved, batch.done) if batch.done > self.saved else []
        self.team.gather(batch.shape, [*batch.carry, *outputs])
        for index, array in enumerate(batch.carry):
            self._write(f"{name} state {index}", array)
        for index, array in enumerate(outputs):
            self._write(f"{name} stretch {len(entry['stretches'])} output {index}", array)
        if outputs:
            entry["stretches"].append(self.at[self.saved : batch.done])
        entry["step"], self.saved = batch.step, batch.done
        # A finished batch is written whenever the next save comes, so waiting would save nothing.
        self.cost = 0.0 if batch.finished else time.monotonic() - started

    def _commit(self) -> None:
        started = time.monotonic()
        if self.unsaved:
            layout = {"states": self.states, "tiles": self.tiles, "widths": self.widths}
            self._write_tree(
                "index", layout | {"images": self.study.images, "batches": self.progress}
            )
            self.team.lead(lambda: self.store.commit())
        now = time.monotonic()
        self.due = now + max(self.seconds, (self.cost + now - started) / _SAVING_SHARE)
        self.unsaved, self.cost = False, 0.0

    def _read(self, name: str, part: int | None = None) -> bytes:
        return self.team.lead(lambda: self.store.read(name, part))

    def _slabs(
        self, name: str, shape: Sequence[int], dtype: np.dtype
    ) -> Iterator[tuple[Window, np.ndarray]]:
        for part, window in enumerate(slab_windows(shape, dtype)):
            yield window, np.frombuffer(self._read(name, part), dtype).reshape(extent(window))

    def _write(self, name: str, array: np.ndarray) -> None:
        self.unsaved = True
        if self.team.rank == 0:
            self.store.write(name, slabs(array))

    def _write_tree(self, name: str, tree: Any) -> None:
        self._write(name, np.frombuffer(packing.to_bytes(tree), np.uint8))


def _places(numbers: np.ndarray, wanted: Seeds, order: np.ndarray | None) -> np.ndarray:
    """Where each number stands among the wanted ones, or -1. `order` sorts an unsorted array."""
    if isinstance(wanted, range):
        places, rest = np.divmod(numbers - wanted.start, wanted.step)
        return np.where((rest == 0) & (places >= 0) & (places < len(wanted)), places, -1)
    places = np.searchsorted(wanted, numbers, sorter=order).clip(max=len(wanted) - 1)
    places = places if order is None else order[places]
    return np.where(wanted[places] == numbers, places, -1)
