"""The views that an op changes in place, as a compiled graph passes them: by their bases, and their layouts in those.

Left to itself, PyTorch remakes such a view at its offset in the storage, as it was when the graph was traced. Inductor
counts that offset from the base, and takes a symbolic one for 0. So the write would go astray for `cache[1]` of a
`cache` that is itself a view, or whose lengths are dynamic.
"""

from collections.abc import Sequence
from typing import Any

from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

_WHOLE = -1


def to_bases(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The bases, and a list with each view's rank, offset, shape and strides."""
    bases, layouts = [], []
    for tensor in tensors:
        base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None
        if base is None or (base.dtype, base.is_neg()) != (tensor.dtype, tensor.is_neg()):
            bases.append(tensor)
            layouts.append(_WHOLE)
        else:
            bases.append(base)
            # A symbolic difference would be computed from one offset of each call and one of the traced call.
            offset = int(tensor.storage_offset() - base.storage_offset())
            layouts += [tensor.ndim, offset, *tensor.shape, *tensor.stride()]
    return bases, layouts


def to_views(bases: Sequence[Any], layouts: Sequence[Any]) -> list[Any]:
    """The inverse of `to_bases`. With no layouts, every tensor stands for itself."""
    numbers, views = iter(layouts), []
    for base in bases:
        if (rank := next(numbers, _WHOLE)) == _WHOLE:
            views.append(base)
        else:
            offset, *layout = (next(numbers) for _ in range(1 + 2 * rank))
            views.append(base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset))
    return views
