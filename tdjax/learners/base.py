"""What the learners with eligibility traces share: their settings, and one step of the traces."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tdjax import traces
from tdjax._base import checks
from tdjax._base.pytree import Fixed, Pytree, as_array, lookup
from tdjax._base.sparse import Sparse, Vector, dense, dot
from tdjax._base.summation import Clock
from tdjax._base.sweep import settings, shape_of
from tdjax._base.transition import Transition
from tdjax._base.types import Numbers


def require_learner(learner: object) -> None:
    """Raise ValueError unless `learner` is one."""
    if isinstance(learner, type) or not (hasattr(learner, "init") and hasattr(learner, "update")):
        raise ValueError(
            "`learner` must be an object with `init` and `update` methods, such as TD(0.1); "
            f"got {learner!r:.80}. To compare several learners, pass a dict of them."
        )


def for_problem(learner: Any, problem: Any) -> Any:
    """Prepare a learner to run on any environment.

    On a finite problem the learner checks itself, and fills in what the problem tells it. A trace
    decay of 0 becomes part of the structure, so that the traced step leaves the old trace out.
    """
    require_learner(learner)
    if hasattr(type(problem), "chain") and hasattr(learner, "for_problem"):
        learner = learner.for_problem(problem)
    elif isinstance(learner, Builtin):
        learner.check_environment(problem)

    def has_traces(node: object) -> bool:
        return isinstance(node, TraceLearner)

    def fix(node: Any) -> Any:
        return node._with(trace_decay=Fixed(0)) if has_traces(node) and node.traceless else node

    found = any(map(has_traces, jax.tree.leaves(learner, is_leaf=has_traces)))
    return jax.tree.map(fix, learner, is_leaf=has_traces) if found else learner


def update_state(learner: Any, state: Any, transition: Transition) -> Any:
    """Call `learner.update`, with `Sparse` features made dense if the learner needs arrays."""
    if not _accepts_sparse(learner):
        vectors = {name: getattr(transition, name) for name in ("features", "next_features")}
        arrays = {name: v.dense() for name, v in vectors.items() if isinstance(v, Sparse)}
        transition = transition._replace(**arrays)
    return learner.update(state, transition)


def takes_sparse(learner: Any) -> bool:
    """Whether `Sparse` features make a learner's step cheaper than dense ones do."""
    return _accepts_sparse(learner) and bool(learner.takes_sparse)


def _accepts_sparse(learner: Any) -> bool:
    # A user's subclass may have replaced any method, so it does not inherit the claim.
    kind = type(learner)
    ours = isinstance(learner, Builtin) and kind.__module__.startswith("tdjax.")
    return ours or vars(kind).get("takes_sparse") is True


def solves(learner: Any) -> bool:
    """Whether each reading of a learner's weights costs a linear solve."""
    return isinstance(learner, Builtin) and learner.solves


class Builtin(Pytree):
    """Base of tdjax's learners. It holds what a study or a wrapper may need to know of one."""

    takes_sparse: ClassVar[bool] = True
    """Whether `Sparse` features make a step cheaper. Every learner accepts them."""

    takes_target: ClassVar[bool] = False
    """Whether the reward enters the update only in a TD error that is not differentiated."""

    solves: ClassVar[bool] = False
    """Whether the state finds its weights by a linear solve, each time that they are read."""

    def memory(self) -> str | None:
        """What links one transition to the next, apart from the weights; None if nothing does."""
        return None

    def require_no_memory(self, reason: str) -> None:
        """Raise ValueError if this learner needs consecutive transitions."""
        if (memory := self.memory()) is not None:
            raise ValueError(
                f"{type(self).__name__} needs consecutive transitions for its {memory}, but "
                f"{reason}. Use a one-step learner, such as TD or TDC with `trace_decay` 0."
            )

    def check_environment(self, environment: Any) -> None:
        """Raise ValueError if an environment without a model is known not to suit this learner."""

    def for_problem(self, problem: Any) -> Self:
        """Check the settings against a finite problem; return the learner to run on it."""
        if problem.sampling == "iid":
            self.require_no_memory('with sampling="iid" each state is drawn afresh')
        return self


def exceeds(setting: Any, limit: float) -> bool:
    """Whether any value of a setting is known to be above `limit`. A tracer's are not known."""
    return not checks.is_traced(setting) and bool(np.any(np.asarray(settings(setting)) > limit))


class Traces(NamedTuple):
    """The traces that the last update used, and the gains that it gives the next.

    Attributes:
        trace: The eligibility trace e.
        followon: The follow-on trace F. Without emphasis it is the interest.
        emphasis: M.
        followon_gain: What the next update multiplies F by.
        trace_gain: What it multiplies e by, apart from λ.
        window: The shorter sums of `TruncatedETD`, or the u of `ImplicitTD`. Otherwise None.
    """

    trace: Float[Array, " features"]
    followon: Float[Array, ""]
    emphasis: Float[Array, ""]
    followon_gain: Float[Array, ""]
    trace_gain: Float[Array, ""]
    window: Any = None

    def stored(self) -> "Traces":
        """The form for a state. Within an update on sparse features, `trace` is not an array.

        At λ = 0 no update reads the stored trace, so compiled loops need not write it each step.
        """
        return self._replace(trace=dense(self.trace))


class TraceLearner(Builtin):
    r"""Base of the learners whose traces are

    $$F = f F + i, \quad M = \lambda i + (1 - \lambda) F, \quad e = \lambda k e + M x.$$

    A subclass declares the fields `trace_decay` and `interest`, and states the gains f and k once,
    in `gains`. Both the update and the analysis read them there.
    """

    _: KW_ONLY
    initial_followon: Numbers | None = None
    initial_trace: Numbers | None = None

    emphatic: ClassVar[bool] = False
    """Whether f can be other than 0."""

    def __post_init__(self) -> None:
        own: Any = self
        self._set(
            trace_decay=checks.reals(own.trace_decay, "trace_decay", ranks=(0, 1), low=0, high=1),
            interest=checks.reals(own.interest, "interest", ranks=(0, 1), low=0),
        )
        if self.initial_followon is not None:
            if not self.emphatic:
                raise ValueError(
                    f"{type(self).__name__} has no follow-on trace to take `initial_followon`."
                )
            followon = checks.reals(self.initial_followon, "initial_followon", low=0)
            self._set(initial_followon=followon)
        if self.initial_trace is not None:
            self._set(initial_trace=checks.reals(self.initial_trace, "initial_trace", ranks=(1,)))

    def gains(self, discount: Any, ratio: Any, target_prob: Any) -> tuple[Any, Any]:
        """The gains (f, k) that a transition gives the next step.

        It works elementwise on JAX arrays and, for the analysis, on float64 NumPy arrays.
        """
        carried = discount * ratio
        return (carried if self.emphatic else 0 * carried), carried

    @property
    def traceless(self) -> bool:
        """Whether e is known, when tracing, to be M x at every step."""
        decay = vars(self).get("trace_decay")
        known = isinstance(decay, float | np.ndarray) and not np.ndim(decay)
        return known and bool(decay == 0) and self.initial_trace is None

    def memory(self) -> str | None:
        if exceeds(vars(self).get("trace_decay", 1), 0):
            return "eligibility trace"
        return "follow-on trace" if self.emphatic else None

    def for_problem(self, problem: Any) -> Self:
        for name in ("trace_decay", "interest"):
            require_per_state(getattr(self, name), name, problem)
        if self.initial_trace is not None:
            shape = (problem.num_features,)
            checks.require_shape(self.initial_trace, "initial_trace", shape, "feature")
        return super().for_problem(problem)

    def setting(self, name: str, state: Any, dtype: Any) -> Array:
        """The value in one state of a setting that is a number or has one value a state."""
        return in_state(getattr(self, name), name, state, dtype)

    def init_traces(self, weights: Array) -> Traces:
        """The traces before any update."""
        if self.initial_trace is not None:
            checks.require_shape(self.initial_trace, "initial_trace", weights.shape, "feature")
        zero = jnp.zeros((), weights.dtype)
        return Traces(jnp.zeros_like(weights), zero, zero, zero, zero)

    def update_traces(self, previous: Traces, transition: Transition, clock: Clock) -> Traces:
        """Advance F, M and e to the state that `transition` leaves. See `Traces.stored`."""
        dtype = previous.trace.dtype
        decay = self.setting("trace_decay", transition.state, dtype)
        followon = emphasis = interest = self.setting("interest", transition.state, dtype)
        if self.emphatic:
            followon, previous = self.next_followon(previous, interest, clock)
            emphasis = traces.emphasis(followon, decay, interest)
        gain = decay * previous.trace_gain
        trace, previous = self.next_trace(previous, gain, emphasis, transition, clock)
        gains = self.gains(transition.discount, transition.ratio, transition.target_prob)
        followon_gain, trace_gain = (unless_truncated(transition, g, dtype) for g in gains)
        if not self.emphatic:
            followon_gain = previous.followon_gain
        return Traces(trace, followon, emphasis, followon_gain, trace_gain, previous.window)

    def next_followon(
        self, previous: Traces, interest: Array, clock: Clock
    ) -> tuple[Array, Traces]:
        """The new F, and `previous` with its window moved on if it has one."""
        followon = traces.followon(previous.followon, previous.followon_gain, interest)
        return at_start(clock, self.initial_followon, followon), previous

    def next_trace(
        self, previous: Traces, gain: Array, emphasis: Array, transition: Transition, clock: Clock
    ) -> tuple[Any, Traces]:
        """The new e, likewise. `gain` is λ k."""
        if self.traceless:
            return emphasis * transition.features, previous
        trace = traces.eligibility(previous.trace, gain, emphasis, transition.features)
        return at_start(clock, self.initial_trace, trace), previous


def unless_truncated(transition: Transition, value: Any, dtype: Any) -> Array:
    """`value`, or 0 if the episode is cut off after this transition."""
    value = as_array(value, dtype)
    return value if transition.truncated is None else jnp.where(transition.truncated, 0, value)


def require_per_state(value: Any, name: str, problem: Any) -> None:
    """Raise ValueError unless a setting is a number or has one value for each state."""
    if shape_of(value):
        checks.require_shape(value, name, (problem.num_states,), "state")


def in_state(value: Any, name: str, state: Any, dtype: Any) -> Array:
    """The value in one state of a setting that is a number or has one value a state."""
    if state is None and shape_of(value):
        raise ValueError(
            f"`{name}` has one value a state, so the transition needs `state` and `next_state`."
        )
    return lookup(value, state, dtype)


def alongside(data: Any, *settings: Any) -> tuple[Any, ...]:
    """The array module of `data`, JAX's or NumPy's, then the settings ready to combine with it."""
    if isinstance(data, Array):
        return jnp, *(as_array(setting, data.dtype) for setting in settings)
    return np, *settings


def at_start(clock: Clock, given: Any, value: Any) -> Any:
    """`given` in the first update, if there is one, and otherwise `value`."""
    if given is None:
        return value
    value = dense(value)
    return jnp.where(clock.time == 0, as_array(given, value.dtype), value)


def as_weights(weights: Any) -> Float[Array, " features"]:
    """Initial weights as a float vector, whose dtype the learner then computes in."""
    weights = as_array(weights)
    if weights.ndim != 1:
        raise ValueError(f"`weights` has shape {weights.shape}; expected one value a feature.")
    floating = jnp.issubdtype(weights.dtype, jnp.floating)
    return weights.astype(weights.dtype if floating else jnp.result_type(float))


def conform(transition: Transition, like: Array, *, sparse: bool = True) -> Any:
    """Check a transition's shapes against the weights `like`, and cast it to their dtype.

    With `sparse=False`, `Sparse` features become arrays.
    """
    fields = {}
    for name in ("features", "next_features"):
        vector = _as_vector(getattr(transition, name), name, like)
        fields[name] = vector if sparse else dense(vector)
    for name in ("reward", "discount", "ratio", "target_prob", "truncated"):
        if (value := getattr(transition, name)) is not None:
            fields[name] = as_array(value, bool if name == "truncated" else like.dtype)
            _require_shape(fields[name], name, (), "one number")
    return transition._replace(**fields)


def _as_vector(vector: Any, name: str, like: Array) -> Array | Sparse:
    if isinstance(vector, Sparse):
        indices, values = as_array(vector.indices), as_array(vector.values, like.dtype)
        _require_shape(indices, f"{name}.indices", (None,), "a vector")
        _require_shape(values, f"{name}.values", indices.shape, "one value an index")
        chex.assert_type(indices, jnp.integer, custom_message="Sparse indices must be integers.")
        vector = Sparse(indices, values, vector.size)
    else:
        vector = as_array(vector, like.dtype)
    _require_shape(vector, name, like.shape, f"{like.shape}, as the learner's weights have")
    return vector


def _require_shape(value: Any, name: str, shape: tuple[int | None, ...], expected: str) -> None:
    message = f"`transition.{name}` has shape {value.shape}; expected {expected}."
    chex.assert_shape(
        value,
        shape,
        custom_message=message,
        include_default_message=False,
        exception_type=ValueError,
    )


def feature_change(transition: Any) -> Vector:
    r"""$\psi = \gamma' x' - x$."""
    return transition.discount * transition.next_features - transition.features


def td_error(weights: Array, transition: Transition) -> Float[Array, ""]:
    r"""$\delta = R + \gamma' w^\top x' - w^\top x$."""
    return transition.reward + dot(feature_change(transition), weights)
