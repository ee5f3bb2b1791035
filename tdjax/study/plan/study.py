"""A study: everything that decides the numbers of a result, and the jobs that compute them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdjax import datasets
from tdjax._base.protocols import Environment, Learner, is_learner_dict, takes_key
from tdjax._base.sweep import Sweep, grid_of, select
from tdjax.mdp.problem import Problem
from tdjax.records import Record
from tdjax.rollout.environments import for_stepping, initial_weights
from tdjax.rollout.images import maps_of
from tdjax.rollout.learners import is_own
from tdjax.rollout.step import IN_BOUNDS, Bound, Data, Learning, prepared
from tdjax.study.plan.arguments import MAX_SEED, Seeds, require_visible_sweeps
from tdjax.study.plan.divergence import bound_for
from tdjax.study.plan.job import Job, keys_of, make_job
from tdjax.study.plan.log import Log, Replaying

COHORT = 2**20
"""An engine is bound to at most this many seeds at a time."""


@dataclass(frozen=True, eq=False)
class Study:
    """The checked arguments of `simulate` or `replay`.

    Attributes:
        problem: A `Problem`, or any other environment.
        learner: One learner, or a dict of them.
        quantiles: The levels of a summary over seeds; None to keep every run.
        log: What `replay` reads transitions from; None to sample them.
        steps: The number of updates, where that is more than the last of `at`.
        images: Whether runs may carry images of their weights, which changes only the rounding.
            Those that a checkpoint of format 1 holds have none.
    """

    problem: Environment
    learner: Learner | Mapping[Any, Learner]
    records: dict[str, Record]
    seeds: Seeds
    at: np.ndarray
    dtype: np.dtype
    engine: str
    bound: float | None
    quantiles: np.ndarray | None = None
    log: Log | None = None
    steps: int = 0
    images: bool = True

    @property
    def observed(self) -> np.ndarray:
        """The steps at which runs are looked at: `at`, then `steps` for `diverged_at` alone."""
        return np.append(self.at, self.steps) if self.steps > self.at[-1] else self.at

    @functools.cached_property
    def num_features(self) -> int:
        return count_features(self.problem)

    @property
    def learners(self) -> dict[Any, Learner]:
        """The learners by name. A lone learner's is None."""
        given: Any = self.learner
        return dict(given) if is_learner_dict(given) else {None: given}

    def jobs(self) -> list[Job]:
        """Check every learner, and trace its job for the first cohort of seeds."""
        if not self.learners:
            raise ValueError("`learner` is an empty dict.")
        jobs = [self._job(learner) for learner in self.learners.values()]
        if len(jobs) > 1:
            # Refuses sweeps that share a name but not a length.
            grid_of([Sweep.over(np.broadcast_to(0, j.grid.shape), j.grid.coords) for j in jobs])
        return jobs

    @functools.cached_property
    def _bound(self) -> Bound:
        return bound_for(self.problem, self.bound, self.log.largest_reward if self.log else 0.0)

    def _job(self, learner: Learner) -> Job:
        problem, records, log = self.problem, self.records, self.log
        learner = prepared(learner, problem, self.dtype)
        require_visible_sweeps(learner)
        datasets.require_free_names(grid_of(problem, learner), [*records, IN_BOUNDS])
        theory = tuple(record.prepare(problem, learner) for record in records.values())
        source = for_stepping(problem, learner)
        kind = Learning if log is None or log.length is None else Replaying
        if log is None:
            keys = keys_of(self.seeds[:COHORT])
        else:
            source = log.reading(source)
            keys = _keys_of_labels(np.asarray(self.seeds)) if takes_key(learner) else None
        maps = maps_of([*records.values()], theory, problem, learner) if self.images else None
        return make_job(
            kind(tuple(records), tuple(records.values())),
            Data(source, keys, learner, theory, self._bound, maps),
            grid_of(problem, learner, log),
            self.dtype,
            reusable=is_own((problem, learner, *records.values())),
            draws=takes_key(learner) or not isinstance(problem, Problem),
        )


def count_features(environment: Environment) -> int:
    """The number of weights that learners start from."""
    if isinstance(environment, Problem):
        return environment.num_features
    return len(initial_weights(select(environment, dict.fromkeys(grid_of(environment).dims, 0))))


def _keys_of_labels(labels: np.ndarray) -> Sweep:
    """The keys of a log's runs, by their labels; or by position if those are not seeds."""
    seeds = labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() <= MAX_SEED
    keys = keys_of(labels if seeds else range(len(labels)))
    return Sweep.over(keys.values, {"seed": labels})
