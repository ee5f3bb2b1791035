"""Records that measure how far a learner is from what theory says."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tdjax._base import checks
from tdjax._base.protocols import Environment, Learner
from tdjax._base.pytree import as_array
from tdjax._base.sweep import grid_of, shape_of, stack, tabulate
from tdjax.analysis import error_forms
from tdjax.analysis.system.registry import theory_of
from tdjax.environments.evaluation import Evaluation
from tdjax.learners.whitening import coordinates_of, without_whitening
from tdjax.mdp.problem import Problem
from tdjax.mdp.sparse_rows import SparseRows
from tdjax.records import forms
from tdjax.records.base import Attribute, Record


class _Theory(NamedTuple):
    form: Any
    overflowed: Any


@dataclass(frozen=True)
class Error(Record):
    """Base of the distances from theory: inf once a run has overflowed, NaN if none exists."""

    name: str

    def form(self, problem: Any, learner: Learner) -> Any:
        """On the host, a pytree with a `target`, and a method `at` that takes the weights."""
        raise NotImplementedError

    def prepare(self, problem: Environment, learner: Learner) -> _Theory:
        form = self.form(problem, without_whitening(learner))
        basis = coordinates_of(learner)
        if basis is not None and isinstance(form, forms.Triangular) and form.matrix is not None:
            form = forms.Whitened.of(form, basis)
        if extra := set(grid_of(form).dims) - set(grid_of(problem, learner).dims):
            raise ValueError(
                f"The record {self.name!r} is swept over {min(extra)!r}, which neither the problem "
                "nor the learner is. Name its Sweep as theirs is, or pass a dict of records."
            )
        return _Theory(form, forms.when_overflowed(form.target))

    def measure(self, theory: _Theory, state: Any) -> Array:
        whitened = isinstance(theory.form, forms.Whitened)
        return theory.form.at(state.coordinates if whitened else state.weights)

    def settle(self, theory: _Theory, value: Array) -> Array:
        # xarray's statistics skip NaN, which would hide the runs that diverged.
        return jnp.where(jnp.isnan(value), as_array(theory.overflowed, value.dtype), value)

    def model(self, problem: Environment) -> Problem:
        """The problem, if it is one whose theory can be computed."""
        if not isinstance(problem, Problem):
            raise ValueError(
                f"The record {self.name!r} needs a finite model, and {type(problem).__name__} is "
                "an environment without one. `value_error` can be taken on evaluation states."
            )
        return problem


@dataclass(frozen=True)
class PredictionError(Error):
    """The root mean square error of the predicted values. See `value_error`."""

    weighting: Any = field(default=None, compare=False)
    interest: Any = field(default=None, compare=False)
    on: Evaluation | None = field(default=None, compare=False)

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        centred = theory_of(learner).differential
        if self.on is not None:
            size = shape_of(problem.initial_weights)[0]
            return _on_states(self.on, size, centred)
        if isinstance(problem, Problem):
            traced = checks.is_traced(problem.features)
            if not (traced or forms.is_cheaper_sparse(problem.features)):
                return self.factorised(problem, learner)
            values, shares = error_forms.weighted_values(
                problem, self.weighting, self.interest, centred
            )
            if traced:
                return forms.StateByState.of(problem.features, values, shares, centred)
            return forms.sparse_value_error(problem.sparse_rows, values, shares, centred)
        if self.weighting is not None or self.interest is not None:
            self.model(problem)
        return stack(tabulate(lambda one: _on_states(*_evaluation_of(one), centred), problem))

    def factorised(self, problem: Problem, learner: Learner) -> forms.Triangular:
        """The form on the problem's own states, as a triangle however sparse the features."""
        given = self.weighting, self.interest, theory_of(learner).differential
        return forms.Triangular.of(error_forms.value_error(problem, *given))


def _evaluation_of(environment: Any) -> tuple[Evaluation, int]:
    if not hasattr(type(environment), "evaluation") and not hasattr(environment, "evaluation"):
        raise ValueError(
            f"`value_error` needs true values, and {type(environment).__name__} has neither a "
            "finite model nor an `evaluation`. Record records.value_error(on=...) with an "
            "environments.Evaluation, which environments.estimate_values(...) can estimate; or "
            'record something else, such as "weights".'
        )
    return environment.evaluation, len(environment.initial_weights)


def _on_states(evaluation: Evaluation, size: int, centred: bool) -> forms.Form:
    if not isinstance(evaluation, Evaluation):
        raise ValueError(f"Expected an environments.Evaluation; got {evaluation!r:.80}.")
    features, values, shares = evaluation.features, np.asarray(evaluation.values), evaluation.shares
    checks.require_shape(features, "Evaluation.features", (len(values), size), "state, feature")
    if forms.is_cheaper_sparse(features):
        return forms.sparse_value_error(SparseRows.of(features), values, shares, centred)
    return forms.Triangular.of(error_forms.least_squares(features, values, shares, centred))


class BellmanError(Error):
    """The root mean square of the expected TD error."""

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        return forms.Triangular.of(error_forms.bellman_error(self.model(problem), learner))


class ProjectedBellmanError(Error):
    """The part of the Bellman error that the features can represent, for any learner."""

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        form = error_forms.projected_bellman_error(self.model(problem), learner)
        return forms.Triangular.of(form)


class Objective(Error):
    """The projected Bellman error with the learner's own traces and emphasis."""

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        return forms.Triangular.of(error_forms.objective(self.model(problem), learner))


class DistanceToLimit(Error):
    """The distance to where the mean dynamics end."""

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        return forms.Triangular.of(error_forms.distance_to_limit(self.model(problem), learner))


class DistanceToFixedPoints(Error):
    """The distance to the nearest fixed point."""

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        form = error_forms.distance_to_fixed_points(self.model(problem), learner)
        return forms.Triangular.of(form)


@dataclass(frozen=True)
class DistanceTo(Error):
    """The distance to given weights, or with None to the origin."""

    weights: Any = field(default=None, compare=False)

    def form(self, problem: Any, learner: Learner) -> forms.Form:
        if self.weights is None:
            return forms.Triangular(None, np.zeros(()), np.zeros(()))
        checks.require_shape(self.weights, "weights", shape_of(problem.initial_weights), "feature")
        return forms.Triangular(None, self.weights, np.zeros(()))


class _Estimated(NamedTuple):
    target: Any


@dataclass(frozen=True)
class EstimateError(Error):
    """The largest error in a least-squares learner's `estimate`: C, of A, or b."""

    estimate: str

    def form(self, problem: Any, learner: Learner) -> _Estimated:
        matrix, vector = error_forms.mean_update(self.model(problem), learner)
        return _Estimated({"C": matrix, "b": vector}[self.estimate])

    def measure(self, theory: _Theory, state: Any) -> Array:
        estimate = Attribute(self.estimate).measure(None, state)
        return jnp.max(jnp.abs(estimate - as_array(theory.form.target, estimate.dtype)))
