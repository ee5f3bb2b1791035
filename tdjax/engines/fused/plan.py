"""How a task's runs are laid out in vector registers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tdjax.engines.fused.expressions import Buffer, Expr
from tdjax.engines.fused.lowering import Lowered, lower_program
from tdjax.engines.program import Program

_MAX_STAGED_BYTES = 2**20


class Plan(NamedTuple):
    """The layout of one task, which advances `lanes` runs together.

    Attributes:
        axes: For each input, the axes of the grid along which it differs.
        lane_axes: The axes of the grid whose runs share a task.
        task_axes: The other axes longer than 1.
        width: The reals in one vector register.
        limit: The longest axis of an array that is unrolled.
        permutes: Whether small tables can be looked up with AVX-512's permutes.
        striped: Whether matrices have a layout of their own, so stay out of packed rows.
        forwards: Whether a step keeps what it has gathered for the next.
        patches: Whether long arrays are scattered to in place.
        branches: Whether work that no lane needs is skipped.
        draws_ahead: Whether the sampling runs one step ahead of the updates.
        staggers: Whether long vectors are written in the loop that takes the next step's sums.
        side_by_side: Whether long vectors too have a run in each lane, as short ones do.
        seeds: How many places along `seed_axis`, one of the `task_axes`, a task takes in turn.
    """

    axes: tuple[frozenset[int], ...]
    lane_axes: tuple[int, ...]
    task_axes: tuple[int, ...]
    lanes: int
    width: int
    limit: int
    permutes: bool
    striped: bool = False
    forwards: bool = False
    patches: bool = False
    branches: bool = False
    draws_ahead: bool = False
    staggers: bool = False
    side_by_side: bool = False
    seeds: int = 1
    seed_axis: int = -1

    def __str__(self) -> str:
        return f"{self.lanes} {'runs' if self.lanes > 1 else 'run'} at a time on each thread"

    def varies(self, value: Expr | Buffer) -> bool:
        """Whether a value can differ among the runs of a task."""
        return any(map(self._input_varies, value.reads))

    @property
    def varying(self) -> frozenset[int]:
        """The inputs that differ among the runs of a task."""
        return frozenset(filter(self._input_varies, range(len(self.axes))))

    @property
    def registers(self) -> int:
        """How many hold one real of each of the task's runs."""
        return -(-self.lanes // self.width)

    def _input_varies(self, number: int) -> bool:
        return self.lanes > 1 and not self.axes[number].isdisjoint(self.lane_axes)

    def lower(self, program: Program) -> Lowered:
        """The program, lowered for this layout."""
        return lower_program(program, self.limit, self.varying, self.patches)

    def tasks(self, shape: Sequence[int]) -> int:
        """How many tasks a grid of runs makes."""
        blocks = -(-math.prod(shape[axis] for axis in self.lane_axes) // self.lanes)
        groups = (
            -(-shape[a] // (self.seeds if a == self.seed_axis else 1)) for a in self.task_axes
        )
        return blocks * math.prod(groups)

    def across_seeds(self) -> "Plan":
        """The layout of what the runs of each of a task's seeds share."""
        others = tuple(a for a in (*self.lane_axes, *self.task_axes) if a != self.seed_axis)
        return self._replace(
            lane_axes=(self.seed_axis,), task_axes=others, lanes=self.seeds, seeds=1, seed_axis=-1
        )

    def vector_length(self, size: int) -> int:
        """The lanes of the vectors that run along an axis."""
        return min(self.width, power_of_two(size))

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A wide array's shape in memory, where each row is whole vectors."""
        length = self.vector_length(shape[-1])
        return (*shape[:-1], -(-shape[-1] // length) * length)

    def can_permute(self, table: Buffer, axis: int) -> bool:
        """Whether a column of a table fits in few enough registers to look up by permutes."""
        size = table.dtype.itemsize
        registers = 8 if len(table.shape) == 1 else 2
        fits = size >= 4 and table.shape[axis] * size <= 64 * registers
        return self.permutes and fits and self.lanes >= 4 and not self.varies(table)

    def can_stage(self, table: Buffer) -> bool:
        """Whether a task should copy its runs' tables side by side, to read them as vectors."""
        return self.lanes * table.nbytes <= _MAX_STAGED_BYTES


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
