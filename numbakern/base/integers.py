"""Integer arithmetic for shapes and launches."""

import operator
from typing import Any


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` cover `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    """The least multiple of `size` that is at least `count`."""
    return ceil_div(count, size) * size


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def as_shape(shape: Any) -> tuple[int, ...]:
    """Read an integer, or a sequence of them, as a tuple."""
    if type(shape) is tuple:
        for extent in shape:
            if type(extent) is not int:
                break
        else:
            return shape
    try:
        several = hasattr(shape, "__iter__") and getattr(shape, "ndim", 1) != 0
        return tuple(map(operator.index, shape)) if several else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"shape is {shape!r}; expected an integer or a sequence of integers") from None
