"""Giving gradients and cotangents the shapes and dtypes of what they belong to. Tuples are followed throughout."""

from collections.abc import Callable
from typing import Any

from numbakern.arrays.reductions.op import sum as add_up
from numbakern.base import dtypes
from numbakern.call.creation import asarray
from numbakern.runtime.importing import adopt


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like `tree`, of `function` of each leaf and those in the same place of `others`. None stays None."""
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree, *others)
    branches = [map_leaves(function, *members) for members in zip(tree, *others, strict=True)]
    return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)


def shaped_like(gradient: Any, argument: Any) -> Any:
    """Sum over the axes along which the argument was broadcast, and cast."""
    return map_leaves(lambda leaf, found: _summed(found, leaf.shape, leaf.dtype), argument, gradient)


def _summed(gradient: Any, shape: tuple[int, ...], dtype: dtypes.DType) -> Any:
    if gradient.shape == shape and gradient.dtype == dtype:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    if axes := tuple(axis for axis, extent in enumerate(padded) if extent != gradient.shape[axis]):
        gradient = add_up(gradient, axes, dtype=dtypes.promote(gradient.dtype, dtype))
    return gradient.reshape(shape).astype(dtype, copy=False)


def as_cotangent(name: str, given: Any, result: Any) -> Any:
    """`given` on the result's device and in its dtypes."""
    if given is None:
        return None
    if isinstance(result, tuple):
        if not isinstance(given, tuple | list) or len(given) != len(result):
            raise TypeError(f"{name} is {type(given).__name__}; expected a tuple of {len(result)}, as the result is")
        parts = [as_cotangent(f"{name}[{index}]", *pair) for index, pair in enumerate(zip(given, result, strict=True))]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    array = adopt(name, given)
    if array.shape != result.shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {result.shape}, the result's")
    if not dtypes.can_cast(array.dtype.newbyteorder("="), result.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}; expected one that casts to {result.dtype} as 'same_kind'")
    return asarray(array, result.dtype, device=result.device)
