"""A call as every operator takes it: four typed lists, which PyTorch can trace, cache, export and load.

`rms_norm(x, eps=1e-5)` is `([x], ["x", "tensor", "eps", "float"], [], [1e-5])`. The layout has each argument's name and
then its kinds, in prefix order, and its leaves lie in the other lists. `flatten` is traced by `torch.compile`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard

from numbakern.base.functions import UserFunction
from numbakern.quantization.array import QuantizedArray
from numbakern.torch.memory import TORCH_DTYPES
from numbakern.torch.quantized import QuantizedTensor

SCHEMA = "str[] layout, int[] integers, float[] floats"
"""The parameters of an operator that follow its tensors."""

Settings = tuple[Sequence[str], Sequence[int], Sequence[float]]
"""Their values."""

_CONSTANTS = {"None": None, "True": True, "False": False} | {dtype.name: dtype for dtype in TORCH_DTYPES}
_DTYPE_NAMES = {theirs: ours.name for ours, theirs in TORCH_DTYPES.items()}
_INT64 = 2**63
_END: Any = object()
_functions: dict[str, Any] = {}
"""The latest function of each digest, and each function that a traced graph names, by its digest and identity."""


def flatten(name: str, value: Any, lists: tuple[list[Any], list[str], list[int], list[float]]) -> None:
    """Append the value of the argument `name` to the four lists."""
    tensors, layout, integers, floats = lists
    if isinstance(value, torch.Tensor):
        layout.append("tensor")
        tensors.append(value)
    elif value is None:
        layout.append("None")
    elif isinstance(value, (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)):
        if torch.compiler.is_compiling() or not isinstance(value, (int, float)):  # a setting is a constant of the graph
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        if isinstance(value, bool):
            layout.append("True" if value else "False")
        elif isinstance(value, float):
            layout.append("float")
            floats.append(float(value))
        elif -_INT64 <= value < _INT64:
            layout.append("int")
            integers.append(int(value))
        else:
            layout.append("wide int")
            integers.append(value % _INT64)
            flatten(name, value // _INT64, lists)
    elif isinstance(value, str):
        layout.extend(["str", value[:]])  # a plain string, as the dispatcher would make of a subclass
    elif isinstance(value, (tuple, list)):
        layout.append("quantized" if isinstance(value, QuantizedTensor) else "tuple")
        for member in value:
            flatten(name, member, lists)
        layout.append("end")
    elif isinstance(value, torch.dtype) and value in _DTYPE_NAMES:
        layout.append(_DTYPE_NAMES[value])
    elif isinstance(value, complex):
        layout.append("complex")
        floats.extend([value.real, value.imag])
    elif isinstance(value, (np.number, np.bool_)):
        flatten(name, value.item(), lists)
    elif callable(value) and not isinstance(value, type):
        if torch.compiler.is_dynamo_compiling():
            comptime(_guard_identity)
        layout.extend(["function", _register(name, value, torch.compiler.is_compiling())])
    else:
        remedy = ". QuantizedTensor.from_array converts it" if isinstance(value, QuantizedArray) else ""
        raise TypeError(f"{name} is {type(value).__name__}; expected a tensor, a torch.dtype or a Python value{remedy}")


def _guard_identity(context: Any) -> None:
    """Make `torch.compile` trace again for another function in the `value` of `flatten`.

    By itself it guards only a function's code, which closures share, and in PyTorch 2.11 `id` adds no guard.
    A function that is defined inside the traced code has no source, and what it captures is guarded instead.
    """
    if source := context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().source:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


@torch.compiler.assume_constant_result
def _register(name: str, function: Any, traced: bool) -> str:
    """A graph keeps to the very function that it traced, since an equal one may capture another value tomorrow."""
    key = f"{UserFunction(name, function).digest} {id(function) if traced else None}"
    _functions[key] = function
    return key


def is_fixed(layout: Sequence[str]) -> bool:
    """Whether equal settings mean equal work. A graph's function may capture other values than when it was traced."""
    return all(key.endswith(" None") for kind, key in itertools.pairwise(layout) if kind == "function")


def unflatten(arrays: Sequence[Any], settings: Settings, quantized: Any = QuantizedArray) -> dict[str, Any]:
    """The arguments that were given, with `arrays` for their tensors. `quantized` takes a quantized one's fields."""
    layout, integers, floats = settings
    kinds = iter(layout)
    leaves = {"tensor": iter(arrays), "int": iter(integers), "float": iter(floats), "str": kinds}
    return {name: _read(kinds, leaves, quantized) for name in kinds}


def _read(kinds: Iterator[str], leaves: dict[str, Iterator[Any]], quantized: Any) -> Any:
    kind = next(kinds)
    if kind in leaves:
        return next(leaves[kind])
    match kind:
        case "tuple" | "quantized":
            members = []
            while (member := _read(kinds, leaves, quantized)) is not _END:
                members.append(member)
            return tuple(members) if kind == "tuple" else quantized(*members)
        case "end":
            return _END
        case "wide int":
            return next(leaves["int"]) + _read(kinds, leaves, quantized) * _INT64
        case "complex":
            return complex(next(leaves["float"]), next(leaves["float"]))
        case "function":
            return _functions[next(kinds)]
    return _CONSTANTS[kind]


class Slot(int):
    """It stands for a tensor, by its place in the call's list."""


def outline(count: int, settings: Settings) -> dict[str, Any]:
    """The arguments of a call with `count` tensors, with `Slot`s for those and `QuantizedTensor`s of such."""
    return unflatten(list(map(Slot, range(count))), settings, QuantizedTensor)


def slots(value: Any) -> list[Slot]:
    """Those in one argument of an outline."""
    if isinstance(value, tuple):
        return [slot for member in value for slot in slots(member)]
    return [value] if isinstance(value, Slot) else []


def owners(arguments: dict[str, Any]) -> tuple[str, ...]:
    """The parameter that each tensor of an outline belongs to."""
    return tuple(name for name, value in arguments.items() for _ in slots(value))
