"""The parameters of named problems: checking them, and sweeping them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from tdjax._base import checks
from tdjax._base.sweep import Sweep, grid_of, named, objects, select
from tdjax.mdp.joining import as_problem
from tdjax.mdp.problem import Problem


def sweepable[Builder: Callable[..., Problem]](*names: str) -> Callable[[Builder], Builder]:
    """Let some parameters be sweeps, by building the problem for each setting and joining them.

    A parameter that goes straight into a field needs no listing: the field takes a sweep itself.
    """

    def decorate(build: Builder) -> Builder:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def wrapped(*arguments: Any, **options: Any) -> Problem:
            if not any(isinstance(value, Sweep) for value in (*arguments, *options.values())):
                return build(*arguments, **options)
            given = signature.bind(*arguments, **options).arguments
            # Results already have a dimension called seed.
            given = {
                name: named(value, "problem" if name == "seed" else name)
                for name, value in given.items()
            }
            grid_of(given)  # Refuses sweeps that share a name but not a length.
            grid = grid_of([value for name, value in given.items() if name in names])
            members = [build(**select(given, point)) for point in grid.points()]
            return as_problem(Sweep.over(objects(members, grid.shape), grid.coords))

        return cast(Builder, wrapped)

    return decorate


def open_probability(value: Any, name: str) -> float:
    """Check a probability that may be neither 0 nor 1."""
    value = checks.reals(value, name)
    checks.require(0 < value < 1, name, value, "a number above 0 and below 1")
    return float(value)
