"""What an operator returns while it is traced.

A dry run of the op, on a device with no memory, gives the errors and the dtypes. Its shape rule gives the shapes.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numbakern.base import options
from numbakern.base.hardware import A100
from numbakern.base.trees import present
from numbakern.call.declaration import Arguments, Lengths, ShapeRule
from numbakern.runtime import backends
from numbakern.runtime.array import Array, allocate
from numbakern.runtime.dry_run import DryRunDevice
from numbakern.torch.memory import TORCH_DTYPES, device_of, dtype_of
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.results import Work, is_marker

_DEVICE = DryRunDevice("torch:tracing", A100, lowers=False)
backends.install(_DEVICE)


def _hints(shape: Lengths) -> tuple[int, ...]:
    """The values that the lengths have in the call that is being traced. One that depends on data has none."""
    return tuple(int(n if not isinstance(n, torch.SymInt) or n.node.hint is None else n.node.hint) for n in shape)


def dry_run(work: Work, tensors: Sequence[Any], *settings: Any) -> list[Array]:
    """What `work` returns, with no data. It raises what the real call would."""
    arrays = [None if x is None else allocate(_DEVICE, _hints(x.shape), dtype_of(x), 0) for x in tensors]
    with options.override(backend=_DEVICE.backend, capture=None):
        return work(arrays, *settings)


def shape_of(value: Any) -> Any:
    """That of a tensor, a list or a number, or a list of shapes for a sequence that holds tensors."""
    if isinstance(value, torch.Tensor | QuantizedTensor):
        return tuple(value.shape)
    if any(isinstance(leaf, torch.Tensor) for leaf in present(value)):
        return list(map(shape_of, value))
    return None if value is None else np.shape(value)


def evaluate(rule: ShapeRule, arguments: Arguments, count: int) -> list[Lengths]:
    """The shapes that `rule` gives to `count` arrays."""
    wanted = inspect.signature(rule).parameters.values()
    found = rule(
        **{p.name: arguments[p.name] if p.kind is p.KEYWORD_ONLY else shape_of(arguments[p.name]) for p in wanted}
    )
    shapes = found if isinstance(found, list) else [found]
    return [shapes[min(index, len(shapes) - 1)] for index in range(count)]


def fakes(name: str, arrays: Sequence[Array], shapes: Sequence[Lengths], tensors: Sequence[Any]) -> list[Any]:
    """Tensors like the `arrays` of a dry run, in the declared `shapes`."""
    made = []
    for array, shape in zip(arrays, shapes, strict=True):
        if _hints(shape) != array.shape:
            if not is_marker(array):
                raise AssertionError(f"{name} gives the shape {array.shape}, but its shape rule says {_hints(shape)}")
            shape = array.shape
        made.append(torch.empty(shape, dtype=TORCH_DTYPES[array.dtype], device=device_of(tensors)))
    return made
