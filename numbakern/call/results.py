"""Results as trees of tuples, and the checks of arrays that are to be written."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import can_cast
from numbakern.call.view import Spec
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.importing import Operand, adopt, note_write


def leaves(template: Any, tree: Any, name: str = "out") -> Iterator[tuple[str, Spec, Any]]:
    """Walk a tree that mirrors `template`, a `Spec` or a tuple of templates. None stands for a whole branch."""
    if isinstance(template, Spec):
        yield name, template, tree
    elif template is not None:
        if tree is not None and not (isinstance(tree, tuple) and len(tree) == len(template)):
            raise TypeError(f"{name} is {type(tree).__name__}; expected a tuple of {len(template)}, as the result is")
        for index, branch in enumerate(template):
            yield from leaves(branch, None if tree is None else tree[index], f"{name}[{index}]")


def rebuild(template: Any, values: Iterator[Any]) -> Any:
    """A tree like `template`, with the next of `values` for each `Spec`."""
    if isinstance(template, Spec):
        return next(values)
    if template is None:
        return None
    branches = [rebuild(branch, values) for branch in template]
    return template._make(branches) if hasattr(template, "_make") else tuple(branches)


def check_writable(name: str, given: Any, array: Operand) -> None:
    """`array` is what `given` was read as."""
    if isinstance(array, np.ndarray) and not shows(given, array):
        raise TypeError(f"{name} is {type(given).__name__}; expected an array that can be written in place")
    if not (array._writable if isinstance(array, Array) else array.flags.writeable):
        raise ValueError(f"{name} is read-only; expected an array that can be written")
    if array.size and arithmetic.repeats(array.shape, array.strides, array.itemsize):
        raise ValueError(f"{name} has strides {array.strides}, so its elements overlap; expected distinct elements")
    if isinstance(array, np.ndarray):
        note_write(array)


def shows(given: Any, array: NDArray[Any]) -> bool:
    """Whether `array`, which `given` was read as, is its own memory. A list or a mixed DataFrame gives a new copy."""
    if isinstance(given, np.ndarray):
        return True
    return not array.flags.owndata if not array.size else bool(np.may_share_memory(array, adopt("out", given)))


def check_out(name: str, array: Operand, spec: Spec) -> None:
    if array.shape != spec.shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {spec.shape}")
    if array.dtype != spec.dtype and not can_cast(spec.dtype, array.dtype.newbyteorder("=")):
        raise TypeError(
            f"{name} has dtype {array.dtype}; expected {spec.dtype}, or one that it casts to as 'same_kind'"
        )
