"""All that is known of a quantized array without its data, and the arrays that hold the data."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.dtypes import FLOAT16, FLOAT32, UINT8
from numbakern.base.integers import ceil_div
from numbakern.call.view import Spec
from numbakern.quantization.formats import SUPER_BLOCK, Format, GroupSize
from numbakern.runtime.strides import Shape


class Parts(NamedTuple):
    """The arrays of a quantized array, or their views or specs. Those that its format lacks are None."""

    codes: Any
    scales: Any
    zeros: Any = None
    global_scale: Any = None
    high_codes: Any = None
    block_scales: Any = None


def operand_names(name: str) -> tuple[str, ...]:
    """What an `Op` calls the `Parts` of its argument `name`."""
    return tuple(f"{name}.{part}?" for part in Parts._fields)


@dataclass(frozen=True)
class Scheme:
    """A format applied to a shape. `scheme_for` makes one from a user's arguments."""

    format: Format
    shape: Shape
    group_size: GroupSize

    @functools.cached_property
    def stack(self) -> tuple[int, int, int]:
        """The array as (matrices, rows, columns). No group crosses matrices, so with one scale there is only one."""
        if self.group_size == "tensor" or len(self.shape) == 1:
            return 1, math.prod(self.shape[:-1]), self.shape[-1]
        return math.prod(self.shape[:-2]), self.shape[-2], self.shape[-1]

    @functools.cached_property
    def group(self) -> tuple[int, int]:
        """The rows and columns that share a scale: at least 1, and at most those of a matrix of `stack`."""
        _, rows, columns = self.stack
        size = self.group_size
        if isinstance(size, str):
            size = (1 if size == "row" else rows, columns)
        height, width = (1, size) if isinstance(size, int) else size
        return max(min(height, rows), 1), max(min(width, columns), 1)

    @property
    def groups(self) -> tuple[int, int, int]:
        """The shape of the scales, as (matrices, rows, columns)."""
        (matrices, rows, columns), (height, width) = self.stack, self.group
        return matrices, ceil_div(rows, height), ceil_div(columns, width)

    @functools.cached_property
    def specs(self) -> Parts:
        """The shape and dtype of each part."""
        format, lines, columns = self.format, self.shape[:-1], self.shape[-1]
        if self.group_size == "tensor":
            groups = tuple(min(extent, 1) for extent in self.shape)
        else:
            groups = (*self.shape[:-2], *self.groups[1:])[-len(self.shape) :]
        blocks = (*lines, columns // SUPER_BLOCK * format.block_scales)
        return Parts(
            Spec((*lines, ceil_div(columns * format.low_bits, 8)), format.codes_dtype),
            Spec(groups, format.scale),
            Spec(groups, format.zeros_dtype) if format.zeros else None,
            Spec(self.shape[:-2], FLOAT32) if format.global_scale else None,
            Spec((*lines, ceil_div(columns * format.high_bits, 8)), UINT8) if format.high_bits else None,
            Spec(blocks, FLOAT16) if format.block_scales else None,
        )

    def with_rows(self, *leading: int) -> "Scheme":
        """The same, with `leading` in place of the first axis."""
        return replace(self, shape=(*leading, *self.shape[1:]))

    def check(self, parts: Parts, prefix: str = "") -> None:
        """Raise unless each of `parts`, which have a shape and a dtype, is as `specs` says."""
        for name, spec, part in zip(Parts._fields, self.specs, parts, strict=True):
            if spec is None or part is None:
                if spec is not part:
                    found, wanted = ("missing", f"an array of shape {spec.shape}") if spec else ("given", "none")
                    raise ValueError(f"{prefix}{name} is {found}; expected {wanted} for {self}")
            elif part.shape != spec.shape:
                raise ValueError(f"{prefix}{name} has shape {part.shape}; expected {spec.shape} for {self}")
            elif part.dtype != spec.dtype and part.dtype.newbyteorder("=") != spec.dtype:
                raise TypeError(f"{prefix}{name} has dtype {part.dtype}; expected {spec.dtype} for {self}")

    def __str__(self) -> str:
        return f"{self.format.name} of shape {self.shape} with group_size {self.group_size!r}"


def scheme_for(format: Format, shape: Shape, group_size: Any = None, name: str = "x") -> Scheme:
    """Check that the argument `name`, of `shape`, can be held in `format`. None is the format's default group."""
    return _checked(format, shape, format.group_size if group_size is None else _as_group_size(group_size), name)


@functools.lru_cache(maxsize=1024)
def _checked(format: Format, shape: Shape, size: GroupSize, name: str) -> Scheme:
    if not shape or min(shape) < 0:
        raise ValueError(f"{name} has shape {shape}; expected at least one axis, and no negative length")
    if isinstance(size, tuple) and len(shape) < 2:
        raise ValueError(f"group_size is {size}, but {name} has shape {shape}; expected two axes or more for a block")
    if format.gguf and size != format.group_size:
        raise ValueError(f"group_size is {size!r}; expected {format.group_size}, which is part of {format.name}")
    if format.gguf and shape[-1] % format.gguf_block:
        raise ValueError(
            f"{name} has shape {shape}; expected rows of a multiple of {format.gguf_block} for {format.name}"
        )
    if format.global_scale and size == "tensor":
        raise ValueError(f"group_size is 'tensor'; expected a smaller group, as {format.name} has a global scale too")
    return Scheme(format, shape, size)


def _as_group_size(size: Any) -> GroupSize:
    expected = f"group_size is {size!r}; expected a positive length, a (rows, columns) block, 'row' or 'tensor'"
    if isinstance(size, str):
        if size not in ("row", "tensor"):
            raise ValueError(expected)
        return "row" if size == "row" else "tensor"
    block = isinstance(size, tuple | list)
    lengths = size if block else (1, size)
    if not all(isinstance(length, int | np.integer) and not isinstance(length, bool) for length in lengths):
        raise TypeError(expected)
    if len(lengths) != 2 or min(lengths) < 1:
        raise ValueError(expected)
    height, width = map(operator.index, lengths)
    return (height, width) if block else width
