"""A run as three traced functions, which is what every engine takes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from tdjax.engines.digest import digest
from tdjax.engines.flatten import Skeleton, flatten
from tdjax.engines.jaxprs import propagate, work


class Procedure(Protocol):
    """One run, as pure functions of `data`. Equal procedures must compute the same thing."""

    def init(self, data: Any, /) -> Any: ...

    def step(self, data: Any, carry: Any, /) -> Any: ...

    def observe(self, data: Any, carry: Any, /) -> dict[str, Any]: ...


@dataclasses.dataclass(eq=False)
class Program:
    """Closed jaxprs over flat lists of arrays, for one run.

    `init(*inputs)` gives the carry, `step(*inputs, *carry)` the next one, and
    `observe(*inputs, *carry)` the outputs, which are named by `names`.

    Attributes:
        skeleton: Turns the flat carry back into the pytree that was traced.
        compiled: Where engines keep the code that they have made for this program.
    """

    init: Any
    step: Any
    observe: Any
    names: tuple[str, ...]
    skeleton: Skeleton
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> list[Any]:
        return self.init.in_avals

    @property
    def carry(self) -> list[Any]:
        return self.step.in_avals[len(self.inputs) :]

    @property
    def outputs(self) -> list[Any]:
        return self.observe.out_avals

    @functools.cached_property
    def reads(self) -> list[frozenset[int]]:
        """For each array of the carry, the inputs that can affect it in any number of steps."""
        own = [frozenset([index]) for index in range(len(self.inputs))]
        reads = propagate(self.init, own)
        while True:
            more = [a | b for a, b in zip(reads, propagate(self.step, own + reads), strict=True)]
            if more == reads:
                return reads
            reads = more

    @functools.cached_property
    def step_work(self) -> float:
        """A rough count of the operations in a step."""
        return work(self.step)

    @functools.cached_property
    def record_work(self) -> float:
        """Likewise for an observation."""
        return work(self.observe)

    @functools.cached_property
    def unobserved(self) -> "Program":
        """The same steps, with no outputs."""
        nothing = jax.make_jaxpr(lambda *_: [])(*self.step.in_avals)
        return dataclasses.replace(self, observe=nothing, names=(), compiled={})

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of everything that the three functions compute, constants included."""
        return digest((self.init, self.step, self.observe, self.names))

    def __repr__(self) -> str:
        return f"Program({len(self.inputs)} inputs, {len(self.carry)} carried, {self.names})"


def first_alike(program: Program) -> Program:
    """The first program that computed the same as this one, so that its compiled code is reused."""
    return _known(program.fingerprint).setdefault("program", program)


@functools.lru_cache(maxsize=128)
def _known(fingerprint: str) -> dict[str, Program]:
    return {}


def trace_procedure(procedure: Procedure, data: Skeleton, inputs: Sequence[Any]) -> Program:
    """Trace a procedure whose data are `data`, filled with arrays of the types `inputs`."""
    return trace(
        lambda given: procedure.init(data.fill(given)),
        lambda given, carry: procedure.step(data.fill(given), carry),
        lambda given, carry: procedure.observe(data.fill(given), carry),
        list(inputs),
    )


def trace(
    init: Callable[[Any], Any],
    step: Callable[[Any, Any], Any],
    observe: Callable[[Any, Any], dict[str, Any]],
    inputs: Sequence[Any],
) -> Program:
    """Trace the three functions, each of which takes the list of inputs first.

    The carry takes the types that it would settle on in a Python loop. A number that starts as the
    integer 0 may become a float in the first step, and make another one a float in the second.
    """
    skeletons = []

    def flat(function: Callable[..., Any], types: Sequence[Any] = ()) -> Callable[..., Any]:
        def call(given: Any, *carry: Any) -> list[Any]:
            arrays, skeleton = flatten(function(given, *(skeletons[0].fill(c) for c in carry)))
            skeletons.append(skeleton)
            return list(map(as_type, arrays, types)) if types else list(map(jnp.asarray, arrays))

        return call

    start = jax.make_jaxpr(flat(init))(inputs)
    carry, first = list(start.out_avals), True
    while True:
        advance = jax.make_jaxpr(flat(step))(inputs, carry)
        _require_same_shapes(skeletons[0], carry, skeletons[-1], advance.out_avals)
        wider = [_widened(*pair, first) for pair in zip(carry, advance.out_avals, strict=True)]
        if wider == carry:
            break
        carry, first = wider, False
    if not _same_types(start.out_avals, carry):
        start = jax.make_jaxpr(flat(init, carry))(inputs)
    if not _same_types(advance.out_avals, carry):
        advance = jax.make_jaxpr(flat(step, carry))(inputs, carry)
    look, outputs = jax.make_jaxpr(
        lambda given, now: observe(given, skeletons[0].fill(now)), return_shape=True
    )(inputs, carry)
    return Program(start, advance, look, tuple(sorted(outputs)), skeletons[0])


def _varying(aval: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which a value differs."""
    return aval.manual_axis_type.varying


def as_type(array: Any, aval: Any) -> jax.Array:
    """Give an array the dtype of `aval`, and let it vary along the same axes of a `shard_map`."""
    array = jnp.asarray(array)
    array = array if array.dtype == aval.dtype else array.astype(aval.dtype)
    missing = _varying(aval) - _varying(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def _widened(before: Any, after: Any, first: bool) -> Any:
    """The type to carry a value in, given its types before and after a step.

    The first step has its way unless it would truncate a real. Later ones can only widen.
    """
    real = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in (before, after)]
    dtype = after.dtype
    if dtype != before.dtype and (not first or real[0] > real[1]):
        dtype = jnp.result_type(before, after)
    wider = before
    if not _varying(after) <= _varying(before):
        varying = _varying(before) | _varying(after)
        wider = after.update(manual_axis_type=after.manual_axis_type.update(varying=varying))
    return wider.update(dtype=dtype, weak_type=before.weak_type and after.weak_type)


def _same_types(one: Sequence[Any], other: Sequence[Any]) -> bool:
    pairs = zip(one, other, strict=True)
    return all(a.dtype == b.dtype and _varying(a) == _varying(b) for a, b in pairs)


def _require_same_shapes(
    skeleton: Skeleton, before: Sequence[Any], next_skeleton: Skeleton, after: Sequence[Any]
) -> None:
    shapes = [[aval.shape for aval in avals] for avals in (before, after)]
    if skeleton != next_skeleton or shapes[0] != shapes[1]:
        raise ValueError(
            "The learner's `update` must return a state with the structure and shapes that its "
            "`init` gave, and the environment's `step` one like that of its `reset`. The arrays "
            f"of a run had shapes {shapes[0]}, and then {shapes[1]}."
        )
