"""One run as a pure function, for the caller's own `jit`, `vmap` and `grad`."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tdjax import records
from tdjax._base import checks
from tdjax._base.protocols import Environment, Learner, is_key
from tdjax._base.pytree import as_array
from tdjax._base.recorded_steps import Steps, recorded_steps
from tdjax._base.sweep import sweeps_in
from tdjax.engines.choice import ENGINES
from tdjax.engines.flatten import Skeleton, flatten
from tdjax.engines.in_jit import run_program
from tdjax.engines.meshes import without_explicit_axes
from tdjax.engines.program import trace_procedure
from tdjax.engines.scan import Timetable
from tdjax.learners.n_step import with_dense_rings
from tdjax.rollout.environments import for_stepping, real_dtype, require_environment
from tdjax.rollout.images import maps_of
from tdjax.rollout.learners import is_own
from tdjax.rollout.numpy_fields import as_constants
from tdjax.rollout.step import Data, Learning, prepared

Engine = Literal["auto", "fused", "xla"]


@overload
def run[State](
    problem: Environment,
    learner: Learner[State],
    key: Array,
    steps: int,
    *,
    record: None = None,
    at: None = None,
    engine: Engine = "auto",
) -> State: ...


@overload
def run[State](
    problem: Environment,
    learner: Learner[State],
    key: Array,
    steps: int,
    *,
    record: records.Records,
    at: Steps | None = None,
    engine: Engine = "auto",
) -> tuple[State, dict[str, Array]]: ...


def run[State](
    problem: Environment,
    learner: Learner[State],
    key: Array,
    steps: int,
    *,
    record: records.Records | None = None,
    at: Steps | None = None,
    engine: Engine = "auto",
) -> State | tuple[State, dict[str, Array]]:
    """Run one learner for `steps` updates, as a pure JAX function.

    `run(problem, learner, jax.random.key(k), steps)` is the run that `simulate` calls seed k. Under
    `jit` and any number of `vmap`s, all the runs become one call of the fused kernel. `grad` and
    `jvp` differentiate a plain scan.

    It computes in the dtype of a problem's features, or of an environment's initial weights:
    float32 unless the caller has enabled x64.

    Args:
        problem: A `Problem`, or any other `Environment`.
        learner: One learner. Its settings may be tracers.
        key: One JAX key.
        steps: The number of updates, which must be known when tracing.
        record: What to record, as in `simulate`. If only `at` is given, "value_error".
        at: The steps to record, known when tracing. By default up to 100, log-spaced.
        engine: "fused", "xla" for a plain scan, or "auto" for the kernel wherever it can run.

    Returns:
        The learner's last state. With `record` or `at`, also a dict of the records, each of which
        has a first axis over the recorded steps in ascending order.
    """
    require_environment(problem)
    checks.one_of(engine, "`engine`", ENGINES)
    steps, recording = checks.whole(steps, "steps"), record is not None or at is not None
    for sweep in sweeps_in((problem, learner)):
        as_array(sweep)  # Explains that the JAX layer takes no sweeps.
    if any(map(checks.is_traced, jax.tree.leaves(at))):
        raise ValueError("`at` must be known when tracing: pass a list or a NumPy array.")
    timetable = Timetable(steps, tuple(recorded_steps(at, steps).tolist()) if recording else ())
    named = records.resolve("value_error" if record is None else record) if recording else {}
    # Tables are built on the host, so they must reach the device whatever the caller guards.
    with jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
        learner = prepared(learner, problem)
        theory = tuple(_prepare(one, problem, learner) for one in named.values())
        maps = maps_of([*named.values()], theory, problem, learner)
        data = Data(for_stepping(problem, learner), _checked_key(key), learner, theory, maps=maps)
        plan = Learning(tuple(named), tuple(named.values())), timetable, engine
        inputs, skeleton = flatten(data, lambda leaf: isinstance(leaf, np.ndarray | Array))
        inputs = _on_device(inputs, problem)
        if is_own((problem, learner, *named.values())):
            state, outputs = _cached_run(*plan, skeleton, inputs)
        else:
            try:
                state, outputs = jax.jit(functools.partial(_run, *plan, skeleton))(inputs)
            except jax.errors.JAXTypeError:  # The user's code reads a field's values in Python.
                inputs, skeleton = flatten(
                    as_constants(data, real_dtype(problem)), checks.is_traced
                )
                state, outputs = jax.jit(functools.partial(_run, *plan, skeleton))(inputs)
    return (state, {name: outputs[name] for name in named}) if recording else state


def _checked_key(key: Any) -> Array:
    """One key: as its data if it is of JAX's default kind, whose data says all."""
    words = jax.random.key_data(key) if is_key(key) else key
    if getattr(words, "dtype", None) != jnp.uint32 or words.ndim != 1 or words.size < 2:
        raise ValueError(
            f"`key` must be one JAX key, such as jax.random.key(0); got {key!r:.80}. "
            "For many keys, use jax.vmap."
        )
    return words if words.size == 2 else key


def _prepare(record: records.Record, problem: Environment, learner: Learner) -> Any:
    try:
        return record.prepare(problem, learner)
    except jax.errors.JAXTypeError:
        raise ValueError(
            f"`record` has {record.name!r}, whose theory is computed in NumPy, so it cannot depend "
            'on a JAX tracer. Record "weights", and compute the error from them.'
        ) from None


def _on_device(arrays: Sequence[Any], problem: Environment) -> list[Any]:
    """Copy NumPy's arrays, with their reals in the dtype of a problem's features."""
    real = real_dtype(problem)

    def convert(array: np.ndarray) -> np.ndarray:
        # JAX remembers how it converted an array, whatever the x64 setting then was.
        dtype = real if array.dtype.kind == "f" else array.dtype
        with np.errstate(over="ignore"):
            return array.astype(jax.dtypes.canonicalize_dtype(dtype))

    return [convert(array) if isinstance(array, np.ndarray) else array for array in arrays]


def _run(
    learning: Learning, timetable: Timetable, engine: str, data: Skeleton, inputs: list[Array]
) -> tuple[Any, dict[str, Array]]:
    def once(*inputs: Array) -> tuple[Any, dict[str, Array]]:
        program = trace_procedure(learning, data, list(map(jax.typeof, inputs)))
        results, count = run_program(program, timetable, inputs, engine), len(program.carry)
        state = with_dense_rings(program.skeleton.fill(results[:count]).state)
        return state, dict(zip(program.names, results[count:], strict=True))

    return without_explicit_axes(once, *inputs)


_cached_run = jax.jit(_run, static_argnums=(0, 1, 2, 3))
