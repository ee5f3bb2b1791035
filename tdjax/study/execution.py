"""Running a study: its jobs, batch by batch, into a sink."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tdjax._base import packing
from tdjax._base.jax_settings import own_settings
from tdjax._base.memory import free_memory
from tdjax.engines.choice import Choice, choose
from tdjax.study.batching import interrupts
from tdjax.study.batching.batches import Batches, BatchLimit
from tdjax.study.batching.cluster import Team
from tdjax.study.batching.driver import Batch, Driver, progress_bar
from tdjax.study.batching.windows import extent
from tdjax.study.plan.arguments import Seeds, spelled_out
from tdjax.study.plan.job import Job
from tdjax.study.plan.study import Study
from tdjax.study.sinks.base import Budget, Destination, Sink
from tdjax.study.sinks.in_memory import InMemory
from tdjax.study.sinks.seed_statistics import Summaries
from tdjax.study.sinks.to_file import Stream
from tdjax.study.storage import provenance
from tdjax.study.storage.checkpoint import Checkpoint, as_begun
from tdjax.study.storage.description import describe, difference, same
from tdjax.study.storage.serialize import Description

if TYPE_CHECKING:
    import xarray as xr
    from tqdm import tqdm

# The updates times the bytes of a state, in work of well under a second.
_BRIEF = 1e10
# Ctrl-C waits for at least one step of a batch, so a step has at most this many operations.
_STEP_WORK = 2e9
# However little is free, smaller batches would only be slow.
_LEAST_BYTES = 2**24


class Options(NamedTuple):
    """The arguments of `simulate` that say how a study is run, and change none of its numbers."""

    progress: bool
    checkpoint: Path | None = None
    checkpoint_every: float = 10.0
    memory: float | None = None
    stream: Path | None = None
    overwrite: bool = False


def run_study(study: Study, options: Options, team: Team) -> "xr.Dataset":
    """Check everything for every learner, and only then run them."""
    saving = options.checkpoint is not None
    with interrupts.deferring() if saving else contextlib.nullcontext([]) as signals:
        return _run(study, options, team, signals)


def _run(study: Study, options: Options, team: Team, signals: list[int]) -> "xr.Dataset":
    with own_settings():
        if options.checkpoint is not None:
            study = as_begun(study, options.checkpoint, team)
        jobs = study.jobs()
        origin = provenance.Origin(study, [job.program for job in jobs])
        destination = _destination(study, jobs, options, team)
        limits = _batch_limits(destination, options.memory, team)
        choices = [choose(study.engine, job.program, job.inputs, job.grid.shape) for job in jobs]
        if options.checkpoint or options.stream or team.size > 1:
            described = describe(study)
            origin = provenance.Origin(described)
            _require_one_study(team, described, limits, options)
        if options.checkpoint is None:
            batches = Batches(study.seeds, limits, team, whole=study.log is not None)
        else:
            saving = options.checkpoint, options.checkpoint_every
            batches = Checkpoint(*saving, study, origin.description(), jobs, limits, team, signals)
        updates = (
            sum(math.prod(r.sweeps) for r in limits) * len(study.seeds) * int(study.observed[-1])
        )
        if options.checkpoint or updates * max(job.state_bytes for job in jobs) > _BRIEF:
            # Names and labels that make no dataset must be refused now, not after the work.
            destination.outline(choices)
        with destination.opened(choices):
            with (
                batches.opened(),
                progress_bar(updates, options.progress and team.rank == 0) as bar,
            ):
                for number, (job, choice) in enumerate(zip(jobs, choices, strict=True)):
                    sink = destination.sink(number)
                    run_job(job, choice, sink, study.engine, study.observed, batches, number, bar)
            return destination.result(choices, origin, batches.versions())


def _destination(study: Study, jobs: Sequence[Job], options: Options, team: Team) -> Destination:
    if options.stream is not None:
        return Stream(study, jobs, options.stream, options.overwrite, team)
    if study.quantiles is not None:
        return Summaries(study, jobs, study.quantiles)
    return InMemory(study, jobs)


def _batch_limits(destination: Destination, memory: float | None, team: Team) -> list[BatchLimit]:
    free = max(min(team.everyone(free_memory()[0])), _LEAST_BYTES)
    budget = Budget(memory, free, team.size)
    prompt = [int(_STEP_WORK / (1 + job.program.step_work)) + 1 for job in destination.jobs]
    pairs = zip(destination.batch_limits(budget), prompt, strict=True)
    return [limit._replace(runs=min(limit.runs, runs * team.size)) for limit, runs in pairs]


def _require_one_study(
    team: Team, described: Description, limits: Sequence[BatchLimit], options: Options
) -> None:
    """Processes that were asked for different things would mix their numbers."""
    if team.size > 1:
        mine = described | {
            "memory": [[limit.runs, limit.points] for limit in limits],
            "checkpoint": options.checkpoint is None,
            "stream": options.stream is None,
        }
        first = packing.from_bytes(team.lead(lambda: packing.to_bytes(mine)))
        keys = ("seeds", "at", "steps", "quantiles", "memory", "checkpoint", "stream")
        others = (f"`{key}`" for key in keys if not same(first[key], mine[key]))
        if differing := difference(first, mine) or next(others, None):
            raise ValueError(
                f"Under jax.distributed, all processes share one study, but process {team.rank} "
                f"differs from process 0 in {differing}. For separate studies, pass "
                "`distributed=False`."
            )


def run_job(
    job: Job,
    choice: Choice,
    sink: Sink,
    engine: str,
    at: np.ndarray,
    batches: Batches,
    number: int,
    bar: "tqdm",
) -> None:
    """Take every batch of job `number` to the last recorded step, and hand it to `sink`."""
    driver = Driver(at, batches.team, bar, batches.seconds, batches.keeps_state)
    cohort, bound = None, choice
    for placement in batches.placements(number):
        if placement.cohort != cohort:
            # Let go of the last cohort's inputs before the next one's are made.
            del bound
            cohort = placement.cohort
            bound = _bound(job, choice, engine, batches.seeds, placement.seeds)
        shape = extent(placement.window)
        carry = [np.empty((*shape, *aval.shape), aval.dtype) for aval in job.program.carry]
        batch = Batch(placement.window, carry, sink.buffers(placement), on_device=sink.on_device)
        batches.recall(placement.name, batch)
        driver.resumed(batch)
        for _ in driver.advance(bound, batch):
            batches.pause(placement.name, batch)
        sink.take(placement, batch.device_outputs or batch.outputs)
        # Otherwise two batches would be in memory at once.
        del batch, carry


def _bound(job: Job, choice: Choice, engine: str, wanted: Seeds, seeds: Seeds) -> Choice:
    """The engine, bound to a cohort's `seeds`. `choice` has the first cohort of those `wanted`."""
    count = job.grid.shape[-1]
    own = wanted[: min(count, len(seeds))]
    ranges = isinstance(own, range) and isinstance(seeds, range)
    if job.keys is None or (own == seeds if ranges else np.array_equal(spelled_out(own), seeds)):
        return choice
    # The engine's plan follows the grid's shape, so a short cohort is padded to keep that.
    seeds = spelled_out(seeds)
    job = job.with_seeds(np.resize(seeds, count) if len(seeds) < count else seeds)
    return choose(engine, job.program, job.inputs, job.grid.shape)
