"""Planning for kernels that give each line of an array, a run along one axis, to a team of threads."""

import math
from dataclasses import dataclass

from numbakern.base.integers import next_power_of_two, round_up
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.strides import Shape

LANES, MOST_THREADS = 32, 1024
_SMALL_TEAMS_BLOCK = 128
_MOST_AXES = 3
_BUFFERS, _SLOT_BYTES = 2, 16


@dataclass(frozen=True)
class TeamShape:
    """The host's side of `tiles.teams.Teams`."""

    size: int
    abreast: int = 1

    @classmethod
    def of_at_least(cls, size: int, abreast: int = 1) -> "TeamShape":
        """Teams abreast fill either a power of two of a warp's lanes, or whole warps."""
        in_warp = LANES // abreast
        return cls(next_power_of_two(size) if size <= in_warp else round_up(size, in_warp), abreast)

    @property
    def block_wide(self) -> bool:
        return self.size * self.abreast > LANES

    @property
    def threads(self) -> int:
        return self.size * self.abreast if self.block_wide else _SMALL_TEAMS_BLOCK

    @property
    def per_block(self) -> int:
        return self.threads // self.size

    @property
    def shared_bytes(self) -> int:
        return _BUFFERS * _SLOT_BYTES * self.abreast * self.threads // LANES if self.block_wide else 0

    @property
    def argument(self) -> tuple[int, int, int, int]:
        span = MOST_THREADS if self.block_wide else self.size * self.abreast
        return self.size, self.per_block, self.abreast.bit_length() - 1, span.bit_length() - 1


def as_lines(program: Program, *views: View) -> list[View]:
    """Views that share their leading axes, with those merged or padded to one or three, so that few kernels compile.

    Where more would be left, the views that are not contiguous are copied. So a view that is written must merge.
    """
    shape, strides = arithmetic.merged(views[0].shape[:-1], *(view.strides[:-1] for view in views))
    if len(shape) > _MOST_AXES:
        rows = math.prod(shape)
        return [copies.reshape(program, view, rows, view.shape[-1]) for view in views]
    padding = (1 if len(shape) <= 1 else _MOST_AXES) - len(shape)
    return [
        view.restride((1,) * padding + shape + view.shape[-1:], (0,) * padding + outer + view.strides[-1:])
        for view, outer in zip(views, strides, strict=True)
    ]


def lines_argument(view: View | None, rank: int) -> tuple[View | None, Shape, int]:
    """The address, the `rank` strides between lines and the step along one. Zeros stand for an absent view."""
    return (None, (0,) * rank, 0) if view is None else (view, view.strides[:-1], view.strides[-1])


def interleaved(view: View) -> bool:
    """Whether some neighbouring lines are closer in memory than neighbours within a line, as columns are."""
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    return view.shape[-1] > 1 and any(n > 1 and 0 < abs(stride) < abs(view.strides[-1]) for n, stride in axes)


def as_rows(program: Program, view: View, run: int) -> View:
    """The view as a matrix whose rows are contiguous, aligned runs of `run` elements, through a copy if need be."""
    view = copies.reshape(program, view, math.prod(view.shape[:-1]), view.shape[-1])
    return view if view.unit_stride() and view.vectorizable(run) else copies.contiguous(program, view)
